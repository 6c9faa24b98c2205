"""Turns an ONNX file into the graph that a model's folder stores, and checks it.

The stored graph takes raw RGB pixels, so its scaling travels with its weights.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.networks import shape_of
from lface_tf.models import hub, scaling
from lface_tf.models.record import ONNX_ALIGNMENT_KEY, ModelInfo
from lface_tf.models.scaling import DEFAULT_SIDE, RAW, SIDES, Convention, Scaling, trial_faces
from lface_tf.onnx_session import OnnxEmbedder, Session
from lface_tf.runtime import TOLERANCE, exact_float32, start_tensorflow

_log = logging.getLogger(__name__)
# Weights below this change no output, but their products are denormal, and many times slower.
_NEGLIGIBLE = 1e-12
# How far a unit embedding may move when float16, with its three digits, becomes float32.
_FLOAT16_TOLERANCE = 1e-2
# A detector is checked on an image of this side. It gives scores, and places in cells of 8 px.
_DETECTOR_SIDE, _DETECTOR_TOLERANCE = 128, 1e-2


def convert_onnx(
    source: onnx.ModelProto, path: Path, convention: Convention, aligns: bool | None
) -> tuple[bytes, ModelInfo]:
    """The graph to store, and its record. `source` was read from `path`, and is changed.

    If `aligns` is None, faces are aligned unless it is our own export of a model that aligned none.
    """
    digest, content = hub.file_sha256(path), source.SerializeToString()
    takes, named = Input.of(source, convention), hub.recognised(digest)
    our_alignment = {entry.key: entry.value for entry in source.metadata_props}.get(
        ONNX_ALIGNMENT_KEY
    )
    if named:
        _log.info(named.terms)
    elif not (convention.channels or our_alignment):
        _log.warning(
            "The colours are assumed to be in RGB order, which the grey test faces cannot check. "
            "If the model takes BGR, as AdaFace's do, give `channels=bgr`."
        )
    channels = convention.channels or (named.channels if named else "rgb")
    vectors = ["embedding"] if our_alignment else vector_outputs(source)
    output = convention.output(vectors)
    keep_output(source, output)
    faces = scaling.trial_faces(takes.height)

    def trial(candidate: Scaling) -> float:
        graph = taking_pixels(source, takes, candidate, channels)
        return scaling.separation(_embed(graph, faces))

    if convention.scaling:
        scaling.warn_if_poor(trial, convention.scaling)
    chosen = convention.scaling or (RAW if our_alignment else scaling.choose(trial))
    model, probes = taking_pixels(source, takes, chosen, channels), scaling.probes(faces)
    expected = _embed(model, probes)
    if not np.isfinite(expected).all():
        raise LfaceError(f"{path} gives NaN or infinity for a face, scaled as {chosen.name}.")
    model, expected = _in_float32(model, probes, expected)
    drop_negligible_weights(model)
    alignment = "detect" if (our_alignment != "none" if aligns is None else aligns) else "none"
    info, obstacles = _translate(model, takes.height, alignment, probes, expected)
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
    return graph, dataclasses.replace(
        info,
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
    """The graph in float32 and its embeddings, unless widening it would change them much."""
    wide = copy.deepcopy(model)
    if widen_to_float32(wide):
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
) -> tuple[ModelInfo, list[str]]:
    """The network's record, and the obstacles to its translation into Keras layers.

    If there is no obstacle, the graph gains its features as a second output.
    """
    start_tensorflow()
    from lface_tf.models.embedder import TensorFlowEngine
    from lface_tf.models.translate import Untranslatable, translate_embedder

    plain = ModelInfo("onnx", size, expected.shape[1], False, alignment)
    try:
        found = translate_embedder(model, size)
    except Untranslatable as error:
        return plain, error.obstacles
    info = ModelInfo("onnx", size, expected.shape[1], found.mirrors, alignment)
    embeddings = TensorFlowEngine.of(found.backbone, info).describe(probes)[0]
    difference = np.abs(embeddings - expected).max()
    if not difference <= TOLERANCE:
        return plain, [f"a translation that differs from ONNX Runtime by {difference:.2g}"]
    _log.info("Its Keras layers agree with ONNX Runtime to %.1g.", difference)
    add_features(model, found.last_map, found.channels_first, found.mirrors)
    return info, []


def check_translation(detector: bytes) -> None:
    """Refuses a detector whose Keras layers, which exports run, differ from ONNX Runtime."""
    start_tensorflow()
    from lface_tf.models.translate import Untranslatable, translate_detector

    model = onnx.load_model_from_string(detector)
    image = trial_faces(_DETECTOR_SIDE)[:1].astype(np.float32)
    expected = _run_detector(model, image)
    try:
        layers = translate_detector(model)
        with exact_float32():
            found = layers(np.repeat(image, 2, axis=0))  # A fixed batch of one would show.
        apart = max(np.abs(found[name].numpy() - wanted).max() for name, wanted in expected.items())
        agrees = apart <= _DETECTOR_TOLERANCE
        obstacles = [] if agrees else [f"a translation that differs by {apart:.2g}"]
    except Untranslatable as error:
        obstacles = error.obstacles
    except Exception:  # Keras, TensorFlow or NumPy refused a shape.
        obstacles = ["shapes that hold for one size of image alone"]
    if obstacles:
        raise LfaceError(f"`detector` cannot become Keras layers: {some_of(obstacles, 12)}.")


def _run_detector(model: onnx.ModelProto, image: np.ndarray) -> dict[str, np.ndarray]:
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    names = [output.name for output in model.graph.output]
    try:
        outputs = Session(model.SerializeToString()).run(image.transpose(0, 3, 1, 2), names)
    except LfaceError as error:
        raise LfaceError(f"`detector` fails on a {_DETECTOR_SIDE} px image. {error}") from None
    return dict(zip(names, outputs, strict=True))


# Reading and editing the graph.


@dataclasses.dataclass(frozen=True)
class Input:
    """The images that a graph takes. If they are narrow, it gets the middle of a square crop."""

    height: int
    width: int
    channels_first: bool

    @classmethod
    def of(cls, model: onnx.ModelProto, convention: Convention) -> Input:
        shape = shape_of(model.graph.input[0])
        if len(shape) == 4 and 3 in shape[1::2] and shape[0] in (1, None):
            channels_first = shape[1] == 3
            height, width = shape[2:] if channels_first else shape[1:3]
            height = convention.side(height)
            width = width or height
            if height in SIDES and width <= height:
                return cls(height, width, channels_first)
        raise LfaceError(
            f"The model takes {shape}. A face model takes colour images of {SIDES[0]} to "
            f"{SIDES[-1]} pixels, no wider than high, singly or in batches of any size. "
            "A face detector goes in `detector`."
        )


def taking_pixels(
    model: onnx.ModelProto, takes: Input, scaling: Scaling, channels: str
) -> onnx.ModelProto:
    """A copy that takes channels-last RGB pixels, 0 to 255."""
    old, chain = model.graph.input[0], _Chain("lface/input", "lface/pixels")
    if takes.width < takes.height:
        chain.then("Gather", np.arange(takes.width) + (takes.height - takes.width) // 2, axis=2)
    for kind, value, neutral in (("Mul", scaling.factor, 1), ("Add", scaling.shift, 0)):
        if np.any(value != neutral):
            chain.then(kind, np.array(value, np.float32))
    if channels == "bgr":
        chain.then("Gather", np.array([2, 1, 0]), axis=3)
    if takes.channels_first:
        chain.then("Transpose", perm=(0, 3, 1, 2))
    chain.then("Cast", to=old.type.tensor_type.elem_type)
    chain.nodes[-1].output[0] = old.name

    shape = ("images", takes.height, takes.height, 3)
    graph = helper.make_graph(
        [*chain.nodes, *model.graph.node],
        model.graph.name or "network",
        [helper.make_tensor_value_info("lface/pixels", onnx.TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(model.graph.output[0].name)],
        [*chain.constants, *model.graph.initializer],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def vector_outputs(model: onnx.ModelProto) -> list[str]:
    """The outputs that give a vector for each face. AdaFace gives the vector's norm too."""
    shapes = {output.name: shape_of(output) for output in model.graph.output}
    if list(shapes.values()) == [[]]:  # Its shape is not declared.
        return list(shapes)
    vectors = [name for name, shape in shapes.items() if _is_vector(shape)]
    if not vectors:
        raise LfaceError(f"The model must give a vector for each face. It gives {shapes}.")
    return vectors


