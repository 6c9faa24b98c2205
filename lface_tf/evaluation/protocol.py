"""Scored pairs with their people and groups, from arrays: all pairs, a list, or given scores."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.evaluation.images import Images, Listed, Masks, columns_of, judged_values
from lface_tf.evaluation.provenance import content_digest
from lface_tf.evaluation.recurring import Recurring, find_recurring
from lface_tf.evaluation.roster import Roster, digest_of, pair_codes
from lface_tf.evaluation.sections.coverage import REFUSED, Coverage, statuses_of
from lface_tf.evaluation.verdict import Sample
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.paths import loose_tail
from lface_tf.formats.status import Failure
from lface_tf.metrics.clusters import cluster_people
from lface_tf.metrics.copies import Copies, find_copies
from lface_tf.metrics.identification import Search
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs, ListedPairs, Pairs, Trials

Lost = dict[str | None, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ScoredPhotos:
    """The images that have an embedding. Everything here has a row for each.

    Attributes:
        people: each one's person, as a place in `Protocol.people`.
        templates: as they are scored, with the calibration if there is one.
        groups: those of the attributes.
        recurring: this alone has a row for each person.
    """

    embedded: Embeddings
    people: np.ndarray
    templates: Templates
    groups: Masks
    copies: Copies
    recurring: Recurring
    calibration: Calibration | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    """Scored pairs, ready to audit.

    Attributes:
        people: names by index. Empty where the pairs do not say who is in them. Someone whose
            every face was missed is among them, so that all models are resampled alike.
        groups, clusters: masks for `trials.within`.
        samples: the pairs that a requirement must be met on. Where photos or people recur, a second
            sample has each once.
        content: a digest of the embeddings or the scores.
        photos: None where scores were given.
        lost: each person's genuine pairs that a missed face left unscored, if a face was missed.
        uncalibrated: the same pairs by plain cosine, if they were calibrated.
        search: the same images as a gallery and probes, if some were enrolled.
        not_enrolled: the people whose every enrolled image gave no face.
    """

    trials: Trials
    people: list[str]
    groups: Masks
    clusters: Masks
    samples: list[Sample]
    roster: Roster
    coverage: Coverage
    content: str
    photos: ScoredPhotos | None = None
    folds: np.ndarray | None = None
    lost: Lost = dataclasses.field(default_factory=dict)
    uncalibrated: Trials | None = None
    search: Search | None = None
    not_enrolled: list[str] = dataclasses.field(default_factory=list)

    @property
    def labels_digest(self) -> str:
        """It stands for who is who, which pairs are asked for, and who is in which group."""
        roster = self.roster
        return content_digest([roster.digest, *roster.people, roster.pairs, *roster.groups.flat])


def all_pairs(
    images: Images,
    embedded: Embeddings,
    calibration: Calibration | None = None,
    seed: int = 0,
    enrolled: np.ndarray | None = None,
    thumbnails: np.ndarray | None = None,
) -> Protocol:
    """`embedded` and `thumbnails` are in the order of `images`. `enrolled` is a mask over them."""
    present, asked = _attendance(images, embedded.failures)
    names, ids = _people_of_folders(images, asked)
    photos = _scored_photos(images, present, ids, embedded, calibration, thumbnails)
    size = len(names)
    trials = AllPairs(photos.templates, photos.people, size)

    def lost(groups: Masks, kept: np.ndarray, people: np.ndarray) -> Lost:
        def genuine(mask: np.ndarray) -> np.ndarray:
            counts = np.bincount(people[mask], minlength=size)
            return counts * (counts - 1) // 2

        missed = asked & ~present
        return _lost(groups, missed, lambda g: genuine(g & (kept | missed)) - genuine(g & kept))

    def sample(copies: np.ndarray, people: np.ndarray) -> Sample:
        kept = _spread(~copies, present)
        whole = not copies.any() and np.array_equal(people, ids)
        return Sample(
            trials if whole else AllPairs(photos.templates.take(~copies), people[kept], size),
            columns_of(images.columns, kept),
            list(judged_values(images.groups, images.columns)),
            lost(_values(images.columns), kept, people),
        )

    def digest(mask: np.ndarray) -> str:
        """The same wherever the folder is, and whatever the files' extension."""
        paths = itertools.compress(images.paths, mask)
        return digest_of(map(loose_tail, paths) if images.named else sorted(paths))

    of_own, of_others = photos.copies
    samples = [sample(of_own, ids)]
    if of_others.any() or photos.recurring.sets():
        samples.append(sample(of_own | of_others, photos.recurring.same_as[ids]))
    members = [
        (name, digest(mask & asked), _sorted_digest(ids[mask & asked]))
        for name, mask in images.groups.items()
    ]
    paths = [*itertools.compress(images.paths, asked)] if images.named else []
    search, not_enrolled = None, []
    if enrolled is not None:
        if not enrolled[present].any():
            raise LfaceError("`enrolled`: no enrolled image has an embedding.")
        # Someone who could not be enrolled is no stranger, so their other images are no probes.
        failed = np.setdiff1d(ids[enrolled & asked], ids[enrolled & present])
        not_enrolled = [names[person] for person in failed]
        gallery = enrolled[present]
        probes = ~gallery & ~np.isin(photos.people, failed)
        search = Search(photos.templates, photos.people, size, gallery, probes, photos.groups)
    plain = AllPairs(Templates.of(embedded.vectors), photos.people, size) if calibration else None
    owners = np.array(names)[ids[asked]]
    return Protocol(
        trials=trials,
        people=names,
        groups=photos.groups,
        clusters=cluster_people(embedded.vectors, photos.people, seed),
        samples=samples,
        roster=_roster(digest(asked), embedded.vectors, paths, owners, [], members),
        coverage=dataclasses.replace(_coverage(images, embedded), pairs_digest=digest(present)),
        content=content_digest([embedded.vectors]),
        photos=photos,
        lost=lost(images.groups, present, ids),
        uncalibrated=plain,
        search=search,
        not_enrolled=not_enrolled,
    )


