"""Publishes a SavedModel in TF Serving's layout."""

import dataclasses
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw
from tensorflow.core.protobuf import config_pb2, saved_model_pb2

from lface_tf.calibration.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.faces.ruins import bundled_faces
from lface_tf.formats import images
from lface_tf.formats.archives import field, framed, map_entry
from lface_tf.formats.images import NO_MATCH
from lface_tf.models.model import LoadedModel
from lface_tf.models.record import (
    CALIBRATION,
    DETECTOR,
    GATE,
    ModelInfo,
    read_info,
    versions,
    write_info,
)
from lface_tf.runtime import TOLERANCE, exact_float32
from lface_tf.serving.signatures import serving_module
from lface_tf.storage import atomic_file, next_version

# MERGED: The images on which every export must agree with the offline model.


# Two engines find a raw photo's face, and round its crop's pixels a little differently.
PHOTO_COSINE = 0.999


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


def real_face() -> bytes:
    """A bundled face for the check, since the gate refuses a drawing. No export holds it."""
    file, padded = io.BytesIO(), np.pad(bundled_faces()[0, 0], ((24, 24), (24, 24), (0, 0)), "edge")
    Image.fromarray(padded).save(file, "PNG")
    return file.getvalue()


def check_agreement(what: str, exported: np.ndarray, offline: np.ndarray) -> None:
    difference = float(np.abs(exported - offline).max())
    if not difference <= TOLERANCE:
        raise LfaceError(
            f"The export was not published: its {what} differs from the offline result by "
            f"{difference:.2g}, and {TOLERANCE:g} is allowed."
        )


def check_photos(exported: np.ndarray, offline: np.ndarray) -> None:
    """The rows are unit embeddings, or zeros for a photo that is not ok."""
    cosine = 1 - float(np.square(exported - offline).sum(axis=1).max()) / 2
    if not cosine >= PHOTO_COSINE:
        raise LfaceError(
            f"The export was not published: its embedding of a photo has a cosine of {cosine:.4f} "
            f"with the offline one, and {PHOTO_COSINE:g} is needed."
        )


# MERGED: Keeps a server's optimiser, Grappler, out of the functions that decode photos and find faces.
#
# It would go through each of them twice for every signature, which takes longer than all the rest of
# a start, and makes them no faster. The mark is the private one by which Grappler knows tf.data's
# functions, and leaves them alone.


_KEPT_WHOLE, _SKIPPED_IN_THE_LIBRARY = "_noinline", "_tf_data_function"


