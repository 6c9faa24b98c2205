"""Finds which photos are of one person: in a log with no names, or under several names."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from lface_tf.calibration.formulas import NUMPY, chunks, largest
from lface_tf.calibration.templates import Templates, unit
from lface_tf.metrics.bootstrap import interval, person_weights
from lface_tf.metrics.lookalikes import SHARE, Population, draw, high_percentile, impostor_pairs
from lface_tf.metrics.pairs import AllPairs, first_of_each
from lface_tf.metrics.rates import count_errors

# MERGED: The scores that photos are linked by.
#
# Plain cosines would link strangers of a small group that the model packs close together. So faces
# are compared after a mild whitening, less how crowded their surroundings are. A bar is a number of
# deviations above the median of such scores, which lets one bar suit any model.


# A face's crowding is its mean cosine to its nearest others, past a few who may be its own person.
_NEAREST, _SKIPPED = 13, 3
# Among fewer people, the nearest few say less about a small group, and crowding counts for less.
_MANY_PEOPLE = 300
_REPEAT = 4.5
_PAIRS = 200_000
_ANCHORS = 16
# Two quantiles of a face's scores, and where a normal distribution has them.
_UPPER, _UPPER_DEVIATIONS = (0.66, 0.82), (0.412, 0.915)
# Real models' upper tails are a little wider than their lower halves, and the bars allow for that.
_TAIL_SLACK = 0.75


@dataclasses.dataclass(frozen=True)
class Scale:
    """Impostors' scores, after Fisher's transform.

    `deviation` is that of their lower half, which repeat visitors do not reach. Where the people
    form groups that never match across, that half says nothing of the scores within a group. So
    `tail_centre` and `tail_deviation` describe a typical face's highest scores as well.
    """

    median: float
    deviation: float
    tail_centre: float
    tail_deviation: float

    @classmethod
    def of(cls, vectors: np.ndarray, offsets: np.ndarray) -> "Scale":
        rows = slice(None, None, 1 + len(vectors) ** 2 // _PAIRS)
        scores = vectors[rows] @ vectors.T - offsets[rows, None] / 2 - offsets / 2
        others = np.arange(len(vectors))[rows, None] != np.arange(len(vectors))
        scores = np.arctanh(np.clip(scores[others], -0.999, 0.999)).reshape(len(scores), -1)
        low, median = np.quantile(scores, [0.1587, 0.5])
        near, far = np.quantile(scores, _UPPER, axis=1)
        spread = np.median(far - near) / np.ptp(_UPPER_DEVIATIONS)
        return cls(median, median - low, np.median(near) - _UPPER_DEVIATIONS[0] * spread, spread)

    def score(self, deviations: float) -> float:
        by_lower_half = self.median + deviations * self.deviation
        by_tail = self.tail_centre + _TAIL_SLACK * deviations * self.tail_deviation
        return float(np.tanh(max(by_lower_half, by_tail)))


class LinkSpace:
    """Fitted to unit embeddings of different people, as far as that is known."""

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
        self.scale = Scale.of(self._strangers, crowding - self._usual_crowding)

    def place(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors and offsets, which score as templates do."""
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


def without_repeats(embeddings: np.ndarray) -> np.ndarray:
    """A first guess at one row a person: each row, unless an earlier one is very like it.

    A frequent visitor drags the mean of all rows, and widens their scale. Faces that lie far apart
    are free of that, but are few. A poor start leaves repeats in, so the shorter guess is taken.
    """
    starts = np.arange(len(embeddings)), _far_apart(embeddings)
    return min((_thin(embeddings, start) for start in starts), key=len)


def _thin(embeddings: np.ndarray, strangers: np.ndarray) -> np.ndarray:
    """Each pass takes its centre and its scale from the rows that the last one kept."""
    for _ in range(2):
        vectors = unit(embeddings - embeddings[strangers].mean(axis=0)).astype("f4")
        bar = Scale.of(vectors[strangers], np.zeros(len(strangers), "f4")).score(_REPEAT)
        distinct = vectors @ vectors.T <= bar
        kept = np.ones(len(vectors), bool)
        for row in range(len(vectors)):
            if kept[row]:
                kept[row + 1 :] &= distinct[row, row + 1 :]
        strangers = np.flatnonzero(kept)
        if len(strangers) < _ANCHORS:
            break
    return strangers


def _far_apart(embeddings: np.ndarray) -> np.ndarray:
    """Some rows, each the one that is least like any row chosen before it."""
    rows, nearest = [0], embeddings @ embeddings[0]
    while len(rows) < min(_ANCHORS, len(embeddings)):
        rows.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, embeddings @ embeddings[rows[-1]])
    return np.array(rows)


# MERGED: Finds which photos are of one person: in a log with no names, or under several names.


