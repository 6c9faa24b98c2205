"""A fitted method with its threshold, and the file that holds them."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.calibration.formulas import CohortSample, Formula
from lface_tf.calibration.linking import (
    MOST_PHOTOS,
    disagreement,
    everyones_fmr,
    find_crowds,
    in_mixed_folders,
    kept_photos,
    link,
    merge_names,
    names_joined,
)
from lface_tf.calibration.methods import FIT, LOAD
from lface_tf.calibration.settings import METHODS, THRESHOLD_FOR
from lface_tf.calibration.templates import Templates, unit
from lface_tf.calibration.threshold import (
    Measured,
    check_supports,
    held_out_templates,
    lookalike_threshold,
    measure,
    small_cohort_margin,
)
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.folders import loose_name
from lface_tf.metrics.pairs import AllPairs
from lface_tf.storage import open_arrays, stamp, unstamp, write_arrays

# MERGED: Checks the arrays that a program hands to a calibration.


MIN_PEOPLE, MAX_IMAGES = 10, 50_000
_LIMITS = f"A cohort needs at least {MIN_PEOPLE} people and at most {MAX_IMAGES:,} images"


def checked_rows(name: str, values: Any, count: int | None = None) -> np.ndarray:
    """`values` as one row of finite numbers an image."""
    try:
        rows = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise LfaceError(
            f"{name} must be one row of numbers an image, all of one length."
        ) from None
    if rows.ndim != 2 or not rows.shape[1] or count not in (None, len(rows)):
        wanted = "one row an image" if count is None else f"{count:,} rows, one an image"
        raise LfaceError(f"{name} must have {wanted}; got shape {rows.shape}.")
    if (bad := ~np.isfinite(rows).all(axis=1)).any():
        raise LfaceError(f"{name}: row {bad.argmax()} holds NaN or infinity.")
    return rows


def numbered_people(people: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted names, and each image's place among them. Numbers keep their own order.

    An image whose name is "" has none, and takes a number of its own after those of the names.
    """
    labels = list(people)
    for row, label in enumerate(labels):
        if not isinstance(label, str | int | float | np.number) or label != label:
            raise LfaceError(f"people: row {row} must be a name or a number; got {label!r:.80}.")
    named, ids = np.array([label != "" for label in labels], bool), np.empty(len(labels), int)
    names, ids[named] = np.unique(np.array(labels)[named], return_inverse=True)
    ids[~named] = len(names) + np.arange(np.count_nonzero(~named))
    return names, ids


def check_images(images: int) -> None:
    """Refuses what can be refused before it is known who is who."""
    if not MIN_PEOPLE <= images <= MAX_IMAGES:
        raise LfaceError(f"{_LIMITS}; this has {images:,} images.")


def check_size(people: int, images: int) -> None:
    if people < MIN_PEOPLE or images > MAX_IMAGES:
        raise LfaceError(f"{_LIMITS}; this has {people:,} people and {images:,} images.")


# MERGED: From a cohort to a formula and a threshold, settling first who is who.


