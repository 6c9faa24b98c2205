"""Sorts evaluations into the entries of a comparison, and refuses those that do not compare."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence

from lface_tf.errors import LfaceError
from lface_tf.evaluation.provenance import portable_path
from lface_tf.evaluation.record import Record
from lface_tf.evaluation.roster import first_other_group
from lface_tf.evaluation.subject import RECIPE

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Entry:
    """The evaluations of one method. `shown_as` is its name without any absolute path."""

    name: str
    shown_as: str
    seeds: list[Record]


def gather_entries(given: Sequence[tuple[str, Record]]) -> list[Entry]:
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
    names = _names(entries, lambda seed: seed.label)
    shown = _names(entries, lambda seed: portable_path(seed.folder) if seed.folder else seed.name)
    return [*map(Entry, names, shown, (seeds for _, seeds in entries))]


def _place(record: Record) -> object:
    return record.folder.resolve() if record.folder else id(record)


def _method(record: Record) -> tuple[object, ...]:
    return record.method or _place(record), record.calibration


def _model(record: Record) -> object:
    return record.model or (record.roster.source if record.roster else id(record))


def _without_copies(pool: list[Record]) -> list[Record]:
    kept: dict[str, Record] = {}
    for record in pool:
        figures = repr([record.value((key,)) for key in ("threshold", "eer", "auc", "fnmr")])
        if (first := kept.setdefault(figures, record)) is not record:
            _log.warning("%s repeats %s, and counts once.", record.label, first.label)
    return list(kept.values())


def _names(entries: list[tuple[str, list[Record]]], label: Callable[[Record], str]) -> list[str]:
    """By the name that was given, else the model's folder, else the evaluation's `label`."""

    def joined(names: list[str]) -> str:
        return f"{names[0]} and {len(names) - 1} more" if len(set(names)) > 1 else names[0]

    choices = []
    for name, seeds in entries:
        by_folder, own = joined([*map(label, seeds)]), joined([seed.name for seed in seeds])
        telling = (seeds[0].method or seeds[0].model) and not RECIPE.fullmatch(own)
        choices.append((name, name or (own if telling else by_folder), by_folder))
    times = Counter(first for _, first, _ in choices)
    names = [first if given or times[first] == 1 else last for given, first, last in choices]
    return [
        name if names.count(name) == 1 else f"{number}: {name}"
        for number, name in enumerate(names, 1)
    ]


def _difference(first: Record, second: Record) -> str:
    if first.target_fmr != second.target_fmr:
        return f"were made with different `fmr`: {first.target_fmr:g} and {second.target_fmr:g}"
    if first.seed != second.seed:
        return f"were made with different `seed`: {first.seed} and {second.seed}"
    if first.roster and second.roster:
        pairs = first.roster.other_pairs(second.roster)
        groups = first.roster.other_groups(second.roster)
    else:
        pairs, groups = _older_pairs(first, second), _older_groups(first, second)
    if pairs:
        return f"were made on different pairs: {pairs}"
    return groups and f"were made with different groups: {groups}"


def _older_pairs(first: Record, second: Record) -> str:
    """An evaluation with no roster has only a digest of the pairs that were scored."""
    asked = {own.roster.digest if own.roster else own.pairs_digest for own in (first, second)}
    if first.pairs_digest == second.pairs_digest or len(asked) == 1:
        return ""
    for path in sorted(first.left_out.keys() ^ second.left_out.keys()):
        which, record = ("first", first) if path in first.left_out else ("second", second)
        return (
            f"only the {which} left out {path} ({record.left_out[path]}). "
            "Evaluate both with this version, which can count a missed face against its model"
        )
    one, two = first.everyone, second.everyone
    for what, ours, theirs in (
        ("people", one.people, two.people),
        ("genuine pairs", one.genuine, two.genuine),
        ("impostor pairs", one.impostor, two.impostor),
    ):
        if ours != theirs:
            return f"they have {ours or 0:,} and {theirs or 0:,} {what}"
    return "the images' names differ. Evaluate both with this version to be told which"


def _older_groups(first: Record, second: Record) -> str:
    same_pairs = first.pairs_digest == second.pairs_digest

    def sizes(record: Record) -> dict[str, object]:
        return {
            name: (own.people, own.genuine, own.impostor) if same_pairs else own.images
            for name, own in record.groups.items()
        }

    return first_other_group(sizes(first), sizes(second))