# Bars, in deviations of impostors' scores. Names are overruled only far above any look-alike.
_NAMES, _STRICT, _USUAL, _LOOSE = 7.0, 5.8, 5.1, 4.4
_CLEAR_SHARE = 0.25
# A frequent visitor has over so many sure photos, and they are over this share of all theirs.
_FREQUENT, _SURE_SHARE = 20, 0.8
# A crowd's mean cosine is so many deviations under a repeat visitor's, and this much of the way
# down to that of strangers.
_CROWD_DEVIATIONS, _CROWD_WAY = 2.5, 0.25
_SAMPLE, _REFITS = 2000, 2
# Fewer people than this show nothing of how strangers score.
_FEWEST_PEOPLE = 5
# In deviations of impostors' cosines: photos under the first are as alike as strangers, those under
# the second do not match, and pairs over the third show a model that can overrule a name.
_AS_STRANGERS, _NO_MATCH, _CLEAR_MATCH = 0.25, 1.0, 3.0
_JUDGED_PHOTOS, _RANDOM_PAIRS = 50, 10_000


class Links(NamedTuple):
    """Each photo's person, as a number, by three bars. Each joins people of the one before.

    Linking strictly leaves genuine pairs among the impostors, so an FMR comes out too high.
    Linking loosely takes false matches for one person, so it comes out too low.

    Attributes:
        clear_share: of the usual links, the share that are far above any look-alike. It is low
            where nobody came twice, and where the model is too weak to show who did.
    """

    strict: np.ndarray
    usual: np.ndarray
    loose: np.ndarray
    clear_share: float

    @property
    def are_clear(self) -> bool:
        """Whether they show that the model can tell a repeat visitor."""
        return self.clear_share >= _CLEAR_SHARE


def link(embeddings: np.ndarray, people: np.ndarray | None = None) -> Links:
    """Links photos. Those that share a number in `people`, counted from 0, stay together."""
    embeddings = unit(embeddings).astype("f4")
    people = np.arange(len(embeddings)) if people is None else people
    if (space := _fit_space(embeddings)) is None:
        return Links(people, people, people, 0.0)
    clear, *found = _join(space, embeddings, people, (_NAMES, _STRICT, _USUAL, _LOOSE))
    strict, usual, loose = found
    clear_share = (people.max() - clear.max()) / max(people.max() - usual.max(), 1)
    frequent = _of_frequent_visitors(strict, loose)
    strict, usual = (
        np.unique(np.where(frequent, -1 - loose, own), return_inverse=True)[1]
        for own in (strict, usual)
    )
    return Links(strict, usual, loose, float(clear_share))


