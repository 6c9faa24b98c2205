"""FairClassMargin's own behaviour, and the callback."""

import math

import keras
import naive
import numpy as np
import pytest
import tensorflow as tf

from lface_tf import ArcFace, FairClassMargin, FavoritismCallback

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def data(classes=6, rows=48, seed=0):
    generator = np.random.default_rng(seed)
    centres, labels = generator.normal(size=(classes, 5)), np.arange(rows) % classes
    noise = generator.normal(size=(rows, 5)) * np.linspace(0.1, 1.5, classes)[labels, None]
    return (centres[labels] + noise).astype("f4"), labels, centres


def around(head, optimizer="sgd", **compiling):
    inputs = [keras.Input((5,)), keras.Input((), dtype="int32")]
    model = keras.Model(inputs, head(*inputs))
    model.compile(optimizer, LOSS, **{"run_eagerly": True, **compiling})
    return model


@pytest.mark.parametrize("reading", ["margin", "plain", "base"])
def test_f_c_and_d_c_match_the_naive_update_over_epochs(reading):
    x, labels, w = data()
    head = FairClassMargin(6, scale=8, margin=0.4, confidence=reading)
    model = around(head, keras.optimizers.SGD(0.0))
    head.class_weights.assign(w)
    f, d = head.f_c.numpy(), head.d_c.numpy()
    assert (f == 0).all() and (d == 1).all()
    for absent in (5, 0, None):  # An absent class keeps its values and stays out of the mean.
        rows = labels != absent
        model.fit(
            [x[rows], labels[rows]],
            labels[rows],
            batch_size=25,
            validation_data=([-x, labels], labels),
            callbacks=[FavoritismCallback(gamma=6, h=0.5)],
            verbose=0,
        )
        f, d = naive.favoritism(x[rows], w, labels[rows], f, d, reading, 8, 0.4, 6, 0.5)
        np.testing.assert_allclose(head.f_c.numpy(), f, atol=1e-5)
        np.testing.assert_allclose(head.d_c.numpy(), d, atol=1e-4)


def test_the_published_response():
    head = FairClassMargin(4)
    head.build((None, 2))
    head.confidence_sum.assign([0.3, 0.4, 0.6, 0.7])
    head.images_seen.assign(np.ones(4))
    np.testing.assert_allclose(
        head.update_favoritism().d_c, [1.7616, 1.4621, 0.5379, 0.2384], atol=1e-4
    )


@pytest.mark.parametrize("reading", ["margin", "plain", "base"])
def test_only_the_published_reading_runs_away_on_a_frozen_model(reading):
    """Two classes, nearly equally easy. Nothing learns, so any drift is the update's own."""
    head = FairClassMargin(2, scale=16, confidence=reading)
    head.build((None, 2))
    head.class_weights.assign(np.eye(2))
    x = np.array([[math.cos(0.63), math.sin(0.63)], [math.sin(0.632), math.cos(0.632)]])
    spreads = []
    for _ in range(6):
        head(x, np.arange(2), training=True)
        spreads.append(np.ptp(head.update_favoritism().d_c))
    assert 0 < spreads[0] < 0.1
    assert spreads[-1] > 1.9 if reading == "margin" else spreads[-1] == spreads[0]


def test_gamma_zero_is_arcface():
    x, labels, w = data()
    fair, plain = FairClassMargin(6, margin=0.3), ArcFace(6, margin=0.3)
    for head, callbacks in ((fair, [FavoritismCallback(gamma=0)]), (plain, [])):
        model = around(head)
        head.class_weights.assign(w)
        model.fit([x, labels], labels, epochs=3, shuffle=False, callbacks=callbacks, verbose=0)
    assert (fair.d_c.numpy() == 1).all() and fair.f_c.numpy().any()
    np.testing.assert_allclose(fair.class_weights.numpy(), plain.class_weights.numpy(), atol=1e-6)


@pytest.mark.parametrize("margin", [0.3, 1.0])
@pytest.mark.parametrize("d", [0, 0.3, 1, 1.7, 2])
def test_the_target_logit_never_rises_with_the_angle(d, margin):
    head = FairClassMargin(2, margin=margin)
    head.build((None, 2))
    head.class_weights.assign(np.eye(2))
    head.d_c.assign([d, 1])
    angles = np.linspace(0, math.pi, 721)
    target = head(np.stack([np.cos(angles), np.sin(angles)], 1), np.zeros(721, int))[:, 0].numpy()
    assert (np.diff(target) <= 1e-4).all()
    assert (target <= 64 * np.cos(angles) + 1e-4).all()


def test_opposite_to_every_class_is_no_better_than_chance():
    head = FairClassMargin(92)
    head.build((None, 3))
    head.class_weights.assign(np.ones((92, 3)))
    assert float(LOSS(np.array([7]), head(-np.ones((1, 3)), np.array([7])))) >= math.log(92)


