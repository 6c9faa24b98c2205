"""A typed result as strict JSON's dictionaries and lists. What is undefined becomes None."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from lface_tf.metrics.catalogue import Key
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.result import INLINE, UNSTORED


def as_json(result: object) -> Any:
    if isinstance(result, float):
        return float(result) if math.isfinite(result) else None
    if not _has_names(result):
        return [*map(as_json, result)] if isinstance(result, list | tuple) else result
    tree: dict[str, Any] = {}
    for key, value in _leaves(result):
        put(tree, key, {} if _has_names(value) else as_json(value), keep=True)
    return tree


def estimates_in(result: object) -> dict[Key, Estimate]:
    """Each by its place in `as_json`."""
    return {key: value for key, value in _leaves(result) if isinstance(value, Estimate)}


def put(tree: dict[str, Any], key: Key, value: object, keep: bool = False) -> None:
    """With `keep`, what is already there stays."""
    for part in key[:-1]:
        tree = tree.setdefault(part, {})
    if not (keep and key[-1] in tree):
        tree[key[-1]] = value


def _has_names(value: object) -> bool:
    is_named_tuple = hasattr(value, "_asdict")
    return isinstance(value, Mapping) or dataclasses.is_dataclass(value) or is_named_tuple


def _leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """An empty dictionary is a leaf too."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            own = getattr(value, field.name)
            if field.metadata != UNSTORED and not (own is None and field.default is None):
                yield from _leaves(own, key if field.metadata == INLINE else (*key, field.name))
    elif _has_names(value) and value:
        named = value if isinstance(value, Mapping) else value._asdict()
        for name, own in named.items():
            yield from _leaves(own, (*key, name))
    elif key:
        yield key, value
