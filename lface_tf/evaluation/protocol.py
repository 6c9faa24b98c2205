"""Scored pairs with their people and groups, from arrays: all pairs, a list, or given scores."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.evaluation.roster import Roster, digest_of, pair_codes
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.paths import loose_tail
from lface_tf.formats.status import LOW_QUALITY, NO_FACE, Failure
from lface_tf.metrics.catalogue import Key
from lface_tf.metrics.clusters import cluster_people
from lface_tf.metrics.identification import Search
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs, ListedPairs, Pairs, Trials

Masks = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Images:
    """The images to evaluate, sorted by path, each with its person.

    Attributes:
        left_out: images that are known to be of no use, with the reasons.
        details: what is unknown about them, for metrics.json.
        named: False for the rows of an array, whose paths are just their people, in any order.
    """

    paths: list[str]
    people: list[str]
    groups: Masks = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    named: bool = True


@dataclasses.dataclass(frozen=True)
class Listed:
    """The pairs of a list.

    Attributes:
        rows: their places in the file that they came from.
        ends: the places of their two images, (2, pairs).
        groups: the list's own, as masks over the pairs.
    """

    rows: np.ndarray
    ends: np.ndarray
    same: np.ndarray
    folds: np.ndarray
    groups: Masks


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Scored pairs, ready to audit.

    Attributes:
        people: names by index. Empty where the pairs do not say who is in them. Someone whose
            every face was missed is among them, so that all models are resampled alike.
        families: the masks of the "groups" and the "clusters", for `trials.within`.
        details: what was left out and what is unknown, for metrics.json.
        lost: each person's genuine pairs that a missed face left unscored, if a face was missed.
        uncalibrated: the same pairs by plain cosine, if they were calibrated.
        search: the same images as a gallery and probes, if some were enrolled.
    """

    trials: Trials
    people: list[str]
    families: dict[str, Masks]
    roster: Roster
    details: dict[str, Any]
    folds: np.ndarray | None = None
    lost: dict[Key, np.ndarray] = dataclasses.field(default_factory=dict)
    uncalibrated: Trials | None = None
    search: Search | None = None


def all_pairs(
    images: Images,
    embedded: Embeddings,
    calibration: Calibration | None = None,
    seed: int = 0,
    enrolled: np.ndarray | None = None,
) -> Protocol:
    """`embedded` is in the order of `images`, and `enrolled` is a mask over them."""
    present, asked, details = _attendance(images, embedded.failures)
    names, own = np.unique(np.array(images.people)[asked], return_inverse=True)
    ids, size = np.zeros(len(asked), int), len(names)
    ids[asked] = own
    people, paths = ids[present], [*itertools.compress(images.paths, asked)]
    templates, raw = _templates(embedded, calibration, names.tolist(), details)
    groups = {name: mask[present] for name, mask in images.groups.items()}

    def genuine(mask: np.ndarray) -> np.ndarray:
        counts = np.bincount(ids[mask], minlength=size)
        return counts * (counts - 1) // 2

    def digest(mask: np.ndarray) -> str:
        """The same wherever the folder is, and whatever the files' extension."""
        paths = itertools.compress(images.paths, mask)
        return digest_of(map(loose_tail, paths) if images.named else sorted(paths))

    details["pairs_digest"] = digest(present)
    members = [
        (name, digest(mask & asked), _sorted_digest(ids[mask & asked]))
        for name, mask in images.groups.items()
    ]
    parts = _with_everyone(images.groups, asked) if details["no_face"] else {}
    search = None
    if enrolled is not None:
        # Someone who could not be enrolled is no stranger, so their other images are no probes.
        failed = np.setdiff1d(ids[enrolled & asked], ids[enrolled & present])
        details["identification"] = {"not_enrolled": names[failed].tolist()}
        if not (enrolled := enrolled[present]).any():
            raise LfaceError("--enrolled: no enrolled image has an embedding.")
        probes = ~enrolled & ~np.isin(people, failed)
        search = Search(templates, people, size, enrolled, probes, groups)
    return Protocol(
        AllPairs(templates, people, size),
        names.tolist(),
        {"groups": groups, "clusters": cluster_people(embedded.vectors, people, seed)},
        _roster(digest(asked), embedded.vectors, paths * images.named, names[own], [], members),
        details,
        lost={key: genuine(mask & asked) - genuine(mask & present) for key, mask in parts.items()},
        uncalibrated=AllPairs(raw, people, size) if raw else None,
        search=search,
    )


