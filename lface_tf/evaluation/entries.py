"""Sorts evaluations into the entries of a comparison, and refuses those that do not compare."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Sequence

from lface_tf.errors import LfaceError
from lface_tf.evaluation.figures import get
from lface_tf.evaluation.roster import first_other_group
from lface_tf.evaluation.stored import Record
from lface_tf.evaluation.subject import RECIPE
from lface_tf.formats.paths import loose_tail
from lface_tf.formats.status import Failure

Entries = dict[str, list[Record]]
_log = logging.getLogger(__name__)


def gather_entries(given: Sequence[tuple[str, Record]]) -> Entries:
    """Each evaluation comes with its entry's name, or "" to join the others of its method."""
    pools: dict[tuple[str, object], list[Record]] = {}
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
    entries: list[tuple[str, list[Record]]] = []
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
    return _named(entries)


def missed_faces(record: Record) -> set[str]:
    left_out = record.figures.get("images_left_out", {})
    failures = {path: Failure.of_stored_reason(reason) for path, reason in left_out.items()}
    return {loose_tail(path) for path, failure in failures.items() if failure.missed_face}


def _place(record: Record) -> object:
    return record.folder.resolve() if record.folder else id(record)


def _method(record: Record) -> tuple[object, ...]:
    calibration = record.figures.get("calibration") or {}
    kind = calibration.get("name") or json.dumps(calibration.get("method"))
    return record.figures["method"] or _place(record), kind


def _model(record: Record) -> object:
    return record.figures.get("model") or (record.roster.source if record.roster else id(record))


def _without_copies(pool: list[Record]) -> list[Record]:
    kept: dict[tuple[float, ...], Record] = {}
    for record in pool:
        same = tuple(record.figures[key] for key in ("threshold", "eer", "auc", "fnmr"))
        if (first := kept.setdefault(same, record)) is not record:
            _log.warning("%s repeats %s, and counts once.", record.label, first.label)
    return list(kept.values())


def _named(entries: list[tuple[str, list[Record]]]) -> Entries:
    """By the name that was given, else the model's folder, else the evaluation's."""

    def of(seeds: list[Record], names: list[str]) -> str:
        more = f" and {len(seeds) - 1} more" if len(set(names)) > 1 else ""
        return names[0] + more

    choices = []
    for name, seeds in entries:
        by_folder = of(seeds, [seed.label for seed in seeds])
        own = of(seeds, [seed.figures["name"] for seed in seeds])
        method = seeds[0].figures["method"]
        telling = (method or "model" in seeds[0].figures) and not RECIPE.fullmatch(own)
        choices.append((name, name or (own if telling else by_folder), by_folder))
    times = Counter(first for _, first, _ in choices)
    names = [first if given or times[first] == 1 else last for given, first, last in choices]
    return {
        name if names.count(name) == 1 else f"{number}: {name}": seeds
        for number, (name, (_, seeds)) in enumerate(zip(names, entries, strict=True), 1)
    }


def _difference(first: Record, second: Record) -> str:
    for flag, key in (("fmr", ("target_fmr",)), ("seed", ("bootstrap", "seed"))):
        ours, theirs = get(first.figures, key), get(second.figures, key)
        if ours != theirs:
            return f"were made with different --{flag}: {ours:g} and {theirs:g}"
    if first.roster and second.roster:
        pairs = first.roster.other_pairs(second.roster)
        groups = first.roster.other_groups(second.roster)
    else:
        pairs, groups = _older_pairs(first, second), _older_groups(first, second)
    if pairs:
        return f"were made on different pairs: {pairs}"
    return groups and f"were made with different groups: {groups}"


def _older_pairs(*records: Record) -> str:
    """An evaluation with no roster has only a digest of the pairs that were scored."""
    ours, theirs = (record.figures for record in records)
    asked = {r.roster.digest if r.roster else r.figures["pairs_digest"] for r in records}
    if ours["pairs_digest"] == theirs["pairs_digest"] or len(asked) == 1:
        return ""
    left_out = [side.get("images_left_out", {}) for side in (ours, theirs)]
    for path in sorted(left_out[0].keys() ^ left_out[1].keys()):
        side = path in left_out[1]
        return (
            f"only the {('first', 'second')[side]} left out {path} ({left_out[side][path]}). "
            "Evaluate both with this version, which can count a missed face against its model"
        )
    for count in ("people", "genuine", "impostor"):
        if ours[count] != theirs[count]:
            what = count if count == "people" else f"{count} pairs"
            return f"they have {ours[count] or 0:,} and {theirs[count] or 0:,} {what}"
    return "the images' names differ. Evaluate both with this version to be told which"


def _older_groups(*records: Record) -> str:
    same = len({record.figures["pairs_digest"] for record in records}) == 1
    sizes = ("people", "genuine", "impostor") if same else ("images",)
    return first_other_group(
        *(
            {name: [own.get(size) for size in sizes] for name, own in r.figures["groups"].items()}
            for r in records
        )
    )