def test_large_labels_under_float16_land_on_their_column():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        head = FairClassMargin(70_001)
    finally:
        keras.config.set_dtype_policy("float32")
    x = tf.constant(np.random.default_rng(0).normal(size=(2, 4)), tf.float16)
    logits = head(x, np.array([2049, 70_000]), training=True)
    assert logits.dtype == tf.float32
    assert np.argwhere(logits != head(x)).tolist() == [[0, 2049], [1, 70_000]]
    with pytest.raises(ValueError, match="cannot hold every label"):
        head(x, tf.constant([1, 2], tf.float16))


@pytest.mark.parametrize("label", [-1, 6, 2**32, 1.5, math.nan])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises(ValueError, match="from 0 to 5"):
        FairClassMargin(6)(np.ones((2, 5)), np.array([0, label]))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_label_out_of_range_stops_fit(jit_compile):
    x, labels, _ = data()
    model = around(FairClassMargin(6), jit_compile=jit_compile, run_eagerly=False)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="from 0 to 5"):
        model.fit([x, labels + 1], labels, callbacks=[FavoritismCallback()], verbose=0)


def test_labels_may_be_a_float_column_but_not_one_hot():
    x, labels, _ = data()
    head = FairClassMargin(6)
    np.testing.assert_array_equal(head(x, labels[:, None].astype("f4")), head(x, labels))
    with pytest.raises(ValueError, match="one-hot"):
        head(x, np.eye(6)[labels])


def test_two_heads_nested_in_a_subclassed_model_are_both_updated():
    class Wrapper(keras.layers.Layer):
        def build(self, _):
            self.head = FairClassMargin(6, scale=4)

        def call(self, x, labels, training=False):
            return self.head(x, labels, training=training)

    class Both(keras.Model):
        def __init__(self):
            super().__init__()
            self.wrapper, self.inner = Wrapper(), around(FairClassMargin(6, scale=4))

        def call(self, inputs, training=False):
            return self.wrapper(*inputs) + self.inner(list(inputs))

    x, labels, _ = data()
    model, callback = Both(), FavoritismCallback()
    model.compile("sgd", LOSS, run_eagerly=True)
    model.fit((x, labels), labels, callbacks=[callback], verbose=0)
    assert [update.images.tolist() for update in callback.latest] == [[8] * 6] * 2
    assert (model.wrapper.head.d_c.numpy() != 1).all()


def test_a_custom_loop_sees_the_update_in_its_traced_step():
    x, labels, _ = data()
    head = FairClassMargin(6, scale=4)
    step = tf.function(lambda: head(x, labels, training=True), autograph=False)
    before = step()
    assert head.update_favoritism(gamma=10).images.sum() == 48
    assert not np.allclose(step(), before)


def test_the_callback_without_the_layer_says_so():
    x, labels, _ = data()
    with pytest.raises(ValueError, match="no FairClassMargin"):
        around(ArcFace(6)).fit([x, labels], labels, callbacks=[FavoritismCallback()], verbose=0)


def test_forgetting_the_labels_in_fit_says_so():
    x, labels, _ = data()
    model = keras.Sequential([keras.Input((5,)), FairClassMargin(6)])
    model.compile("sgd", LOSS)
    assert model.predict(x, verbose=0).shape == (48, 6)
    with pytest.raises(ValueError, match="needs the labels"):
        model.fit(x, labels, callbacks=[FavoritismCallback()], verbose=0)


@pytest.mark.parametrize(
    ("confidences", "share"),
    [
        ([0.002] * 8 + [0.6] * 2, 1.0),  # The runaway: the eight stop at a d_c of 1.53.
        ([0.05] * 8 + [0.4] * 2, 0.2),
        ([0.0] * 9 + [0.01], 0.0),  # The start of training.
    ],
)
def test_a_margin_that_can_widen_no_further_is_saturated(confidences, share):
    head = FairClassMargin(10)
    head.build((None, 2))
    head.confidence_sum.assign(confidences)
    head.images_seen.assign(np.ones(10))
    assert head.update_favoritism().saturated == share


def test_saturation_is_warned_of_once(caplog):
    x, labels, w = data()
    head = FairClassMargin(6, scale=8)
    model = around(head, keras.optimizers.SGD(0.0))
    head.class_weights.assign(w)
    for gamma, warnings in ((0.1, 0), (1e4, 1)):
        model.fit([x, labels], labels, epochs=2, callbacks=[FavoritismCallback(gamma)], verbose=0)
        assert caplog.text.count("saturated") == warnings


def test_an_epoch_that_gathered_nothing_is_an_error():
    x, labels, _ = data()
    head = FairClassMargin(6)
    head(x, labels)
    with pytest.raises(ValueError, match="training=True"):
        head.end_epoch()
