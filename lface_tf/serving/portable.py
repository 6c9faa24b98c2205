"""Converts a model to ONNX or LiteRT.

Either file takes aligned float32 RGB `pixels` from 0 to 255, and gives their `embedding`. With a
calibration it gives a template's `vector` and `offset` too, which match nothing if the quality gate
refuses the crop. `embedding` is always the bare network's. Neither file finds faces.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from lface_tf.faces import pixel_checks
from lface_tf.faces.served import GraphOps
from lface_tf.metrics.templates import NO_MATCH
from lface_tf.models.model import LoadedModel
from lface_tf.models.record import ONNX_ALIGNMENT_KEY
from lface_tf.onnx_session import Session
from lface_tf.serving.signatures import Tensors, is_refused, templates_of

THRESHOLD_KEY, FINGERPRINT_KEY = "lface_threshold", "lface_fingerprint"
# A file's bytes, and what the file gives for some crops in its own runtime.
Converted = tuple[bytes, dict[str, np.ndarray]]


def to_onnx(model: LoadedModel, crops: np.ndarray, channels_first: bool) -> Converted:
    import tf2onnx

    function, pixels = _function(model), crops.astype(np.float32)
    transposed = ["pixels"] if channels_first else None
    graph, _ = tf2onnx.convert.from_function(
        function, function.input_signature, opset=17, inputs_as_nchw=transposed
    )
    _replace_erfc(graph.graph)
    if channels_first:
        _ask_for_raw_pixels(graph.graph)
        pixels = pixels.transpose(0, 3, 1, 2)
    graph.metadata_props.add(key=ONNX_ALIGNMENT_KEY, value=model.info.alignment)
    graph.metadata_props.add(key=FINGERPRINT_KEY, value=model.template_fingerprint)
    if model.info.threshold is not None:
        graph.metadata_props.add(key=THRESHOLD_KEY, value=str(model.info.threshold))
    content = graph.SerializeToString()
    names = list(function.get_concrete_function().structured_outputs)
    return content, dict(zip(names, Session(content).run(pixels, names), strict=True))


def _replace_erfc(graph: onnx.GraphProto) -> None:
    """Writes erfc(x) as 1 − erf(x). TensorFlow's GELU uses it, and ONNX has no such operator."""
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Erfc":
            result = node.output[0]
            one, erf = f"{result}/one", f"{result}/erf"
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(1, np.float32), one))
            node.op_type, node.output[0] = "Erf", erf
            graph.node.insert(place + 1, onnx.helper.make_node("Sub", [one, erf], [result]))


def _ask_for_raw_pixels(graph: onnx.GraphProto) -> None:
    """Starts the graph by subtracting 0 and multiplying by 1.

    InsightFace scales the pixels itself, unless the names of a graph's first nodes start with
    "Sub" and "Mul". Ours would then be scaled twice. See `ArcFaceONNX` in
    https://github.com/deepinsight/insightface/tree/master/python-package/insightface/model_zoo
    """
    for node in graph.node:
        node.input[:] = ["lface/scaled" if name == "pixels" else name for name in node.input]
    for name, value in (("lface/zero", 0), ("lface/one", 1)):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.float32), name))
    subtract = onnx.helper.make_node("Sub", ["pixels", "lface/zero"], ["lface/shifted"], "Sub_0")
    scale = onnx.helper.make_node("Mul", ["lface/shifted", "lface/one"], ["lface/scaled"], "Mul_1")
    graph.node.insert(0, subtract)
    graph.node.insert(1, scale)


def to_litert(model: LoadedModel, crops: np.ndarray) -> Converted:
    from ai_edge_litert.interpreter import Interpreter

    networks = tf.Module()
    networks.graphs = [part.graph for part in (model, model.appearance) if part]
    graph = _function(model).get_concrete_function()
    content = tf.lite.TFLiteConverter.from_concrete_functions([graph], networks).convert()
    run = Interpreter(model_content=content).get_signature_runner()
    return content, run(pixels=crops.astype(np.float32))


def _function(model: LoadedModel) -> Any:
    embedder, size = model.graph, model.info.image_size
    appearance = model.appearance.graph if model.appearance else None

    def outputs(pixels: tf.Tensor) -> Tensors:
        if not model.calibration:
            return {"embedding": embedder.embed_floats(pixels)}
        crops = tf.cast(tf.clip_by_value(pixels, 0, 255) + 0.5, tf.uint8)
        cohort = {name: tf.constant(a) for name, a in model.calibration.cohort.arrays().items()}
        made = templates_of(crops, model, embedder, appearance, cohort)
        if model.info.quality_gate:
            # LiteRT's converter fails on a loop over the crops.
            empty = tf.vectorized_map(lambda crop: pixel_checks.emptiness(GraphOps(), crop), crops)
            poor = is_refused(model.gate, made["embedding"], tf.reduce_any(empty, 1))
            made["vector"] = tf.where(poor[:, None], 0.0, made["vector"])
            made["offset"] = tf.where(poor, NO_MATCH, made["offset"])
        return made

    signature = [tf.TensorSpec((None, size, size, 3), tf.float32, "pixels")]
    return tf.function(outputs, signature, autograph=False)
