"""LabellessFace for Keras 3 and TensorFlow.

The public names load on first use, so importing the package starts no framework. Importing a
layer by name is what registers it with Keras.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.4.0"

_MODULES = {
    "AdaFace": "heads.baselines",
    "ArcFace": "heads.baselines",
    "CIFP": "heads.baselines",
    "Calibration": "calibration.calibration",
    "CosFace": "heads.baselines",
    "FaceModel": "heads.face_model",
    "FairClassMargin": "heads.labellessface",
    "FavoritismCallback": "heads.callback",
    "Gallery": "gallery.gallery",
    "LfaceError": "errors",
    "LoadedModel": "models.model",
    "LookalikeMargin": "heads.labellessface",
    "LookalikePenalty": "heads.lookalike",
    "MagFace": "heads.baselines",
    "MarginHead": "heads.base",
    "MixFairFace": "heads.baselines",
    "Penalty": "heads.lookalike",
    "Templates": "metrics.templates",
    "audit": "audit.arrays",
    "calibrate": "calibration.calibrate",
    "compare": "audit.compare",
    "embed": "models.embed",
    "evaluate": "audit.evaluate",
    "export": "serving.export",
    "import_model": "models.import_model",
    "load_model": "models.model",
    "monitor": "calibration.monitor",
    "prepare": "data.prepare",
    "register_head": "heads.registry",
    "study": "training.study",
    "train": "training.command",
}

if TYPE_CHECKING:  # For editors and mypy. A test keeps it equal to the table.
    from lface_tf.audit.arrays import audit as audit
    from lface_tf.audit.compare import compare as compare
    from lface_tf.audit.evaluate import evaluate as evaluate
    from lface_tf.calibration.calibrate import calibrate as calibrate
    from lface_tf.calibration.calibration import Calibration as Calibration
    from lface_tf.calibration.monitor import monitor as monitor
    from lface_tf.data.prepare import prepare as prepare
    from lface_tf.errors import LfaceError as LfaceError
    from lface_tf.gallery.gallery import Gallery as Gallery
    from lface_tf.heads.base import MarginHead as MarginHead
    from lface_tf.heads.baselines import CIFP as CIFP
    from lface_tf.heads.baselines import AdaFace as AdaFace
    from lface_tf.heads.baselines import ArcFace as ArcFace
    from lface_tf.heads.baselines import CosFace as CosFace
    from lface_tf.heads.baselines import MagFace as MagFace
    from lface_tf.heads.baselines import MixFairFace as MixFairFace
    from lface_tf.heads.callback import FavoritismCallback as FavoritismCallback
    from lface_tf.heads.face_model import FaceModel as FaceModel
    from lface_tf.heads.labellessface import FairClassMargin as FairClassMargin
    from lface_tf.heads.labellessface import LookalikeMargin as LookalikeMargin
    from lface_tf.heads.lookalike import LookalikePenalty as LookalikePenalty
    from lface_tf.heads.lookalike import Penalty as Penalty
    from lface_tf.heads.registry import register_head as register_head
    from lface_tf.metrics.templates import Templates as Templates
    from lface_tf.models.embed import embed as embed
    from lface_tf.models.import_model import import_model as import_model
    from lface_tf.models.model import LoadedModel as LoadedModel
    from lface_tf.models.model import load_model as load_model
    from lface_tf.serving.export import export as export
    from lface_tf.training.command import train as train
    from lface_tf.training.study import study as study
else:
    __all__ = list(_MODULES)
    # Loading a subpackage binds its name here, once. `lf.audit` must stay the function.
    importlib.import_module(f"{__name__}.audit")
    del audit

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]
