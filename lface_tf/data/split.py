"""Seeded choices of people, which depend on their names alone."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from lface_tf.errors import LfaceError


def shuffled(people: Iterable[str], seed: int | str) -> list[str]:
    """An order that is the same on every machine and with every library version."""
    return sorted(
        set(people),
        key=lambda name: hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest(),
    )


def own_name(person: str) -> str:
    """The name without the folders above it, and without the ~2 that marks a namesake's class."""
    return re.sub(r"~\d+\Z", "", person.rpartition("/")[2])


def split_people(people: Iterable[str], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """The part of `shares` that each set-aside person belongs to.

    Namesakes may be one person, as an id under two races is, so they go to the same part.
    """
    everyone = shuffled(people, seed)
    order, parts = list(dict.fromkeys(map(own_name, everyone))), dict[str, str]()
    for part, share in shares.items():
        count = round(share * len(order))
        if share and count < 2:
            raise LfaceError(
                f"`{part}_share={share}` of {len(order)} people is fewer than the two needed."
            )
        parts |= dict.fromkeys(order[len(parts) : len(parts) + count], part)
    return {person: parts[own_name(person)] for person in everyone if own_name(person) in parts}
