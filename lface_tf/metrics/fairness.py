"""Summaries of how far error rates differ between groups. What is undefined is NaN or infinite."""

import math
from typing import Literal

import numpy as np

_ALPHA = 0.5


def gini(values: np.ndarray) -> float:
    """n/(n − 1) · ΣΣ|x_i − x_j| / (2 n² mean x), which runs from 0 to 1."""
    count = len(values)
    if count < 2:
        return math.nan
    if np.ptp(values) == 0:
        return 0.0
    ranks = 2 * np.arange(1, count + 1) - count - 1
    return float(ranks @ np.sort(values) / ((count - 1) * values.sum()))


def ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else (math.inf if top > 0 else math.nan)


def _summary(rates: np.ndarray) -> dict[str, float]:
    rates = rates[~np.isnan(rates)]
    summary = dict.fromkeys(("mean", "worst", "std", "range", "max_min", "max_geomean"), math.nan)
    if len(rates):
        summary |= {"mean": float(rates.mean()), "worst": float(rates.max())}
    if len(rates) > 1:
        geomean = math.exp(np.log(rates).mean()) if rates.all() else 0.0
        summary |= {
            "std": float(rates.std(ddof=1)),
            "range": float(np.ptp(rates)),
            "max_min": ratio(rates.max(), rates.min()),
            "max_geomean": ratio(rates.max(), geomean),
        }
    return summary | {"gini": gini(rates)}


def fairness(eer: np.ndarray, fmr: np.ndarray, fnmr: np.ndarray) -> dict[str, float]:
    """Every summary of the groups' rates. A group whose rate is NaN stays out of that rate's."""
    equal, false_match, rejection = map(_summary, (eer, fmr, fnmr))
    result = {
        "std": equal["std"],
        "gini": equal["gini"],
        "ser": equal["max_min"],
        "eer_mean": equal["mean"],
        "eer_worst": equal["worst"],
    }
    for name, summary in (("fmr", false_match), ("fnmr", rejection)):
        for key in ("gini", "max_min", "max_geomean", "mean", "worst"):
            result[f"{name}_{key}"] = summary[key]
    return result | {
        "fdr": 1 - _ALPHA * false_match["range"] - (1 - _ALPHA) * rejection["range"],
        "ir": false_match["max_min"] ** _ALPHA * rejection["max_min"] ** (1 - _ALPHA),
        "garbe": _ALPHA * false_match["gini"] + (1 - _ALPHA) * rejection["gini"],
    }


def _rates_behind(summary: str) -> list[Literal["eer", "fmr", "fnmr"]]:
    """The groups' rates that one of `fairness`'s summaries is made of."""
    if summary in ("fdr", "ir", "garbe"):
        return ["fmr", "fnmr"]
    if summary.startswith("fmr_"):
        return ["fmr"]
    return ["fnmr"] if summary.startswith("fnmr_") else ["eer"]


def explain_undefined(
    summary: str, groups: list[str], eer: np.ndarray, fmr: np.ndarray, fnmr: np.ndarray
) -> str:
    """Why one of `fairness`'s summaries of these rates is undefined, supposing that it is."""
    reason = "a group's rate is zero, and cannot be divided by"
    for rate in _rates_behind(summary):
        values = {"eer": eer, "fmr": fmr, "fnmr": fnmr}[rate]
        if np.isfinite(values).sum() < 2:
            return f"fewer than two groups have an {rate.upper()}"
        if zeros := [name for name, value in zip(groups, values, strict=True) if value == 0]:
            reason = f"the {rate.upper()} of {', '.join(zeros)} is zero, and cannot be divided by"
    return reason
