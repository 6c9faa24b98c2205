"""Prints the tables of docs/results/calibration.md:

    python benchmarks/calibration TABLE LISTS MODEL...

LISTS holds audit_test.txt, audit_cohort.txt and attributes_26.csv. A MODEL is NAME=FILE, with a
file from `lface embed`. FILE+OTHER takes the features from OTHER, and FILE+ uses none.

    peers      every method and peer, in 1:1 and in 1:N
    intervals  raw against auto, with intervals
    sizes      auto on smaller cohorts
    foreign    auto and isolation on another cohort: NAME=FILE,COHORT
    cost       seconds to fit 1,500 and 15,000 images made from the model's, and a template's time
"""

import sys
import time
from pathlib import Path

from judging import FMR, Sample, search, verify
from peers import adaptive_s_norm, faircal, labelled_offsets

import lface_tf as lf
from lface_tf.calibration.methods import METHODS, WITH_FEATURES
from lface_tf.calibration.templates import Templates

SIZES, DRAWS = (100, 200, 400, 1000), 3


def row(*cells) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def templates(calibration: lf.Calibration, test: Sample) -> Templates:
    return calibration.templates(test.embeddings, test.features)


def chosen(calibration: lf.Calibration) -> str:
    return calibration.summary()["method"].get("chosen", calibration.name)


def methods(sample: Sample) -> list[str]:
    return [name for name in METHODS if name not in WITH_FEATURES or sample.features is not None]


def scorings(cohort: Sample, test: Sample):
    for method in methods(cohort):
        fitted = cohort.fit(method)
        yield method + f": {chosen(fitted)}" * (method == "auto"), templates(fitted, test)
    known, faces = cohort.embeddings, test.embeddings
    yield "Adaptive s-norm", adaptive_s_norm(known, faces)
    for clusters in (100, 10):
        yield f"FairCal, {clusters} clusters", faircal(known, cohort.people, faces, clusters)
    offsets = labelled_offsets(known, cohort.people, cohort.groups)
    yield "With labels", Templates(faces, sum(offsets[g] * test.groups[g] for g in offsets))


def peers(name: str, cohort: Sample, test: Sample) -> None:
    for method, scored in scorings(cohort, test):
        pair, many = verify(test, scored), search(test, scored)
        rates, worst = many["fpirs"], max(many["fpirs"], key=many["fpirs"].get)
        row(
            name, method, f"{pair['worst']:.2f} {pair['group']}", f"{pair['safe']:.2%}",
            f"{pair['fnmr']:.2%}", f"{pair['gini']:.3f}", f"{pair['spread']:.2%}",
            f"{many['fnir']:.2%}", f"{rates[worst]:.3f} {worst}",
            ", ".join(f"{rates[group]:.3f}" for group in ("White", "Black", "Asian")),
        )  # fmt: skip


def intervals(name: str, cohort: Sample, test: Sample) -> None:
    for fitted in (None, cohort.fit("auto")):
        result = lf.audit(
            test.embeddings, test.people, test.groups, calibration=fitted, features=test.features
        )
        safe, stored = result.safe, result.to_dict().get("stored_threshold")
        worst, fnmr = (result.interval("safe", key) for key in ("worst_over_target", "fnmr"))
        row(
            name, fitted.reason if fitted else "Raw",
            f"{safe.worst_over_target:.2f} ({worst[0]:.1f} to {worst[1]:.1f})",
            f"{safe.fnmr:.2%} ({fnmr[0]:.2%} to {fnmr[1]:.2%})",
            ", ".join(f"{safe.groups[group].fnmr:.1%}" for group in ("White", "Black", "Asian")),
            f"{stored['fmr']:.3%}" if stored else "",
        )  # fmt: skip


def sizes(name: str, cohort: Sample, test: Sample) -> None:
    for size in SIZES:
        # A hundred people's pairs set no threshold for 1e-3, and these figures need none.
        fits = [cohort.of_people(size, seed).fit("auto", 10 * FMR) for seed in range(DRAWS)]
        found = [verify(test, templates(fitted, test), people=False) for fitted in fits]
        row(
            name, size, ", ".join(map(chosen, fits)), ", ".join(f"{f['worst']:.1f}" for f in found),
            ", ".join(f"{f['safe']:.2%}" for f in found),
        )  # fmt: skip


def foreign(name: str, cohort: Sample, test: Sample) -> None:
    for method in ("auto", "isolation"):
        fitted = cohort.fit(method)
        scored = templates(fitted, test)
        pairs = lf.audit(
            test.embeddings, test.people, calibration=fitted, features=test.features, bootstrap=0
        ).to_dict()
        found = verify(test, scored, people=False)
        row(
            name, fitted.reason or method, f"{found['worst']:.2f}", f"{found['safe']:.2%}",
            f"{pairs['stored_threshold']['fmr']:.3%}",
        )  # fmt: skip


def cost(name: str, cohort: Sample, test: Sample) -> None:
    """The larger cohort repeats the images as new people, with a little noise."""
    large = cohort.repeated(15_000)
    for method in ("auto", "isolation"):
        seconds = [timed(faces.fit, method) for faces in (large.repeated(1500), large)]
        each = timed(templates, cohort.fit(method), test) / len(test.people)
        row(name, method, *(f"{s:.1f} s" for s in seconds), f"{1000 * each:.3f} ms")


def timed(work, *arguments) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


TABLES = {
    peers: "Method|Worst group over target|Safe FNMR|FNMR|Gini of people's FMRs|Spread of people"
    "|FNIR|Worst FPIR|FPIR: White, Black, Asian",
    intervals: "Choice|Worst group over target|Safe FNMR|Of White, Black, Asian|FMR as stored",
    sizes: "People|Choices|Worst group over target|Safe FNMR",
    foreign: "Method|Worst group over target|Safe FNMR|FMR as stored",
    cost: "Method|Fit 1,500|Fit 15,000|A template",
}


def main(argv: list[str]) -> None:
    named = {table.__name__: table for table in TABLES}
    if len(argv) < 3 or argv[0] not in named:
        sys.exit(__doc__)
    table, lists = named[argv[0]], Path(argv[1])
    columns = ["Model", *TABLES[table].split("|")]
    row(*columns)
    row(*["---"] * len(columns))
    for model in argv[2:]:
        name, _, files = model.partition("=")
        files, _, other = files.partition(",")
        cohort, test = (
            Sample.read(files, lists / f"audit_{part}.txt", lists / "attributes_26.csv")
            for part in ("cohort", "test")
        )
        table(name, Sample.read(other) if other else cohort, test)


if __name__ == "__main__":
    main(sys.argv[1:])
