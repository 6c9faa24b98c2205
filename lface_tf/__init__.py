"""LabellessFace for Keras 3 and TensorFlow.

The public names load on first use, so importing the package starts no framework. Importing a
layer by name is what registers it with Keras.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "AdaFace": "layers.adaface",
    "ArcFace": "layers.arcface",
    "CIFP": "layers.cifp",
    "Calibration": "calibration",
    "CosFace": "layers.cosface",
    "FairClassMargin": "layers.fair_class_margin",
    "FavoritismCallback": "callbacks",
    "LfaceError": "errors",
    "LookalikeMargin": "layers.lookalike_margin",
    "MagFace": "layers.magface",
    "MarginHead": "layers.margin_head",
    "MixFairFace": "layers.mixfairface",
    "load_model": "recognition.loading",
    "audit": "commands.audit",
    "calibrate": "commands.calibrate",
    "compare": "commands.compare",
    "embed": "commands.embed",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "import_model": "commands.import_model",
    "prepare": "commands.prepare",
    "train": "commands.train",
    "register_head": "config.heads",
    "Gallery": "recognition.gallery.gallery",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
