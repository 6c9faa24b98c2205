"""ONNX's message classes, without the rest of the `onnx` package.

That package imports ml_dtypes, whose 0.7.0 takes as long to start as all the rest of
`lface verify`. The classes are the very ones that it has.
"""

import importlib.machinery
import importlib.util
from typing import Any


def _schema() -> Any:
    package: Any = importlib.util.find_spec("onnx")
    spec: Any = importlib.machinery.PathFinder.find_spec(
        "onnx_ml_pb2", package.submodule_search_locations
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


proto = _schema()
