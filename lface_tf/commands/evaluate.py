"""`lf.evaluate`: opens what the settings name, scores the pairs, assesses them, and saves."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from lface_tf.calibration import Calibration
from lface_tf.commands.running import command
from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.config.options import PathLike
from lface_tf.errors import LfaceError
from lface_tf.evaluation.assess import assess, limits_of
from lface_tf.evaluation.provenance import content_digest, provenance_of, shell_command
from lface_tf.evaluation.result import Metrics
from lface_tf.evaluation.selection import Selection
from lface_tf.evaluation.subject import Subject
from lface_tf.faces.source_image import SourceImage
from lface_tf.formats.images import BadImage
from lface_tf.formats.insightface_bin import read_bin
from lface_tf.formats.pairs import PairList, read_pairs
from lface_tf.recognition.image_sets import ImageSet, face_set, photo_set, stored_set
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.sheet import draw_sheet
from lface_tf.reporting.evaluation import Evaluation


@command(EvaluateConfig)
def evaluate(config: EvaluateConfig) -> Evaluation:
    """Audits a model, its embeddings or its scores, and writes the report to `output`.

    It takes `lface evaluate`'s flags. For arrays in memory there is `lf.audit`.

    >>> result = lf.evaluate(model="run", images="photos", fmr=0.05, bootstrap=0, output="audit")
    >>> result.name, result.people, result.genuine
    ('run', 16, 240)
    """
    columns = [name.strip() for name in config.groups.split(",") if name.strip()]
    selection = Selection(
        config.subset,
        config.attributes,
        columns,
        config.person_depth,
        config.seed,
        limits_of(config),
    )
    if config.scores:
        subject = Subject(Path(config.scores).stem)
        protocol = selection.given(Path(config.scores), config.score_column, config.distances)
        photos, photos_from = protocol.content, "scores"
    else:
        subject, faces, calibration, pairs = _open(config)
        if pairs:
            protocol = selection.listed(faces, pairs, calibration, config.skip_missing)
        else:
            protocol = selection.every_pair(
                faces, calibration, config.max_per_person, config.enrolled
            )
        if config.embeddings:
            photos, photos_from = protocol.content, "embeddings"
        else:
            photos, photos_from = _files_digest(faces.origin, protocol.roster.images), "files"
    provenance = provenance_of(
        shell_command("evaluate", config),
        config,
        model=protocol.photos.embedded.model if protocol.photos else "",
        calibration=protocol.photos.calibration if protocol.photos else None,
        photos=photos,
        photos_from=photos_from,
        labels=protocol.labels_digest,
    )
    metrics = assess(protocol, subject, config, provenance)
    evaluation = Evaluation.of(_with_faces(metrics, config) if config.show_faces else metrics)
    evaluation.save(config.output)
    return evaluation


def _with_faces(metrics: Metrics, config: EvaluateConfig) -> Metrics:
    if not metrics.lookalikes.groups:
        return metrics
    model = None
    if config.model and not config.landmarks:
        model = load_model(config.model).with_settings(detector=config.detector, quality_gate=False)
    sheet = functools.partial(draw_sheet, _photos(config.images, config.pairs), model, config.align)
    return dataclasses.replace(metrics, lookalikes=metrics.lookalikes.with_sheets(sheet))


def _files_digest(origin: Path, paths: Iterable[str]) -> str:
    """Of the photos' bytes. The images of a .bin are named by theirs."""

    def content(path: str) -> bytes | str:
        try:
            return SourceImage(path, "", origin).read()
        except BadImage:
            return path

    return content_digest(map(content, paths) if origin.is_dir() else paths)


def _open(config: EvaluateConfig) -> tuple[Subject, ImageSet, Calibration | None, PairList | None]:
    """Nothing is embedded yet, and the files are read before the model is loaded."""
    is_bin = str(config.pairs).lower().endswith(".bin")
    pairs = read_pairs(Path(config.pairs)) if config.pairs and not is_bin else None
    if config.embeddings:
        if is_bin:
            raise LfaceError("A .bin holds images, so it needs `model`, not `embeddings`.")
        file = Path(config.embeddings)
        calibration = Calibration.load(config.calibration) if config.calibration else None
        subject = Subject(file.stem, threshold=calibration.threshold if calibration else None)
        return subject, stored_set(file), calibration, pairs
    if is_bin:
        if config.images or config.landmarks or config.align == "detect":
            raise LfaceError(
                "A .bin holds its own aligned images; drop `images`, `landmarks`, `align`."
            )
        packed, pairs = _unpack(Path(config.pairs))
    else:
        folder = _photos(config.images, config.pairs)
    settings = config.decisions()
    del settings["threshold"]  # The model keeps its own, so that the report has both.
    model = load_model(config.model).with_settings(**settings)
    if is_bin:
        faces = face_set(model, Path(config.pairs), packed, "none")
    else:
        faces = photo_set(model, folder, config)
    return Subject.of_model(Path(config.model), model.info), faces, model.calibration, pairs


def _photos(images: PathLike, pairs: PathLike) -> Path:
    """RFW's and CFP's folders hold their own."""
    if images:
        return Path(images)
    for folder in (Path(pairs, "Data/Images"), Path(pairs, "data")):
        if pairs and folder.is_dir():
            return folder
    raise LfaceError("`model` needs `images`, a folder of <person>/<photo>.")


def _unpack(path: Path) -> tuple[list[SourceImage], PairList]:
    """Images are named by their content, so that one that recurs is embedded once."""
    images, same = read_bin(path)
    names = [f"image-{hashlib.sha256(image).hexdigest()[:12]}" for image in images]
    faces = [
        SourceImage(n, "", path, content=image) for n, image in zip(names, images, strict=True)
    ]
    return faces, PairList(names[::2], names[1::2], same, [(path, n + 1) for n in range(len(same))])
