"""What flows between the nodes of a graph while it is translated, and the table of operators."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

CHANNELS_LAST = (0, 2, 3, 1)


class Unsupported(Exception):
    """A use of an operator that has no translation. The message says which use."""


@dataclasses.dataclass(frozen=True)
class Value:
    """A Keras tensor whose axis i is the graph's axis `axes[i]`.

    Transposing changes only `axes`, so a channels-first graph becomes channels-last for free.
    """

    tensor: Any
    axes: tuple[int, ...]

    @classmethod
    def plain(cls, tensor: Any) -> "Value":
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> list[Any]:
        """As the graph sees it, for a batch of one. A free side is None."""
        return [1, *(self.tensor.shape[self.place(axis)] for axis in range(1, len(self.axes)))]

    def place(self, axis: int) -> int:
        """The tensor's axis for one of the graph's, which must not be the batch."""
        if axis % len(self.axes) == 0:
            raise Unsupported("along the batch")
        return self.axes.index(axis % len(self.axes))

    def laid_out(self, axes: tuple[int, ...] | None = None) -> Any:
        """The tensor in another order of axes. By default, the graph's own."""
        axes = axes or tuple(range(len(self.axes)))
        if len(axes) != len(self.axes):
            raise Unsupported(f"on {len(self.axes)} dimensions")
        order = [self.axes.index(axis) for axis in axes]
        return self.tensor if axes == self.axes else ops.transpose(self.tensor, order)

    def like(self, tensor: Any) -> "Value":
        return Value(tensor, self.axes)

    def beside(self, other: "Value | np.ndarray") -> Any:
        """Another operand, laid out to broadcast against this tensor."""
        if isinstance(other, Value):
            return other.laid_out(self.axes)
        if other.size == 1:
            return float(other.item())
        full = other.reshape((1,) * (len(self.axes) - other.ndim) + other.shape)
        if full.ndim != len(self.axes) or len(full) != 1:
            raise Unsupported("with a constant larger than its input")
        return full.transpose(self.axes).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Node:
    """One node: a name for its layer, its attributes, and how many outputs it has.

    Attributes:
        slope: for a BatchNormalization, that of a PRelu which alone reads its output.
    """

    name: str
    attributes: dict[str, Any]
    outputs: int = 1
    slope: np.ndarray | None = None

    def get(self, name: str, default: Any = None, given: Any = None) -> Any:
        """An attribute, or the input `given` that later opsets made of it."""
        value = self.attributes.get(name, default) if given is None else constant(given).tolist()
        return value.decode() if isinstance(value, bytes) else value


def constant(value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise Unsupported("with a computed operand where a constant is needed")
    return value


def computed(value: Any) -> Value:
    if not isinstance(value, Value):
        raise Unsupported("with a constant as its main operand")
    return value


Translator = Callable[..., "Value | np.ndarray | list[Value]"]
OPERATORS: dict[str, Translator] = {}


def operator(*kinds: str) -> Callable[[Translator], Translator]:
    """Registers a function of a `Node` and that node's inputs."""

    def register(translate: Translator) -> Translator:
        OPERATORS.update(dict.fromkeys(kinds, translate))
        return translate

    return register
