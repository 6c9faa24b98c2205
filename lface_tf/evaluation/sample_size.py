"""Says, before any photo is embedded, where there are too few people for a limit to be met."""

import logging
from collections.abc import Mapping

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.evaluation.images import Images, Listed, Masks, judged_values
from lface_tf.evaluation.verdict import Limits
from lface_tf.metrics.bounds import fewest_people
from lface_tf.metrics.catalogue import Rate
from lface_tf.metrics.trials import Pairs

_log = logging.getLogger(__name__)
# The pairs that each person is in, of the kind that a rate is over.
OwnPairs = dict[Rate, np.ndarray]


def require_groups(limits: Limits, groups: Masks) -> None:
    if limits.of_groups and not groups:
        raise LfaceError(f"`{limits.of_groups[0]}` needs groups to judge, and there are none.")


def check_sample_size(limits: Limits, images: Images, listed: Listed | None = None) -> None:
    """The audit goes on, since a limit that cannot be met can still be failed."""
    groups = listed.all_groups(images) if listed else images.groups
    columns = listed.all_columns(images) if listed else images.columns
    require_groups(limits, groups)
    if not any(limits):
        return
    people = np.unique(images.people, return_inverse=True)[1]
    everyone = np.ones(len(listed.same) if listed else len(people), bool)
    masks = judged_values(groups, columns)
    sizes = {f"“{name}”": _own_pairs(people, mask, listed) for name, mask in masks.items()}
    overall = {"everyone": _own_pairs(people, everyone, listed)}
    _warn_if_too_few("max_group_fmr", limits.max_group_fmr, "fmr", overall | sizes)
    _warn_if_too_few("max_fmr", limits.max_fmr, "fmr", overall)
    _warn_if_too_few("max_fnmr", limits.max_fnmr, "fnmr", overall)
    _warn_if_too_few("max_group_fnmr", limits.max_group_fnmr, "fnmr", overall | sizes)


def _own_pairs(people: np.ndarray, mask: np.ndarray, listed: Listed | None) -> OwnPairs:
    size = people.max() + 1
    if listed is None:
        photos = np.bincount(people[mask], minlength=size)
        return {"fmr": photos * (photos.sum() - photos), "fnmr": photos * (photos - 1) // 2}
    pairs = Pairs(listed.same, *people[listed.ends])
    return {
        "fmr": pairs.where(mask & ~listed.same).per_person(size),
        "fnmr": pairs.where(mask & listed.same).per_person(size),
    }


def _warn_if_too_few(
    setting: str, limit: float | None, rate: Rate, sizes: Mapping[str, OwnPairs]
) -> None:
    if limit is None:
        return
    short = []
    for name, own in sizes.items():
        has = int(np.count_nonzero(own[rate]))
        if (needs := fewest_people(own[rate], limit, between_people=rate == "fmr")) > has:
            short.append(f"{name} has {has:,} and needs {needs:,}")
    if short:
        _log.warning(
            "These photos cannot show that any model meets `%s=%g`, only that one fails it. "
            "In people%s, at the least: %s.",
            setting,
            limit,
            " with two photos or more" if rate == "fnmr" else "",
            some_of(short, 8),
        )
