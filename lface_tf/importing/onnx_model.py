"""Turns an ONNX file into the graph that a model's folder stores, and checks it."""

import copy
import hashlib
import logging
from pathlib import Path

import numpy as np
import onnx

from lface_tf import hub
from lface_tf.errors import LfaceError
from lface_tf.importing import onnx_input, scaling
from lface_tf.importing.convention import DEFAULT_SIDE, RAW, Convention, Scaling
from lface_tf.recognition.imported import Imported
from lface_tf.recognition.onnx_embedder import OnnxEmbedder
from lface_tf.runs.spec import EmbedderSpec
from lface_tf.runtime import TOLERANCE, exact_float32, start_tensorflow

_log = logging.getLogger(__name__)
# How far a unit embedding may move when float16, with its three digits, becomes float32.
_FLOAT16_TOLERANCE = 1e-2


def convert_onnx(
    source: onnx.ModelProto, path: Path, convention: Convention, aligns: bool | None
) -> tuple[bytes, Imported]:
    """The graph to store, and its record. `source` was read from `path`, and is changed.

    If `aligns` is None, faces are aligned unless it is our own export of a model that aligned none.
    """
    digest, content = hub.digest_of(path), source.SerializeToString()
    takes, named = onnx_input.Input.of(source, convention), hub.recognised(digest)
    own = {entry.key: entry.value for entry in source.metadata_props}.get(onnx_input.OWN_EXPORT)
    if named:
        _log.info(named.terms)
    elif not (convention.channels or own):
        _log.warning(
            "The colours are assumed to be in RGB order, which the grey test faces cannot check. "
            "If the model takes BGR, as AdaFace's do, give `channels=bgr`."
        )
    channels = convention.channels or (named.channels if named else "rgb")
    vectors = ["embedding"] if own else onnx_input.vector_outputs(source)
    output = convention.output(vectors)
    onnx_input.keep_output(source, output)
    faces = scaling.trial_faces(takes.height)

    def trial(candidate: Scaling) -> float:
        graph = onnx_input.taking_pixels(source, takes, candidate, channels)
        return scaling.separation(_embed(graph, faces))

    if convention.scaling:
        scaling.warn_if_poor(trial, convention.scaling)
    chosen = convention.scaling or (RAW if own else scaling.choose(trial))
    model, probes = onnx_input.taking_pixels(source, takes, chosen, channels), scaling.probes(faces)
    expected = _embed(model, probes)
    if not np.isfinite(expected).all():
        raise LfaceError(f"{path} gives NaN or infinity for a face, scaled as {chosen.name}.")
    model, expected = _in_float32(model, probes, expected)
    onnx_input.drop_negligible_weights(model)
    alignment = "detect" if (own != "none" if aligns is None else aligns) else "none"
    spec, obstacles = _translate(model, takes.height, alignment, probes, expected)
    graph = model.SerializeToString()
    batched = _difference(graph, True, probes, expected) <= TOLERANCE
    if not (batched or _difference(graph, False, probes, expected) <= TOLERANCE):
        raise LfaceError(f"{path} does not give the same embedding twice for one face.")
    # Only a choice that the file leaves open is added, so that stored fingerprints still hold.
    choices = [chosen.name, channels]
    if len(vectors) > 1:
        choices.append(output)
    if convention.image_size not in (None, DEFAULT_SIDE):
        choices.append(str(takes.height))
    return graph, Imported(
        spec=spec,
        name=path.stem,
        fingerprint=hashlib.sha256(f"{' '.join(choices)} ".encode() + content).hexdigest()[:16],
        source_sha256=digest,
        network_sha256=hashlib.sha256(graph).hexdigest(),
        scaling=chosen.name,
        channels=channels,
        batched=batched,
        obstacles=obstacles,
    )


def _embed(model: onnx.ModelProto, pixels: np.ndarray) -> np.ndarray:
    return OnnxEmbedder(model.SerializeToString()).describe(pixels)[0]


def _in_float32(
    model: onnx.ModelProto, probes: np.ndarray, expected: np.ndarray
) -> tuple[onnx.ModelProto, np.ndarray]:
    """A float16 graph widened, with what it then gives, if that is what it gave before."""
    wide = copy.deepcopy(model)
    if onnx_input.widen_to_float32(wide):
        found = _embed(wide, probes)
        if (difference := np.abs(found - expected).max()) <= _FLOAT16_TOLERANCE:
            _log.info("Its float16 becomes float32, which moves embeddings by %.1g.", difference)
            return wide, found
    return model, expected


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
