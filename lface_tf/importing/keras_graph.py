"""Takes a Keras model apart along its graph: its head comes off, and its last map is laid bare."""

import contextlib
from typing import Any, NamedTuple

import keras
import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.heads.feature_maps import Call, calls_of, is_map

# Scaled pixels lie well within this, whatever the convention, and 0 to 255 does not.
_SCALED = 16


class Halves(NamedTuple):
    """From an input to the last feature map, and from that map to the output."""

    trunk: keras.Model
    neck: keras.Model


def has_graph(layer: Any) -> bool:
    """False for a plain layer, and for a subclassed model, whose `call` cannot be looked into."""
    return isinstance(layer, keras.Model) and bool(getattr(layer, "inputs", None))


def without_head(model: keras.Model) -> keras.Model:
    """A `FaceModel`'s embedder, what a model of images and labels gives its head, or `model`."""
    if isinstance(embedder := getattr(model, "embedder", None), keras.Model):
        return embedder
    if not has_graph(model) or len(model.inputs) == 1:
        return model
    inputs, _, calls = calls_of(model)
    images = [tensor for tensor in inputs if len(tensor.shape) == 4]
    if len(images) == 1:
        from_images = {id(images[0])}
        for call in calls:
            own = [tensor for tensor in call.inputs if id(tensor) in from_images]
            if len(own) == len(call.inputs):
                from_images.update(map(id, call.outputs))
            elif vectors := [tensor for tensor in own if len(tensor.shape) == 2]:
                return keras.Model(images[0], vectors[0])
    raise LfaceError(
        "The model must take images, or images and the labels for its head. It takes "
        f"{some_of([tensor.shape for tensor in inputs])}. Give the part that makes the embeddings."
    )


def halves(model: keras.Model) -> Halves | None:
    """Cut at the last learned map that the rest depends on alone, even inside a nested model."""
    if not has_graph(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        return None
    (start,), (end,), calls = calls_of(model)
    for call in reversed(calls):
        with contextlib.suppress(ValueError):  # Something after it reads something before it.
            if found := _cut_at(call, start, end):
                return found if found.trunk.weights else None
    return None


def _cut_at(call: Call, start: Any, end: Any) -> Halves | None:
    for maps in filter(is_map, reversed(call.outputs)):
        with contextlib.suppress(ValueError):
            return Halves(keras.Model(start, maps), _between(maps, end))
    inner = halves(call.layer)
    if not inner:
        return None
    rest = _between(call.outputs[0], end)
    # The flag is kept, since `backbone(x, training=False)` is how its BatchNorms stay frozen.
    flag = {"training": False} if call.keywords.get("training") is False else {}
    trunk = keras.Model(start, inner.trunk(call.inputs[0], **flag))
    maps = keras.Input(trunk.outputs[0].shape[1:])
    return Halves(trunk, keras.Model(maps, rest(inner.neck(maps, **flag))))


def _between(start: Any, end: Any) -> keras.Model:
    return keras.Model(start, keras.layers.Identity()(end))


def scales_itself(model: keras.Model, side: int) -> bool:
    """Whether pixels from 0 to 255 are shrunk or centred before they meet its first weights."""
    black_and_white = np.ones((2, side, side, 3), np.float32) * [[[[0]]], [[[255]]]]
    seen = _at_first_weights(model, black_and_white.astype(np.float32))
    return bool(seen.max() < _SCALED or seen.min() < -_SCALED)


def _at_first_weights(model: keras.Model, values: np.ndarray) -> np.ndarray:
    if not has_graph(model) or len(model.inputs) != 1:
        return values
    (start,), _, calls = calls_of(model)
    for call in calls:
        learns = getattr(call.layer, "weights", None)
        if learns and not isinstance(call.layer, keras.layers.Normalization):
            reached = keras.ops.convert_to_numpy(_between(start, call.inputs[0])(values))
            return _at_first_weights(call.layer, reached)
    return values
