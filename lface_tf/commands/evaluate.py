"""An evaluation, from its flags to its folder."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lface_tf.calibration import Calibration
from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.errors import LfaceError
from lface_tf.evaluation.protocol import Protocol
from lface_tf.evaluation.scoring import Scorer
from lface_tf.faces.face import Face
from lface_tf.formats.insightface_bin import read_bin
from lface_tf.formats.pairs import PairList, read_pairs, read_scores
from lface_tf.recognition.image_sets import ImageSet, face_set, photo_set, stored_set
from lface_tf.recognition.photos import open_model
from lface_tf.reporting.publish import report_on, report_on_model

if TYPE_CHECKING:
    pass


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    """Writes the evaluation folder, and returns the content of its metrics.json."""
    if Path(config.output).is_file():
        raise LfaceError(f"--output: {config.output} is a file; give a folder.")
    if config.scores:
        protocol = Scorer(config).given(*read_scores(Path(config.scores), config.score_column))
        return report_on(protocol, config, Path(config.scores).stem)

    is_bin = str(config.pairs).lower().endswith(".bin")
    pairs = read_pairs(Path(config.pairs)) if config.pairs and not is_bin else None
    if config.embeddings:
        if is_bin:
            raise LfaceError("A .bin holds images, so it needs --model, not --embeddings.")
        calibration = Calibration.load(Path(config.calibration)) if config.calibration else None
        protocol = _score(config, calibration, stored_set(Path(config.embeddings)), pairs)
        threshold = calibration.threshold if calibration else None
        return report_on(protocol, config, Path(config.embeddings).stem, threshold)

    packed = _unpack(config) if is_bin else None
    images = None if packed else _images_folder(config)
    model = open_model(config.model).deciding_by(config.calibration)
    if packed:
        gallery, pairs = face_set(model, Path(config.pairs), packed[0], "none"), packed[1]
    elif images:
        gallery = photo_set(model, images, config)
    return report_on_model(_score(config, model.calibration, gallery, pairs), config, model)


def _score(
    config: EvaluateConfig,
    calibration: Calibration | None,
    gallery: ImageSet,
    pairs: PairList | None,
) -> Protocol:
    scorer = Scorer(config, calibration)
    return scorer.listed(gallery, pairs) if pairs else scorer.all_pairs(gallery)


def _images_folder(config: EvaluateConfig) -> Path:
    if config.images:
        return Path(config.images)
    if config.pairs and Path(config.pairs, "data").is_dir():  # RFW's own.
        return Path(config.pairs, "data")
    raise LfaceError("--model needs --images, a folder of <person>/<photo>.")


def _unpack(config: EvaluateConfig) -> tuple[list[Face], PairList]:
    """Images are named by their content, so that one that recurs is embedded once."""
    if config.images or config.landmarks or config.align == "detect":
        raise LfaceError(
            "A .bin holds its own aligned images; drop --images, --landmarks, --align."
        )
    path = Path(config.pairs)
    images, same = read_bin(path)
    names = [f"image-{hashlib.sha256(image).hexdigest()[:12]}" for image in images]
    faces = [Face(n, "", path, content=image) for n, image in zip(names, images, strict=True)]
    return faces, PairList(names[::2], names[1::2], same, [(path, n + 1) for n in range(len(same))])
