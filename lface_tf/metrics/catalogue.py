"""The name, meaning, direction and format of the figures that every audit has."""
# One line a figure, so that it reads as a table.
# ruff: noqa: E501

import dataclasses
import math
from typing import Literal

# A figure's place in metrics.json, such as ("groups", "Asian", "fmr").
Key = tuple[str, ...]
Rate = Literal["fmr", "fnmr"]
Form = Literal["rate", "ratio", "plain"]
RATES: tuple[Rate, ...] = ("fmr", "fnmr")
FMR_GRID = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
UNKNOWN = "unknown"


def percent(rate: float) -> str:
    value = 100 * rate
    if 0 < value < 1e-4:
        return f"{value:.8f}".rstrip("0") + "%"
    return f"{value:.2f}%" if 1 <= value < 100 else f"{value:.3g}%"


def round_percent(rate: float) -> str:
    """A rate that somebody chose, with no added zeros."""
    return f"{100 * rate:.8f}".rstrip("0").rstrip(".") + "%"


@dataclasses.dataclass(frozen=True)
class Figure:
    """
    Attributes:
        path: its place in metrics.json, with dots.
        compared_as: its name in comparison.json, if `compare` judges it.
    """

    path: str
    name: str
    meaning: str
    form: Form = "rate"
    better: Literal["lower", "higher", ""] = "lower"
    compared_as: str = ""

    @property
    def key(self) -> Key:
        return tuple(self.path.split("."))

    def format(self, value: float | None) -> str:
        if value is None or math.isnan(value):
            return UNKNOWN
        if math.isinf(value):
            return "unbounded"
        if self.form == "ratio":
            return f"{value:,.0f}×" if value >= 100 else f"{value:.3g}×"
        return percent(value) if self.form == "rate" else f"{value:.4f}"

    def format_interval(self, low: float, high: float) -> str:
        return "" if math.isnan(low) else f"{self.format(low)} to {self.format(high)}"


def _gap(name: str, title: str, meaning: str, form: Form) -> Figure:
    better: Literal["lower", "higher"] = "higher" if name == "fdr" else "lower"
    return Figure(f"fairness.{name}", title, meaning, form, better, name)


def _gaps_in(rate: str) -> list[Figure]:
    name = rate.upper()
    return [
        _gap(f"{rate}_mean", f"Mean {name}", f"The mean of the groups' {name}s", "rate"),
        _gap(f"{rate}_worst", f"Worst {name}", f"The highest of the groups' {name}s", "rate"),
        _gap(f"{rate}_gini", f"{name} Gini", f"How unequal the groups' {name}s are: 0 if equal, 1 at most", "plain"),
        _gap(f"{rate}_max_min", f"{name} max/min", f"The highest group {name} over the lowest, whatever their attributes", "ratio"),
        _gap(f"{rate}_max_geomean", f"{name} max/geomean", f"The highest group {name} over the groups' geometric mean", "ratio"),
    ]  # fmt: skip


# fmt: off
EER = Figure("eer", "EER", "Equal error rate: where FMR and FNMR meet, on the linearly interpolated ROC", compared_as="eer")
AUC = Figure("auc", "AUC", "The chance that a genuine pair outscores an impostor pair", "plain", "higher", "auc")
ACCURACY = Figure("accuracy", "Accuracy", "The mean over a list's folds, each at the best threshold of the others", "rate", "higher", "accuracy")
THRESHOLD = Figure("threshold", "Threshold", "The lowest whose overall FMR is within the target; everyone shares it", "plain", "")
FMR = Figure("fmr", "FMR", "False match rate: the share of impostor pairs that are accepted")
FNMR = Figure("fnmr", "FNMR", "False non-match rate: the share of genuine pairs that are refused", compared_as="fnmr")
TARS = [
    Figure(f"tar_at_fmr.{fmr:.0e}", f"TAR at {round_percent(fmr)}", f"The share of genuine pairs accepted at an FMR of {round_percent(fmr)}", "rate", "higher", f"tar@{fmr:.0e}")
    for fmr in FMR_GRID
]
SAFE_THRESHOLD = Figure("safe.threshold", "Safe threshold", "The lowest at which the overall FMR and every group's are within the target", "plain", "")
SAFE_FNMR = Figure("safe.fnmr", "Safe FNMR", "The overall FNMR at the safe threshold: what fairness costs the users", compared_as="safe_fnmr")
SAFE_FMR = Figure("safe.fmr", "Safe FMR", "The overall FMR at the safe threshold")
WORST_OVER_TARGET = Figure("safe.worst_over_target", "Worst group over target (FMR)", "The highest group FMR at the shared threshold, over the target, among the groups that can set the safe one", "ratio", compared_as="worst_over_target")
EER_RATIO, FMR_RATIO, FNMR_RATIO = (
    Figure(f"groups.<name>.{rate.path}_ratio", f"{rate.name} over everyone's", f"A group's {rate.name} over the overall one", "ratio")
    for rate in (EER, FMR, FNMR)
)
GAPS = (
    _gap("eer_mean", "Mean EER", "The mean of the groups' EERs", "rate"),
    _gap("eer_worst", "Worst EER", "The highest of the groups' EERs", "rate"),
    _gap("std", "STD", "The standard deviation (n − 1) of the groups' EERs", "plain"),
    _gap("gini", "Gini", "How unequal the groups' EERs are: 0 if equal, 1 at most", "plain"),
    _gap("ser", "SER", "Skewed error ratio: the highest group EER over the lowest", "ratio"),
    *_gaps_in("fmr"),
    *_gaps_in("fnmr"),
    _gap("fdr", "FDR", "Fairness discrepancy rate: 1 less the mean of the ranges of the groups' FMRs and FNMRs; 1 if equal", "plain"),
    _gap("ir", "IR", "Inequity rate: the geometric mean of the FMR's and the FNMR's max/min; 1 if equal", "ratio"),
    _gap("garbe", "GARBE", "Gini aggregation rate for biometric equitability: the mean of the FMR's and the FNMR's Gini; 0 if equal", "plain"),
)
FIGURES = (
    EER, AUC, ACCURACY, THRESHOLD, FMR, FNMR, *TARS, SAFE_THRESHOLD, SAFE_FNMR, SAFE_FMR,
    WORST_OVER_TARGET, EER_RATIO, FMR_RATIO, FNMR_RATIO, *GAPS,
)
# fmt: on
