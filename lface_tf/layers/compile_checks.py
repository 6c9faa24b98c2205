"""Mistakes in `compile` that would silently spoil a model that ends in a head.

Each check gives its warnings, by cause.
"""

from collections.abc import Mapping
from typing import Any

import keras

from lface_tf.internals import source_layer
from lface_tf.layers.margin_head import MarginHead

_CROSS_ENTROPIES = {"sparsecategoricalcrossentropy", "categoricalcrossentropy"}
_CURE = "Compile with keras.losses.SparseCategoricalCrossentropy(from_logits=True)."


def check_loss(model: keras.Model) -> dict[str, str]:
    """Raises where the mistake is certain."""
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    if not losses or not all(map(_takes_probabilities, losses)):
        return {}
    if (ends := _ends_in_heads(model)) and all(ends):
        raise ValueError(f"The loss takes probabilities, but the head gives logits. {_CURE}")
    if ends and not any(ends):
        return {}
    return {"loss": f"The loss takes probabilities, and a head gives logits. {_CURE}"}


def check_accuracy(model: keras.Model, logs: Mapping[str, Any]) -> dict[str, str]:
    has_accuracy = any(name.endswith(("acc", "accuracy")) for name in logs)
    if not has_accuracy or _ends_in_heads(model) != [True]:
        return {}
    return {
        "accuracy": "This accuracy is of logits with the margin, so it is far too low. For the "
        "true one use lf.FaceModel, or measure it on a second output, head(embeddings)."
    }


def _ends_in_heads(model: keras.Model) -> list[bool]:
    """For each output, whether it is a head's. A subclassed model does not tell: it has none."""
    ends = []
    for output in getattr(model, "outputs", None) or ():
        layer = source_layer(output)
        is_model = isinstance(layer, keras.Model)
        ends += _ends_in_heads(layer) if is_model else [isinstance(layer, MarginHead)]
    return ends


def _takes_probabilities(loss: Any) -> bool:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    is_cross_entropy = name.replace("_", "").lower() in _CROSS_ENTROPIES
    settings = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    return is_cross_entropy and not settings.get("from_logits")
