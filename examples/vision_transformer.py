"""Trains a small vision transformer from scratch on the demo's faces, with the paper's margin.

The network has only Keras's own layers and operations, so any command can open the run.
"""

import keras
import numpy as np
from keras import layers

import lface_tf as lf


def vision_transformer(side=64, patch=8, width=64, blocks=2, heads=4):
    """From RGB pixels, 0 to 255, to an embedding."""
    pixels = keras.Input((side, side, 3))
    x = layers.Conv2D(width, patch, patch)(layers.Rescaling(1 / 127.5, -1)(pixels))
    x = layers.Reshape((-1, width))(x)
    # Each patch adds a learnt vector for its position.
    positions = keras.ops.cumsum(keras.ops.ones_like(x[:, :, 0], "int32"), axis=1) - 1
    x = layers.Add()([x, layers.Embedding((side // patch) ** 2, width)(positions)])
    for _ in range(blocks):
        y = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(heads, width // heads)(y, y)])
        y = layers.Dense(2 * width, activation="gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dropout(0.1)(layers.Dense(width)(y))])
    x = layers.Dense(128, use_bias=False)(layers.Flatten()(layers.LayerNormalization()(x)))
    return keras.Model(pixels, layers.BatchNormalization(momentum=0.9)(x))


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    outcome = lf.train(
        data="demo",
        run_dir="runs/transformer",
        backbone=vision_transformer(),  # On the command line, --backbone=FILE.keras.
        scale=16,
        confidence="base",
        learning_rate=0.001,
        clip_norm=5,
        epochs=8,
        batch_size=32,
        validation_people=10,
    )
    print("Accuracy by epoch:", np.round([epoch["accuracy"] for epoch in outcome.history], 2))
    print(f"EER on 10 new people: {outcome.evaluation.eer:.1%}. SavedModel: {outcome.export}")
