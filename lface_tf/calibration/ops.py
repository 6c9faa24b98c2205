"""The array operations that formulas are written in, so that a served graph runs the same code.

A formula takes `ops`, which is `keras.ops` in a graph and `NUMPY` everywhere else.
"""

from typing import Any

import numpy as np

Ops = Any
Tensor = Any


class _NumPy:
    """NumPy, with the one function that `keras.ops` adds to it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def top_k(x: np.ndarray, k: int, sorted: bool) -> tuple[np.ndarray]:
        return (np.partition(x, -k, axis=1)[:, -k:],)


NUMPY = _NumPy()


def cosines(ops: Ops, rows: Tensor, others: Tensor) -> Tensor:
    """Every row against every row of `others`, all of unit length."""
    return ops.matmul(rows, ops.transpose(others))


def largest(ops: Ops, values: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, in no order."""
    return ops.top_k(values, count, sorted=False)[0]


def mean_of_largest(ops: Ops, values: Tensor, count: int) -> Tensor:
    return ops.mean(largest(ops, values, count), axis=1)


def unit_rows(ops: Ops, rows: Tensor) -> Tensor:
    return rows / ops.maximum(ops.sqrt(ops.sum(rows * rows, axis=1, keepdims=True)), 1e-30)
