"""The one result of an audit, and the folder that it is saved as."""

import dataclasses
import functools
import json
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from lface_tf.audit import report
from lface_tf.audit.benchmarks import BenchmarkRow, benchmarks_csv
from lface_tf.audit.dataset import Roster
from lface_tf.audit.figures import Key, as_json, estimates_in, put
from lface_tf.audit.groups import Lookalikes
from lface_tf.audit.people import SearchAudit
from lface_tf.audit.performance import Performance
from lface_tf.audit.provenance import Provenance
from lface_tf.audit.settings import Criteria
from lface_tf.audit.stored import BENCHMARKS, METRICS, REPLICATES, REPORT, StoredAudit
from lface_tf.audit.verdict import Requirement, Verdict
from lface_tf.errors import LfaceError
from lface_tf.formats.tables import csv_text
from lface_tf.metrics.bootstrap import Bootstrap
from lface_tf.storage import replacing_files, stamp, write_arrays, write_text


class GroupAtThreshold(NamedTuple):
    group: str
    fmr: float
    fnmr: float


class OperatingPoint(NamedTuple):
    """What one threshold would do.

    Attributes:
        roles: any of "given", "stored", "target", "safe" and "lookalikes".
        for_fmr: the overall FMR that it is the threshold for, if that is a round one.
        worst_fmr, worst_fnmr: the group with the highest, among those with enough data.
    """

    threshold: float
    fmr: float
    fnmr: float
    roles: list[str]
    for_fmr: float | None
    worst_fmr: GroupAtThreshold | None
    worst_fnmr: GroupAtThreshold | None
    groups: dict[str, GroupAtThreshold]


