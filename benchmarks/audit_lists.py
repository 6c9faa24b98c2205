"""Makes the LFW audit's lists and attribute table: audit_lists.py LFW LABELS OUTPUT.

LFW is the unpacked lfw.tgz. LABELS is datasets/lfw in github.com/paulu/deepfeatinterp, which has
Kumar et al.'s classifier outputs, with 1 for the most confident two thirds of each one's positives.

In the order of their names, people go in turn to audit_cohort.txt, with their first 2 images, and
to audit_test.txt, with their first 10. For 1:N, audit_enrolled.txt has the first image of every
other person of the test.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

from lface_tf.formats.folders import list_folder, person_of
from lface_tf.formats.tables import csv_text
from lface_tf.storage import write_text

ATTRIBUTES = (
    "Male", "Female", "Asian", "White", "Black", "Indian", "Youth", "Middle Aged", "Senior",
    "Black Hair", "Blond Hair", "Brown Hair", "Gray Hair", "Bald", "Eyeglasses", "Sunglasses",
    "Mustache", "Goatee", "Smiling", "Chubby", "Heavy Makeup", "Bangs", "Wearing Hat", "Pale Skin",
    "Blurry", "Harsh Lighting",
)  # fmt: skip


def lists(paths: list[str]) -> dict[str, list[str]]:
    people = [list(own) for _, own in itertools.groupby(sorted(paths), person_of)]
    return {
        "audit_cohort.txt": [path for own in people[::2] for path in own[:2]],
        "audit_test.txt": [path for own in people[1::2] for path in own[:10]],
        "audit_enrolled.txt": [own[0] for own in people[1::4]],
    }


def attribute_table(labels: Path) -> str:
    paths = [line.removeprefix("lfw/") for line in (labels / "filelist.txt").read_text().split()]
    with np.load(labels / "lfw_binary_attributes2.npz") as arrays:
        columns = [*map(arrays["attrname"].astype(str).tolist().index, ATTRIBUTES)]
        rows = arrays["data"][:, columns].astype(int).tolist()
    return csv_text([("path", *ATTRIBUTES), *([p, *r] for p, r in zip(paths, rows, strict=True))])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    lfw, labels, output = map(Path, sys.argv[1:])
    write_text(output / "attributes_26.csv", attribute_table(labels))
    for name, paths in lists(list_folder(lfw).paths).items():
        write_text(output / name, "".join(f"{path}\n" for path in paths))
        print(f"{output / name}: {len(paths):,} images")