def _is_vector(shape: list[int | None]) -> bool:
    if len(shape) == 1:  # One face's, squeezed. A free length is that of the batch.
        return shape[0] not in (1, None)
    return sum(side != 1 for side in shape[1:]) == 1


def keep_output(model: onnx.ModelProto, name: str) -> None:
    """Drops every other output. If its last node squeezed the batch away, the batch stays."""
    squeezed = any(out.name == name and len(shape_of(out)) == 1 for out in model.graph.output)
    del model.graph.output[:]
    model.graph.output.append(helper.make_empty_tensor_value_info(name))
    for node in model.graph.node if squeezed else ():
        if name in node.output and node.op_type in ("Reshape", "Squeeze"):
            node.CopyFrom(helper.make_node("Flatten", node.input[:1], [name]))


def widen_to_float32(model: onnx.ModelProto) -> bool:
    """Makes a float16 graph compute in float32, and returns whether it changed anything."""
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    tensors = [*model.graph.initializer, *(attribute.t for attribute in attributes)]
    narrow = [tensor for tensor in tensors if tensor.data_type == half]
    casts = [a for a in attributes if a.name == "to" and a.i == half]
    if not (narrow or casts) or any(attribute.HasField("g") for attribute in attributes):
        return False
    for tensor in narrow:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for cast in casts:
        cast.i = single
    return True


