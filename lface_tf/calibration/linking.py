"""Finds which photos are of one person: in a log that has no names, or under several names.

Plain cosines would link strangers of a small group that the model packs close together. So photos
are compared in a `LinkSpace`, after a mild whitening and less how crowded their surroundings are.
Two photos are linked when they score above a cutoff. A cutoff is a number of standard deviations
above the median score of strangers, so that one cutoff suits any model.

People are numbered from 0 throughout, with one number for each photo.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lface_tf.calibration.formulas import NUMPY, chunks, largest, median_and_deviation
from lface_tf.metrics.pairs import first_of_each
from lface_tf.metrics.templates import unit

# The cutoffs. Two names are merged only at the first, which is far above any look-alike.
_SURE, _STRICT, _USUAL, _LOOSE = 7.0, 5.8, 5.1, 4.4
# The links are clear if this share of them pass the sure cutoff.
_CLEAR_SHARE = 0.25
# The links are trusted if strict ones give at most this many times the FMR that loose ones give.
_MOST_DISAGREEMENT = 1.6
# Someone with more photos than this is a frequent visitor, and only this many of them count.
PHOTOS_PER_VISITOR = 20
# A frequent visitor keeps their loose links if over this share of those photos are strictly linked.
_STRICT_SHARE = 0.8
# The space is fitted to a sample of this many photos, and then again to the people found in it.
_SAMPLE, _REFITS = 2000, 2
# Fewer people than this show nothing of how strangers score.
_FEWEST_PEOPLE = 5


class Links(NamedTuple):
    """Each photo's person by three cutoffs. Each cutoff joins some of the people of the one before.

    Strict links leave genuine pairs among the impostors, so an FMR comes out too high. Loose links
    take false matches for one person, so it comes out too low.

    Attributes:
        clear_share: the share of the usual links that are far above any look-alike. It is low
            where nobody came twice, and where the model is too weak to show who did.
    """

    strict: np.ndarray
    usual: np.ndarray
    loose: np.ndarray
    clear_share: float

    @property
    def are_clear(self) -> bool:
        """Whether the links show that the model can recognise a repeat visitor."""
        return self.clear_share >= _CLEAR_SHARE


def link(embeddings: np.ndarray, people: np.ndarray | None = None) -> Links:
    """Links photos into people. Photos that already share a number in `people` stay together."""
    embeddings = unit(embeddings).astype("f4")
    people = np.arange(len(embeddings)) if people is None else people
    if (space := _fit_space(embeddings)) is None:
        return Links(people, people, people, 0.0)
    sure, strict, usual, loose = _join(space, embeddings, people, (_SURE, _STRICT, _USUAL, _LOOSE))
    clear_share = (people.max() - sure.max()) / max(people.max() - usual.max(), 1)
    frequent = _of_frequent_visitors(strict, loose)
    strict, usual = (
        np.unique(np.where(frequent, -1 - loose, linked), return_inverse=True)[1]
        for linked in (strict, usual)
    )
    return Links(strict, usual, loose, float(clear_share))


def merge_names(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Returns `people` with one number for all those who are surely one person."""
    embeddings = unit(embeddings).astype("f4")
    firsts = first_photos(people)
    if len(firsts) < _FEWEST_PEOPLE:
        return people
    space = LinkSpace(embeddings[np.random.default_rng(0).permutation(firsts)[:_SAMPLE]])
    return _join(space, embeddings, people, [_SURE])[0]