def spare_whole_functions(version: Path) -> None:
    """Marks the SavedModel's functions that are `kept_whole`, and all that they call."""
    file = version / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    library = {f.signature.name: f for f in saved.meta_graphs[0].graph_def.library.function}
    whole = {name for name, function in library.items() if _KEPT_WHOLE in function.attr}
    waiting = list(whole)
    while waiting:
        function = library[waiting.pop()]
        if _SKIPPED_IN_THE_LIBRARY not in function.attr:
            function.attr[_SKIPPED_IN_THE_LIBRARY].b = True
            waiting += [name for node in function.node_def for name in _called_by(node)]
    for node in (node for function in library.values() for node in function.node_def):
        if "config_proto" in node.attr and whole.intersection(_called_by(node)):
            config = config_pb2.ConfigProto.FromString(node.attr["config_proto"].s)
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            node.attr["config_proto"].s = config.SerializeToString()
    file.write_bytes(saved.SerializeToString())
    (version / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and no longer true.


def _called_by(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)


# MERGED: The requests that TF Serving replays before it takes traffic.
#
# They are `PredictionLog` messages. Writing their four fields here spares every user the
# tensorflow-serving-api package, which ties the TensorFlow version; a test parses them with it.


WARMUP = Path("assets.extra/tf_serving_warmup_requests")


def write_warmup(version: Path, requests: Mapping[str, Mapping[str, Any]]) -> None:
    """`requests` holds the inputs for each signature."""
    with atomic_file(version / WARMUP) as file:
        for signature, inputs in requests.items():
            request = field(1, field(3, signature.encode()))  # model_spec.signature_name
            for name, value in inputs.items():
                tensor = tf.make_tensor_proto(value)
                request += map_entry(2, name, tensor.SerializeToString())
            file.write(framed(field(6, field(1, request))))  # predict_log.request


# MERGED: Publishes a SavedModel in TF Serving's layout.


def export_saved_model(model: LoadedModel, base: Path, *, replace: bool = True) -> Path:
    """Adds the next version under `base`. It appears only once it has been checked.

    Without `replace`, it refuses to follow a version of another model or calibration.
    """
    if base.is_file() or (base / "saved_model.pb").exists():
        raise LfaceError(f"{base} is not a folder of numbered versions. Choose another `output`.")
    with next_version(base) as (draft, version):
        if not replace:
            _refuse_to_replace(model, base)
        module, signatures = serving_module(model)
        try:
            tf.saved_model.save(module, str(draft), signatures)
        except tf.errors.OpError as error:
            raise LfaceError(f"Cannot write {version}: {error.message}") from None
        spare_whole_functions(draft)
        write_warmup(draft, _warmup_requests(model))
        write_info(draft, _described(model))
        model.gate.save(draft / GATE, model.info.fingerprint)
        if model.calibration:
            model.calibration.without_names().save(draft / CALIBRATION)
        if model.detector:
            (draft / DETECTOR).write_bytes(model.detector)
        with exact_float32():
            _check(tf.saved_model.load(str(draft)), model)
    return version


def _refuse_to_replace(model: LoadedModel, base: Path) -> None:
    """A server takes up the highest version at once, while its clients keep their templates."""
    served = [version for version in versions(base) if (version / "saved_model.pb").exists()]
    if served and (difference := _difference(model, served[-1])):
        raise LfaceError(
            f"{served[-1]} is the version that is served, and it {difference}. Templates and "
            "thresholds of one are wrong for the other. Export the same model with the same "
            "`calibration`, choose another `output`, or pass `replace` to publish over it."
        )


def _difference(model: LoadedModel, version: Path) -> str:
    """How `version` differs from the model in its weights or its calibration, or ""."""
    try:
        info = read_info(version)
        calibration = Calibration.load(version / CALIBRATION) if info.calibration else None
    except (LfaceError, OSError, LookupError, TypeError):
        return "is damaged or was not written by lface"
    if info.fingerprint != model.info.fingerprint:
        return "holds another model"
    if not (calibration and model.calibration):
        if calibration:
            return "has a calibration, which this export lacks"
        return "has no calibration" if model.calibration else ""
    same_templates = calibration.fingerprint == model.calibration.fingerprint
    same = same_templates and calibration.threshold == model.calibration.threshold
    return "" if same else "has another calibration"


def _warmup_requests(model: LoadedModel) -> dict[str, dict[str, Any]]:
    size = model.info.spec.image_size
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


def _described(model: LoadedModel) -> ModelInfo:
    calibration = model.calibration.without_names().summary() if model.calibration else None
    appearance = None
    if second := model.appearance:
        size = second.info.spec.image_size
        appearance = {"image_size": size, "fingerprint": second.info.fingerprint}
    return dataclasses.replace(model.info, calibration=calibration, appearance=appearance)


def _check(loaded: Any, model: LoadedModel) -> None:
    def ask(signature: str, output: str, **inputs: Any) -> np.ndarray:
        tensors = {name: tf.constant(value) for name, value in inputs.items()}
        return np.asarray(loaded.signatures[signature](**tensors)[output])

    spec = model.info.spec
    files, pixels = probe_images(spec.image_size, stretched=spec.alignment == "none")
    served = ask("embed_pixels", "embedding", pixels=pixels)
    embeddings, features = model.embed_with_features(pixels)
    check_agreement("embedding from embed_pixels", served, embeddings)

    ok = np.ones(len(files), bool)
    if model.info.quality_gate:
        ok = np.array([not faults for faults in model.gate.faults(embeddings, [()] * len(files))])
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
