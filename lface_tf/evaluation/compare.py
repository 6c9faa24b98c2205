"""Several evaluations of the same pairs, side by side, with paired differences."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.evaluation.results import RATIOS, finite, get
from lface_tf.evaluation.stored import Evaluation, read_evaluation
from lface_tf.metrics.audit import Key
from lface_tf.metrics.difference import Runs, paired_difference
from lface_tf.metrics.resampling import LEVEL, interval

NO_DIFFERENCE = "no detectable difference"
_HIGHER_IS_BETTER = frozenset({"auc", "accuracy", "fdr"})
_MUST_MATCH = {
    ("pairs_digest",): "were made on different pairs",
    ("groups_digest",): "were made with different groups",
    ("target_fmr",): "were made with different --fmr",
    ("bootstrap", "seed"): "were made with different --seed, so their replicates are not paired",
}


def gather_entries(arguments: Sequence[str]) -> dict[str, list[Evaluation]]:
    """Folders, or `NAME=FOLDER,FOLDER`. Folders of one method are that entry's seeds."""
    entries: dict[str, list[Evaluation]] = {}
    for argument in arguments:
        name, equals, folders = argument.partition("=")
        if equals and not Path(argument).exists():
            seeds = [read_evaluation(Path(folder)) for folder in folders.split(",")]
            entries.setdefault(name, []).extend(seeds)
        else:
            evaluation = read_evaluation(Path(argument))
            entries.setdefault(evaluation.result["method"] or argument, []).append(evaluation)
    everything = [evaluation for seeds in entries.values() for evaluation in seeds]
    if len(everything) < 2:
        raise LfaceError("Give two or more evaluation folders to compare.")
    for other in everything[1:]:
        for key, problem in _MUST_MATCH.items():
            if get(other.result, key) != get(everything[0].result, key):
                raise LfaceError(f"{everything[0].folder} and {other.folder} {problem}.")
    if len(entries) == 1:  # Nothing but one method: it is the runs themselves that are compared.
        return {f"{number}: {e.folder}": [e] for number, e in enumerate(everything, 1)}
    for name, seeds in entries.items():
        if len({seed.result.get("model") or seed.folder.resolve() for seed in seeds}) < len(seeds):
            raise LfaceError(f"{name} has the same model twice, which would count as two seeds.")
    return entries


def compare(entries: dict[str, list[Evaluation]]) -> dict[str, Any]:
    """The content of comparison.json. The first entry is the baseline."""
    everything = [evaluation for seeds in entries.values() for evaluation in seeds]
    first = everything[0]
    count = min(evaluation.result["bootstrap"]["replicates"] for evaluation in everything)
    keys = [key for key in first.replicates if _compared(key, first.result)]
    keys.sort(key=lambda key: key != ("eer",))
    runs = {
        name: {_name(key): _runs(seeds, key, count) for key in keys}
        for name, seeds in entries.items()
    }
    baseline = next(iter(entries))
    tests = len(keys) * (len(entries) - 1)
    return {
        "baseline": baseline,
        "target_fmr": first.result["target_fmr"],
        "replicates": count,
        "tests": tests,
        "entries": {
            name: {
                "folders": [str(seed.folder) for seed in seeds],
                "metrics": {metric: _summary(values) for metric, values in runs[name].items()},
            }
            for name, seeds in entries.items()
        },
        "differences": {
            name: {
                metric: _difference(metric, runs[baseline][metric], values, tests)
                for metric, values in runs[name].items()
            }
            for name in list(entries)[1:]
        },
    }


def _compared(key: Key, result: dict[str, Any]) -> bool:
    if key[0] == "fairness":
        return bool(result["groups"])
    if key[0] == "tar_at_fmr":
        return key[1] not in result["tar_unsupported"] and float(key[1]) != result["target_fmr"]
    return key[0] in ("eer", "auc", "accuracy", "fnmr")


def _name(key: Key) -> str:
    return f"tar@{key[1]}" if key[0] == "tar_at_fmr" else key[-1]


def _runs(seeds: list[Evaluation], key: Key, count: int) -> Runs:
    values = np.array([get(seed.result, key) for seed in seeds], float)
    return Runs(values, np.array([seed.replicates[key][:count] for seed in seeds]))


def _summary(runs: Runs) -> dict[str, Any]:
    return {
        "mean": finite(runs.values.mean()),
        "seed_std": finite(runs.values.std(ddof=1)) if len(runs.values) > 1 else None,
        "seeds": [finite(value) for value in runs.values],
        "interval": [finite(end) for end in interval(runs.replicates.mean(axis=0))],
    }


def _difference(metric: str, baseline: Runs, other: Runs, tests: int) -> dict[str, Any]:
    """`robust` is whether it holds with Bonferroni's allowance for every test in the table."""
    relative = metric in RATIOS
    found = paired_difference(baseline, other, relative=relative)
    if math.isnan(found.p):
        verdict = "cannot tell"
    elif found.p >= 1 - LEVEL:
        verdict = NO_DIFFERENCE
    else:
        higher_is_better = metric in _HIGHER_IS_BETTER or metric.startswith("tar@")
        verdict = "better" if (found.estimate > relative) == higher_is_better else "worse"
    return {
        "kind": "ratio" if relative else "difference",
        "estimate": finite(found.estimate),
        "interval": [finite(found.low), finite(found.high)],
        "p": finite(found.p),
        "verdict": verdict,
        "robust": found.p < (1 - LEVEL) / tests,
    }
