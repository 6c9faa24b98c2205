"""A backbone and a head, as the model that `fit` trains."""

from typing import Any

import keras
from keras import ops

from lface_tf.config.train import TrainConfig
from lface_tf.layers.adaface import AdaFace
from lface_tf.layers.cifp import CIFP
from lface_tf.layers.cosface import CosFace
from lface_tf.layers.fair_class_margin import FairClassMargin
from lface_tf.layers.lookalike_margin import LookalikeMargin
from lface_tf.layers.magface import MagFace
from lface_tf.layers.margin_head import MarginHead
from lface_tf.layers.mixfairface import MixFairFace

_BASELINES = {
    "cosface": CosFace,
    "magface": MagFace,
    "adaface": AdaFace,
    "cifp": CIFP,
    "mixfairface": MixFairFace,
}


def new_head(config: TrainConfig, num_classes: int) -> MarginHead:
    """`arcface` is `labellessface` with γ = 0, so that it logs the same favoritism."""
    settings: dict[str, Any] = {"scale": config.scale, "sample_rate": config.sample_rate}
    if config.margin is not None:
        settings["margin"] = config.margin
    if config.head in _BASELINES:
        return _BASELINES[config.head](num_classes, name="head", **settings)
    settings["confidence"] = config.confidence
    if config.lookalike:
        return LookalikeMargin(num_classes, lookalike=config.lookalike, name="head", **settings)
    return FairClassMargin(num_classes, name="head", **settings)


class FaceModel(keras.Model):
    """Maps (pixels, labels) to each image's loss, and whether it is right without the margin."""

    def __init__(self, backbone: keras.Model, head: MarginHead) -> None:
        super().__init__(name="face_model", dtype="float32")
        self.backbone, self.head = backbone, head
        self.accuracy = keras.metrics.Mean(name="accuracy", dtype="float32")
        head.build(backbone.output.shape)
        self.built = True

    def call(self, inputs: tuple[Any, Any], training: bool = False) -> dict[str, Any]:
        pixels, labels = inputs
        scaling, trunk, neck = map(self.backbone.get_layer, ("scaling", "trunk", "neck"))
        features = trunk(scaling(pixels), training=training)
        embeddings, offsets = neck(features, training=training), 0.0
        if isinstance(self.head, MixFairFace):
            offsets = self.head.identity_bias(
                features, embeddings, lambda mixed: neck(mixed, training=training)
            )
        loss, right = self.head.training_loss(embeddings, labels, offsets)
        # Through add_loss, Keras weighs each replica's share.
        self.add_loss(ops.mean(loss))
        return {"loss": loss, "right": ops.cast(right, "float32")}

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        self.accuracy.update_state(y_pred["right"])
        return self.get_metrics_result()
