"""Measures `monitor` and nameless cohorts: python benchmarks/monitoring.py TABLE LISTS MODEL...

LISTS and MODEL are as for cohorts.py. Verdicts come from `lf.monitor`, and true rates are counted
here, with the names.

    quiet     20 draws of 1,000 of LFW's test people, on the cohort's default threshold
    power     the same people, on thresholds that are too loose
    shift     other traffic than the cohort's: NAME=COHORT,TRAFFIC, each FILE or FILE@LIST
    logs      a cohort with its names, with none, filed by day, and with a very frequent visitor
"""

import collections
import dataclasses
import logging
import sys
from pathlib import Path

import numpy as np
from cohorts import (
    FMR,
    WORK,
    Scored,
    calibrate,
    halves,
    heading,
    neighbourhoods,
    of_people,
    owners,
    read,
    row,
    some_people,
    stored,
)

import lface_tf as lf

PEOPLE = 1000
COLUMNS = "Model|Threshold|Verdicts|Look-alikes, estimated|With names|Unlike the cohort, at most"


def as_log(faces, days=0):
    """In no order, and with no folders or one for each day."""
    shuffled = faces.only(np.random.default_rng(0).permutation(faces.paths).tolist())
    paths = [f"day{n % days}/{n}.jpg" if days else f"{n}.jpg" for n in range(len(faces.paths))]
    return dataclasses.replace(shuffled, paths=paths)


def monitor(faces, calibration):
    calibration.save(path := Path(WORK.name, "monitored.npz"), overwrite=True)
    return lf.monitor(
        embeddings=stored(as_log(faces)), calibration=path, output=Path(WORK.name, "monitor")
    )


def with_names(faces, calibration):
    """The look-alikes' FMR, over the target."""
    scored = Scored(faces, calibration)
    rates = [scored.over(group, calibration.threshold) for group in neighbourhoods(faces)]
    return np.percentile(rates, 95)


def for_everyone(calibration):
    threshold = calibration.threshold_at(FMR) - calibration.headroom
    return dataclasses.replace(
        calibration, threshold=threshold, threshold_for="everyone", headroom=0.0
    )


def too_loose(calibration):
    """The cohort's look-alikes at several times the target, as if the traffic had drifted."""
    for times in (3, 6):
        threshold = calibration.threshold_at(times * FMR)
        yield f"for {times} times the target", dataclasses.replace(calibration, threshold=threshold)
    yield "for everyone", for_everyone(calibration)


def draws(name, kind, calibration, traffic, count):
    """The rate with names is that of all the traffic, which the draws are taken from."""
    results = [monitor(some_people(traffic, PEOPLE, seed), calibration) for seed in range(count)]
    verdicts = collections.Counter(result.verdict for result in results)
    rates = [result.lookalikes.fmr / FMR for result in results]
    row(
        name, kind, ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()),
        f"{min(rates):.1f} to {max(rates):.1f}", f"{with_names(traffic, calibration):.1f}",
        f"{max(result.unlike_cohort.share for result in results):.1%}",
    )  # fmt: skip


def quiet(lists, models):
    heading(COLUMNS)
    for name, files in models:
        cohort, test = halves(lists, files)
        draws(name, "default", calibrate(cohort), test, 20)


def power(lists, models):
    heading(COLUMNS)
    for name, files in models:
        cohort, test = halves(lists, files)
        for kind, calibration in too_loose(calibrate(cohort)):
            draws(name, kind, calibration, test, 5)


def shift(lists, models):
    heading("Case|For|Verdict|Problems|Look-alikes|Interval|Unlike the cohort")
    for name, files in models:
        parts = (part.partition("@") for part in files.split(","))
        cohort, traffic = (read(file, lists / listed if at else None) for file, at, listed in parts)
        fitted = calibrate(cohort)
        for calibration in (fitted, for_everyone(fitted)):
            # With no fingerprint, another model must be noticed from its embeddings.
            result = monitor(dataclasses.replace(traffic, model=""), calibration)
            row(
                name, calibration.threshold_for, result.verdict, ", ".join(result.problems),
                f"{result.lookalikes.fmr / FMR:.1f}",
                " to ".join(f"{end / FMR:.1f}" for end in result.lookalikes.interval),
                f"{result.unlike_cohort.share:.1%}",
            )  # fmt: skip


def logs(lists, models):
    """FILE must hold all of LFW. The visitor is its most photographed person."""
    heading("Model|Photos|Filed by|People|Threshold|FNMR|Verdict on it, with the named cohort")
    for name, files in models:
        everything, (cohort, test) = read(files), halves(lists, files)
        visitor = of_people(everything, [np.bincount(owners(everything)).argmax()]).paths
        test = some_people(test, PEOPLE, 0)
        for people, his in ((230, 150), (1160, 530)):
            faces = everything.only(sorted({*some_people(cohort, people, 0).paths, *visitor[:his]}))
            named = calibrate(faces)
            verdict = monitor(faces, calibrate(some_people(cohort, PEOPLE, 1))).verdict
            for filed, days in (("name", None), ("nothing", 0), ("day", 100)):
                fitted = named if days is None else calibrate(as_log(faces, days))
                row(
                    name, f"{len(faces.paths)}, {his} of one person", filed, len(fitted.people),
                    f"{fitted.threshold:.3f}", Scored(test, fitted).fnmr(fitted.threshold), verdict,
                )  # fmt: skip


TABLES = {own.__name__: own for own in (quiet, power, shift, logs)}

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in TABLES:
        sys.exit(__doc__)
    logging.getLogger("lface_tf").setLevel(logging.ERROR)
    TABLES[sys.argv[1]](Path(sys.argv[2]), [model.split("=", 1) for model in sys.argv[3:]])
