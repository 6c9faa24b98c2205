"""A backbone and a head, as the model that `fit` trains."""

from typing import Any

import keras
from keras import ops

from lface_tf.layers.margin_head import MarginHead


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
        embeddings = neck(features, training=training)
        offsets = self.head.feature_offsets(
            features, embeddings, lambda mixed: neck(mixed, training=training)
        )
        loss, right = self.head.training_loss(embeddings, labels, offsets)
        # Through add_loss, Keras weighs each replica's share.
        self.add_loss(ops.mean(loss))
        return {"loss": loss, "right": ops.cast(right, "float32")}

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        self.accuracy.update_state(y_pred["right"])
        return self.get_metrics_result()
