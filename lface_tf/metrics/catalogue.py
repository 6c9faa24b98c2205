"""Every figure's key, name, meaning, direction and format. Pages, tables and the docs read it."""
# One line a figure, so that it reads as a table.
# ruff: noqa: E501

import dataclasses
from typing import Literal

# A figure's place in metrics.json, such as ("groups", "Asian", "fmr").
Key = tuple[str, ...]
FMR_GRID = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
RATES = ("eer", "fmr", "fnmr")
# The figures under this key count each genuine pair that got no score as a rejection.
MISSED = "counting_missed"
_GROUP = "<name>"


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
    form: Literal["rate", "ratio", "plain"] = "rate"
    better: Literal["lower", "higher", ""] = "lower"
    compared_as: str = ""

    @property
    def key(self) -> Key:
        return tuple(self.path.split("."))

    def format(self, value: float | None) -> str:
        if value is None:
            return "n/a"
        if self.form == "ratio":
            return f"{value:,.0f}×" if value >= 100 else f"{value:.3g}×"
        return percent(value) if self.form == "rate" else f"{value:.4f}"


def _gap(name: str, title: str, meaning: str, form: Literal["rate", "ratio", "plain"]) -> Figure:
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
FIGURES = (
    Figure("eer", "EER", "Equal error rate: where FMR and FNMR meet, on the linearly interpolated ROC", compared_as="eer"),
    Figure("auc", "AUC", "The chance that a genuine pair outscores an impostor pair", "plain", "higher", "auc"),
    Figure("accuracy", "Accuracy", "The mean over a list's folds, each at the best threshold of the others", "rate", "higher", "accuracy"),
    Figure("threshold", "Threshold", "The lowest whose overall FMR is within the target; everyone shares it", "plain", ""),
    Figure("fmr", "FMR", "False match rate: the share of impostor pairs that are accepted"),
    Figure("fnmr", "FNMR", "False non-match rate: the share of genuine pairs that are refused", compared_as="fnmr"),
    *(
        Figure(f"tar_at_fmr.{fmr:.0e}", f"TAR at {round_percent(fmr)}", f"The share of genuine pairs accepted at an FMR of {round_percent(fmr)}", "rate", "higher", f"tar@{fmr:.0e}")
        for fmr in FMR_GRID
    ),
    Figure("safe.threshold", "Safe threshold", "The lowest at which the overall FMR and every group's are within the target", "plain", ""),
    Figure("safe.fnmr", "Safe FNMR", "The overall FNMR at the safe threshold: what fairness costs the users", compared_as="safe_fnmr"),
    Figure("safe.fmr", "Safe FMR", "The overall FMR at the safe threshold"),
    Figure("safe.worst_over_target", "Worst group over target", "The highest FMR at the shared threshold, over the target, among the groups that can set the safe one", "ratio", compared_as="worst_over_target"),
    *(
        Figure(f"groups.{_GROUP}.{rate}_ratio", f"{rate.upper()} over everyone's", f"A group's {rate.upper()} over the overall one", "ratio")
        for rate in RATES
    ),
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
    Figure("individuals.mean", "Mean person's error", "A person's error is the mean of their FMR and FNMR at the EER's threshold; this is its mean over people"),
    Figure("individuals.spread", "Spread of people", "The standard deviation of people's errors, with sampling noise taken out", compared_as="spread"),
    Figure("individuals.worst_tenth", "Worst tenth", "The mean error of the worst tenth of the people, chosen on half their photos and measured on the rest", compared_as="worst_tenth"),
    Figure("per_person.fmr.gini", "Gini of people's FMRs", "How unequal people's own FMRs are at the shared threshold, noise included", "plain", compared_as="person_fmr_gini"),
    Figure("identification.rank1", "Rank-1", "The share of enrolled people's probes whose best candidate is right", "rate", "higher", "rank1"),
    Figure("identification.threshold", "1:N threshold", "The lowest whose FPIR is within its target", "plain", ""),
    Figure("identification.fpir", "FPIR", "False positive identification rate: the share of strangers' probes that are taken for someone"),
    Figure("identification.fnir", "FNIR", "False negative identification rate: the share of enrolled people's probes whose candidate is wrong or not above the threshold", compared_as="fnir"),
)
# fmt: on
_BY_KEY = {figure.key: figure for figure in FIGURES}
COMPARED = {figure.compared_as: figure for figure in FIGURES if figure.compared_as}


def figure_at(key: Key) -> Figure:
    """The figure at a place in metrics.json. A group's is everyone's, unless it has its own."""
    key = key[key[0] in (MISSED, "uncalibrated") :]
    if len(key) > 2 and key[-3] in ("groups", "clusters"):
        return _BY_KEY.get(("groups", _GROUP, key[-1])) or _BY_KEY[*key[:-3], key[-1]]
    return _BY_KEY[key]
