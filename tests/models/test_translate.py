"""ONNX graphs as Keras layers, against ONNX Runtime."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from graphs import Graph, embedder

from lface_tf.models.embedder import load_keras_backbone, named_variables
from lface_tf.models.import_onnx import Input, taking_pixels
from lface_tf.models.scaling import SCALINGS, Convention
from lface_tf.models.translate import Untranslatable, translate_embedder

FIRST = ["n", 3, 16, 16]


def translated(model, scaling="raw", channels="rgb"):
    takes = Input.of(model, Convention())
    taking = taking_pixels(model, takes, SCALINGS[scaling], channels)
    return translate_embedder(taking, takes.height)


def iresnet():
    """PyTorch's: strides padded by (1, 1), BatchNorm folded away, channels flattened first."""
    g = Graph(FIRST, opset=11)
    x = g.prelu(g.conv("x", 3, 8, bias=True), 8)
    y = g.conv(g.prelu(g.conv(g.norm(x, 8), 8, 8, bias=True), 8), 8, 12, stride=2, bias=True)
    x = g.Add(y, g.conv(x, 8, 12, size=1, stride=2, bias=True))
    return g, g.norm(g.dense(g.Flatten(g.norm(x, 12)), 12 * 64), 16)


def mobilefacenet():
    """MXNet's, with a batch of one, a grouped convolution and a global depthwise one."""
    g = Graph([1, 3, 16, 16], opset=9)
    x = g.prelu(g.norm(g.conv(g.Mul(g.Sub("x", [0.5]), [2.0]), 3, 8, stride=2), 8), 8)
    x = g.Add(x, g.norm(g.conv(g.conv(x, 8, 16, group=8), 16, 8, size=1, group=2), 8))
    x = g.norm(g.conv(g.Dropout(x), 8, 8, size=8, group=8, pads=[0] * 4), 8)
    return g, g.dense(g.Reshape(x, [1, -1]), 8)


def adaface():
    """Squeeze and excitation, a pooling shortcut, views by the batch's size, and a norm."""
    g = Graph(FIRST, opset=14)
    x = g.conv("x", 3, 8)
    y = g.conv(x, 8, 8, stride=2)
    gate = g.Sigmoid(g.conv(g.Relu(g.conv(g.GlobalAveragePool(y), 8, 2, 1)), 2, 8, 1))
    x = g.Add(g.Mul(gate, y), g.MaxPool(x, kernel_shape=[1, 1], strides=[2, 2]))
    batch = g.Unsqueeze(g.Gather(g.Shape(x), np.int64(0)), [0])
    gate = g.HardSigmoid(g.MatMul(g.ReduceMean(x, axes=[2, 3], keepdims=0), g.weights(8, 8)))
    x = g.Mul(x, g.Expand(g.Reshape(gate, g.Concat(batch, [8, 1, 1], axis=0)), g.Shape(x)))
    x = g.dense(g.Reshape(x, g.Concat(batch, [-1], axis=0)), 512)
    return g, g.Div(x, g.Clip(g.ReduceL2(x, axes=[1]), 1e-12))


def quantised():
    """SFace's weights: eight bits in blocks, reshaped after they are dequantised."""
    g = Graph([1, 3, 16, 16], opset=21)
    whole = g.random.integers(-128, 128, (4, 27), dtype=np.int8)
    scales, zeros = g.random.uniform(0.001, 0.002, (4, 2)), np.array([[3, -7]] * 4, np.int8)
    kernel = g.DequantizeLinear(whole, scales, zeros, axis=1, block_size=16)
    x = g.Conv("x", g.Reshape(kernel, [4, 3, 3, 3]), strides=[4, 4], auto_pad="SAME_UPPER")
    return g, g.dense(g.Flatten(g.PRelu(x, [0.1])), 64)


def channels_last():
    """TensorFlow's, and narrower than it is high."""
    g = Graph(["n", 16, 12, 3])
    x = g.Pad(g.Transpose("x", perm=[0, 3, 1, 2]), [0, 0, 0, 0, 0, 0, 1, 1])
    x = g.Transpose(g.conv(x, 3, 4, stride=2, pads=[0] * 4), perm=[0, 2, 3, 1])
    x = g.Where(g.Greater(x, 0.0), x, g.Mul(x, g.weights(4)))
    return g, g.LpNormalization(
        g.Add(g.MatMul(g.Reshape(x, [0, -1]), g.weights(192, 16)), g.weights(16))
    )


