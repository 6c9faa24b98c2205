"""`lf.audit`."""

from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from lface_tf.calibration import Calibration
from lface_tf.commands.running import running
from lface_tf.config.evaluate import Criteria
from lface_tf.errors import LfaceError
from lface_tf.evaluation.arrays import read_arrays
from lface_tf.evaluation.assess import assess, limits_of
from lface_tf.evaluation.protocol import all_pairs
from lface_tf.evaluation.provenance import provenance_of, python_call
from lface_tf.evaluation.sample_size import check_sample_size
from lface_tf.evaluation.subject import Subject
from lface_tf.reporting.evaluation import Evaluation


def audit(
    embeddings: ArrayLike,
    people: ArrayLike,
    groups: Mapping[str, ArrayLike] | ArrayLike | None = None,
    *,
    fmr: float = Criteria.fmr,
    calibration: Calibration | str | Path | None = None,
    features: ArrayLike | None = None,
    bootstrap: int = Criteria.bootstrap,
    seed: int = Criteria.seed,
    enrolled: ArrayLike | None = None,
    fpir: float = Criteria.fpir,
    max_group_fmr: float | None = None,
    max_fnmr: float | None = None,
    paths: ArrayLike | None = None,
    name: str = "",
    threshold: float | None = None,
    max_fmr: float | None = None,
    max_group_fnmr: float | None = None,
    max_group_ratio: float | None = None,
    show_names: bool = False,
) -> Evaluation:
    """Audits all pairs of any model's embeddings, as `lface evaluate` does. It writes nothing.

    Arrays, lists and pandas columns all have one row an image. The other arguments are the
    command's flags of the same names.

    >>> people, generator = np.arange(240) // 4, np.random.default_rng(0)
    >>> faces = generator.normal(size=(60, 16))[people] + generator.normal(0, 0.6, (240, 16))
    >>> faces[people < 20, 0] += 5  # These twenty people are packed close together.
    >>> result = lf.audit(faces, people, groups={"close": people < 20}, fmr=0.02, bootstrap=50)
    >>> result.groups["close"].fmr > 5 * result.fmr, result.safe.set_by
    (True, 'close')
    >>> result.safe.fnmr > result.fnmr
    True

    Args:
        people: each image's person, as names or numbers.
        groups: named masks or columns of labels, a DataFrame of them, or one column of labels.
        calibration: a `Calibration` or its file. Some need each image's `features` too.
        enrolled: a mask of the gallery's images, to audit identification; the rest are probes.
        paths: the images' names, by which `lf.compare` can tell that two audits are of the same.
    """
    settings = {"fmr": fmr, "fpir": fpir, "bootstrap": bootstrap, "seed": seed, "name": name}
    limits = {
        "max_group_fmr": max_group_fmr,
        "max_fmr": max_fmr,
        "max_fnmr": max_fnmr,
        "max_group_fnmr": max_group_fnmr,
        "max_group_ratio": max_group_ratio,
    }
    with running(
        Criteria, **settings, **limits, threshold=threshold, show_names=show_names
    ) as criteria:
        if enrolled is None and criteria.fpir != Criteria.fpir:
            raise LfaceError("`fpir` has no effect without `enrolled`.")
        if isinstance(calibration, str | Path):
            calibration = Calibration.load(calibration)
        elif not isinstance(calibration, Calibration | None):
            raise LfaceError(f"`calibration` must be one, or its file; got {calibration!r:.80}.")
        images, embedded, gallery = read_arrays(
            embeddings, people, groups, features, enrolled, paths
        )
        check_sample_size(limits_of(criteria), images)
        protocol = all_pairs(images, embedded, calibration, criteria.seed, gallery)
        subject = Subject("embeddings", threshold=calibration.threshold if calibration else None)
        optional = {"groups": groups, "calibration": calibration, "features": features}
        optional |= {"enrolled": enrolled, "paths": paths}
        given = [f"{name}={name}" for name, value in optional.items() if value is not None]
        provenance = provenance_of(
            python_call("audit", criteria, ["embeddings", "people", *given]),
            criteria,
            calibration=calibration,
            photos=protocol.content,
            photos_from="embeddings",
            labels=protocol.labels_digest,
        )
        return Evaluation.of(assess(protocol, subject, criteria, provenance))
