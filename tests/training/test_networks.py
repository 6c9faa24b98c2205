"""Backbones, their fused kernels, the optimisers and the schedule."""

import hashlib
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from lface_tf.models.backbones import Norm, build_backbone, conv_norm
from lface_tf.models.embedder import named_variables
from lface_tf.training.kernels import fuse, winograd
from lface_tf.training.optimizers import AdamW, AgreedLossScaling, MomentumSGD, WarmupDecay


# The IResNets have InsightFace's parameter counts. The digests pin the names and shapes under
# which runs store their weights.
@pytest.mark.parametrize(
    ("name", "size", "millions", "layout"),
    [
        ("small", 128, 1.1, "0cbf40e2"),
        ("mobilefacenet", 128, 1.0, "6e8b121d"),
        ("iresnet18", 512, 24.0, "6cbf44cb"),
        ("iresnet34", 512, 34.1, "a04f39f1"),
        ("iresnet50", 512, 43.6, "8eeaf731"),
        ("iresnet100", 512, 65.2, "dcc5515a"),
    ],
)
@pytest.mark.slow
def test_backbones_keep_their_size_and_stored_layout(name, size, millions, layout):
    model = build_backbone(name, 112, size)
    assert round(sum(math.prod(v.shape) for v in model.trainable_weights) / 1e6, 1) == millions
    assert model.output.shape == (None, size)
    named = named_variables("backbone", model)
    assert len(named) == len(model.variables)
    shapes = sorted((key, tuple(variable.shape)) for key, variable in named.items())
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:8] == layout


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2)])
def test_a_map_smaller_than_the_kernel_is_padded_first_to_the_same_result(side, stride):
    maps = keras.Input((side, side, 4))
    model = keras.Model(maps, conv_norm(maps, 5, "conv", stride=stride, activate=False))
    conv, x = model.get_layer("conv"), np.random.default_rng(0).normal(size=(2, side, side, 4))
    assert min(conv.input.shape[1:3]) >= 3
    expected = tf.nn.conv2d(x.astype("f4"), conv.kernel.numpy(), stride, "SAME")
    np.testing.assert_allclose(model(x), expected, atol=1e-4)


@pytest.mark.parametrize(("activate", "blocks"), [(False, False), (True, False), (True, True)])
@pytest.mark.slow
def test_the_fused_norm_matches_keras_batch_norm_and_prelu(activate, blocks, monkeypatch):
    shape = (6, 5, 5, 4)
    if blocks:
        shape = (6, 4, 4, 4)
        monkeypatch.setattr("lface_tf.training.kernels._FITS_THE_CACHE", 0)
    generator = np.random.default_rng(0)
    x, upstream = (tf.Variable(generator.normal(2, 3, shape), dtype="float32") for _ in "xy")
    ours, stock = Norm(activate), keras.Sequential([keras.layers.BatchNormalization(-1, 0.9, 1e-5)])
    if activate:
        stock.add(keras.layers.PReLU(shared_axes=[1, 2]))
    fuse(ours)
    results = []
    for layer in (ours, stock):
        layer.build(x.shape)
        for seed, weight in enumerate(layer.trainable_weights):
            weight.assign(np.random.default_rng(seed).normal(size=weight.shape))
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        gradients = tape.gradient(y, [x, *layer.trainable_weights], tf.identity(upstream))
        results.append([y, *gradients, *layer.non_trainable_weights, layer(x, training=False)])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=1e-4, atol=1e-4)


def naive_step(kind, w, state, gradient, step):
    if kind is MomentumSGD:
        state[0] = 0.9 * state[0] + gradient + 0.01 * w
        return w - 0.1 * state[0]
    state[0], state[1] = 0.9 * state[0] + 0.1 * gradient, 0.999 * state[1] + 0.001 * gradient**2
    mean, square = state[0] / (1 - 0.9**step), state[1] / (1 - 0.999**step)
    return w - 0.1 * 0.01 * w - 0.1 * mean / np.sqrt(square)


@pytest.mark.parametrize("rows", [None, [0, 2]])
@pytest.mark.parametrize("kind", [MomentumSGD, AdamW])
def test_optimisers_follow_their_formulas_and_spare_unsampled_rows(kind, rows):
    generator = np.random.default_rng(0)
    expected, state = generator.normal(size=(4, 3)), [0, 0]
    weights, optimizer = keras.Variable(expected, dtype="float32"), kind(0.1, 0.9, 0.01)
    chosen = rows or slice(None)
    for step in (1, 2, 3):
        gradient = generator.normal(size=expected[chosen].shape).astype("f4")
        given = tf.constant(gradient)
        if rows:
            given = tf.IndexedSlices(given, tf.constant(rows), tf.constant([4, 3]))
        optimizer.apply([given], [weights])
        expected[chosen] = naive_step(kind, expected[chosen], state, gradient, step)
    np.testing.assert_allclose(weights.numpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("cosine", [0.2, 2, 2, 1, 0]),
        ("linear", [0.2, 2, 2, 1, 0]),
        ("polynomial", [0.2, 2, 2, 0.5, 0]),
        ("step", [0.2, 2, 2, 0.2, 0.002]),
        ("constant", [0.2, 2, 2, 2, 2]),
    ],
)
def test_schedules(kind, expected):
    schedule = WarmupDecay(2.0, kind, 10, 110)
    found = [float(schedule(step)) for step in (0, 9, 10, 60, 110)]
    assert found == pytest.approx(expected, abs=1e-6)
    assert float(WarmupDecay(2.0, kind, 10, 110, accumulate_steps=3)(182)) == found[3]