def shuffled():
    """Halves that are treated apart, joined and shuffled, with padded pooling."""
    g = Graph(FIRST, opset=14)
    x = g.MaxPool(g.conv("x", 3, 8), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    a, b = g.Split(x, axis=1, outputs=2)
    b = g.HardSwish(g.conv(b, 4, 4, dilations=[2, 2], pads=[2] * 4))
    a = g.AveragePool(g.LeakyRelu(a), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    x = g.Transpose(g.Reshape(g.Concat(a, b, axis=1), [-1, 2, 4, 8, 8]), perm=[0, 2, 1, 3, 4])
    x = g.Slice(g.Reshape(x, [-1, 8, 8, 8]), [1, -1], [7, -99], [1, 3], [1, -2])
    return g, g.dense(
        g.Squeeze(g.conv(g.conv(x, 6, 6), 6, 9, size=4, stride=8, pads=[0] * 4), [2, 3]), 9
    )


@pytest.mark.parametrize(
    ("build", "last_map"),
    [
        (iresnet, (8, 8, 12)),
        (mobilefacenet, (8, 8, 8)),
        (adaface, (8, 8, 8)),
        (quantised, (4, 4, 4)),
        (channels_last, (8, 6, 4)),
        (shuffled, (8, 4, 6)),
    ],
)
def test_a_translation_agrees_with_onnx_runtime_and_has_gradients(build, last_map):
    g, output = build()
    model = g.model((output, ["n", 16]))
    pixels = np.random.default_rng(1).integers(256, size=(3, 16, 16, 3)).astype("f4")
    fed = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[..., ::-1].astype("f4")
    fed = (
        fed.transpose(0, 3, 1, 2)
        if Input.of(model, Convention()).channels_first
        else fed[:, :, 2:14]
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = np.concatenate([session.run(None, {"x": image[None]})[0] for image in fed])

    backbone = translated(model, "imagenet", "bgr").backbone
    with tf.GradientTape() as tape:
        found = backbone(pixels)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert backbone.get_layer("trunk").output.shape[1:] == last_map
    assert all(np.any(gradient) for gradient in tape.gradient(found, backbone.trainable_weights))
    assert len(named_variables("", backbone)) == len(backbone.variables)


def test_layers_keep_the_names_that_checkpoints_store():
    backbone = translated(embedder()).backbone
    norm = ("gamma", "beta", "moving_mean", "moving_variance", "slope")
    assert set(named_variables("b", backbone)) == {
        *("b/conv_5/kernel", "b/gemm_9/kernel", "b/gemm_9/bias"),
        *(f"b/batchnormalization_6/{name}" for name in norm),
    }


def test_every_operator_in_the_way_is_named():
    g = Graph(FIRST, opset=17)
    x = g.Reshape(g.conv("x", 3, 4, size=4, stride=4, pads=[0] * 4), [0, 4, 16])
    attended = g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))), x)
    x = g.Flatten(g.LayerNormalization(attended, np.ones(16)))
    with pytest.raises(
        Untranslatable, match=r"LayerNormalization, MatMul with a computed .*Softmax"
    ):
        translated(g.model((x, ["n", 64])))


def users_network(*more):
    def block():
        return keras.Sequential([keras.layers.Conv2D(4, 3, 2, name="conv"), keras.layers.ReLU()])

    layers = [block(), block(), *more, keras.layers.Flatten(), keras.layers.Dense(8)]
    return keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Rescaling(1 / 255), *layers])


def test_a_users_keras_file_is_cut_at_its_last_map_and_its_names_cannot_collide(tmp_path):
    model, pixels = users_network(), np.random.default_rng(0).uniform(0, 255, (2, 16, 16, 3))
    model.save(tmp_path / "own.keras")
    backbone = load_keras_backbone(tmp_path / "own.keras")
    np.testing.assert_allclose(backbone(pixels), model(pixels), atol=1e-6)
    assert backbone.get_layer("trunk").output.shape[1:] == (3, 3, 4)
    assert len(named_variables("backbone", backbone)) == 6
