"""Turns an ONNX file into the graph that a model's folder stores, and checks it."""

import hashlib
import logging
from pathlib import Path

import numpy as np
import onnx

from lface_tf import hub
from lface_tf.errors import LfaceError
from lface_tf.formats.onnx_file import read_onnx
from lface_tf.importing import onnx_input, scaling
from lface_tf.recognition.imported import Imported
from lface_tf.recognition.onnx_embedder import OnnxEmbedder
from lface_tf.runs.spec import EmbedderSpec
from lface_tf.runtime import TOLERANCE, exact_float32, start_tensorflow

_log = logging.getLogger(__name__)


def convert(
    path: Path, scale: str, channels: str | None, has_detector: bool
) -> tuple[bytes, Imported]:
    """The graph to store, and its record. `scale` may be "auto"."""
    source, digest = read_onnx(path), hub.digest_of(path)
    size, named = onnx_input.Input.of(source).height, hub.recognised(digest)
    own = {entry.key: entry.value for entry in source.metadata_props}.get(onnx_input.OWN_EXPORT)
    if named:
        _log.info(named.terms)
    elif not (channels or own):
        _log.warning(
            "The colours are assumed to be in RGB order, which the grey test faces cannot check. "
            "If the model takes BGR, as AdaFace's do, pass `channels=bgr`."
        )
    channels = channels or (named.channels if named else "rgb")
    faces = scaling.trial_faces(size)
    scale = "raw" if own and scale == "auto" else _scaling(source, scale, channels, faces)
    model = onnx_input.taking_pixels(source, scale, channels)
    # Tinted, so that a mistake in the order of the channels would show.
    probes = (faces[::17] * np.array([1.0, 0.8, 0.6])).astype(np.uint8)
    expected = OnnxEmbedder(model.SerializeToString()).describe(probes)[0]
    if not np.isfinite(expected).all():
        raise LfaceError(f"{path} gives NaN or infinity for a face, with `scaling={scale}`.")
    onnx_input.drop_negligible_weights(model)
    alignment = own if own in ("none", "landmarks") and not has_detector else "detect"
    spec, obstacles = _translate(model, size, alignment, probes, expected)
    graph = model.SerializeToString()
    batched = _difference(graph, True, probes, expected) <= TOLERANCE
    if not (batched or _difference(graph, False, probes, expected) <= TOLERANCE):
        raise LfaceError(f"{path} does not give the same embedding twice for one face.")
    fingerprint = hashlib.sha256(f"{scale} {channels} ".encode() + source.SerializeToString())
    return graph, Imported(
        spec=spec,
        name=path.stem,
        fingerprint=fingerprint.hexdigest()[:16],
        source_sha256=digest,
        network_sha256=hashlib.sha256(graph).hexdigest(),
        scaling=scale,
        channels=channels,
        batched=batched,
        obstacles=obstacles,
    )


def _scaling(source: onnx.ModelProto, given: str, channels: str, faces: np.ndarray) -> str:
    def separation(name: str) -> float:
        graph = onnx_input.taking_pixels(source, name, channels).SerializeToString()
        return scaling.separation(OnnxEmbedder(graph).describe(faces)[0])

    if given == "auto":
        return scaling.choose({name: separation(name) for name in onnx_input.SCALINGS})
    if (found := separation(given)) < scaling.GOOD:
        _log.warning(
            "With `scaling=%s` the separation of the test faces is %.2f, where a good model has "
            "%g or more. The scaling may be wrong.",
            *(given, found, scaling.GOOD),
        )
    return given


def _difference(graph: bytes, batched: bool, probes: np.ndarray, expected: np.ndarray) -> float:
    try:
        return float(np.abs(OnnxEmbedder(graph, batched).describe(probes)[0] - expected).max())
    except (LfaceError, ValueError):  # A graph with a batch of one built in.
        return np.inf


def _translate(
    model: onnx.ModelProto, size: int, alignment: str, probes: np.ndarray, expected: np.ndarray
) -> tuple[EmbedderSpec, list[str]]:
    """The spec and the obstacles. Where there are none, the graph gains its features."""
    start_tensorflow()
    from lface_tf.backbones.translation import translate_embedder
    from lface_tf.backbones.translation.graph import Untranslatable
    from lface_tf.recognition.embedder import Embedder, embed_pixels

    plain = EmbedderSpec("onnx", size, expected.shape[1], False, alignment)
    try:
        found = translate_embedder(model, size)
    except Untranslatable as error:
        return plain, error.obstacles
    spec = EmbedderSpec("onnx", size, expected.shape[1], found.mirrors, alignment)
    with exact_float32():
        difference = np.abs(embed_pixels(Embedder(found.backbone, spec), probes) - expected).max()
    if not difference <= TOLERANCE:
        return plain, [f"a translation that differs from ONNX Runtime by {difference:.2g}"]
    _log.info("Its Keras layers agree with ONNX Runtime to %.1g.", difference)
    onnx_input.add_features(model, found.last_map, found.channels_first, found.mirrors)
    return spec, []