@pytest.mark.parametrize("clip_norm", [0.5, 100])
def test_an_update_clips_the_backbones_mean_gradient_and_not_the_classes(clip_norm):
    generator = np.random.default_rng(0)
    expected = [generator.normal(size=shape) for shape in ((3, 2), (2,), (4, 2))]
    weights = [keras.Variable(value, dtype="float32") for value in expected]
    optimizer = MomentumSGD(0.1, 0.9, 0.01, weights[:2], clip_norm=clip_norm, accumulate_steps=2)
    states = [[0], [0], [0]]
    for _ in range(2):
        means = [np.zeros_like(value) for value in expected]
        for rows in ([0, 1], [1, 3]):  # Class 2 is never sampled.
            *backbone, classes = (generator.normal(size=shape) for shape in ((3, 2), (2,), (2, 2)))
            sampled = tf.IndexedSlices(tf.constant(classes, "float32"), tf.constant(rows))
            optimizer.apply([*(tf.constant(g, "float32") for g in backbone), sampled], weights)
            means[0], means[1] = means[0] + backbone[0] / 2, means[1] + backbone[1] / 2
            means[2][rows] += classes / 2
        factor = min(1, clip_norm / np.sqrt(np.sum(means[0] ** 2) + np.sum(means[1] ** 2)))
        assert (factor < 1) == (clip_norm < 1)
        for place, (rows, scale) in enumerate([(..., factor), (..., factor), ([0, 1, 3], 1)]):
            value, gradient = expected[place], scale * means[place][rows]
            value[rows] = naive_step(MomentumSGD, value[rows], states[place], gradient, 0)
    for variable, value in zip(weights, expected, strict=True):
        np.testing.assert_allclose(variable.numpy(), value, atol=1e-5)


def test_an_overflow_within_an_update_leaves_the_sum_the_clipping_and_the_schedule_right():
    backbone, classes = keras.Variable(np.zeros(2, "f4")), keras.Variable(np.ones((2, 1), "f4"))
    schedule = WarmupDecay(1.0, "constant", 4, 8, accumulate_steps=2)
    inner = MomentumSGD(schedule, 0.0, 0.5, [backbone], clip_norm=2.5, accumulate_steps=2)
    optimizer = AgreedLossScaling(inner, initial_scale=8.0)
    optimizer.build([backbone, classes])
    for gradient in ([6.0, 0.0], [math.inf, 0.0], [0.0, 8.0]):
        scaled = optimizer.scale_loss(tf.constant(gradient))
        sampled = tf.IndexedSlices(scaled[None, :1], tf.constant([0]), tf.constant([2, 1]))
        optimizer.apply([scaled, sampled], [backbone, classes])
    # The mean is (3, 4), which is clipped to half. The first update's rate is a quarter.
    assert backbone.numpy().tolist() == pytest.approx([-1.5 / 4, -2 / 4])
    assert classes.numpy().ravel().tolist() == pytest.approx([1 - (3 + 0.5) / 4, 1])


@pytest.mark.parametrize("shape", [(2, 4, 4, 3), (3, 7, 10, 5), (4, 49, 5, 2)])
def test_winograd_gives_the_convolution_and_its_gradients(shape):
    generator = np.random.default_rng(0)
    x, kernel, upstream = (
        generator.normal(size=size) for size in (shape, (3, 3, shape[3], 4), (*shape[:3], 4))
    )
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    y, d_padded, d_kernel = np.zeros_like(upstream), np.zeros_like(padded), np.zeros_like(kernel)
    for i, j in np.ndindex(3, 3):
        window = np.s_[:, i : i + shape[1], j : j + shape[2]]
        y += padded[window] @ kernel[i, j]
        d_padded[window] += upstream @ kernel[i, j].T
        d_kernel[i, j] = np.einsum("bhwi,bhwo->io", padded[window], upstream)

    @tf.function
    def ours(x, kernel, upstream):
        y = winograd(x, kernel)
        return y, *tf.gradients(y, [x, kernel], upstream)

    results = ours(*(tf.constant(value, "float32") for value in (x, kernel, upstream)))
    for found, expected in zip(results, (y, d_padded[:, 1:-1, 1:-1], d_kernel), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("size", "padding"), [(1, "valid"), (3, "same"), (3, "valid")])
@pytest.mark.slow
def test_a_wide_layer_learns_the_same_when_it_is_fused(size, padding, monkeypatch):
    monkeypatch.setattr("lface_tf.training.kernels._LEAST_WORK", 1)
    layer, x = keras.layers.Conv2D(96, size, padding=padding), tf.random.normal((2, 6, 6, 64))

    def outputs():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, *tape.gradient(y, [x, layer.kernel], y)

    direct = outputs()
    fuse(layer)
    for found, expected in zip(outputs(), direct, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())
