"""The network as an export holds it: BatchNorms folded away, and small weights as constants.

A server copies and optimises the graph once for each signature. The time that takes grows with
the nodes, and with the variables that are handed down through each function and loop.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from lface_tf.heads.face_model import Call, calls_of
from lface_tf.models.backbones import Norm, Slope, joined
from lface_tf.models.embedder import Embedder
from lface_tf.models.model import LoadedModel

# A kernel of this many values stays a variable, of which all signatures share one copy.
_LARGE = 2**18
Shape = tuple[int | None, ...]


def folded_graph(model: LoadedModel) -> Any:
    """What `model.graph` computes, in fewer nodes. An export's graph is already folded."""
    if model.backbone is None:
        return model.graph
    scaling, trunk, neck = map(model.backbone.get_layer, ("scaling", "trunk", "neck"))
    return Embedder(joined("folded", scaling, folded(trunk), folded(neck)), model.info)


def folded(model: keras.Model) -> keras.Model:
    """A copy for inference alone. It shares the layers that it leaves as they are."""
    _, outputs, calls = calls_of(model)
    replacements = _replacements(calls, outputs)

    def replay(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if id(layer) in replacements and arguments:
            return replacements[id(layer)](arguments[0])
        return layer(*arguments, **keywords)

    ends = model.outputs[0] if len(model.outputs) == 1 else model.output
    plain = keras.Model(model.inputs[0], ends, name=model.name)
    return keras.models.clone_model(plain, None, lambda layer: layer, replay)


def convolves_with_variables(function: Any) -> bool:
    """Whether it has a kernel that is no constant, with which oneDNN is very slow on one image."""
    graph = function.get_concrete_function().graph.as_graph_def()
    for nodes in (graph.node, *(inner.node_def for inner in graph.library.function)):
        constants = {node.name for node in nodes if node.op == "Const"}
        kernels = {node.input[1].partition(":")[0] for node in nodes if node.op == "Conv2D"}
        if kernels - constants:
            return True
    return False


def _replacements(calls: list[Call], outputs: list[Any]) -> dict[int, layers.Layer]:
    """The new layers, by the id of the layer that each replaces."""
    uses = Counter(id(call.layer) for call in calls)
    readers = Counter(id(tensor) for call in calls for tensor in call.inputs)
    readers.update(map(id, outputs))
    calls = [call for call in calls if uses[id(call.layer)] == 1 and _is_plain(call)]
    only_reader = {id(c.inputs[0]): c.layer for c in calls if readers[id(c.inputs[0])] == 1}
    found: dict[int, layers.Layer] = {}
    for layer, _, _, (output,) in calls:
        if _is_convolution(layer):
            following = only_reader.get(id(output))
            affine = _affine(following) if layer.activation is keras.activations.linear else None
            found[id(layer)] = _Convolution(layer, affine or _Affine())
            if affine:
                found[id(following)] = _Channels(following, _Affine(slope=affine.slope))
        elif id(layer) not in found and (affine := _affine(layer)):
            found[id(layer)] = _Channels(layer, affine)
        elif _is_chain(layer):
            found[id(layer)] = folded(layer)
    return found


def _is_plain(call: Call) -> bool:
    """Whether the call maps one tensor to another, in float32, and is not forced to train."""
    one_to_one = len(call.inputs) == len(call.outputs) == 1 and "inputs" not in call.keywords
    return one_to_one and call.outputs[0].dtype == "float32" and not call.keywords.get("training")


def _is_chain(layer: Any) -> bool:
    """Whether it is a nested model that does only what its graph says, to bare tensors."""
    if type(layer) is keras.Sequential:
        return bool(getattr(layer, "inputs", None))
    is_functional = type(layer).call.__qualname__ == "Functional.call"
    return is_functional and all(map(keras.backend.is_keras_tensor, (layer.input, layer.output)))


def _is_convolution(layer: Any) -> bool:
    if type(layer) not in (layers.Conv2D, layers.DepthwiseConv2D):
        return False
    ordinary = getattr(layer, "groups", 1) == 1 and layer.dilation_rate == (1, 1)
    return ordinary and layer.data_format == "channels_last"


def _affine(layer: Any) -> _Affine | None:
    slope = getattr(layer, "slope", None)
    slope = None if slope is None else np.asarray(slope)
    if type(layer) is Slope:
        return _Affine(slope=slope)
    if type(layer) not in (layers.BatchNormalization, Norm) or layer.axis not in (-1, 3):
        return None
    gamma = np.asarray(layer.gamma) if layer.scale else 1
    beta = np.asarray(layer.beta) if layer.center else 0
    scale = gamma / np.sqrt(np.asarray(layer.moving_variance) + layer.epsilon)
    return _Affine(scale, beta - np.asarray(layer.moving_mean) * scale, slope)


class _Affine(NamedTuple):
    """What a BatchNorm does to each channel in use, and the slope of the PReLU that it ends in."""

    scale: Any = 1.0
    shift: Any = 0.0
    slope: np.ndarray | None = None


class _Channels(layers.Layer):
    """Applies an `_Affine` that no convolution has taken in."""

    def __init__(self, source: layers.Layer, affine: _Affine) -> None:
        super().__init__(name=f"{source.name}_folded", dtype="float32")
        self.scale, self.shift, self.slope = affine

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if np.any(self.scale != 1) or np.any(self.shift):
            x = x * self.scale + self.shift
        if self.slope is None:
            return x
        if self.slope.max() <= 1:  # This gives the same values in two passes, not three.
            return tf.maximum(x, x * self.slope)
        return tf.where(x > 0, x, x * self.slope)


class _Convolution(layers.Layer):
    """`source`, followed by the scale and the shift of `affine`."""

    def __init__(self, source: layers.Layer, affine: _Affine) -> None:
        super().__init__(name=f"{source.name}_folded", dtype="float32")
        self.depthwise = isinstance(source, layers.DepthwiseConv2D)
        self.strides, self.padding = (1, *source.strides, 1), source.padding.upper()
        self.activation, self._shape_after = source.activation, source.compute_output_shape
        kernel = np.asarray(source.kernel)
        outputs = kernel.shape[2:] if self.depthwise else kernel.shape[3:]
        scale = np.broadcast_to(affine.scale, int(np.prod(outputs))).astype(np.float32)
        self.kernel: Any = kernel * scale.reshape(outputs)
        self.bias = (np.asarray(source.bias) if source.use_bias else 0) * scale + affine.shift
        # With oneDNN a product takes a lone image at full speed, whatever holds its weights.
        self.as_product = False
        if kernel.size >= _LARGE:
            self.as_product = not self.depthwise and kernel.shape[:2] == source.strides == (1, 1)
            values = self.kernel[0, 0] if self.as_product else self.kernel
            self.kernel = self.add_weight(shape=values.shape, initializer="zeros", trainable=False)
            self.kernel.assign(values)

    def compute_output_shape(self, shape: Shape) -> Shape:
        """Without this, Keras traces `call` to find the shape.

        Keras 3.12 to 3.15 mark `tensor * scalar` as sparse, and would then trace it with a sparse
        tensor. See `Multiply.compute_output_spec` in
        https://github.com/keras-team/keras/blob/v3.12.0/keras/src/ops/numpy.py
        """
        return tuple(self._shape_after(shape))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if self.as_product:
            rows = tf.reshape(x, (-1, x.shape[3])) @ self.kernel + self.bias
            sides = keras.ops.shape(x)[1:3]
            return self.activation(tf.reshape(rows, (-1, *sides, len(self.bias))))
        convolve = tf.raw_ops.DepthwiseConv2dNative if self.depthwise else tf.raw_ops.Conv2D
        x = convolve(input=x, filter=self.kernel, strides=self.strides, padding=self.padding)
        return self.activation(tf.nn.bias_add(x, self.bias))
