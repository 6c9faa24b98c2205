"""Reads the evaluation folders of any release, and sorts them into the entries of a comparison."""

import dataclasses
import functools
import itertools
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.audit.dataset import REFUSED, Roster, first_other_group
from lface_tf.audit.figures import Key
from lface_tf.audit.provenance import portable_path
from lface_tf.errors import LfaceError
from lface_tf.formats.images import Failure
from lface_tf.metrics.bootstrap import Bootstrap, Estimate
from lface_tf.migrations import upgrade_evaluation
from lface_tf.storage import open_arrays, read_stamped, recover_interrupted_write

METRICS, REPORT, REPLICATES = "metrics.json", "report.html", "replicates.npz"
BENCHMARKS = "benchmarks.csv"
_REQUIRED = (
    "name", "method", "target_fmr", "threshold", "pairs_digest", "people", "genuine", "impostor",
    "groups", "tar_unsupported", "bootstrap",
)  # fmt: skip
# A trained model's method: its head, and a hash of its recipe and data.
RECIPE = re.compile(r".+-[0-9a-f]{6}(\+calibration)?")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class StoredAudit:
    """An evaluation as it is stored.

    Attributes:
        content: what metrics.json holds. Earlier releases stored fewer keys.
        replicates: those of each figure that has some.
        roster: None in evaluations of the release that had none.
        photos: what `lookalikes.photo_errors` gave. It is empty before format 2.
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
        reasons = self.left_out.items()
        return frozenset(path for path, why in reasons if Failure.of_stored_reason(why).missed_face)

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


@dataclasses.dataclass(frozen=True)
class Entry:
    """The evaluations of one method. `shown_as` is its name without any absolute path."""

    name: str
    shown_as: str
    seeds: list[StoredAudit]


def gather_entries(given: Sequence[tuple[str, StoredAudit]]) -> list[Entry]:
    """Each evaluation comes with its entry's name, or "" to join the others of its method."""
    pools: dict[tuple[str, object], list[StoredAudit]] = {}
    for name, record in given:
        pool = pools.setdefault((name, None if name else _method(record)), [])
        if any(_place(record) == _place(other) for other in pool):
            _log.warning("%s is given twice, and counts once.", record.label)
        else:
            pool.append(record)
    everything = [record for pool in pools.values() for record in pool]
    if len(given) < 2:
        raise LfaceError("Give two or more evaluation folders to compare.")
    for first, second in itertools.combinations(everything, 2):
        if problem := _difference(first, second):
            raise LfaceError(f"{first.label} and {second.label} {problem}.")
    entries: list[tuple[str, list[StoredAudit]]] = []
    for (name, _), pool in pools.items():
        seeds = _without_copies(pool) if len(pools) > 1 else pool
        repeats = len({_model(seed) for seed in seeds}) < len(seeds)
        if name and repeats and len(pools) > 1:
            raise LfaceError(f"{name} has the same model twice, which would count as two seeds.")
        # With nothing but one method, it is the runs themselves that are compared.
        if repeats or len(pools) == 1:
            entries += [("", [seed]) for seed in seeds]
        else:
            entries.append((name, seeds))
    names = _names(entries, lambda seed: seed.label)
    shown = _names(entries, _shown_label)
    return [*map(Entry, names, shown, (seeds for _, seeds in entries))]


def _shown_label(record: StoredAudit) -> str:
    """A folder outside the working one goes by its name alone."""
    path = portable_path(record.folder) if record.folder else record.name
    return path.rpartition("/")[2] if path.startswith(("../", "~/")) else path


def _place(record: StoredAudit) -> object:
    return record.folder.resolve() if record.folder else id(record)


def _method(record: StoredAudit) -> tuple[object, ...]:
    return record.content["method"] or _place(record), record.calibration


def _model(record: StoredAudit) -> object:
    return record.content.get("model") or (record.roster.source if record.roster else id(record))


def _without_copies(pool: list[StoredAudit]) -> list[StoredAudit]:
    kept: dict[str, StoredAudit] = {}
    for record in pool:
        figures = repr([record.value((key,)) for key in ("threshold", "eer", "auc", "fnmr")])
        if (first := kept.setdefault(figures, record)) is not record:
            _log.warning("%s repeats %s, and counts once.", record.label, first.label)
    return list(kept.values())


def _names(
    entries: list[tuple[str, list[StoredAudit]]], label: Callable[[StoredAudit], str]
) -> list[str]:
    """By the name that was given, else the model's folder, else the evaluation's `label`."""

    def joined(names: list[str]) -> str:
        return f"{names[0]} and {len(names) - 1} more" if len(set(names)) > 1 else names[0]

    choices = []
    for name, seeds in entries:
        by_folder, own = joined([*map(label, seeds)]), joined([seed.name for seed in seeds])
        first = seeds[0].content
        telling = (first["method"] or first.get("model")) and not RECIPE.fullmatch(own)
        choices.append((name, name or (own if telling else by_folder), by_folder))
    times = Counter(best for _, best, _ in choices)
    names = [best if given or times[best] == 1 else last for given, best, last in choices]
    return [
        name if names.count(name) == 1 else f"{number}: {name}"
        for number, name in enumerate(names, 1)
    ]


def _difference(first: StoredAudit, second: StoredAudit) -> str:
    if (seed := first.bootstrap.seed) != second.bootstrap.seed:
        return f"were made with different `seed`: {seed} and {second.bootstrap.seed}"
    if first.roster and second.roster:
        pairs = first.roster.other_pairs(second.roster)
        groups = first.roster.other_groups(second.roster)
    else:
        pairs, groups = _older_pairs(first, second), _older_groups(first, second)
    if pairs:
        return f"were made on different pairs: {pairs}"
    return groups and f"were made with different groups: {groups}"


def _older_pairs(first: StoredAudit, second: StoredAudit) -> str:
    """An evaluation with no roster has only a digest of the pairs that were scored."""
    asked = {
        own.roster.digest if own.roster else own.content["pairs_digest"] for own in (first, second)
    }
    if first.content["pairs_digest"] == second.content["pairs_digest"] or len(asked) == 1:
        return ""
    for path in sorted(first.left_out.keys() ^ second.left_out.keys()):
        which, record = ("first", first) if path in first.left_out else ("second", second)
        return (
            f"only the {which} left out {path} ({record.left_out[path]}). "
            "Evaluate both with this version, which can count a missed face against its model"
        )
    for key, what in (
        ("people", "people"),
        ("genuine", "genuine pairs"),
        ("impostor", "impostor pairs"),
    ):
        ours, theirs = first.content[key], second.content[key]
        if ours != theirs:
            return f"they have {ours or 0:,} and {theirs or 0:,} {what}"
    return "the images' names differ. Evaluate both with this version to be told which"


def _older_groups(first: StoredAudit, second: StoredAudit) -> str:
    same_pairs = first.content["pairs_digest"] == second.content["pairs_digest"]
    keys = ("people", "genuine", "impostor") if same_pairs else ("images",)

    def sizes(record: StoredAudit) -> dict[str, object]:
        return {
            name: [own.get(key) for key in keys] for name, own in record.content["groups"].items()
        }

    return first_other_group(sizes(first), sizes(second))
