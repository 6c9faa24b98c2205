"""Checks that a detector can be served, before a model's folder takes it."""

import numpy as np
import onnx

from lface_tf.errors import LfaceError, some_of
from lface_tf.importing.scaling import trial_faces
from lface_tf.onnx_session import Session
from lface_tf.runtime import exact_float32, start_tensorflow

_SIDE = 128
# Its outputs are scores, and places in cells of 8 px or more.
_TOLERANCE = 1e-2


def check_translation(detector: bytes) -> None:
    """Refuses a detector whose Keras layers, which exports run, differ from ONNX Runtime."""
    start_tensorflow()
    from lface_tf.backbones.translation import translate_detector
    from lface_tf.backbones.translation.graph import Untranslatable

    model = onnx.load_model_from_string(detector)
    image = trial_faces(_SIDE)[:1].astype(np.float32)
    expected = _run(model, image)
    try:
        layers = translate_detector(model)
        with exact_float32():
            found = layers(np.repeat(image, 2, axis=0))  # A fixed batch of one would show.
        apart = max(np.abs(found[name].numpy() - wanted).max() for name, wanted in expected.items())
        obstacles = [] if apart <= _TOLERANCE else [f"a translation that differs by {apart:.2g}"]
    except Untranslatable as error:
        obstacles = error.obstacles
    except Exception:  # Keras, TensorFlow or NumPy refused a shape.
        obstacles = ["shapes that hold for one size of image alone"]
    if obstacles:
        raise LfaceError(f"`detector` cannot become Keras layers: {some_of(obstacles, 12)}.")


def _run(model: onnx.ModelProto, image: np.ndarray) -> dict[str, np.ndarray]:
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    names = [output.name for output in model.graph.output]
    try:
        outputs = Session(model.SerializeToString()).run(image.transpose(0, 3, 1, 2), names)
    except LfaceError as error:
        raise LfaceError(f"`detector` fails on a {_SIDE} px image. {error}") from None
    return dict(zip(names, outputs, strict=True))
