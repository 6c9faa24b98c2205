"""What an evaluation folder holds: its figures by name, and how any release's folder is read."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from lface_tf.audit.dataset import REFUSED, Roster
from lface_tf.audit.performance import TAR_FMRS
from lface_tf.errors import LfaceError
from lface_tf.formats.images import LOW_QUALITY, NO_FACE
from lface_tf.metrics.intervals import Bootstrap, Estimate
from lface_tf.migrations import failure_status, upgrade_evaluation
from lface_tf.storage import open_arrays, read_stamped, recover_interrupted_write
from lface_tf.text import UNKNOWN, percent, round_percent, times

METRICS, REPORT, REPLICATES = "metrics.json", "report.html", "replicates.npz"
BENCHMARKS = "benchmarks.csv"
_REQUIRED = (
    "name", "method", "target_fmr", "threshold", "pairs_digest", "people", "genuine", "impostor",
    "groups", "tar_unsupported", "bootstrap",
)  # fmt: skip
# A trained model's method: its head, and a hash of its recipe and data.
RECIPE = re.compile(r".+-[0-9a-f]{6}(\+calibration)?")
# A figure's place in the file, such as ("groups", "Asian", "fmr").
Key = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class StoredAudit:
    """An evaluation as it is stored.

    Attributes:
        content: what metrics.json holds. Earlier releases stored fewer keys.
        replicates: those of each figure that has some.
        roster: None in evaluations of the release that had none.
        photos: what `groups.photo_errors` gave. It is empty before format 2.
    """

    content: dict[str, Any]
    replicates: dict[Key, np.ndarray]
    roster: Roster | None
    photos: dict[str, np.ndarray]
    folder: Path | None = None

    @property
    def name(self) -> str:
        return str(self.content["name"])

    @property
    def label(self) -> str:
        return str(self.folder or self.name)

    @property
    def bootstrap(self) -> Bootstrap:
        own = self.content["bootstrap"]
        return Bootstrap(own["replicates"], own["seed"], own.get("drawn", self.content["people"]))

    @property
    def calibration(self) -> str:
        """Its method, which tells two calibrations of one model apart."""
        own = self.content.get("calibration") or {}
        return own.get("name") or json.dumps(own.get("method"))

    @property
    def left_out(self) -> dict[str, str]:
        """The images that have no score, with the reasons."""
        return dict(self.content.get("images_left_out", {}))

    @functools.cached_property
    def missed_faces(self) -> frozenset[str]:
        """The images whose genuine pairs count as refused."""
        if statuses := self.content.get("statuses_left_out"):
            return frozenset(path for path, code in statuses.items() if code in REFUSED)
        # Release 0.2 stored only reasons, and did not count a photo that was too large.
        statuses = {path: failure_status(why) for path, why in self.left_out.items()}
        return frozenset(path for path, code in statuses.items() if code in (NO_FACE, LOW_QUALITY))

    @property
    def counts_missed_faces(self) -> bool:
        """Whether its FNMRs can count missed faces, which those of the first release cannot."""
        return not self.missed_faces or "unscored_genuine" in self.content

    @functools.cached_property
    def rows(self) -> dict[str, dict[str, Any]]:
        """Its list of groups, by name."""
        return {row["group"]: row for row in self.content["by_group"]}

    def value(self, key: Key) -> float:
        found = self._find(key)
        return math.nan if found is None else float(found)

    def estimate(self, key: Key) -> Estimate:
        """One figure, with its interval and any replicates. It is NaN if it was not stored."""
        low, high = self._find(("intervals", *key)) or (None, None)
        interval = (math.nan if low is None else low, math.inf if high is None else high)
        return Estimate(self.value(key), self.replicates.get(key, ()), interval=interval)

    def group_rate(self, name: str, rate: str) -> Estimate:
        row = self.rows.get(name)
        if row is None or row["kind"] == "label":
            return self.estimate(("groups", name, rate))
        if row[rate] is None:
            return Estimate(math.nan)
        replicates = self.replicates.get(("by_group", name, rate), ())
        return Estimate(row[rate], replicates, interval=(row[f"{rate}_low"], row[f"{rate}_high"]))

    def _find(self, key: Key) -> Any:
        found: Any = self.content
        for part in key:
            found = found.get(part) if isinstance(found, dict) else None
        return found


def read_evaluation(folder: Path) -> StoredAudit:
    recover_interrupted_write(folder)
    if not (folder / METRICS).is_file():
        raise LfaceError(f"{folder} is not an evaluation folder: it has no {METRICS}.")
    content, roster = read_stamped("evaluation", folder / METRICS), None
    with open_arrays(folder / REPLICATES) as arrays:
        keys = [tuple(json.loads(key)) for key in arrays["keys"]]
        replicates = dict(zip(keys, arrays["values"], strict=True))
        if "digest" in arrays.names:
            lists = (arrays[name] for name in ("images", "people", "pairs", "groups"))
            roster = Roster(str(arrays["digest"]), str(arrays["source"]), *lists)
        of_photos = [name for name in arrays.names if name.startswith("photos_")]
        photos = {name.removeprefix("photos_"): arrays[name] for name in of_photos}
    if missing := [key for key in _REQUIRED if key not in content]:
        raise LfaceError(f"{folder / METRICS} is damaged: it has no {missing[0]!r}.")
    stored = StoredAudit(content, replicates, roster, photos, folder)
    try:
        upgrade_evaluation(content, replicates)
        count = stored.bootstrap.replicates
        for key in replicates:
            stored.group_rate(*key[1:]) if key[0] == "by_group" else stored.estimate(key)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise LfaceError(f"{folder / METRICS} is damaged ({error}).") from None
    if ("eer",) not in replicates or len(replicates["eer",]) != count:
        raise LfaceError(f"{folder}: {REPLICATES} and {METRICS} are not of one evaluation.")
    return stored


# A result as JSON. What is undefined becomes None. A dataclass's field is left out if it is hidden
# from the `repr`, or if it is optional and not set.


def as_json(result: object) -> Any:
    if isinstance(result, float):
        return float(result) if math.isfinite(result) else None
    if (named := _named_parts(result)) is not None:
        return {name: as_json(part) for name, part in named.items()}
    return [*map(as_json, result)] if isinstance(result, list | tuple) else result


def estimates_in(result: object, key: Key = ()) -> Iterator[tuple[Key, Estimate]]:
    """Each estimate that is not in a list, with its place in `as_json`."""
    if isinstance(result, Estimate):
        yield key, result
    for name, part in (_named_parts(result) or {}).items():
        yield from estimates_in(part, (*key, name))


def put(tree: dict[str, Any], key: Key, value: object) -> None:
    for part in key[:-1]:
        tree = tree.setdefault(part, {})
    tree[key[-1]] = value


def _named_parts(value: Any) -> Mapping[str, Any] | None:
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            field.name: own
            for field, own in fields
            if field.repr and not (own is None and field.default is None)
        }
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    return value if isinstance(value, Mapping) else None


# The summary figures. Each has one line, so that they read as a table.
# ruff: disable[E501]


class Summary(NamedTuple):
    """`path` is the figure's place in metrics.json, with dots."""

    path: str
    name: str
    meaning: str
    form: Literal["rate", "ratio", "plain"] = "rate"
    better: Literal["lower", "higher"] = "lower"

    @property
    def key(self) -> Key:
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
