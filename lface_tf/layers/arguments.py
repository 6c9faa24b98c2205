"""Lets a subclass of a layer be saved and copied without a `get_config` of its own.

Keras does that only for a layer none of whose parents has one.
"""

import inspect
import numbers
from typing import Any, Self

import keras
import numpy as np


class RemembersArguments(keras.layers.Layer):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls, *args, **kwargs)
        names = inspect.getfullargspec(cls.__init__).args[1:]
        # Past Keras's tracking, which would take an argument's variables for the layer's own.
        vars(layer)["_arguments"] = dict(zip(names, args, strict=False)) | kwargs
        return layer

    def _own_arguments(self) -> dict[str, Any]:
        """As the layer was made, unless its class has a `get_config`, which then knows better."""
        return {} if "get_config" in vars(type(self)) else dict(self._arguments)

    def get_config(self) -> dict[str, Any]:
        plain = {name: value for name, value in self._own_arguments().items() if _is_plain(value)}
        return plain | super().get_config()


def _is_plain(value: Any) -> bool:
    kinds = (str, numbers.Number, np.ndarray, type(None))
    return all(isinstance(leaf, kinds) for leaf in keras.tree.flatten(value))