def drop_negligible_weights(model: onnx.ModelProto) -> None:
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 1:
            values = numpy_helper.to_array(tensor)
            kept = np.where(np.abs(values) < _NEGLIGIBLE, np.float32(0), values)
            tensor.CopyFrom(numpy_helper.from_array(kept, tensor.name))


def add_features(
    model: onnx.ModelProto, last_map: str, channels_first: bool, mirrors: bool
) -> None:
    """Adds a second output: the mean of `last_map` over its positions.

    If the network `mirrors`, the mean is also over the image and its mirror image.
    """
    chain = _Chain("lface/features", last_map)
    if not channels_first:
        chain.then("Transpose", perm=(0, 3, 1, 2))
    chain.then("GlobalAveragePool")
    if mirrors:
        chain.then("Reshape", np.array([2, -1]))
        chain.then("Transpose")
        chain.then("MatMul", np.full((2, 1), 0.5, np.float32))
    model.graph.node.extend(chain.nodes)
    model.graph.initializer.extend(chain.constants)
    model.graph.output.append(helper.make_empty_tensor_value_info(chain.end))


class _Chain:
    """Nodes that each take the one before, and perhaps a constant."""

    def __init__(self, name: str, start: str) -> None:
        self._name, self.end = name, start
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def then(self, kind: str, constant: np.ndarray | None = None, **attributes: Any) -> None:
        inputs, self.end = [self.end], f"{self._name}/{len(self.nodes)}"
        if constant is not None:
            inputs.append(f"{self.end}/constant")
            self.constants.append(numpy_helper.from_array(constant, inputs[1]))
        self.nodes.append(helper.make_node(kind, inputs, [self.end], **attributes))
