"""The network that an export holds, against the one that it was made from."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from lface_tf.models.backbones import Norm, Slope
from lface_tf.serving import folding


def network():
    """Each block is a case: what may be folded, and what only looks so."""
    inner = keras.Input((None, None, 4))
    nested = keras.Model(inner, Norm(True)(layers.Conv2D(4, 1)(inner)))
    shared, pixels = layers.Conv2D(4, 1), keras.Input((9, 9, 3))
    x = Norm(True)(layers.Conv2D(2, 3, 2, "same", use_bias=False)(pixels))
    x = layers.BatchNormalization(scale=False)(layers.DepthwiseConv2D(2, depth_multiplier=2)(x))
    x = layers.BatchNormalization()(layers.Conv2D(4, 1, activation="tanh")(x))
    read_twice = layers.Conv2D(4, 1)(nested(x, training=False))
    x = Slope()(Norm()(read_twice) + read_twice)
    x = Norm()(shared(Norm()(shared(x))))
    x = layers.BatchNormalization(axis=1)(layers.Conv2D(4, 2, dilation_rate=2, padding="same")(x))
    x = keras.Sequential([layers.Conv2D(4, 1), layers.BatchNormalization(center=False)])(x)
    model, random = keras.Model(pixels, x), np.random.default_rng(0)
    for weight in model.weights:
        low = 0.5 if weight.name == "moving_variance" else -1
        weight.assign(random.uniform(low, 1.5, weight.shape))
    return model


@pytest.mark.parametrize("large", [1, 2**18])
def test_folding_changes_no_output(large, monkeypatch):
    monkeypatch.setattr(folding, "_LARGE", large)
    model, pixels = network(), np.random.default_rng(1).normal(size=(2, 9, 9, 3)).astype("f4")
    folded = folding.folded(model)
    np.testing.assert_allclose(folded(pixels), model(pixels), rtol=1e-4, atol=1e-3)
    # The shared and the dilated convolution, and the BatchNorm of rows, keep their 8 weights.
    assert len(folded.weights) == 8 + 6 * (large == 1)


def test_a_tensor_that_keras_marks_as_sparse_is_folded():
    """Keras 3.12 to 3.15 so mark the product of a tensor and a number."""
    layer = layers.Conv2D(2, 3)
    layer.build((None, 4, 4, 3))
    marked = keras.KerasTensor((None, 4, 4, 3), sparse=True)
    assert folding._Convolution(layer, folding._Affine())(marked).shape == (None, 2, 2, 2)


@pytest.mark.parametrize(("size", "large", "slow"), [(3, 1, True), (1, 1, False), (3, 99, False)])
def test_a_lone_image_is_doubled_only_for_a_convolution_of_variables(
    size, large, slow, monkeypatch
):
    monkeypatch.setattr(folding, "_LARGE", large)
    model = folding.folded(keras.Sequential([keras.Input((4, 4, 3)), layers.Conv2D(2, size)]))
    inner = tf.function(model, autograph=False)
    outer = tf.function(lambda x: inner(x), [tf.TensorSpec((None, 4, 4, 3))], autograph=False)
    assert folding.convolves_with_variables(outer) == slow
