"""Finds the last feature map in a Keras model, for a head that reads it and for the importers."""

import contextlib
from typing import Any, NamedTuple

import keras


class Call(NamedTuple):
    """One use of a layer or an operation in a model's graph."""

    layer: Any
    inputs: list[Any]
    keywords: dict[str, Any]
    outputs: list[Any]


def calls_of(model: keras.Model) -> tuple[list[Any], list[Any], list[Call]]:
    """New inputs, the outputs that the model's own layers make of them, and each call in order.

    They are called afresh, since a nested model's `output` belongs to its own graph.
    """
    inputs = [keras.Input(tensor.shape[1:], dtype=tensor.dtype) for tensor in model.inputs]
    calls = []

    def record(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        outputs = layer(*arguments, **keywords)
        calls.append(Call(layer, _tensors((arguments, keywords)), keywords, _tensors(outputs)))
        return outputs

    functional = keras.Model(model.inputs, model.outputs)
    copy = keras.models.clone_model(functional, inputs, lambda layer: layer, record)
    return inputs, copy.outputs, calls


def _tensors(nested: Any) -> list[Any]:
    return [item for item in keras.tree.flatten(nested) if isinstance(item, keras.KerasTensor)]


def is_map(tensor: Any) -> bool:
    return len(tensor.shape) == 4 and tensor.shape[1] != 1


def trunk_and_neck(model: keras.Model) -> tuple[keras.Model, keras.Model]:
    """Cut at the last feature map that the rest depends on alone, or else at the very end."""
    (pixels,), (end,), calls = calls_of(model)
    embeddings = keras.layers.Identity(name="lface_embedding", dtype="float32")(end)
    tensors = [tensor for call in calls for tensor in call.outputs]
    for maps in filter(is_map, reversed(tensors)):
        with contextlib.suppress(ValueError):
            neck = keras.Model(maps, embeddings, name="neck")
            return keras.Model(pixels, maps, name="trunk"), neck
    return keras.Model(pixels, end, name="trunk"), keras.Model(end, embeddings, name="neck")
