"""`FaceModel`. That it trains as the bare layer does is in `programs/own_model.py`."""

import keras
import naive
import numpy as np
import pytest
from scipy.special import log_softmax

import lface_tf as lf

_generator = np.random.default_rng(0)
W, Y = _generator.normal(size=(4, 5)), np.arange(12) % 4
X = (W[Y] + 0.9 * Y[:, None] * _generator.normal(size=(12, 5))).astype("f4")
COSINES = naive.cosines(X, W)


def still(head=None, embedder=None, **compiling):
    """A model that learns nothing."""
    embedder = embedder or keras.Sequential([keras.Input((5,)), keras.layers.Identity()])
    model = lf.FaceModel(embedder, head or lf.FairClassMargin(4, scale=4))
    model.head.class_weights.assign(W)
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True, **compiling)
    return model


def test_its_figures_are_without_the_margin_and_its_margins_move_unasked():
    model = still(metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2, name="top")])
    history = model.fit(X, Y, epochs=2, validation_data=(X, Y), verbose=0).history
    assert history["loss"][1] != pytest.approx(history["loss"][0], rel=0.01)
    plain = -log_softmax(4 * COSINES, axis=1)[np.arange(12), Y].mean()
    assert history["val_loss"] == pytest.approx([plain] * 2, rel=1e-5)
    accuracy = np.mean(COSINES.argmax(axis=1) == Y)
    assert history["accuracy"] == history["val_accuracy"] == pytest.approx([accuracy] * 2)
    top = np.mean([label in np.argsort(row)[-2:] for row, label in zip(COSINES, Y, strict=True)])
    assert history["val_top"] == pytest.approx([top] * 2) and accuracy < top


def test_a_callback_that_is_given_takes_the_place_of_its_own():
    model = still()
    model.fit(X, Y, callbacks=[lf.FavoritismCallback(gamma=0)], verbose=0)
    assert (model.head.d_c.numpy() == 1).all() and model.head.f_c.numpy().any()
    assert "d_c_mean" not in still(lf.ArcFace(4)).fit(X, Y, verbose=0).history


def test_a_trainers_callback_keeps_restored_sums_and_serves_another_model_afterwards():
    paused, other, callback = still(), still(), lf.FavoritismCallback()
    paused.head(X[:4], Y[:4], training=True)
    callback.follow(paused.head, gamma=0)
    paused.fit(X[4:], Y[4:], callbacks=[callback], verbose=0)
    assert callback.latest[0].images.sum() == 12 and (paused.head.d_c.numpy() == 1).all()
    other.fit(X, Y, callbacks=[callback], verbose=0)
    assert np.ptp(other.head.d_c.numpy()) > 0.5


def test_gamma_and_h_are_saved_with_the_model(tmp_path):
    model = still()
    model.fit(X, Y, callbacks=[lf.FavoritismCallback(gamma=3, h=0)], verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    loaded.fit(X, Y, verbose=0)
    f, d = np.zeros(4), np.ones(4)
    for _ in range(2):
        f, d = naive.favoritism(X, W, Y, f, d, "margin", 4, 0.3, 3, 0)
    np.testing.assert_allclose(loaded.head.d_c.numpy(), d, atol=1e-4)


@pytest.mark.parametrize("labels", [Y, np.eye(4)[Y]], ids=["indices", "one-hot"])
def test_rows_that_weigh_nothing_are_left_out(labels):
    model, weights = still(), np.array([0, 2, 1] * 4, "f4")
    callback = lf.FavoritismCallback(held_out=(X, labels))
    loss = model.fit(X, labels, sample_weight=weights, callbacks=[callback], verbose=0).history
    kept, start = weights > 0, (np.zeros(4), np.ones(4))
    _, d_c = naive.favoritism(X[kept], W, Y[kept], *start, "margin", 4, 0.3, 10, 1)
    np.testing.assert_allclose(model.head.d_c.numpy(), d_c, atol=1e-4)
    each = np.array(still().head.training_loss(X, Y)[0])
    assert loss["loss"] == pytest.approx([np.mean(weights * each)], rel=1e-5)
    assert callback.tables[0].held_out_photos.tolist() == [3] * 4


def test_a_soft_label_gives_the_margin_to_its_most_likely_class():
    shares = 0.6 * np.eye(4)[Y] + 0.4 * np.eye(4)[(Y + 1) % 4]
    logits = 4 * (COSINES - 0.35 * np.eye(4)[Y])
    expected = -(shares * log_softmax(logits, axis=1)).sum(axis=1).mean()
    history = still(lf.CosFace(4, scale=4)).fit(X, shares, verbose=0).history
    assert history["loss"] == pytest.approx([expected], rel=1e-5)


def test_the_embedders_regularisers_count():
    dense = keras.layers.Dense(5, kernel_initializer="identity", kernel_regularizer="l2")
    model = still(embedder=keras.Sequential([keras.Input((5,)), dense]))
    added = model.test_on_batch(X, Y)[0] - still().test_on_batch(X, Y)[0]
    assert added == pytest.approx(0.05, 1e-3)


@keras.saving.register_keras_serializable(package="tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(3)

    def call(self, x):
        return self.dense(keras.ops.reshape(x, (-1, 12)))


def convolutional():
    layers = [keras.layers.Conv2D(3, 1), keras.layers.Flatten(), keras.layers.Dense(3)]
    return keras.Sequential([keras.Input((2, 2, 3)), *layers])


@pytest.mark.parametrize(
    ("embedder", "kind"), [(Subclassed, lf.LookalikeMargin), (convolutional, lf.MixFairFace)]
)
def test_any_embedder_trains_saves_and_predicts_its_embeddings(embedder, kind, tmp_path):
    model, x = lf.FaceModel(embedder(), kind(4)), np.resize(X, (12, 2, 2, 3))
    model.compile("adamw", run_eagerly=True)
    model.fit(x, Y, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    np.testing.assert_array_equal(loaded.predict(x, verbose=0), model.embedder(x))
    loaded.fit(x, Y, verbose=0)
    assert loaded.optimizer.iterations == 2


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no loss"):
        still(loss="sparse_categorical_crossentropy").fit(X, Y, verbose=0)
    with pytest.raises(ValueError, match="each of the 4 classes"):
        still().fit(X, np.eye(5)[Y], verbose=0)
    with pytest.raises(ValueError, match="from 0 to 3"):
        still().test_on_batch(X, Y + 1)
    with pytest.raises(ValueError, match="pooling"):
        still(embedder=keras.Sequential([keras.Input((2, 2, 3)), keras.layers.ReLU()]))
