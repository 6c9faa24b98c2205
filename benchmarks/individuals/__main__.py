"""Asks whether any method serves individuals more equally, and prints a table for each question.

Run the same command again to resume.
"""

import dataclasses
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from methods import CONTROLLED, FAMILIES, HEADS

from lface_tf.cli import help_text
from lface_tf.errors import LfaceError
from lface_tf.flags import parse
from lface_tf.metrics.intervals import Runs, paired_difference
from lface_tf.options import Options, option
from lface_tf.runtime import start_tensorflow

if TYPE_CHECKING:
    from experiment import Experiment

Figures = dict[str, Runs]
PAIRED = {
    "worst_tenth": "Worst tenth", "spread": "Spread", "eer": "EER",
    "new_worst_tenth": "New: worst tenth", "new_spread": "New: spread", "new_eer": "New: EER",
}  # fmt: skip
STRANGERS = {
    "pairs": "Two photos", "enrolled": "Enrolled", "new": "New people",
    "pairs_others": "Others: two photos", "enrolled_others": "Others: enrolled",
    "new_others": "Others: new people",
}  # fmt: skip
PLAIN = {
    "deprived": "Deprived people's error", "others": "Others' error",
    "agreement": "Agreement × 100", "saturated": "Saturated",
    "passed": "Strangers passed, % of the target",
}  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """Choose each family's settings on some people, and compare it with ArcFace on others."""

    setting: str = option("", "Which network.", choices=tuple(FAMILIES), required=True)
    celeba: str = option("", "64 px CelebA faces, as <person>/<photo>.", required=True)
    y1: str = option("", "InsightFace's y1 as an ONNX file, for --setting=y1.")
    heads: bool = option(False, "Compare the heads that are built on CosFace instead.")
    people: int = option(400, "Known people, and as many new ones, in each set.", at_least=10)
    seeds: int = option(3, "Seeds to report on.", at_least=1)
    choice_seeds: int = option(3, "Seeds to choose on.", at_least=1)
    output: str = option("runs/individuals", "The folder for the runs.")


def table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    header = ["Method", *columns]
    print()
    for row in (header, ["---"] * len(header)):
        print(f"| {' | '.join(row)} |")
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def mean(runs: Runs) -> str:
    return f"{100 * runs.values.mean():.1f}"


def change(baseline: Runs, other: Runs) -> str:
    ratio = paired_difference(baseline, other, relative=True)
    return "{:+.0f}% ({:+.0f} to {:+.0f})".format(*(100 * (x - 1) for x in ratio[:3]))


def compare(methods: dict[str, Figures], columns: dict[str, str], baseline: Figures) -> None:
    def cell(figures: Figures, name: str) -> str:
        changed = "" if figures is baseline else f", {change(baseline[name], figures[name])}"
        return mean(figures[name]) + changed

    rows = ([title, *(cell(found, name) for name in columns)] for title, found in methods.items())
    table(columns.values(), rows)


def choose(experiment: "Experiment") -> dict[str, str]:
    """The best of each family, and the controls."""
    families = FAMILIES[experiment.setting]
    tried = {text: experiment.figures(text) for texts in families.values() for text in texts}
    columns = list(PAIRED)[:3]
    rows = ([text, *(mean(found[name]) for name in columns)] for text, found in tried.items())
    table(map(PAIRED.__getitem__, columns), rows)
    chosen = {}
    for title, texts in families.items():
        chosen[title] = min(texts, key=lambda text: tried[text]["worst_tenth"].values.mean())
        if title in CONTROLLED:
            chosen[f"{title}: its control"] = f"{chosen[title]},control=1"
    return chosen


def main(argv: list[str]) -> None:
    if "--help" in argv:
        print(help_text("python benchmarks/individuals [flags]", Settings))
        return
    given = parse(Settings, argv)[0]
    if given.setting == "y1" and not given.y1:
        raise LfaceError("--setting=y1 needs --y1.")
    start_tensorflow()
    from experiment import Experiment

    shared = Path(given.celeba), Path(given.y1), given.people, Path(given.output, str(given.people))
    first = Experiment(given.setting, "choose", given.choice_seeds, *shared)
    second = Experiment(given.setting, "report", given.seeds, *shared)
    if given.heads:
        methods = {title: second.figures(text) for title, text in HEADS.items()}
        compare(methods, {"new_eer": "New: EER"}, methods["CosFace"])
        return
    chosen = choose(first)
    table(["Chosen"], chosen.items())
    methods = {title: second.figures(text) for title, text in chosen.items()}
    for columns in (PAIRED, STRANGERS):
        compare(methods, columns, methods["ArcFace"])
    rows = ([title, *(mean(found[name]) for name in PLAIN)] for title, found in methods.items())
    table(PLAIN.values(), rows)
    for title in CONTROLLED:
        control = methods[f"{title}: its control"]
        compare({"Its control": control, title: methods[title]}, PAIRED, control)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (LfaceError, OSError) as error:
        sys.exit(f"Error: {error}")