def listed_pairs(
    images: Images,
    listed: Listed,
    source: Embeddings | np.ndarray,
    calibration: Calibration | None = None,
    seed: int = 0,
    thumbnails: np.ndarray | None = None,
) -> Protocol:
    """`source` has the images' embeddings, in their order, or each pair's score."""
    present, asked = _attendance(images, source.failures if isinstance(source, Embeddings) else {})
    scored, wanted = listed.both(present), listed.both(asked)
    if not scored.any():
        raise LfaceError("No pair is left to evaluate.")
    names, ids, by_folder = _people_of_pairs(images, asked, listed, wanted)
    photos, plain, clusters = None, None, {}
    if isinstance(source, Embeddings):
        photos = _scored_photos(images, present, ids, source, calibration, thumbnails)
        rows = (np.cumsum(present) - 1)[listed.ends[:, scored]]
        scores = photos.templates.pair_scores(*rows)
        plain = Templates.of(source.vectors).pair_scores(*rows) if calibration else None
        found = cluster_people(source.vectors, photos.people, seed)
        clusters = {name: mask[rows].all(axis=0) for name, mask in found.items()}
        coverage = _coverage(images, source)
        coverage = dataclasses.replace(coverage, pairs_left_out=int((~scored).sum()))
    else:
        scores, coverage = source, Coverage.measure(images, {})
    groups, columns = listed.all_groups(images), listed.all_columns(images)

    def trials(values: np.ndarray) -> ListedPairs:
        pairs = Pairs(values, *ids[listed.ends[:, scored]])
        return ListedPairs(pairs, listed.same[scored], len(names))

    def lost(groups: Masks) -> Lost:
        def by_person(mask: np.ndarray) -> np.ndarray:
            missed = mask & listed.same & wanted & ~scored
            return np.bincount(ids[listed.ends[0, missed]], minlength=len(names))

        return _lost(groups, wanted & ~scored, by_person)

    def sample(kept: np.ndarray) -> Sample:
        judged, unscored = list(judged_values(groups, columns)), lost(_values(columns))
        own = trials(scores).within(kept[scored])
        return Sample(own, columns_of(columns, kept), judged, unscored)

    def digest(of_images: np.ndarray, of_pairs: np.ndarray) -> str:
        tails = [*map(loose_tail, itertools.compress(images.paths, of_images))]
        ends = np.sort((np.cumsum(of_images) - 1)[listed.ends[:, of_pairs]], axis=0)
        same = listed.same[of_pairs]
        return digest_of([tails, np.unique([*ends, same], axis=1).tobytes(), len(same)])

    samples = [sample(scored)]
    if photos and (copies := photos.copies.of_own | photos.copies.of_others).any():
        samples.append(sample(listed.both(_spread(~copies, present))))
    paths = [*itertools.compress(images.paths, asked)]
    codes = pair_codes((np.cumsum(asked) - 1)[listed.ends], listed.same, len(paths))
    roster = _roster(
        digest(asked, wanted),
        scores if plain is None else plain,
        paths,
        np.array(names)[ids[asked]],
        np.sort(codes[wanted]),
        [(name, _sorted_digest(codes[mask & wanted]), "") for name, mask in groups.items()],
    )
    return Protocol(
        trials=trials(scores),
        people=names,
        groups={name: mask[scored] for name, mask in groups.items()},
        clusters=clusters,
        samples=samples,
        roster=roster,
        coverage=dataclasses.replace(
            coverage,
            resampled="people" if by_folder else "linked images",
            pairs_digest=digest(present, scored),
        ),
        content=content_digest([photos.embedded.vectors if photos else scores]),
        photos=photos,
        folds=listed.folds[scored],
        lost=lost(groups),
        uncalibrated=None if plain is None else trials(plain),
    )


