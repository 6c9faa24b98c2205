"""`make study`: a small table on the bundled ORL faces, by AT&T Laboratories Cambridge.

ORL has no labels, so the people are dealt into arbitrary groups. The table shows what a study
writes, and says nothing of fairness.
"""

import logging
import shutil
import tempfile
from pathlib import Path

import lface_tf as lf
from lface_tf.faces.orl import unpack_demo

RECIPE = "--image_size=32\n--scale=16\n--epochs=8\n--batch_size=32\n--validation_people=0\n"
home = Path("runs/demo_study")

if not (home / "faces").exists():
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        faces = Path(scratch, "faces")
        people = sorted(unpack_demo(Path(scratch)).glob("*/"))
        for number, person in enumerate(people):
            shutil.copytree(person, faces / ("test" if number < 15 else "train") / person.name)
        faces.rename(home / "faces")
tested = sorted(person.name for person in (home / "faces/test").iterdir())
rows = [f"{person},arbitrary {'ABC'[number % 3]}\n" for number, person in enumerate(tested)]
(home / "groups.csv").write_text("person,group\n" + "".join(rows))
(home / "recipe.flags").write_text(RECIPE)

logging.basicConfig(format="%(message)s", level=logging.ERROR)
logging.getLogger("lface_tf.training.study").setLevel(logging.INFO)
table = lf.study(
    recipe=home / "recipe.flags",
    data=home / "faces/train",
    methods="arcface,labellessface",
    seeds=2,
    images=home / "faces/test",
    attributes=home / "groups.csv",
    fmr=0.05,
    output=home / "study",
)
print(f"\n{table}\n\nThe groups are arbitrary, so this table says nothing of fairness.")
print(f"Table:  {home / 'study/table.md'}, and .csv, .tex and .svg")