def listed_pairs(
    images: Images,
    listed: Listed,
    source: Embeddings | np.ndarray,
    calibration: Calibration | None = None,
    seed: int = 0,
) -> Protocol:
    """`source` has the images' embeddings, in their order, or each pair's score."""
    failed = source.failures if isinstance(source, Embeddings) else {}
    present, asked, details = _attendance(images, failed)
    scored, wanted = (mask[listed.ends].all(axis=0) for mask in (present, asked))
    if not scored.any():
        raise LfaceError("No pair is left to evaluate.")
    names, ids, by_folder = _people_of_pairs(images, asked, listed, wanted)
    details["resampled"] = "people" if by_folder else "linked images"
    rows, clusters, before = (np.cumsum(present) - 1)[listed.ends[:, scored]], {}, None
    if isinstance(source, Embeddings):
        details["pairs_left_out"] = int((~scored).sum())
        templates, raw = _templates(source, calibration, names, details)
        scores, before = templates.pair_scores(*rows), raw.pair_scores(*rows) if raw else None
        clusters = cluster_people(source.vectors, ids[present], seed)
    else:
        scores = source
    groups = listed.groups | {n: mask[listed.ends].all(axis=0) for n, mask in images.groups.items()}
    families = {
        "groups": {name: mask[scored] for name, mask in groups.items()},
        "clusters": {name: mask[rows].all(axis=0) for name, mask in clusters.items()},
    }

    def trials(values: np.ndarray) -> ListedPairs:
        pairs = Pairs(values, *ids[listed.ends[:, scored]])
        return ListedPairs(pairs, listed.same[scored], len(names))

    def digest(of_images: np.ndarray, of_pairs: np.ndarray) -> str:
        tails = [*map(loose_tail, itertools.compress(images.paths, of_images))]
        ends = np.sort((np.cumsum(of_images) - 1)[listed.ends[:, of_pairs]], axis=0)
        same = listed.same[of_pairs]
        return digest_of([tails, np.unique([*ends, same], axis=1).tobytes(), len(same)])

    details["pairs_digest"] = digest(present, scored)
    paths = [*itertools.compress(images.paths, asked)]
    codes = pair_codes((np.cumsum(asked) - 1)[listed.ends], listed.same, len(paths))
    missed = listed.same & wanted & ~scored
    parts = _with_everyone(groups, missed) if details["no_face"] else {}
    roster = _roster(
        digest(asked, wanted) if parts else details["pairs_digest"],
        scores if before is None else before,
        paths,
        np.array(names)[ids[asked]],
        np.sort(codes[wanted]),
        [(name, _sorted_digest(codes[mask & wanted]), "") for name, mask in groups.items()],
    )
    lost = {
        key: np.bincount(ids[listed.ends[0, mask & missed]], minlength=len(names))
        for key, mask in parts.items()
    }
    uncalibrated = None if before is None else trials(before)
    folds = listed.folds[scored]
    return Protocol(trials(scores), names, families, roster, details, folds, lost, uncalibrated)


def unnamed_pairs(listed: Listed, scores: np.ndarray, unscored_genuine: int = 0) -> Protocol:
    """Scores that come with no paths, so that each pair has to stand for a person."""
    size = len(scores) + unscored_genuine
    trials = ListedPairs(Pairs(scores, *listed.ends), listed.same, size)
    lost: dict[Key, np.ndarray] = (
        {(): (np.arange(size) >= len(scores)).astype(int)} if unscored_genuine else {}
    )
    digest = digest_of([listed.same.tobytes()])
    members = [(name, _sorted_digest(listed.rows[m]), "") for name, m in listed.groups.items()]
    roster = _roster(digest, scores, [], np.array([], str), listed.same, members)
    details = {"resampled": "pairs", "pairs_digest": digest}
    families = {"groups": listed.groups, "clusters": {}}
    return Protocol(trials, [], families, roster, details, listed.folds, lost)


def _attendance(
    images: Images, failures: Mapping[str, Failure]
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Masks of the images that have a score, and of those or with no face; and the counts."""
    failed = images.left_out | {path: failure.reason for path, failure in failures.items()}
    present = np.array([path not in failed for path in images.paths])
    codes = np.array([failures[path].status if path in failures else "" for path in images.paths])
    no_face, poor = np.isin(codes, (NO_FACE, LOW_QUALITY)), codes == LOW_QUALITY

    def missed(mask: np.ndarray | slice) -> dict[str, int]:
        return {"no_face": int(no_face[mask].sum()), "low_quality": int(poor[mask].sum())}

    details = {
        "images": int(present.sum()),
        "images_left_out": dict(sorted(failed.items())),
        **missed(slice(None)),
        "groups": {n: {"images": int(m.sum()), **missed(m)} for n, m in images.groups.items()},
    }
    return present, present | no_face, details | images.details


def _templates(
    embedded: Embeddings,
    calibration: Calibration | None,
    people: list[str],
    details: dict[str, Any],
) -> tuple[Templates, Templates | None]:
    """The templates, and the plain ones if those are calibrated."""
    plain, features = Templates.of(embedded.vectors), embedded.features
    if calibration is None:
        return plain, None
    calibration.check_model(embedded.model, embedded.vectors.shape[1])
    calibration.check_features(
        embedded.features_model, 0 if features is None else features.shape[1]
    )
    vouched = bool(embedded.model and calibration.model)
    details["calibration"] = calibration.summary() | {
        "people_in_cohort": calibration.overlap(people),
        "looks_foreign": not vouched and calibration.looks_foreign(embedded.vectors),
    }
    return calibration.templates(embedded.vectors, features), plain


def _people_of_pairs(
    images: Images, asked: np.ndarray, listed: Listed, wanted: np.ndarray
) -> tuple[list[str], np.ndarray, bool]:
    """Names, each `asked` image's person, and whether the folders gave them.

    Where the folders contradict the pairs, people are the images that genuine pairs connect.
    """
    (first, second), same = listed.ends[:, wanted], listed.same[wanted]
    ids = np.zeros(len(asked), int)
    names, ids[asked] = np.unique(np.array(images.people)[asked], return_inverse=True)
    if ((ids[first] == ids[second]) == same).mean() > 0.99:
        return names.tolist(), ids, True
    links = coo_array((np.ones(same.sum()), (first[same], second[same])), (len(asked),) * 2)
    linked = connected_components(links, directed=False)[1][asked]
    _, starts, ids[asked] = np.unique(linked, return_index=True, return_inverse=True)
    return np.array(images.paths)[asked][starts].tolist(), ids, False


def _with_everyone(groups: Masks, everyone: np.ndarray) -> dict[Key, np.ndarray]:
    return {(): everyone} | {("groups", name): mask for name, mask in groups.items()}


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