def unnamed_pairs(listed: Listed, scores: np.ndarray, unscored_genuine: int = 0) -> Protocol:
    """Scores that come with no paths, so that each pair has to stand for a person."""
    size = len(scores) + unscored_genuine
    trials = ListedPairs(Pairs(scores, *listed.ends), listed.same, size)
    lost: Lost = {None: (np.arange(size) >= len(scores)).astype(int)} if unscored_genuine else {}
    digest = digest_of([listed.same.tobytes()])
    members = [(name, _sorted_digest(listed.rows[m]), "") for name, m in listed.groups.items()]
    return Protocol(
        trials=trials,
        people=[],
        groups=listed.groups,
        clusters={},
        samples=[Sample(trials, listed.all_columns(Images([], [])), list(listed.groups), lost)],
        roster=_roster(digest, scores, [], np.array([], str), listed.same, members),
        coverage=Coverage(resampled="pairs", pairs_digest=digest),
        content=content_digest([scores]),
        folds=listed.folds,
        lost=lost,
    )


def _attendance(images: Images, failures: Mapping[str, Failure]) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the images that have a score, and of those or with a missed face."""
    failed = images.left_out.keys() | failures.keys()
    present = np.array([path not in failed for path in images.paths])
    return present, present | np.isin(statuses_of(images, failures), REFUSED)


def _coverage(images: Images, embedded: Embeddings) -> Coverage:
    coverage = Coverage.measure(images, embedded.failures)
    return dataclasses.replace(coverage, several_faces=len(embedded.several_faces))


def _scored_photos(
    images: Images,
    present: np.ndarray,
    ids: np.ndarray,
    embedded: Embeddings,
    calibration: Calibration | None,
    thumbnails: np.ndarray | None,
) -> ScoredPhotos:
    vectors, features = embedded.vectors, embedded.features
    if calibration:
        calibration.check_model(embedded.model, vectors.shape[1])
        channels = 0 if features is None else features.shape[1]
        calibration.check_features(embedded.features_model, channels)
    return ScoredPhotos(
        embedded=embedded,
        people=ids[present],
        templates=calibration.templates(vectors, features)
        if calibration
        else Templates.of(vectors),
        groups={name: mask[present] for name, mask in images.groups.items()},
        copies=find_copies(
            vectors, ids[present], thumbnails, [mask[present] for mask in images.groups.values()]
        ),
        recurring=find_recurring(vectors, ids[present], ids.max() + 1, calibration),
        calibration=calibration,
    )


def _people_of_folders(images: Images, asked: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Names, and each `asked` image's person."""
    names, own = np.unique(np.array(images.people)[asked], return_inverse=True)
    return names.tolist(), _spread(own, asked)


def _people_of_pairs(
    images: Images, asked: np.ndarray, listed: Listed, wanted: np.ndarray
) -> tuple[list[str], np.ndarray, bool]:
    """Names, each `asked` image's person, and whether the folders gave them.

    Where the folders contradict the pairs, people are the images that genuine pairs connect.
    """
    (first, second), same = listed.ends[:, wanted], listed.same[wanted]
    names, ids = _people_of_folders(images, asked)
    if ((ids[first] == ids[second]) == same).mean() > 0.99:
        return names, ids, True
    links = coo_array((np.ones(same.sum()), (first[same], second[same])), (len(asked),) * 2)
    linked = connected_components(links, directed=False)[1][asked]
    _, starts, ids[asked] = np.unique(linked, return_index=True, return_inverse=True)
    return np.array(images.paths)[asked][starts].tolist(), ids, False


def _spread(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`values` at the places of `mask`, and zeros elsewhere."""
    whole = np.zeros(len(mask), values.dtype)
    whole[mask] = values
    return whole


def _values(columns: dict[str, Masks]) -> Masks:
    return {name: mask for values in columns.values() for name, mask in values.items()}


def _lost(groups: Masks, missed: np.ndarray, count: Callable[[np.ndarray], np.ndarray]) -> Lost:
    """`count` of everyone and of each group, unless nothing was `missed`."""
    if not missed.any():
        return {}
    return {None: count(np.ones_like(missed)), **{n: count(mask) for n, mask in groups.items()}}


def _sorted_digest(values: np.ndarray) -> str:
    return digest_of([np.sort(values).tobytes()])


def _roster(
    digest: str,
    source: np.ndarray,
    paths: list[str],
    people: np.ndarray,
    pairs: np.ndarray | list[int],
    groups: Sequence[tuple[str, str, str]],
) -> Roster:
    sample = source.reshape(len(source), -1)[:, 0].astype(np.float32)
    arrays = np.array(paths, str), people, np.array(pairs, np.int64), np.array(groups, str)
    return Roster(digest, _sorted_digest(sample), *arrays)
