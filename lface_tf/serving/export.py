"""`lface export`: publishes a model, once the result agrees with the offline model.

The graph is in `signatures.py`, and its conversion to ONNX and LiteRT in `portable.py`.
"""

import dataclasses
import importlib.util
import io
import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from lface_tf.calibration.calibration import Calibration
from lface_tf.errors import LfaceError, missing_extra
from lface_tf.faces.orl import bundled_faces
from lface_tf.formats import images
from lface_tf.metrics.templates import NO_MATCH
from lface_tf.models import record
from lface_tf.models.model import LoadedModel, load_model
from lface_tf.models.settings import DecisionOptions
from lface_tf.options import PathLike, command, option, writes
from lface_tf.runtime import TOLERANCE, exact_float32, native_log_hidden, start_tensorflow
from lface_tf.storage import atomic_file, next_version

_log = logging.getLogger(__name__)
# Two engines find a raw photo's face, and round its crop's pixels a little differently.
PHOTO_COSINE = 0.999
_CONVERTERS = {"onnx": "tf2onnx", "litert": "ai_edge_litert"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportConfig(DecisionOptions):
    """Publish a model for TF Serving, ONNX Runtime or LiteRT."""

    output: PathLike = writes(
        "The folder of numbered versions, or the .onnx or .tflite file.",
        required=True,
        kind="export",
    )
    format: str = option("savedmodel", "What to write.", choices=("savedmodel", "onnx", "litert"))
    replace: bool = option(
        False, "Publish the next version even if the last is another model or calibration."
    )
    channels_first: bool = option(
        False, "For ONNX: take (images, 3, size, size), as InsightFace and OpenCV feed a model."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != "savedmodel" and (self.detector or self.threshold is not None):
            raise LfaceError(
                f"`format={self.format}` takes aligned crops, and makes no decision. "
                "`detector` and `threshold` need `format=savedmodel`."
            )
        if self.format != "savedmodel" and self.replace:
            raise LfaceError("`replace` needs `format=savedmodel`. A file is never overwritten.")
        if self.format != "onnx" and self.channels_first:
            raise LfaceError("`channels_first` needs `format=onnx`.")


@command(ExportConfig)
def export(config: ExportConfig) -> Path:
    """Publishes a model, and returns the new version's folder or the file.

    It takes `lface export`'s flags.

    >>> lf.export(model="run", threshold=0.5, output="models/lface").as_posix()
    'models/lface/1'
    """
    model = load_model(config.model).with_settings(**config.decisions())
    start_tensorflow()
    if config.format != "savedmodel":
        return _export_file(model, config)
    version = export_saved_model(model, Path(config.output), replace=config.replace)
    if model.info.threshold is None:
        _log.warning(
            "The model has no threshold, so `verify` gives a score and no decision. "
            "Pass `calibration` or `threshold`."
        )
    if model.info.alignment != "none" and not model.detector:
        _log.info("It takes aligned crops alone. With `detector=yunet` it would take photos.")
    return version


def export_command(config: ExportConfig) -> None:
    print(f"{'Published' if config.format == 'savedmodel' else 'Wrote'} {export(**vars(config))}.")


def export_saved_model(model: LoadedModel, base: Path, *, replace: bool = True) -> Path:
    """Adds the next version under `base`, in TF Serving's layout. It appears only once checked.

    Without `replace`, it refuses to follow a version of another model or calibration, or one
    whose threshold or detector would be lost.
    """
    import tensorflow as tf

    from lface_tf.serving import signatures

    if base.is_file() or (base / "saved_model.pb").exists():
        raise LfaceError(f"{base} is not a folder of numbered versions. Choose another `output`.")
    with next_version(base) as (draft, version):
        if not replace:
            _refuse_to_replace(model, base)
        try:
            signatures.save(model, draft)
        except tf.errors.OpError as error:
            raise LfaceError(f"Cannot write {version}: {error.message}") from None
        signatures.write_warmup(draft, _warmup_requests(model))
        record.write_info(draft, _exported_info(model))
        model.gate.save(draft / record.GATE, model.info.fingerprint)
        if model.calibration:
            model.calibration.without_names().save(draft / record.CALIBRATION)
        if model.detector:
            (draft / record.DETECTOR).write_bytes(model.detector)
        with exact_float32():
            _check_saved_model(tf.saved_model.load(str(draft)), model)
    return version


def _refuse_to_replace(model: LoadedModel, base: Path) -> None:
    """A server takes up the highest version at once, while its clients keep their templates."""
    served = [version for version in record.versions(base) if (version / "saved_model.pb").exists()]
    if served and (difference := _difference(model, served[-1])):
        raise LfaceError(
            f"{served[-1]} is the version that is served, and it {difference}. Templates and "
            "thresholds of one are wrong for the other. Export the same model with the same "
            "flags, choose another `output`, or pass `replace` to publish over it."
        )


def _difference(model: LoadedModel, version: Path) -> str:
    """What clients would lose if the model took the place of `version`, or ""."""
    try:
        info = record.read_info(version)
        calibration = Calibration.load(version / record.CALIBRATION) if info.calibration else None
    except (LfaceError, OSError, LookupError, TypeError):
        return "is damaged or was not written by lface"
    if info.fingerprint != model.info.fingerprint:
        return "holds another model"
    if calibration and not model.calibration:
        return "has a calibration, which this export lacks"
    if model.calibration and not calibration:
        return "has no calibration"
    if calibration and model.calibration:
        same_templates = calibration.fingerprint == model.calibration.fingerprint
        if not (same_templates and calibration.threshold == model.calibration.threshold):
            return "has another calibration"
    if _has_given_threshold(info) and not _has_given_threshold(model.info):
        return f"was given `threshold={info.threshold}`, which this export lacks"
    if (version / record.DETECTOR).is_file() and not model.detector:
        return "has a `detector`, which this export lacks"
    return ""


def _has_given_threshold(info: record.ModelInfo) -> bool:
    """A threshold that a run or a calibration set has an FMR, and one that a user gave has none."""
    return info.threshold is not None and info.fmr is None


def _warmup_requests(model: LoadedModel) -> dict[str, dict[str, Any]]:
    size = model.info.image_size
    crops, photos = [probe_face((size, size))], [probe_face()]
    requests: dict[str, dict[str, Any]] = {
        "serving_default": {"image_bytes": crops},
        "embed_pixels": {"pixels": np.zeros((1, size, size, 3), np.uint8)},
        "template": {"image_bytes": crops},
        "verify": {"image_a": crops, "image_b": crops},
    }
    if model.detector:
        requests["embed_photos"] = {"image_bytes": photos}
        requests["verify_photos"] = {"image_a": photos, "image_b": photos}
    return requests


def _exported_info(model: LoadedModel) -> record.ModelInfo:
    calibration = model.calibration.without_names().summary() if model.calibration else None
    appearance = None
    if second := model.appearance:
        size = second.info.image_size
        appearance = {"image_size": size, "fingerprint": second.info.fingerprint}
    return dataclasses.replace(model.info, calibration=calibration, appearance=appearance)


def _export_file(model: LoadedModel, config: ExportConfig) -> Path:
    """Writes an ONNX or LiteRT file, once it agrees with the offline model in its own runtime."""
    from lface_tf.serving import portable

    path = Path(config.output)
    _check_portable(model, config)
    pixels = probe_images(model.info.image_size)[1]
    embeddings, features = model.embed_with_features(pixels)
    # The gate is opened here, since it cannot probe the model while a graph is being traced.
    refused = _refused(model, embeddings) if model.calibration else np.zeros(len(pixels), bool)
    with native_log_hidden(), exact_float32():
        if config.format == "onnx":
            content, outputs = portable.to_onnx(model, pixels, config.channels_first)
        else:
            content, outputs = portable.to_litert(model, pixels)
    vectors, offsets = model.templates(embeddings, features).refusing(refused)
    offline = {"embedding": embeddings, "vector": vectors, "offset": offsets}
    for name, values in outputs.items():
        check_agreement(name, values, offline[name])
    with atomic_file(path, replace=False, shared=True) as file:
        file.write(content)
    _log.info("The fingerprint of its templates is %s.", model.template_fingerprint)
    if model.calibration:
        _log.info(
            "Two templates match when vector_a · vector_b − (offset_a + offset_b) / 2 is above "
            "%.6f. The file holds the cohort's embeddings, which are biometric data.",
            model.info.threshold,
        )
    return path


def _check_portable(model: LoadedModel, config: ExportConfig) -> None:
    if not importlib.util.find_spec(_CONVERTERS[config.format]):
        raise missing_extra(f"`format={config.format}`", config.format)
    if Path(config.output).exists():
        raise LfaceError(f"{config.output} already exists. Remove it, or choose another `output`.")
    if config.channels_first and model.calibration:
        raise LfaceError(
            "`channels_first` is for InsightFace and OpenCV, which take one output and cannot "
            "apply a calibration. Export the model without its calibration."
        )
    resizes = (model.appearance or model).info.image_size != model.info.image_size
    if config.format == "litert" and model.calibration and resizes:
        # LiteRT's converter fails on the loop that resizes crops for a second model.
        raise LfaceError(
            "LiteRT cannot hold a calibration whose second model takes another size of image. "
            "Use `format=onnx`."
        )


def _check_saved_model(loaded: Any, model: LoadedModel) -> None:
    import tensorflow as tf

    def ask(signature: str, output: str, **inputs: Any) -> np.ndarray:
        tensors = {name: tf.constant(value) for name, value in inputs.items()}
        return np.asarray(loaded.signatures[signature](**tensors)[output])

    files, pixels = probe_images(model.info.image_size, stretched=model.info.alignment == "none")
    embeddings, features = model.embed_with_features(pixels)
    # The network is checked alone first, since the gate may refuse every one of these faces.
    check_agreement("embedding", loaded.embedder.embed(pixels).numpy(), embeddings)

    ok = ~_refused(model, embeddings)
    served = ask("embed_pixels", "embedding", pixels=pixels)
    check_agreement("embedding from embed_pixels", served, embeddings * ok[:, None])
    served = ask("serving_default", "embedding", image_bytes=files)
    check_agreement("embedding from serving_default", served, embeddings * ok[:, None])
    rows = np.arange(len(files))
    scores = model.templates(embeddings, features).pair_scores(rows, rows[::-1])
    served = ask("verify", "score", image_a=files, image_b=files[::-1])
    check_agreement("score from verify", served, np.where(ok & ok[::-1], scores, -NO_MATCH))

    if model.detector:
        photos = [real_face(), b"not a photo"]
        served = ask("embed_photos", "embedding", image_bytes=photos)
        check_photos(served, model.embed_photos(photos).embeddings)


def _refused(model: LoadedModel, embeddings: np.ndarray) -> np.ndarray:
    """Marks the probe faces that the model's gate refuses. Their pixels have no fault."""
    if not model.info.quality_gate:
        return np.zeros(len(embeddings), bool)
    return np.array(list(map(bool, model.gate.faults(embeddings, [()] * len(embeddings)))))


def check_agreement(what: str, exported: np.ndarray, offline: np.ndarray) -> None:
    difference = float(np.abs(exported - offline).max())
    if not difference <= TOLERANCE:
        raise LfaceError(
            f"The export was not published: its {what} differs from the offline result by "
            f"{difference:.2g}, and {TOLERANCE:g} is allowed."
        )


def check_photos(exported: np.ndarray, offline: np.ndarray) -> None:
    """Compares unit embeddings of raw photos. A photo that is not ok has a row of zeros."""
    cosine = 1 - float(np.square(exported - offline).sum(axis=1).max()) / 2
    if not cosine >= PHOTO_COSINE:
        raise LfaceError(
            f"The export was not published: its embedding of a photo has a cosine of {cosine:.4f} "
            f"with the offline one, and {PHOTO_COSINE:g} is needed."
        )


def probe_images(size: int, stretched: bool = False) -> tuple[list[bytes], np.ndarray]:
    """JPEG and PNG files of bundled faces, and the crops that the offline path makes of them.

    With `stretched`, some files have another size than the model's. No export holds any of them.
    """
    shapes = [(size, size)] * 4
    if stretched:
        shapes[1:3] = (size + 37, size + 9), (250, 301)
    files = []
    for face, kind, shape in zip(bundled_faces()[0], ("JPEG", "PNG") * 2, shapes, strict=False):
        file = io.BytesIO()
        Image.fromarray(face).resize(shape, Image.Resampling.BICUBIC).save(file, kind)
        files.append(file.getvalue())
    return files, np.array([images.resize(images.decode(file).image, size) for file in files])


def real_face() -> bytes:
    """A bundled face for the check, since the gate refuses a drawing. No export holds it."""
    file, padded = io.BytesIO(), np.pad(bundled_faces()[0, 0], ((24, 24), (24, 24), (0, 0)), "edge")
    Image.fromarray(padded).save(file, "PNG")
    return file.getvalue()


def probe_face(shape: tuple[int, int] = (200, 240)) -> bytes:
    """A drawing that a detector takes for a face, so that a warm-up goes all the way."""
    image = Image.new("RGB", (200, 240), (90, 120, 150))
    draw = ImageDraw.Draw(image)
    for box, colour in (
        ((45, 30, 155, 150), (50, 35, 25)),
        ((52, 50, 148, 190), (200, 150, 120)),
        ((68, 90, 92, 95), (50, 35, 25)),
        ((108, 90, 132, 95), (50, 35, 25)),
        ((70, 101, 90, 111), (240, 240, 240)),
        ((110, 101, 130, 111), (240, 240, 240)),
        ((75, 101, 85, 111), (30, 20, 20)),
        ((115, 101, 125, 111), (30, 20, 20)),
        ((91, 130, 109, 139), (150, 100, 80)),
        ((80, 152, 120, 163), (140, 60, 60)),
    ):
        draw.ellipse(box, colour)
    file = io.BytesIO()
    image.resize(shape).save(file, "JPEG")
    return file.getvalue()
