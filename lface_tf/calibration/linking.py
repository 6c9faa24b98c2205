"""Finds which photos are of one person: in a log with no names, or under several names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from lface_tf.calibration.formula import chunks
from lface_tf.calibration.link_space import LinkSpace, without_repeats
from lface_tf.metrics.templates import unit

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
