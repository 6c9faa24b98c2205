"""What an evaluation was asked to score, kept so that two can be checked to be of the same."""

import dataclasses
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from lface_tf.formats.paths import loose_name, loose_tail


def digest_of(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Roster:
    """Images in which no face was found are in it. Groups are only digests, so it names no member.

    Attributes:
        digest: the `pairs_digest` that the evaluation would have if no face had been missed.
        source: a digest of the embeddings or the scores, which tells one model from another.
        images: their paths, or none where they were given as bare arrays.
        people: each image's person.
        pairs: for a list, its `pair_codes`, sorted; with no images, whether each pair is genuine.
        groups: rows of a name, a digest of its images or pairs, and one of their people.
    """

    digest: str
    source: str
    images: np.ndarray
    people: np.ndarray
    pairs: np.ndarray
    groups: np.ndarray

    def other_pairs(self, other: "Roster") -> str:
        """The first difference in the images, the people or the pairs, or ""."""
        if bool(len(self.pairs)) != bool(len(other.pairs)):
            return "one is of all pairs, and the other of a list"
        if not (len(self.images) and len(other.images)):
            ours, theirs = (Counter(map(_name, side.people)) for side in (self, other))
            if person := min((ours - theirs) | (theirs - ours), default=""):
                return f"they have {ours[person]:,} and {theirs[person]:,} images of {person}"
            for row, (a, b) in enumerate(itertools.zip_longest(self.pairs, other.pairs), 1):
                if a != b:
                    return f"they part at pair {row:,}"
            return ""
        one, two = ([*map(loose_tail, side.images)] for side in (self, other))
        for side, own, rest, word in ((self, one, two, "first"), (other, two, one, "second")):
            if extra := Counter(own) - Counter(rest):
                return f"only the {word} has {side.images[own.index(min(extra))]}"
        ids = [np.unique(side.people, return_inverse=True)[1] for side in (self, other)]
        for row in np.flatnonzero((ids[0] != ids[1]) | np.not_equal(one, two))[:1]:
            return (
                f"image {row + 1:,} is {self.images[row]} of {self.people[row]} in the first, and "
                f"{other.images[row]} of {other.people[row]} in the second"
            )
        for code in np.setxor1d(self.pairs, other.pairs)[:1]:
            a, b = self.images[list(divmod(code // 2, len(self.images)))]
            word, kind = ("second", "first")[code in self.pairs], ("impostor", "genuine")[code % 2]
            return f"only the {word} has the {kind} pair {a} and {b}"
        if len(self.pairs) != len(other.pairs):
            return f"they have {len(self.pairs):,} and {len(other.pairs):,} pairs, with repeats"
        return ""

    def other_groups(self, other: "Roster") -> str:
        """The first difference in the groups, or ""."""
        column = 1 if len(self.pairs) or (len(self.images) and len(other.images)) else 2
        return first_other_group(
            *({str(row[0]): row[column] for row in side.groups} for side in (self, other))
        )


def first_other_group(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str:
    """From something that stands for each group's members."""
    for name in sorted(ours.keys() ^ theirs.keys()):
        return f"only the {'first' if name in ours else 'second'} has the group “{name}”"
    for name in sorted(name for name in ours if ours[name] != theirs[name]):
        return f"the group “{name}” has other members"
    return ""


def pair_codes(ends: np.ndarray, same: np.ndarray, images: int) -> np.ndarray:
    """One number for each pair, whichever of its images comes first."""
    low, high = np.sort(ends, axis=0).astype(np.int64)
    return (low * images + high) * 2 + same


def _name(person: str) -> str:
    return loose_name(person.rpartition("/")[2])
