"""The name and the meaning of each summary figure, such as the EER or the Gini index."""

import math
from typing import Literal, NamedTuple

from lface_tf.metrics.rates import TAR_FMRS
from lface_tf.text import UNKNOWN, percent, round_percent, times

# Each figure has one line, so that they read as a table.
# ruff: disable[E501]


class Summary(NamedTuple):
    """`path` is the figure's place in metrics.json, with dots."""

    path: str
    name: str
    meaning: str
    form: Literal["rate", "ratio", "plain"] = "rate"
    better: Literal["lower", "higher"] = "lower"

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(self.path.split("."))

    def format(self, value: float) -> str:
        if self.form == "plain":
            return f"{value:.4f}" if math.isfinite(value) else UNKNOWN
        return percent(value) if self.form == "rate" else times(value)


def _gaps_in(rate: str) -> dict[str, Summary]:
    name = rate.upper()
    return {
        f"{rate}_mean": Summary(f"fairness.{rate}_mean", f"Mean {name}", f"The mean of the labelled groups' {name}s"),
        f"{rate}_worst": Summary(f"fairness.{rate}_worst", f"Worst {name}", f"The highest of the labelled groups' {name}s, however small the group"),
        f"{rate}_gini": Summary(f"fairness.{rate}_gini", f"{name} Gini", f"How unequal the labelled groups' {name}s are: 0 if equal, 1 at most", "plain"),
        f"{rate}_max_min": Summary(f"fairness.{rate}_max_min", f"{name} max/min", f"The highest labelled group's {name} over the lowest", "ratio"),
        f"{rate}_max_geomean": Summary(f"fairness.{rate}_max_geomean", f"{name} max/geomean", f"The highest labelled group's {name} over their geometric mean", "ratio"),
    }  # fmt: skip


# By their names in comparison.json.
# fmt: off
SUMMARIES = {
    "eer": Summary("eer", "EER", "Equal error rate: where the FMR and the FNMR meet as the threshold moves"),
    "auc": Summary("auc", "AUC", "The chance that a genuine pair outscores an impostor pair", "plain", "higher"),
    "accuracy": Summary("accuracy", "Accuracy", "The mean over a list's folds, each at the best threshold of the others", "rate", "higher"),
    "fmr": Summary("fmr", "FMR", "The share of impostor pairs that are accepted"),
    "fnmr": Summary("fnmr", "FNMR", "The share of genuine pairs that are refused"),
    **{f"tar@{key}": Summary(f"tar_at_fmr.{key}", f"TAR at {round_percent(fmr)}", "The share of genuine pairs accepted at that FMR", "rate", "higher") for key, fmr in TAR_FMRS.items()},
    "safe_fnmr": Summary("safe.fnmr", "Safe FNMR", "Everyone's FNMR at the threshold that holds the labelled groups to the target FMR"),
    "worst_over_target": Summary("safe.worst_over_target", "Worst group over target", "The highest FMR over the target, among the labelled groups that are large enough to set a threshold on", "ratio"),
    "lookalike_fnmr": Summary("lookalikes.fnmr", "FNMR at the look-alike threshold", "Everyone's FNMR at the threshold that holds the look-alikes to the target FMR"),
    "eer_mean": Summary("fairness.eer_mean", "Mean EER", "The mean of the labelled groups' EERs"),
    "eer_worst": Summary("fairness.eer_worst", "Worst EER", "The highest of the labelled groups' EERs"),
    "std": Summary("fairness.std", "STD", "The standard deviation (n − 1) of the labelled groups' EERs", "plain"),
    "gini": Summary("fairness.gini", "Gini", "How unequal the labelled groups' EERs are: 0 if equal, 1 at most", "plain"),
    "ser": Summary("fairness.ser", "SER", "Skewed error ratio: the highest labelled group's EER over the lowest", "ratio"),
    **_gaps_in("fmr"),
    **_gaps_in("fnmr"),
    "fdr": Summary("fairness.fdr", "FDR", "Fairness discrepancy rate: 1 less the mean of the ranges of the groups' FMRs and FNMRs", "plain", "higher"),
    "ir": Summary("fairness.ir", "IR", "Inequity rate: the geometric mean of the FMR's and the FNMR's max/min", "ratio"),
    "garbe": Summary("fairness.garbe", "GARBE", "The mean of the FMR's and the FNMR's Gini", "plain"),
    "spread": Summary("individuals.spread", "Spread of people", "The standard deviation of people's own error rates, with sampling noise taken out"),
    "worst_tenth": Summary("individuals.worst_tenth", "Worst tenth", "The mean error rate of the worst tenth of the people, chosen on half their photos and measured on the rest"),
    "person_fmr_gini": Summary("per_person.fmr.gini", "Gini of people's FMRs", "How unequal people's own FMRs are, noise included", "plain"),
    "rank1": Summary("identification.rank1", "Rank-1", "The share of enrolled people's probes whose best candidate is right", "rate", "higher"),
    "fnir": Summary("identification.fnir", "FNIR", "The share of enrolled people's probes that are missed or misnamed"),
}
# fmt: on
# ruff: enable[E501]