# Where this share of the people have no name or a second one, the names do not say who is who.
_UNRELIABLE_NAMES = 0.05
_CHECKED_PHOTOS = 8000
_UNCLEAR = (
    "hardly any are clearly of one person. Either nobody came twice, and all is well, or the "
    "model is too weak to show who did"
)
Method = Callable[[CohortSample], Formula]
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Linking:
    """What was taken for one person, beyond what the cohort's names said. It holds no name.

    Attributes:
        nameless: how many photos had no name.
        before, after: how many people there were by the names, and after linking.
        repeat_visitors: how many of the latter were put together from several of the former.
        most_photos: those of the one of them who has most.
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
    ) -> "Linking":
        parts = np.bincount(after[np.unique(before, return_index=True)[1]])
        photos = np.bincount(after)[parts > 1]
        counts = parts.sum(), np.count_nonzero(parts), len(photos), photos.max(initial=0)
        before_count, after_count, repeated, most = map(int, counts)
        return cls(nameless, before_count, after_count, repeated, most, distrust)

    def __str__(self) -> str:
        named = self.before - self.nameless
        given = [f"{named:,} names"] * bool(named)
        given += [f"{self.nameless:,} nameless photos"] * bool(self.nameless)
        linked = f"Linked {' and '.join(given)} into {self.after:,} people"
        if not self.repeat_visitors:
            return f"{linked}: nobody seems to be there twice."
        return (
            f"{linked}: {self.repeat_visitors:,} of them were there more than once, with up to "
            f"{self.most_photos:,} photos."
        )


@dataclasses.dataclass(frozen=True)
class Fitted:
    """
    Attributes:
        cohort: the faces that were used, with their people as they were settled.
        templates: theirs, each from the formula fitted to other people.
        measured: everyone's threshold.
    """

    cohort: CohortSample
    formula: Formula
    templates: Templates
    measured: Measured
    linking: Linking | None = None


def fit_cohort(
    method: Method, cohort: CohortSample, names: np.ndarray, fmr: float, strictly: bool = False
) -> Fitted:
    """`names` are those of the first of `cohort.people`. Each further one is a nameless photo.

    `strictly` makes only the surest links, for a threshold that rests on the closest strangers.
    """
    count = int(cohort.people.max()) + 1
    nameless = count - len(names)
    merged = merge_names(cohort.embeddings, cohort.people) if len(names) else cohort.people
    repeats = count - len(np.unique(merged))
    named = cohort.people < len(names)
    if repeats and (sets := names_joined(names, cohort.people[named], merged[named])):
        _log.warning(
            "These names seem to be of one person each, and are merged: %s.",
            some_of([" = ".join(map(repr, own[:4])) + " = ..." * (len(own) > 4) for own in sets]),
        )
    if nameless + repeats > _UNRELIABLE_NAMES * count:
        return _fit_log(method, cohort, nameless, fmr, strictly)
    linking = Linking.of(cohort.people, merged, nameless) if nameless or repeats else None
    return _fit(method, _renamed(cohort, merged), fmr, linking)


def _fit_log(
    method: Method, cohort: CohortSample, nameless: int, fmr: float, strictly: bool
) -> Fitted:
    links = link(cohort.embeddings, cohort.people)
    rows = kept_photos(links.usual)
    linked = links.strict if strictly else links.usual
    crowd = cohort.people[find_crowds(cohort.embeddings, linked)]
    if len(np.unique(crowd)) > MOST_PHOTOS:
        raise LfaceError(
            f"{len(crowd):,} photos pass for one visitor, but seem to be of several people whom "
            "the model cannot tell apart. A threshold set without their names would not protect "
            "them. Give each person a folder."
        )
    linking = Linking.of(cohort.people, linked, nameless)
    fitted = _fit(method, _renamed(cohort, linked).take(rows), fmr, linking)

    checked = np.random.default_rng(0).permutation(len(rows))[:_CHECKED_PHOTOS]
    templates, threshold = fitted.templates.take(checked), fitted.measured.threshold
    strict, loose = (
        everyones_fmr(templates, people[rows[checked]], threshold).value
        for people in (links.strict, links.loose)
    )
    reason = disagreement(strict, loose) if links.are_clear else _UNCLEAR
    if not reason:
        return fitted
    _log.warning(
        "The links between photos cannot be trusted: %s. Only the surest are made, so the "
        "threshold errs on the strict side, and may refuse many more genuine pairs than it need. "
        "A folder for each person would settle it.",
        reason,
    )
    linking = Linking.of(cohort.people, links.strict, nameless, reason)
    return _fit(method, _renamed(cohort, links.strict).take(rows), fmr, linking)


def _renamed(cohort: CohortSample, people: np.ndarray) -> CohortSample:
    """Each of `people` takes the lowest of their numbers in `cohort`, so that no other changes."""
    lowest = np.full(people.max() + 1, cohort.people.max())
    np.minimum.at(lowest, people, cohort.people)
    return dataclasses.replace(cohort, people=lowest[people])


def _fit(
    method: Method,
    cohort: CohortSample,
    fmr: float,
    linking: Linking | None,
) -> Fitted:
    try:
        check_size(len(np.unique(cohort.people)), len(cohort))
        check_supports(cohort.people, fmr)
    except LfaceError as error:
        raise LfaceError(f"{linking or ''} {error}".strip()) from None
    formula = method(cohort)
    templates = held_out_templates(formula, cohort)
    return Fitted(cohort, formula, templates, measure(templates, cohort.people, fmr), linking)


# MERGED: A fitted method with its threshold, and the file that holds them.


# A threshold whose FMR is this many times the target, or this many times less, gets a warning.
_FAR = 3


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise LfaceError(f"method must be one of {', '.join(METHODS)}; got {name!r}.")
    return name


def _check_threshold_for(whom: str) -> None:
    if whom not in THRESHOLD_FOR:
        choices = ", ".join(THRESHOLD_FOR)
        raise LfaceError(f"`threshold_for` must be one of {choices}; got {whom!r}.")


def _name_digest(person: object) -> str:
    name = loose_name(str(person).rpartition("/")[2])
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]


def _genuine_scores(fitted: Fitted) -> np.ndarray:
    """Among ten photos of each person at most, so that no frequent visitor outweighs the rest."""
    rows = fitted.cohort.sample_rows(MAX_IMAGES, per_person=10)
    people = fitted.cohort.people[rows]
    return AllPairs(fitted.templates.take(rows), people, people.max() + 1).genuine.scores


def check_unused(path: Path) -> None:
    """Refuses to replace a calibration, which a gallery may depend on."""
    if path.is_file() and path.stat().st_size:
        raise LfaceError(
            f"{path} already exists, and a gallery that was made with it does not open without "
            "it. Write to another path, or pass `overwrite` to replace it."
        )


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A cohort, and the threshold that gave `fmr` on faces that were not in it.

    >>> faces = np.random.default_rng(0).normal(size=(400, 32))
    >>> calibration = lf.Calibration.fit(faces, np.arange(400) // 2, fmr=0.01, method="offset")
    >>> calibration.save("calibration.npz")
    >>> vectors, offsets = lf.Calibration.load("calibration.npz").templates(faces[:3])
    >>> vectors.shape, offsets.shape
    ((3, 32), (3,))

    Attributes:
        cohort: the method, fitted to the cohort.
        false_matches: how many impostor pairs were above everyone's threshold.
        model: the fingerprint of the model that made the embeddings, if known.
        people: digests of the cohort's names, one a person, to notice them in a test set.
            That of a person with no name is "".
        name: the method's name. Files before format 3 do not hold it.
        images: how many images the cohort had, or 0 in those files.
        impostors: how many impostor pairs the threshold was set on.
        features_model: the fingerprint of the network whose features it needs, if known.
        features_path: where that network is, or "" if it is the model itself.
        curve: rising thresholds, and everyone's FMR at each. Files before format 3 do not hold it.
        threshold_for: whose FMR `threshold` holds to `fmr`: "everyone" or "lookalikes".
        headroom: how far `threshold` is above everyone's.
        linking: what was taken for one person beyond what the names said, if anything.
        other_names: digests of the names that were merged into those of `people`.
        margin: how much of `headroom` is there because the cohort was small.
        genuine: how many of the cohort's genuine pairs were scored, or 0 before format 5.
        refused, refused_for_everyone: how many of them `threshold` refuses, and everyone's.
    """

    cohort: Formula
    threshold: float
    fmr: float
    false_matches: int
    model: str
    people: list[str]
    name: str = ""
    images: int = 0
    impostors: int = 0
    features_model: str = ""
    features_path: str = ""
    curve: np.ndarray | None = dataclasses.field(default=None, repr=False)
    threshold_for: str = "everyone"
    headroom: float = 0.0
    linking: Linking | None = None
    other_names: list[str] = dataclasses.field(default_factory=list, repr=False)
    margin: float = 0.0
    genuine: int = 0
    refused: int = 0
    refused_for_everyone: int = 0

    def __post_init__(self) -> None:
        if not self.impostors:
            object.__setattr__(self, "impostors", round(self.false_matches / self.fmr))

    @classmethod
    def fit(
        cls,
        embeddings: np.ndarray,
        people: Sequence[str] | Sequence[int] | np.ndarray | None = None,
        *,
        fmr: float = 1e-3,
        method: str = "auto",
        model: str = "",
        features: np.ndarray | None = None,
        features_model: str = "",
        features_path: str | Path = "",
        threshold_for: str = "lookalikes",
    ) -> "Calibration":
        """Fits `method` to a cohort, and sets the threshold that holds its look-alikes to `fmr`.

        Without `people`, or where a name is "", the photos of one person are found and linked.
        So are those under a name that is not one person's, such as a day in a log.
        """
        fit = FIT[_known_method(method)]
        if not 0 < fmr < 1:
            raise LfaceError(f"`fmr` must be above 0 and below 1; got {fmr}.")
        _check_threshold_for(threshold_for)
        if people is None:
            people = [""] * len(checked_rows("embeddings", embeddings))
        names, ids = numbered_people(people)
        check_images(len(ids))
        embeddings = checked_rows("embeddings", embeddings, len(ids))
        if (blank := ~embeddings.any(axis=1)).any():
            raise LfaceError(f"embeddings: row {blank.argmax()} is all zeros.")
        if features is not None:
            features = checked_rows("features", features, len(ids))
        if (mixed := in_mixed_folders(embeddings, ids)).any():
            _log.warning(
                "The photos under these names are not of one person, so who is who among them is "
                "found from the faces: %s.",
                some_of(
                    [repr(str(name)) for name in names[np.isin(range(len(names)), ids[mixed])]]
                ),
            )
            kept = ["" if own else name for name, own in zip(people, mixed, strict=True)]
            names, ids = numbered_people(kept)
        check_size(len(np.unique(ids)), len(ids))

        cohort = CohortSample(unit(embeddings), ids, features)
        fitted = fit_cohort(fit, cohort, names, fmr, strictly=threshold_for == "lookalikes")
        formula, everyone = fitted.formula, fitted.measured
        threshold, margin = everyone.threshold, 0.0
        if threshold_for == "lookalikes":
            margin = small_cohort_margin(fitted.templates, fitted.cohort, fmr)
            threshold = lookalike_threshold(fitted.templates, fitted.cohort, fmr, everyone) + margin
        genuine = _genuine_scores(fitted)
        digests = dict(enumerate(map(_name_digest, names)))
        used = [digests.pop(person, "") for person in np.unique(fitted.cohort.people).tolist()]
        return cls(
            formula,
            threshold=threshold,
            fmr=float(fmr),
            false_matches=everyone.false_matches,
            model=model,
            people=sorted(used),
            name=method,
            images=len(ids),
            impostors=everyone.impostors,
            features_model=features_model if formula.feature_size else "",
            features_path=str(features_path) if formula.feature_size else "",
            curve=everyone.curve,
            threshold_for=threshold_for,
            headroom=threshold - everyone.threshold,
            linking=fitted.linking,
            other_names=sorted(digests.values()),
            margin=margin,
            genuine=len(genuine),
            refused=int(np.count_nonzero(genuine <= threshold)),
            refused_for_everyone=int(np.count_nonzero(genuine <= everyone.threshold)),
        )

    @property
    def needs_features(self) -> bool:
        """Whether a template is made from the network's features as well as its embedding."""
        return bool(self.cohort.feature_size)

    @property
    def reason(self) -> str:
        """What the method chose for this cohort and why, if it had a choice."""
        return self.cohort.reason

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies how templates are made, whatever the threshold. Galleries store it."""
        settings = json.dumps(dataclasses.asdict(self.cohort.method), sort_keys=True)
        digest = hashlib.sha256(settings.encode())
        for _, values in sorted(self.cohort.arrays().items()):
            digest.update(np.ascontiguousarray(values).tobytes())
        return digest.hexdigest()[:16]

    def templates(self, embeddings: np.ndarray, features: np.ndarray | None = None) -> Templates:
        """Each row's template, which depends on that row alone."""
        if not len(embeddings):
            return Templates.of(self.cohort.embeddings[:0])
        embeddings = checked_rows("embeddings", embeddings)
        self.check_model("", embeddings.shape[1])
        if not self.needs_features:
            return self.cohort.templates(embeddings)
        if features is not None:
            features = checked_rows("features", features, len(embeddings))
        self.check_features("", 0 if features is None else features.shape[1])
        return self.cohort.templates(embeddings, features)

    def fmr_at(self, threshold: float, threshold_for: str = "") -> float | None:
        """The FMR that `threshold` gave on the cohort, or None in a file before format 3.

        It is that of those whom the calibration's own threshold is for, unless "everyone" is asked.
        """
        if self.curve is None:
            return None
        return float(np.interp(threshold - self._headroom(threshold_for), *self.curve))

    def threshold_at(self, fmr: float, threshold_for: str = "") -> float | None:
        """The threshold that gave `fmr` on the cohort, or None if it has too few pairs to say.

        One for look-alikes keeps the same `headroom` at every FMR, unless "everyone" is asked.
        """
        headroom = self._headroom(threshold_for)
        if self.curve is None or fmr * self.impostors < 1:
            return self.threshold if fmr == self.fmr else None
        return float(np.interp(fmr, *self.curve[::-1, ::-1])) + headroom

    def _headroom(self, threshold_for: str) -> float:
        if threshold_for not in ("", "everyone", self.threshold_for):
            _check_threshold_for(threshold_for)
            raise LfaceError("This calibration was not made with `threshold_for=lookalikes`.")
        return 0.0 if threshold_for == "everyone" else self.headroom

    def threshold_warning(self, threshold: float) -> str:
        """A warning if `threshold` seems to be meant for other scores than these, or ""."""
        found = self.fmr_at(threshold)
        if found is None or self.fmr / _FAR <= found <= self.fmr * _FAR:
            return ""
        gives = f"an FMR of {found:.2g}" if found else "no false match at all"
        among = "look-alikes in " if self.threshold_for == "lookalikes" else ""
        return (
            f"A threshold of {threshold:g} gives {gives} on {among}the calibration's cohort, where "
            f"its own, {self.threshold:.4f}, gives {self.fmr:g}. Each calibration has its own "
            "scale: was this threshold set for another?"
        )

    def check_model(self, fingerprint: str, size: int) -> None:
        """Refuses embeddings that are known to come from another model."""
        own = self.cohort.embeddings.shape[1]
        if size != own:
            raise LfaceError(
                f"The calibration was made for another model: its embeddings have {own} "
                f"dimensions, and these have {size}."
            )
        if fingerprint and self.model and fingerprint != self.model:
            raise LfaceError(
                f"The calibration was made for another model ({self.model}, not {fingerprint}). "
                "Run `lface calibrate` with this one."
            )

    def check_features(self, fingerprint: str, size: int) -> None:
        """Refuses features that it needs and lacks (`size` 0), or that are another network's."""
        if not self.needs_features:
            return
        own, known = self.cohort.feature_size, fingerprint and self.features_model
        source = f" `appearance_from={self.features_path}`" if self.features_path else ""
        if not size:
            problem = "there are none"
        elif size != own:
            problem = f"these have {size} channels, not {own}"
        elif known and fingerprint != self.features_model:
            problem = f"these are from network {fingerprint}, not {self.features_model}"
        else:
            return
        raise LfaceError(
            f"The calibration needs each image's features beside its embedding, and {problem}. "
            f"`lface embed{source}` writes them."
            + " If they came from a second model, name it with `appearance_from`."
            * (not source)
        )

    def looks_foreign(self, embeddings: np.ndarray) -> bool:
        """Whether the faces avoid the directions that the cohort fills, as another model's do.

        The measure is the mean squared cosine to the cohort, whose own faces show what to expect.
        Each face's highest 15% are left out: in the cohort, they hold its own person's photos.
        Unrelated directions then give 0.52 over the dimension.
        """
        cohort, faces = (
            unit(rows[:: 1 + len(rows) // 1000]) for rows in (self.cohort.embeddings, embeddings)
        )
        expected, found = (
            np.sort((rows @ cohort.T) ** 2)[:, : int(0.85 * len(cohort))].mean()
            for rows in (cohort, faces)
        )
        chance = 0.52 / cohort.shape[1]
        return bool(expected > 1.5 * chance and found < (expected + 2 * chance) / 3)

    def overlap(self, people: Iterable[str]) -> list[str]:
        """Those of `people` whose name is in the cohort.

        A folder's name that several of them share, as `mother` in `<family>/mother`, names nobody.
        """
        digests = {person: _name_digest(person) for person in sorted(set(people))}
        holders = Counter(digests.values())
        known = {digest for digest in (*self.people, *self.other_names) if holders[digest] == 1}
        return [person for person, digest in digests.items() if digest in known]

    def summary(self) -> dict[str, Any]:
        """Everything but the arrays and the names, for JSON."""
        left_out = ("cohort", "people", "curve", "other_names")
        fields = [field.name for field in dataclasses.fields(self) if field.name not in left_out]
        method = dataclasses.asdict(self.cohort.method)
        linking = dataclasses.asdict(self.linking) if self.linking else None
        values = {name: getattr(self, name) for name in fields}
        return {"method": method, **values, "linking": linking}

    def without_names(self) -> "Calibration":
        """A copy to hand to others, with no digest of a name and no path on this machine.

        It makes the same templates and has the same fingerprint. Whoever loads it must be told
        where any second network is.
        """
        nameless = [""] * len(self.people)
        return dataclasses.replace(self, people=nameless, other_names=[], features_path="")

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        if not overwrite:
            check_unused(Path(path))
        names = {"people": self.people, "other_names": self.other_names}
        header = stamp("calibration", self.summary() | names)
        arrays = {"header": np.frombuffer(header.encode(), np.uint8), **self.cohort.arrays()}
        curve = {} if self.curve is None else {"curve": self.curve}
        write_arrays(Path(path), arrays | curve, "calibration")

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        path = Path(path)
        with open_arrays(path) as arrays:
            if "header" not in arrays.names:
                raise LfaceError(f"{path} is not a calibration. Make one with `lface calibrate`.")
            header = unstamp("calibration", arrays["header"].tobytes(), path)
            try:
                # The methods of formats 1 and 2 share one formula, and differ in their settings.
                formula = LOAD[_known_method(header.get("name") or "none")](
                    header.pop("method"), arrays
                )
                curve = arrays["curve"] if "curve" in arrays.names else None
                linked = header.pop("linking", None)
                linking = Linking(**linked) if linked else None
                loaded = cls(formula, **header, curve=curve, linking=linking)
                loaded._check_whole()
            except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
                raise LfaceError(f"{path} is damaged ({error}). Calibrate again.") from None
        return loaded

    def _check_whole(self) -> None:
        if self.threshold_for not in THRESHOLD_FOR:
            raise ValueError(f"its threshold is for {self.threshold_for!r:.40}")
        formula = self.cohort
        made = formula.templates(formula.embeddings[:1], np.ones((1, formula.feature_size)))
        numbers = self.threshold, self.fmr_at(0) or 0, made.offsets[0], *formula.arrays().values()
        if not all(np.isfinite(values).all() for values in numbers):
            raise ValueError("it holds NaN or infinity")