def names_joined(names: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[list[Any]]:
    """The sets of `names` that share a number in `after`. `before` is each photo's name."""
    owners = after[first_photos(before)]
    shared = np.flatnonzero(np.bincount(owners) > 1)
    return [names[owners == owner].tolist() for owner in shared]


def first_photos(people: np.ndarray) -> np.ndarray:
    """The row of each person's first photo."""
    return np.unique(people, return_index=True)[1]


def kept_photos(people: np.ndarray, most: int = PHOTOS_PER_VISITOR) -> np.ndarray:
    """The rows of at most `most` photos of each person, drawn at random."""
    shuffled = np.random.default_rng(0).permutation(len(people))
    return np.sort(shuffled[first_of_each(people[shuffled], most)])


def disagreement(strict_fmr: float, loose_fmr: float) -> str:
    """Says why an FMR from these links may be far from what true names would give, or is ""."""
    if strict_fmr <= _MOST_DISAGREEMENT * loose_fmr:
        return ""
    return (
        f"the FMR is {strict_fmr:.2g} if only the surest photos are linked, and {loose_fmr:.2g} if "
        "doubtful ones are too"
    )


@dataclasses.dataclass(frozen=True)
class LinkSummary:
    """The counts of what a calibration took for one person, beyond what its cohort's names said.

    Attributes:
        nameless: how many photos had no name.
        before, after: how many people there were by the names, and after linking.
        repeat_visitors: how many of the latter were put together from several of the former.
        most_photos: how many photos the most frequent of those visitors has.
        distrust: why only the surest links were made, or "".
    """

    nameless: int
    before: int
    after: int
    repeat_visitors: int
    most_photos: int
    distrust: str = ""

    @classmethod
    def of(
        cls, before: np.ndarray, after: np.ndarray, nameless: int, distrust: str = ""
    ) -> LinkSummary:
        parts = np.bincount(after[first_photos(before)])
        photos = np.bincount(after)[parts > 1]
        return cls(
            nameless=nameless,
            before=int(parts.sum()),
            after=int(np.count_nonzero(parts)),
            repeat_visitors=len(photos),
            most_photos=int(photos.max(initial=0)),
            distrust=distrust,
        )

    def __str__(self) -> str:
        counts = {"names": self.before - self.nameless, "nameless photos": self.nameless}
        given = " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        linked = f"Linked {given} into {self.after:,} people"
        if not self.repeat_visitors:
            return f"{linked}: nobody seems to be there twice."
        return (
            f"{linked}: {self.repeat_visitors:,} of them were there more than once, with up to "
            f"{self.most_photos:,} photos."
        )


# Names and links that are not one person

# In standard deviations of strangers' cosines: photos under the first are as alike as strangers,
# those under the second do not match, and those over the third match clearly.
_AS_STRANGERS, _NO_MATCH, _CLEAR_MATCH = 0.25, 1.0, 3.0
_JUDGED_PHOTOS, _RANDOM_PAIRS = 50, 10_000
# A visitor is really several people if their photos' mean cosine is this many standard deviations
# under a usual visitor's, and also this share of the way down to the cosine of strangers.
_MERGED_DEVIATIONS, _MERGED_SHARE = 2.5, 0.25


def in_mixed_folders(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Marks the photos whose name is not one person's, such as that of a day in a log.

    If the typical name's photos do not match each other, no name is a person. Otherwise a name
    with five photos or more is no person if a quarter of its pairs do not match. A weak model
    matches nobody well, so it overrules names only if their photos are no more alike than
    strangers' are.
    """
    embeddings, generator = unit(embeddings).astype("f4"), np.random.default_rng(0)
    sizes, mixed = np.bincount(people), np.zeros(len(people), bool)
    a, b = generator.integers(len(people), size=(2, _RANDOM_PAIRS))
    across = np.einsum("ij,ij->i", embeddings[a], embeddings[b])[people[a] != people[b]]
    if sizes.max() < 3 or not len(across):
        return mixed
    median, deviation = median_and_deviation(across)
    cutoffs = np.array([_AS_STRANGERS, _NO_MATCH, _CLEAR_MATCH])
    as_strangers, no_match, clear_match = median + cutoffs * deviation

    shuffled = generator.permutation(len(people))
    by_name = np.split(shuffled[np.argsort(people[shuffled], kind="stable")], np.cumsum(sizes)[:-1])
    # These are the 25th, 50th and 90th percentiles of the cosines within each name.
    lows, medians, highs = np.full((3, len(sizes)), np.nan)
    for name in np.flatnonzero(sizes > 1):
        photos = embeddings[by_name[name][:_JUDGED_PHOTOS]]
        within = np.sort((photos @ photos.T)[np.tri(len(photos), k=-1, dtype=bool)])
        places = (len(within) * np.array([0.25, 0.5, 0.9])).astype(int)
        lows[name], medians[name], highs[name] = within[places]
    typical = np.nanmedian(medians)
    if typical < as_strangers or (typical < no_match and np.nanmedian(highs) > clear_match):
        return np.ones(len(people), bool)
    if typical < clear_match and np.count_nonzero(sizes > 1) >= _FEWEST_PEOPLE:
        return mixed
    return ((sizes >= 5) & (lows < no_match))[people]


def find_merged_people(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Marks the photos of any frequent visitor whose photos are far less alike than others' are.

    People whom the model cannot tell apart get linked into one, which hides their false matches.
    It can tell only where over 20 people came twice. `embeddings` are unit vectors.
    """
    photos = np.bincount(people)
    if np.count_nonzero(photos > 1) <= PHOTOS_PER_VISITOR:
        return np.zeros(len(people), bool)
    sums = np.zeros((len(photos), embeddings.shape[1]))
    np.add.at(sums, people, embeddings)
    within = ((sums**2).sum(axis=1) - photos) / np.maximum(photos * (photos - 1), 1)
    usual, deviation = median_and_deviation(within[photos > 1])
    across = np.sum((sums / np.maximum(photos, 1)[:, None]).mean(axis=0) ** 2)
    least_cosine = usual - max(_MERGED_DEVIATIONS * deviation, _MERGED_SHARE * (usual - across))
    return ((photos > PHOTOS_PER_VISITOR) & (within < least_cosine))[people]


def _of_frequent_visitors(strict: np.ndarray, loose: np.ndarray) -> np.ndarray:
    """Marks the photos that are loosely linked to someone who surely has many.

    That person's poorest photos would otherwise be strangers who match them and each other.
    """
    surely = np.zeros(loose.max() + 1)
    np.maximum.at(surely, loose, np.bincount(strict)[strict])
    return ((surely > PHOTOS_PER_VISITOR) & (surely > _STRICT_SHARE * np.bincount(loose)))[loose]


# The scores that photos are linked by

# A face's crowding is its mean cosine to its nearest faces, past a few that may be its own person.
_NEAREST, _SKIPPED = 13, 3
# Among fewer people, the nearest few say less about a small group, so crowding counts for less.
_MANY_PEOPLE = 300
_SAMPLED_PAIRS = 200_000
# Two upper quantiles of a face's scores, and where a standard normal distribution has them.
_TAIL_QUANTILES, _TAIL_DEVIATIONS = (0.66, 0.82), (0.412, 0.915)
# Real models' upper tails are a little wider than their lower halves. The cutoffs allow for it.
_TAIL_SLACK = 0.75


class LinkSpace:
    """The whitening and the crowding. It is fitted to unit embeddings of different people."""

    def __init__(self, strangers: np.ndarray) -> None:
        self._weight = min(1, len(strangers) / _MANY_PEOPLE)
        self._centre = strangers.mean(axis=0)
        _, spreads, self._axes = np.linalg.svd(strangers - self._centre, full_matrices=False)
        variances = np.maximum(spreads**2, 1e-12)
        ridge = variances @ variances / variances.sum() / self._weight
        self._shrinkage = 1 - np.sqrt(ridge / (variances + ridge))
        self._strangers = self._whiten(strangers)
        crowding = self._crowding(self._strangers)
        self._usual_crowding = np.median(crowding)
        self.scale = LinkScale.of(self._strangers, crowding - self._usual_crowding)

    def place(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns unit vectors and offsets, which are scored as templates are."""
        vectors = self._whiten(embeddings)
        return vectors, self._crowding(vectors) - self._usual_crowding

    def _whiten(self, embeddings: np.ndarray) -> np.ndarray:
        rows = embeddings - self._centre
        along_axes = rows @ self._axes.T
        return unit(rows - (along_axes * self._shrinkage) @ self._axes).astype("f4")

    def _crowding(self, vectors: np.ndarray) -> np.ndarray:
        crowding = np.zeros(len(vectors), "f4")
        if len(self._strangers) > _NEAREST:
            for rows in chunks(len(vectors)):
                nearest = np.sort(largest(NUMPY, vectors[rows] @ self._strangers.T, _NEAREST))
                crowding[rows] = self._weight * nearest[:, :-_SKIPPED].mean(axis=1)
        return crowding


@dataclasses.dataclass(frozen=True)
class LinkScale:
    """Turns a cutoff into a score. It describes strangers' scores after Fisher's transform.

    `deviation` is that of their lower half, which repeat visitors do not reach. Where the people
    form groups that never match across, that half says nothing of the scores within a group. So
    `tail_centre` and `tail_deviation` describe a typical face's highest scores as well.
    """

    median: float
    deviation: float
    tail_centre: float
    tail_deviation: float

    @classmethod
    def of(cls, vectors: np.ndarray, offsets: np.ndarray) -> LinkScale:
        rows = slice(None, None, 1 + len(vectors) ** 2 // _SAMPLED_PAIRS)
        scores = vectors[rows] @ vectors.T - offsets[rows, None] / 2 - offsets / 2
        others = np.arange(len(vectors))[rows, None] != np.arange(len(vectors))
        scores = np.arctanh(np.clip(scores[others], -0.999, 0.999)).reshape(len(scores), -1)
        near, far = np.quantile(scores, _TAIL_QUANTILES, axis=1)
        tail_deviation = np.median(far - near) / np.ptp(_TAIL_DEVIATIONS)
        tail_centre = np.median(near) - _TAIL_DEVIATIONS[0] * tail_deviation
        return cls(*median_and_deviation(scores), tail_centre, tail_deviation)

    def score(self, cutoff: float) -> float:
        by_lower_half = self.median + cutoff * self.deviation
        by_tail = self.tail_centre + _TAIL_SLACK * cutoff * self.tail_deviation
        return float(np.tanh(max(by_lower_half, by_tail)))


def _fit_space(embeddings: np.ndarray) -> LinkSpace | None:
    """A frequent visitor would pass for a crowded group, so it links a sample and fits again."""
    sample = _sample(embeddings)
    if len(sample) < _FEWEST_PEOPLE:
        return None
    strangers = one_photo_each(embeddings)
    for _ in range(_REFITS):
        if len(strangers) >= _FEWEST_PEOPLE:
            cutoffs = (_SURE, _STRICT, _USUAL)
            people = _join(LinkSpace(strangers), sample, np.arange(len(sample)), cutoffs)[-1]
            strangers = sample[first_photos(people)]
    return LinkSpace(strangers) if len(strangers) >= _FEWEST_PEOPLE else None


# A first guess at who is who, before there is a space to link in

# A photo is a repeat if its plain cosine to an earlier one passes this cutoff.
_REPEAT = 4.5
_FAR_APART = 16


def one_photo_each(embeddings: np.ndarray) -> np.ndarray:
    """Returns a sample of the unit embeddings, without those that are very like an earlier one.

    A frequent visitor drags the mean of all the rows, and widens their scale. Faces that lie far
    apart are free of that, but are few. So we start from each, and keep the shorter result, since
    a poor start leaves repeats in.
    """
    sample = _sample(embeddings)
    starts = np.arange(len(sample)), _far_apart(sample)
    return sample[min((_drop_repeats(sample, start) for start in starts), key=len)]


def _sample(embeddings: np.ndarray) -> np.ndarray:
    return embeddings[np.random.default_rng(0).permutation(len(embeddings))[:_SAMPLE]]


def _drop_repeats(embeddings: np.ndarray, strangers: np.ndarray) -> np.ndarray:
    """Returns the rows to keep. Each pass takes its centre and scale from those of the last."""
    for _ in range(2):
        vectors = unit(embeddings - embeddings[strangers].mean(axis=0)).astype("f4")
        least_score = LinkScale.of(vectors[strangers], np.zeros(len(strangers), "f4")).score(
            _REPEAT
        )
        distinct = vectors @ vectors.T <= least_score
        kept = np.ones(len(vectors), bool)
        for row in range(len(vectors)):
            if kept[row]:
                kept[row + 1 :] &= distinct[row, row + 1 :]
        strangers = np.flatnonzero(kept)
        if len(strangers) < _FAR_APART:
            break
    return strangers


def _far_apart(embeddings: np.ndarray) -> np.ndarray:
    """Picks a few rows, each the one that is least like any row picked before it."""
    rows, nearest = [0], embeddings @ embeddings[0]
    while len(rows) < min(_FAR_APART, len(embeddings)):
        rows.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, embeddings @ embeddings[rows[-1]])
    return np.array(rows)


# Clustering


def _join(
    space: LinkSpace, embeddings: np.ndarray, people: np.ndarray, cutoffs: Sequence[float]
) -> list[np.ndarray]:
    """Returns the people after each of the falling `cutoffs`."""
    clusters = _Clusters(*space.place(embeddings), people, space.scale.score(cutoffs[-1]))
    found = []
    for cutoff in cutoffs:
        while clusters.join_above(space.scale.score(cutoff)):
            pass
        found.append(clusters.people)
    return found


class _Clusters:
    """Photos that are gathered into people, each of whom has a best match among the others.

    Two people score the mean cosine of one's photos to the other's centre, less their offsets.
    Only matches above `floor` are kept up to date, so a round has few people to score again.
    SciPy is imported where it is used, since loading a calibration imports this module.
    """

    def __init__(
        self, vectors: np.ndarray, offsets: np.ndarray, people: np.ndarray, floor: float
    ) -> None:
        self._vectors, self._offsets, self._floor = vectors, offsets, floor
        self.people = people
        count = people.max() + 1
        self._best, self._match = np.full(count, -np.inf, "f4"), np.zeros(count, int)
        self._score(np.arange(count), everyone=True)

    def join_above(self, least_score: float) -> bool:
        """Joins each person to their best match above `least_score`. Returns whether any did.

        The smaller joins the larger, so that a stray photo cannot bridge two people.
        """
        from scipy.sparse import coo_matrix, csgraph

        sizes = np.bincount(self.people)
        joining = np.flatnonzero((self._best > least_score) & (sizes[self._match] >= sizes))
        if not len(joining):
            return False
        edges = np.ones(len(joining)), (joining, self._match[joining])
        graph = coo_matrix(edges, shape=(len(sizes), len(sizes)))
        renamed = csgraph.connected_components(graph, directed=False)[1]
        changed, firsts = np.bincount(renamed) > 1, first_photos(renamed)
        self.people = renamed[self.people].astype(int)
        self._best, self._match = self._best[firsts], renamed[self._match[firsts]]
        stale = changed | (changed[self._match] & (self._best > self._floor))
        self._best[stale] = -np.inf
        self._score(np.flatnonzero(stale))
        return True

    def _score(self, stale: np.ndarray, everyone: bool = False) -> None:
        """Finds the best match of each stale person, who may also become someone else's."""
        from scipy.sparse import csr_matrix

        shares = (1 / np.bincount(self.people)[self.people]).astype("f4")
        averaging = csr_matrix((shares, (self.people, np.arange(len(shares)))))
        means, half_offsets = averaging @ self._vectors, averaging @ self._offsets / 2
        lengths = np.maximum(np.linalg.norm(means, axis=1), 1e-6)
        for part in chunks(len(stale)):
            rows = stale[part]
            scores = means[rows] @ means.T
            scores /= np.minimum(lengths[rows, None], lengths)
            scores -= half_offsets[rows, None]
            scores -= half_offsets
            scores[np.arange(len(rows)), rows] = -np.inf
            self._best[rows], self._match[rows] = scores.max(axis=1), scores.argmax(axis=1)
            if not everyone:
                better = np.flatnonzero(scores.max(axis=0) > np.maximum(self._best, self._floor))
                self._best[better] = scores[:, better].max(axis=0)
                self._match[better] = rows[scores[:, better].argmax(axis=0)]
