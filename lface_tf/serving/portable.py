"""The embedder as ONNX or LiteRT: float32 RGB `pixels`, 0 to 255, to a unit `embedding`."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError, missing_extra
from lface_tf.importing.onnx_input import OWN_EXPORT
from lface_tf.recognition.model import LoadedModel
from lface_tf.runtime import exact_float32, native_log_hidden
from lface_tf.serving.probes import check_agreement, probe_images
from lface_tf.storage import atomic_file

_PACKAGES = {"onnx": ("tf2onnx",), "litert": ("ai_edge_litert",)}


def export_portable(model: LoadedModel, kind: str, path: Path) -> Path:
    """Writes the file once it agrees with the offline model in its own runtime."""
    if not all(map(importlib.util.find_spec, _PACKAGES[kind])):
        raise missing_extra(f"`format={kind}`", kind)
    if path.exists():
        raise LfaceError(f"{path} already exists. Remove it, or choose another `output`.")
    size, embedder = model.info.spec.image_size, model.graph
    _, pixels = probe_images(size)
    signature = [tf.TensorSpec((None, size, size, 3), tf.float32, "pixels")]
    function = tf.function(
        lambda pixels: {"embedding": embedder.embed_floats(pixels)}, input_signature=signature
    )
    convert = _to_onnx if kind == "onnx" else _to_litert
    with native_log_hidden(), exact_float32():
        content, embeddings = convert(function, model, pixels.astype(np.float32))
        offline = model.embed(pixels)
    check_agreement("embedding", embeddings, offline)
    with atomic_file(path, replace=False) as file:
        file.write(content)
    return path


def _to_onnx(function: Any, model: LoadedModel, pixels: np.ndarray) -> tuple[bytes, np.ndarray]:
    import onnxruntime
    import tf2onnx

    graph, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=17)
    graph.metadata_props.add(key=OWN_EXPORT, value=model.info.spec.alignment)
    content = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, session.run(["embedding"], {"pixels": pixels})[0]


def _to_litert(function: Any, model: LoadedModel, pixels: np.ndarray) -> tuple[bytes, np.ndarray]:
    from ai_edge_litert.interpreter import Interpreter

    graph = function.get_concrete_function()
    content = tf.lite.TFLiteConverter.from_concrete_functions([graph], model.graph).convert()
    run = Interpreter(model_content=content).get_signature_runner()
    return content, run(pixels=pixels)["embedding"]
