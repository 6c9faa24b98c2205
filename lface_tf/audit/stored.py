"""What an evaluation folder holds: its figures by name, and how any release's folder is read."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lface_tf import migrations
from lface_tf.audit.dataset import REFUSED
from lface_tf.audit.provenance import Roster, first_other_group
from lface_tf.errors import LfaceError
from lface_tf.formats.images import LOW_QUALITY, NO_FACE
from lface_tf.metrics.intervals import Bootstrap, Estimate
from lface_tf.storage import open_arrays, read_stamped, recover_interrupted_write

METRICS, REPORT, REPLICATES = "metrics.json", "report.html", "replicates.npz"
BENCHMARKS = "benchmarks.csv"
_REQUIRED = (
    "name", "method", "target_fmr", "threshold", "pairs_digest", "people", "genuine", "impostor",
    "groups", "tar_unsupported", "bootstrap",
)  # fmt: skip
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
        stored = self.content["bootstrap"]
        return Bootstrap(
            stored["replicates"], stored["seed"], stored.get("drawn", self.content["people"])
        )

    @property
    def calibration(self) -> str:
        """Its method, which tells two calibrations of one model apart."""
        summary = self.content.get("calibration") or {}
        return summary.get("name") or json.dumps(summary.get("method"))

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
        statuses = {path: migrations.failure_status(why) for path, why in self.left_out.items()}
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

    def difference_from(self, other: "StoredAudit") -> str:
        """Why the two cannot be compared, as the end of a sentence about both, or ""."""
        if (seed := self.bootstrap.seed) != other.bootstrap.seed:
            return f"were made with different `seed`: {seed} and {other.bootstrap.seed}"
        if self.roster and other.roster:
            pairs = self.roster.other_pairs(other.roster)
            groups = self.roster.other_groups(other.roster)
        else:
            pairs = migrations.other_pairs_without_roster(self, other)
            groups = first_other_group(*migrations.group_sizes_without_roster(self, other))
        if pairs:
            return f"were made on different pairs: {pairs}"
        return groups and f"were made with different groups: {groups}"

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
        migrations.upgrade_evaluation(content, replicates)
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
            field.name: part
            for field, part in fields
            if field.repr and not (part is None and field.default is None)
        }
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    return value if isinstance(value, Mapping) else None
