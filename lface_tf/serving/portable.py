"""The model as ONNX or LiteRT: float32 RGB `pixels`, 0 to 255, to an `embedding` and a template."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError, missing_extra
from lface_tf.models.model import LoadedModel
from lface_tf.models.record import ONNX_ALIGNMENT_KEY
from lface_tf.onnx_session import Session
from lface_tf.runtime import exact_float32, native_log_hidden
from lface_tf.serving.export import check_agreement, probe_images
from lface_tf.serving.signatures import Tensors, templates_of
from lface_tf.storage import atomic_file

_PACKAGES = {"onnx": ("tf2onnx",), "litert": ("ai_edge_litert",)}
THRESHOLD, FINGERPRINT = "lface_threshold", "lface_fingerprint"
# A file's bytes, and its outputs for the probes.
Converted = tuple[bytes, dict[str, np.ndarray]]


def export_portable(model: LoadedModel, kind: str, path: Path) -> Path:
    """Writes the file once it agrees with the offline model in its own runtime."""
    if not all(map(importlib.util.find_spec, _PACKAGES[kind])):
        raise missing_extra(f"`format={kind}`", kind)
    if path.exists():
        raise LfaceError(f"{path} already exists. Remove it, or choose another `output`.")
    size = model.info.spec.image_size
    # LiteRT's converter fails on the loop that resizes crops for a second model.
    if (
        kind == "litert"
        and model.calibration
        and (model.appearance or model).info.spec.image_size != size
    ):
        raise LfaceError(
            "LiteRT cannot hold a calibration whose second model takes another size of image. "
            "Use `format=onnx`."
        )
    _, pixels = probe_images(size)
    convert = _to_onnx if kind == "onnx" else _to_litert
    with native_log_hidden(), exact_float32():
        content, outputs = convert(_function(model), model, pixels.astype(np.float32))
        embeddings, features = model.embed_with_features(pixels)
    vectors, offsets = model.templates(embeddings, features)
    offline = {"embedding": embeddings, "vector": vectors, "offset": offsets}
    for name, values in outputs.items():
        check_agreement(name, values, offline[name])
    with atomic_file(path, replace=False, shared=True) as file:
        file.write(content)
    return path


def _function(model: LoadedModel) -> Any:
    embedder, size = model.graph, model.info.spec.image_size
    appearance = model.appearance.graph if model.appearance else None

    def outputs(pixels: tf.Tensor) -> Tensors:
        if not model.calibration:
            return {"embedding": embedder.embed_floats(pixels)}
        crops = tf.cast(tf.clip_by_value(pixels, 0, 255) + 0.5, tf.uint8)
        cohort = {name: tf.constant(a) for name, a in model.calibration.cohort.arrays().items()}
        return templates_of(crops, model, embedder, appearance, cohort)

    signature = [tf.TensorSpec((None, size, size, 3), tf.float32, "pixels")]
    return tf.function(outputs, signature, autograph=False)


def _to_onnx(function: Any, model: LoadedModel, pixels: np.ndarray) -> Converted:
    import tf2onnx

    graph, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=17)
    graph.metadata_props.add(key=ONNX_ALIGNMENT_KEY, value=model.info.spec.alignment)
    graph.metadata_props.add(key=FINGERPRINT, value=model.template_fingerprint)
    if model.info.threshold is not None:
        graph.metadata_props.add(key=THRESHOLD, value=str(model.info.threshold))
    content = graph.SerializeToString()
    names = list(function.get_concrete_function().structured_outputs)
    return content, dict(zip(names, Session(content).run(pixels, names), strict=True))


def _to_litert(function: Any, model: LoadedModel, pixels: np.ndarray) -> Converted:
    from ai_edge_litert.interpreter import Interpreter

    networks = tf.Module()
    networks.graphs = [part.graph for part in (model, model.appearance) if part]
    graph = function.get_concrete_function()
    content = tf.lite.TFLiteConverter.from_concrete_functions([graph], networks).convert()
    return content, Interpreter(model_content=content).get_signature_runner()(pixels=pixels)