class Duplicates(NamedTuple):
    """Photos that are there twice, and people who are there under two names.

    Attributes:
        copies: how many photos copy another, or nearly do. Of each set, one is not counted.
        copies_of_others: how many of those copy only a photo of another person.
        same_people: the sets of names that are one person, by their faces.
    """

    copies: int
    copies_of_others: int
    copy_paths: list[str]
    same_people: list[list[str]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation(Performance):
    """What `lf.audit` and `lf.evaluate` return. A notebook shows it as its page.

    Its attributes have the names of the keys of metrics.json, and every FMR and FNMR among them
    is at `threshold`, apart from those of `thresholds`, `safe`, `uncalibrated` and
    `lookalikes.fnmr`. A figure is a float with `low` and `high`. It is NaN where the file has null.

    >>> faces = np.random.default_rng(0).normal(size=(120, 8))
    >>> result = lf.audit(faces, np.arange(120) // 4, np.arange(120) // 60, fmr=0.1, bootstrap=20)
    >>> result.eer.low < result.eer < result.eer.high, result.to_dict()["genuine"]
    (True, 180)
    >>> sorted(row["group"] for row in result.by_group)
    ['group', 'not group']
    >>> result.save("runs/audit").name
    'report.html'

    Attributes:
        method: `compare` takes evaluations of one method as its seeds.
        model: the model's fingerprint.
        doubts: why these photos cannot show that the model meets any limit.
        threshold_role: where the threshold came from: "given", "stored" or "target".
        fmr_supported: whether there are enough impostor pairs to set a threshold for the target.
        by_group: a row for each labelled group, each "not X", the look-alikes and each found
            group, with the highest FMR first. `pandas.DataFrame` takes it.
        worst_group: for "fmr" and "fnmr", the row with the highest, among those with enough data.
        thresholds: what other thresholds would do, from the most lenient to the strictest.
        calibration: its summary, and the test people who are in its cohort.
        uncalibrated: the plain cosines' figures at the same overall FMR. Its `change` says which
            way the calibration moved each.
        people_in_training: the test people who have the name of a training person.
        benchmarks: the rows of benchmarks.csv, if any benchmarks were asked for.
    """

    name: str
    method: str | None
    model: str | None = None
    verdict: Verdict | None = None
    doubts: list[str]
    threshold_role: str
    target_fmr: float
    fmr_supported: bool
    tar_unsupported: list[str]
    scores_all_equal: bool
    by_group: list[dict[str, Any]]
    worst_group: dict[str, str | None]
    requirement: Requirement | None = None
    thresholds: list[OperatingPoint]
    stored_threshold: OperatingPoint | None = None
    given_threshold: OperatingPoint | None = None
    lookalikes: Lookalikes
    identification: SearchAudit | None = None
    calibration: SimpleNamespace | None = None
    uncalibrated: SimpleNamespace | None = None
    duplicates: Duplicates | None = None
    people_in_training: list[str] | None = None
    benchmarks: list[BenchmarkRow] | None = None

    # Which photos and pairs were scored. The counts of photos are None for scores without paths.
    resampled: str
    pairs_digest: str
    images: int | None = None
    images_left_out: dict[str, str] | None = None
    statuses_left_out: dict[str, str] | None = None
    no_face: int | None = None
    low_quality: int | None = None
    too_large: int | None = None
    several_faces: int | None = None
    images_without_attributes: int | None = None
    missing_values: dict[str, int] | None = None
    pairs_left_out: int | None = None
    distances: bool | None = None
    unscored_lines: list[int] | None = None

    groups_digest: str
    bootstrap: Bootstrap
    provenance: Provenance

    # These are not in metrics.json. The page and the other files need them.
    has_enough_data: bool = dataclasses.field(repr=False)
    settings: Criteria = dataclasses.field(repr=False)
    arguments: list[str] | None = dataclasses.field(repr=False)
    favoritism_file: Path | None = dataclasses.field(repr=False)
    sheets: list[bytes] = dataclasses.field(repr=False, default_factory=list)
    people_csv: str = dataclasses.field(repr=False)
    roster: Roster = dataclasses.field(repr=False)
    group_replicates: dict[Key, np.ndarray] = dataclasses.field(repr=False)
    photo_errors: dict[str, np.ndarray] = dataclasses.field(repr=False)

    @property
    def cautions(self) -> list[str]:
        """What a reader must know before trusting the figures. Unlike the page, it names people."""
        return [*report.warnings(self, show_names=True), *report.notes(self, show_names=True)]

    def interval(self, *key: str) -> tuple[float, float]:
        """The 95% interval of a figure such as `("groups", "Asian", "fmr")`, or two NaNs."""
        if (estimate := dict(estimates_in(self)).get(key)) is not None:
            return estimate.low, estimate.high
        found: Any = self.to_dict()
        for part in key:
            found = found.get(part, {}) if isinstance(found, dict) else {}
        if isinstance(found, dict | list):
            raise LfaceError(f"There is no figure {'.'.join(key)!r}.")
        return math.nan, math.nan

    def to_dict(self) -> dict[str, Any]:
        """What metrics.json holds."""
        intervals: dict[str, Any] = {}
        reasons = {}
        for key, estimate in estimates_in(self):
            if estimate.interval:
                bounds = None if math.isnan(estimate.low) else as_json(estimate.interval)
                put(intervals, key, bounds)
            if not estimate.known:
                reasons[".".join(key)] = estimate.reason
        if self.people is None:
            reasons |= dict.fromkeys(("people", "per_person"), "the scores have no paths")
        elif not self.per_person:
            reasons["per_person"] = self.eer.reason
        first = {"name": self.name} | ({"verdict": self.verdict} if self.verdict else {})
        content = first | as_json(self) | {"intervals": intervals, "reasons": reasons}
        return dict(json.loads(stamp("evaluation", content)))

    @functools.cached_property
    def record(self) -> StoredAudit:
        """What `lf.compare` would read of it if it were saved."""
        return StoredAudit(self.to_dict(), self._replicates(), self.roster, self.photo_errors)

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface evaluate` writes, and returns the report's path."""
        replicates = self._replicates()
        arrays: dict[str, Any] = {"keys": [*map(json.dumps, replicates)]}
        arrays |= {"values": [*replicates.values()], **vars(self.roster)}
        arrays |= {f"photos_{name}": values for name, values in self.photo_errors.items()}
        with replacing_files(Path(folder), "evaluation") as draft:
            write_text(draft / "people.csv", self.people_csv)
            if self.lookalikes.photos and (self.settings.show_names or self.sheets):
                groups = enumerate(self.lookalikes.groups, 1)
                rows = [(path, number) for number, group in groups for path in group.paths]
                write_text(draft / "found_groups.csv", csv_text([("path", "group"), *rows]))
            if self.benchmarks:
                write_text(draft / BENCHMARKS, benchmarks_csv(self.benchmarks))
            write_arrays(draft / REPLICATES, arrays)
            write_text(draft / REPORT, self._repr_html_())
            write_text(draft / METRICS, stamp("evaluation", self.to_dict()))
        return Path(folder, REPORT)

    def summary(self) -> str:
        """What `lface evaluate` prints, without the cautions."""
        return report.terminal_text(self)[0]

    def __repr__(self) -> str:
        return "\n".join(report.terminal_text(self)).rstrip()

    def _repr_html_(self) -> str:
        return report.render_report(self)

    def _replicates(self) -> dict[Key, np.ndarray]:
        return self.group_replicates | {
            key: estimate.replicates
            for key, estimate in estimates_in(self)
            if len(estimate.replicates) == self.bootstrap.replicates and key[0] != "uncalibrated"
        }