def in_mixed_folders(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Which photos have a name that is not one person's, such as that of a day in a log.

    If the typical name's photos do not match each other, no name is a person. Otherwise a name
    with five photos or more is no person if a quarter of its pairs do not match. A weak model
    matches nobody well, so it overrules names only if their photos are no more alike than
    strangers'.
    """
    embeddings, generator = unit(embeddings).astype("f4"), np.random.default_rng(0)
    sizes, mixed = np.bincount(people), np.zeros(len(people), bool)
    a, b = generator.integers(len(people), size=(2, _RANDOM_PAIRS))
    across = np.einsum("ij,ij->i", embeddings[a], embeddings[b])[people[a] != people[b]]
    if sizes.max() < 3 or not len(across):
        return mixed
    low, median = np.quantile(across, [0.1587, 0.5])
    bars = np.array([_AS_STRANGERS, _NO_MATCH, _CLEAR_MATCH])
    as_strangers, no_match, clear_match = median + bars * (median - low)

    shuffled = generator.permutation(len(people))
    by_name = np.split(shuffled[np.argsort(people[shuffled], kind="stable")], np.cumsum(sizes)[:-1])
    quartiles, medians, deciles = np.full((3, len(sizes)), np.nan)
    for name in np.flatnonzero(sizes > 1):
        own = embeddings[by_name[name][:_JUDGED_PHOTOS]]
        within = np.sort((own @ own.T)[np.tri(len(own), k=-1, dtype=bool)])
        places = (len(within) * np.array([0.25, 0.5, 0.9])).astype(int)
        quartiles[name], medians[name], deciles[name] = within[places]
    typical = np.nanmedian(medians)
    if typical < as_strangers or (typical < no_match and np.nanmedian(deciles) > clear_match):
        return ~mixed
    if typical < clear_match and np.count_nonzero(sizes > 1) >= _FEWEST_PEOPLE:
        return mixed
    return ((sizes >= 5) & (quartiles < no_match))[people]


def find_crowds(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """The photos of any frequent visitor whose photos are far less alike than others' are.

    People whom the model cannot tell apart are linked into one, which hides their false matches.
    `embeddings` are unit vectors.
    """
    photos = np.bincount(people)
    if np.count_nonzero(photos > 1) <= _FREQUENT:
        return np.zeros(len(people), bool)
    sums = np.zeros((len(photos), embeddings.shape[1]))
    np.add.at(sums, people, embeddings)
    within = ((sums**2).sum(axis=1) - photos) / np.maximum(photos * (photos - 1), 1)
    low, usual = np.quantile(within[photos > 1], [0.1587, 0.5])
    across = np.sum((sums / np.maximum(photos, 1)[:, None]).mean(axis=0) ** 2)
    bar = usual - max(_CROWD_DEVIATIONS * (usual - low), _CROWD_WAY * (usual - across))
    return ((photos > _FREQUENT) & (within < bar))[people]


def merge_names(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """`people`, counted from 0, with one number for all who are surely one person."""
    embeddings = unit(embeddings).astype("f4")
    firsts = np.unique(people, return_index=True)[1]
    if len(firsts) < _FEWEST_PEOPLE:
        return people
    space = LinkSpace(embeddings[np.random.default_rng(0).permutation(firsts)[:_SAMPLE]])
    return _join(space, embeddings, people, [_NAMES])[0]


def same_people(embeddings: np.ndarray, people: Sequence[Any] | np.ndarray) -> list[list[Any]]:
    """The sets of names in `people`, one a row of `embeddings`, that are surely one person."""
    names, ids = np.unique(people, return_inverse=True)
    return names_joined(names, ids, merge_names(embeddings, ids))


def names_joined(names: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[list[Any]]:
    """The sets of `names`, which `before` indexes, that share a number in `after`."""
    owners = after[np.unique(before, return_index=True)[1]]
    shared = np.flatnonzero(np.bincount(owners) > 1)
    return [names[owners == owner].tolist() for owner in shared]


def _of_frequent_visitors(strict: np.ndarray, loose: np.ndarray) -> np.ndarray:
    """Which photos are loosely linked to someone who surely has many.

    Their poorest photos would otherwise be strangers who match them and each other.
    """
    surely = np.zeros(loose.max() + 1)
    np.maximum.at(surely, loose, np.bincount(strict)[strict])
    return ((surely > _FREQUENT) & (surely > _SURE_SHARE * np.bincount(loose)))[loose]


def _fit_space(embeddings: np.ndarray) -> LinkSpace | None:
    """A frequent visitor would pass for a crowded group, so a sample is linked, and fitted anew."""
    sample = embeddings[np.random.default_rng(0).permutation(len(embeddings))[:_SAMPLE]]
    if len(sample) < _FEWEST_PEOPLE:
        return None
    strangers = without_repeats(sample)
    for _ in range(_REFITS):
        if len(strangers) >= _FEWEST_PEOPLE:
            space = LinkSpace(sample[strangers])
            people = _join(space, sample, np.arange(len(sample)), (_NAMES, _STRICT, _USUAL))[-1]
            strangers = np.unique(people, return_index=True)[1]
    return LinkSpace(sample[strangers]) if len(strangers) >= _FEWEST_PEOPLE else None


def _join(
    space: LinkSpace, embeddings: np.ndarray, people: np.ndarray, bars: Sequence[float]
) -> list[np.ndarray]:
    """The people after each of the falling `bars`. In a round, each joins their best match."""
    clusters = _Clusters(*space.place(embeddings), people, space.scale.score(bars[-1]))
    found = []
    for bar in bars:
        while clusters.join_above(space.scale.score(bar)):
            pass
        found.append(clusters.people)
    return found


class _Clusters:
    """Photos gathered into people, each with their best match among the others.

    Two people score the mean cosine of one's photos to the other's centre, less their offsets.
    Only matches above `floor` are kept up to date, so a round scores few people anew.
    """

    def __init__(
        self, vectors: np.ndarray, offsets: np.ndarray, people: np.ndarray, floor: float
    ) -> None:
        self._vectors, self._offsets, self._floor = vectors, offsets, floor
        self.people = people
        count = people.max() + 1
        self._best, self._match = np.full(count, -np.inf, "f4"), np.zeros(count, int)
        self._score(np.arange(count), everyone=True)

    def join_above(self, bar: float) -> bool:
        """Whether anyone joined. The smaller joins the larger, so no stray photo bridges two."""
        sizes = np.bincount(self.people)
        joining = np.flatnonzero((self._best > bar) & (sizes[self._match] >= sizes))
        if not len(joining):
            return False
        edges = np.ones(len(joining)), (joining, self._match[joining])
        graph = scipy.sparse.coo_matrix(edges, shape=(len(sizes), len(sizes)))
        renamed = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
        changed = np.bincount(renamed) > 1
        firsts = np.unique(renamed, return_index=True)[1]
        self.people = renamed[self.people].astype(int)
        self._best, self._match = self._best[firsts], renamed[self._match[firsts]]
        stale = changed | (changed[self._match] & (self._best > self._floor))
        self._best[stale] = -np.inf
        self._score(np.flatnonzero(stale))
        return True

    def _score(self, stale: np.ndarray, everyone: bool = False) -> None:
        shares = (1 / np.bincount(self.people)[self.people]).astype("f4")
        averaging = scipy.sparse.csr_matrix((shares, (self.people, np.arange(len(shares)))))
        means, halves = averaging @ self._vectors, averaging @ self._offsets / 2
        lengths = np.maximum(np.linalg.norm(means, axis=1), 1e-6)
        for part in chunks(len(stale)):
            rows = stale[part]
            scores = means[rows] @ means.T
            scores /= np.minimum(lengths[rows, None], lengths)
            scores -= halves[rows, None]
            scores -= halves
            scores[np.arange(len(rows)), rows] = -np.inf
            self._best[rows], self._match[rows] = scores.max(axis=1), scores.argmax(axis=1)
            if not everyone:
                better = np.flatnonzero(scores.max(axis=0) > np.maximum(self._best, self._floor))
                self._best[better] = scores[:, better].max(axis=0)
                self._match[better] = rows[scores[:, better].argmax(axis=0)]


# MERGED: The FMR among photos that were linked into people, and how far the links can be trusted.


# So that a frequent visitor does not outweigh everyone else.
MOST_PHOTOS = 20
# The highest ratio of the FMR with strict links to that with loose ones that is trusted.
_MOST_SPREAD = 1.6
# So many false matches can be due where none is seen.
_UNSEEN = 3
_REPLICATES = 200
# Another draw's 95th percentile lies between these of this one.
_OTHER_DRAWS = 92, 98
# With fewer people in a neighbourhood, one false match would be several times the usual target.
_FEWEST_NEIGHBOURS = 50


class Rate(NamedTuple):
    """An FMR, with its 95% interval over people."""

    value: float
    low: float
    high: float


def kept_photos(people: np.ndarray, most: int = MOST_PHOTOS) -> np.ndarray:
    """The rows of at most `most` photos of each person, drawn at random."""
    shuffled = np.random.default_rng(0).permutation(len(people))
    return np.sort(shuffled[first_of_each(people[shuffled], most)])


def everyones_fmr(templates: Templates, people: np.ndarray, threshold: float) -> Rate:
    errors = count_errors(AllPairs(templates, people, people.max() + 1), [threshold])
    evidence = errors["fmr"].evidence()
    return Rate(evidence.rate, *evidence.interval())


def draw_neighbourhoods(looks: np.ndarray, num_people: int) -> np.ndarray:
    """One mask over the faces for each neighbourhood. Among few people, each is a larger share."""
    return draw(looks, np.random.default_rng(0), max(SHARE, _FEWEST_NEIGHBOURS / num_people))


def lookalikes_fmr(
    templates: Templates, people: np.ndarray, threshold: float, neighbourhoods: np.ndarray
) -> Rate:
    """Noise in the neighbourhoods' rates raises their percentile, so the two ends differ in kind.

    The lower is a percentile of their lower ends. The upper is from resampling the people.
    """
    population = Population(templates, people)
    copies = np.stack(list(person_weights(population.num_people, _REPLICATES, seed=0)), axis=1)
    rates, lows, resampled, sizes = [], [], [], []
    for members in neighbourhoods:
        tail = population.tail(members, threshold, fmr=0)
        if not tail.impostors:
            continue
        evidence = tail.evidence(threshold)
        matched = tail.pairs.where(tail.pairs.scores > np.float32(threshold))
        present = tail.photos > 0
        pairs = impostor_pairs(tail.photos[present, None] * copies[present])
        resampled.append((copies[matched.a] * copies[matched.b]).sum(axis=0) / np.maximum(pairs, 1))
        rates.append(evidence.rate)
        lows.append(evidence.interval()[0])
        sizes.append(tail.impostors)
    if not rates:
        return Rate(math.nan, 0.0, 1.0)
    rate, replicates = float(high_percentile(np.array(rates))), high_percentile(np.array(resampled))
    high = max(
        rate + interval(replicates)[1] - np.median(replicates),
        rate + _UNSEEN / np.median(sizes),
        np.percentile(rates, _OTHER_DRAWS[1]),
    )
    return Rate(rate, float(np.percentile(lows, _OTHER_DRAWS[0])), min(1.0, float(high)))


def disagreement(strict_fmr: float, loose_fmr: float) -> str:
    """Why an FMR from these links may be far from what true names would give, or ""."""
    if strict_fmr <= _MOST_SPREAD * loose_fmr:
        return ""
    return (
        f"the FMR is {strict_fmr:.2g} if only the surest photos are linked, and {loose_fmr:.2g} if "
        "doubtful ones are too"
    )
