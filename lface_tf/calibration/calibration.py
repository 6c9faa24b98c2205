"""`lf.Calibration`: a formula that was fitted to a cohort, its threshold, and their file.

`lface verify` imports this module, so what only fitting needs is imported when it is used.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf import migrations
from lface_tf.calibration.formulas import Formula
from lface_tf.calibration.linking import LinkSummary, one_photo_each
from lface_tf.calibration.methods import METHODS, CalibrationMethod
from lface_tf.errors import LfaceError
from lface_tf.metrics.templates import Templates, unit
from lface_tf.storage import open_arrays, stamp, unstamp, write_arrays

THRESHOLD_FOR = ("everyone", "lookalikes")
# A threshold gets a warning if its FMR is this many times over the target, or under it.
_FAR_FROM_TARGET = 3
# Faces are another model's if they share under this much of the shape of the cohort.
_LEAST_SHAPE = 0.15
# A difference of this many standard errors is not chance.
_SURELY = 5
# Fewer people than this have no shape to compare.
_FEWEST_FOR_A_SHAPE = 10


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A correction of a model's scores, and the threshold that holds them to a target FMR.

    >>> faces = np.random.default_rng(0).normal(size=(400, 32))
    >>> calibration = lf.Calibration.fit(faces, np.arange(400) // 2, fmr=0.01, method="offset")
    >>> calibration.save("calibration.npz")
    >>> vectors, offsets = lf.Calibration.load("calibration.npz").templates(faces[:3])
    >>> vectors.shape, offsets.shape
    ((3, 32), (3,))

    Attributes:
        cohort: the formula, which holds the embeddings of the cohort that it was fitted to.
        threshold: two faces match when their score is above it.
        fmr: the target that the threshold was set for.
        false_matches: how many impostor pairs were above everyone's threshold.
        model: the fingerprint of the model that made the embeddings, if it is known.
        people: a digest of each person's name, or "" for a person with none. An audit uses them
            to notice that it is testing people of the cohort.
        name: the method's name, or "" in a file before format 3.
        images: how many images the cohort had, or 0 in those files.
        impostors: how many impostor pairs everyone's threshold was set on.
        features_model: the fingerprint of the network whose features it needs, if it is known.
        features_path: where that network is, or "" if it is the model itself.
        curve: rising thresholds and everyone's FMR at each, or None in a file before format 3.
        threshold_for: whose FMR the threshold holds to the target: "everyone" or "lookalikes".
        headroom: how far the threshold is above everyone's.
        linking: what was taken for one person beyond what the names said, if anything was.
        other_names: digests of the names that were merged into those of `people`.
        margin: how much of the headroom is there because the cohort was small.
        genuine: how many of the cohort's genuine pairs were scored, or 0 before format 5.
        refused: how many of those pairs the threshold refuses.
        refused_for_everyone: how many of them everyone's threshold refuses.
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
    linking: LinkSummary | None = None
    other_names: list[str] = dataclasses.field(default_factory=list, repr=False)
    margin: float = 0.0
    genuine: int = 0
    refused: int = 0
    refused_for_everyone: int = 0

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
    ) -> Calibration:
        """Fits `method` to a cohort, and sets the threshold that holds its look-alikes to `fmr`.

        Without `people`, or where a name is "", it finds which photos are of one person. It does
        the same under a name that is not one person's, such as a day in a log.
        """
        from lface_tf.calibration.fitting import check_images, fit_cohort, name_cohort

        fit = _method(method).fit
        if not 0 < fmr < 1:
            raise LfaceError(f"`fmr` must be above 0 and below 1; got {fmr}.")
        if threshold_for not in THRESHOLD_FOR:
            choices = ", ".join(THRESHOLD_FOR)
            raise LfaceError(f"`threshold_for` must be one of {choices}; got {threshold_for!r}.")
        if people is None:
            people = [""] * len(checked_rows("embeddings", embeddings))
        labels: list[Any] = list(people)
        check_images(len(labels))
        embeddings = checked_rows("embeddings", embeddings, len(labels))
        if (blank := ~embeddings.any(axis=1)).any():
            raise LfaceError(f"embeddings: row {blank.argmax()} is all zeros.")
        if features is not None:
            features = checked_rows("features", features, len(labels))

        faces, names = name_cohort(embeddings, labels, features)
        for_lookalikes = threshold_for == "lookalikes"
        fitted = fit_cohort(fit, faces, names, fmr, strictly=for_lookalikes)
        formula, everyone = fitted.formula, fitted.everyone
        threshold, margin = everyone.threshold, 0.0
        if for_lookalikes:
            threshold, margin = fitted.lookalikes_threshold(fmr)
        genuine = fitted.genuine_scores()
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
            images=len(labels),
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

    def templates(self, embeddings: np.ndarray, features: np.ndarray | None = None) -> Templates:
        """Makes each row's template, which depends on that row alone.

        A refused photo has an embedding of zeros, and its template matches nothing.
        """
        if not len(embeddings):
            return Templates.of(self.cohort.embeddings[:0])
        embeddings = checked_rows("embeddings", embeddings)
        self.check_model("", embeddings.shape[1])
        if not self.needs_features:
            features = None
        elif features is not None:
            features = checked_rows("features", features, len(embeddings))
        self.check_features("", 0 if features is None else features.shape[1])
        return self.cohort.templates(embeddings, features).refusing(
            np.count_nonzero(embeddings, axis=1) == 0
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
        settings = json.dumps(dataclasses.asdict(self.cohort.settings), sort_keys=True)
        digest = hashlib.sha256(settings.encode())
        for _, values in sorted(self.cohort.arrays().items()):
            digest.update(np.ascontiguousarray(values).tobytes())
        return digest.hexdigest()[:16]

    # Other thresholds

    def fmr_at(self, threshold: float) -> float | None:
        """The FMR that `threshold` gave on the cohort, or None in a file before format 3.

        It is the FMR of those whom the calibration is for.
        """
        if self.curve is None:
            return None
        return float(np.interp(threshold - self.headroom, *self.curve))

    def threshold_at(self, fmr: float) -> float | None:
        """The threshold that gave `fmr` on the cohort, or None if it has too few pairs to say.

        It has the same `headroom` at every FMR. Take that off for everyone's threshold.
        """
        if self.curve is None or fmr * self.impostors < 1:
            return self.threshold if fmr == self.fmr else None
        return float(np.interp(fmr, *self.curve[::-1, ::-1])) + self.headroom

    def threshold_warning(self, threshold: float) -> str:
        """A warning if `threshold` seems to be meant for other scores than these, or else ""."""
        found = self.fmr_at(threshold)
        if found is None or self.fmr / _FAR_FROM_TARGET <= found <= self.fmr * _FAR_FROM_TARGET:
            return ""
        gives = f"an FMR of {found:.2g}" if found else "no false match at all"
        among = "look-alikes in " if self.threshold_for == "lookalikes" else ""
        return (
            f"A threshold of {threshold:g} gives {gives} on {among}the calibration's cohort, where "
            f"its own, {self.threshold:.4f}, gives {self.fmr:g}. Each calibration has its own "
            "scale: was this threshold set for another?"
        )

    # Whether some faces suit it

    def check_model(self, fingerprint: str, size: int) -> None:
        """Refuses embeddings that are known to come from another model."""
        expected = self.cohort.embeddings.shape[1]
        if size != expected:
            raise LfaceError(
                f"The calibration was made for another model: its embeddings have {expected} "
                f"dimensions, and these have {size}."
            )
        if fingerprint and self.model and fingerprint != self.model:
            raise LfaceError(
                f"The calibration was made for another model ({self.model}, not {fingerprint}). "
                "Run `lface calibrate` with this one."
            )

    def check_features(self, fingerprint: str, size: int) -> None:
        """If it needs features, refuses missing ones (a `size` of 0) and another network's."""
        if not self.needs_features:
            return
        expected = self.cohort.feature_size
        if not size:
            problem = "there are none"
        elif size != expected:
            problem = f"these have {size} channels, not {expected}"
        elif fingerprint and self.features_model and fingerprint != self.features_model:
            problem = f"these are from network {fingerprint}, not {self.features_model}"
        else:
            return
        if self.features_path:
            remedy = f"`lface embed` writes them, with `appearance_from={self.features_path}`."
        else:
            remedy = (
                "`lface embed` writes them. If they came from a second model, name it with "
                "`appearance_from`."
            )
        raise LfaceError(
            "The calibration needs each image's features beside its embedding, and "
            f"{problem}. {remedy}"
        )

    def looks_foreign(self, embeddings: np.ndarray) -> bool:
        """Whether embeddings that carry no fingerprint surely come from another model.

        Another model's axes mean something else, so its embeddings do not spread in the directions
        that the cohort's do. A cohort of about 100 people can be too small to show that.
        """
        if len(embeddings) < _FEWEST_FOR_A_SHAPE:
            return False
        faces, cohort = (
            one_photo_each(unit(rows)) for rows in (embeddings, self.cohort.embeddings)
        )
        if min(len(faces), len(cohort)) < _FEWEST_FOR_A_SHAPE:
            return False
        shape, error = shared_shape(faces, cohort)
        return bool(shape < _LEAST_SHAPE and shape + _SURELY * error < 1)

    def overlap(self, people: Iterable[str]) -> list[str]:
        """Those of `people` whose name is in the cohort.

        A folder's name that several of them share, as `mother` in `<family>/mother`, names nobody.
        """
        digests = {person: _name_digest(person) for person in sorted(set(people))}
        holders = Counter(digests.values())
        known = {digest for digest in (*self.people, *self.other_names) if holders[digest] == 1}
        return [person for person, digest in digests.items() if digest in known]

    # The file

    def summary(self) -> dict[str, Any]:
        """Everything but the arrays and the names, as values that JSON can hold."""
        left_out = ("cohort", "people", "curve", "other_names")
        fields = [field.name for field in dataclasses.fields(self) if field.name not in left_out]
        values = {name: getattr(self, name) for name in fields}
        linking = dataclasses.asdict(self.linking) if self.linking else None
        return {"method": dataclasses.asdict(self.cohort.settings), **values, "linking": linking}

    def without_names(self) -> Calibration:
        """A copy to hand to others, with no digest of a name and no path on this machine.

        It makes the same templates and has the same fingerprint. Whoever loads it must be told
        where any second network is.
        """
        nameless = [""] * len(self.people)
        return dataclasses.replace(self, people=nameless, other_names=[], features_path="")

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Writes an .npz file. It replaces an existing one only if `overwrite` is set."""
        if not overwrite:
            check_unused(Path(path))
        names = {"people": self.people, "other_names": self.other_names}
        header = stamp("calibration", self.summary() | names)
        arrays = {"header": np.frombuffer(header.encode(), np.uint8), **self.cohort.arrays()}
        curve = {} if self.curve is None else {"curve": self.curve}
        write_arrays(Path(path), arrays | curve, "calibration")

    @classmethod
    def load(cls, path: str | Path) -> Calibration:
        """Reads a file that this release, or any earlier one, wrote."""
        path = Path(path)
        with open_arrays(path) as arrays:
            if "header" not in arrays.names:
                raise LfaceError(f"{path} is not a calibration. Make one with `lface calibrate`.")
            header = unstamp("calibration", arrays["header"].tobytes(), path)
            try:
                header = migrations.upgrade_calibration(header)
                method = _method(migrations.calibration_method(header))
                formula = method.load(header.pop("method"), arrays)
                curve = arrays["curve"] if "curve" in arrays.names else None
                linked = header.pop("linking", None)
                linking = LinkSummary(**linked) if linked else None
                loaded = cls(formula, **header, curve=curve, linking=linking)
                loaded._check_undamaged()
            except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
                raise LfaceError(f"{path} is damaged ({error}). Calibrate again.") from None
        return loaded

    def _check_undamaged(self) -> None:
        """Makes one template, which fails if the arrays do not fit each other."""
        if self.threshold_for not in THRESHOLD_FOR:
            raise ValueError(f"its threshold is for {self.threshold_for!r:.40}")
        formula = self.cohort
        made = formula.templates(formula.embeddings[:1], np.ones((1, formula.feature_size)))
        numbers = self.threshold, self.fmr_at(0) or 0, made.offsets[0], *formula.arrays().values()
        if not all(np.isfinite(values).all() for values in numbers):
            raise ValueError("it holds NaN or infinity")


def check_unused(path: Path) -> None:
    """Refuses to replace a calibration, which a gallery may depend on."""
    if path.is_file() and path.stat().st_size:
        raise LfaceError(
            f"{path} already exists, and a gallery that was made with it does not open without "
            "it. Write to another path, or pass `overwrite` to replace it."
        )


def checked_rows(name: str, values: Any, count: int | None = None) -> np.ndarray:
    """Converts a caller's `values` to one row of finite numbers for each image, or refuses them."""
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


def shared_shape(faces: np.ndarray, cohort: np.ndarray) -> tuple[float, float]:
    """How far `faces` favour the directions that the cohort does, and the standard error of that.

    Both are unit vectors, one for each person. The result is about 1 for people like the cohort's,
    and about 0 for another model's embeddings.
    """
    faces, cohort = (unit(rows - rows.mean(axis=0)) for rows in (faces, cohort))
    count, size = cohort.shape
    moments = cohort.T @ cohort / count
    # Each is a face's mean squared cosine to the cohort, less what unrelated directions give.
    theirs, cohorts = (((rows @ moments) * rows).sum(axis=1) - 1 / size for rows in (faces, cohort))
    cohorts = (count * cohorts - 1 + 1 / size) / (
        count - 1
    )  # This removes a face's cosine to itself.
    own_error = 2 * cohorts.std() / math.sqrt(count)
    if cohorts.mean() <= _SURELY * own_error:  # The cohort itself favours no direction.
        return 1.0, math.inf
    return theirs.mean() / cohorts.mean(), theirs.std() / math.sqrt(len(theirs)) / cohorts.mean()


def _method(name: str) -> CalibrationMethod:
    if name not in METHODS:
        raise LfaceError(f"method must be one of {', '.join(METHODS)}; got {name!r}.")
    return METHODS[name]


def _name_digest(person: object) -> str:
    from lface_tf.formats.folders import last_name, loose_name

    name = loose_name(last_name(str(person)))
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
