"""Tests that `on_torch.py` and `on_jax.py` both run."""

import runpy
from pathlib import Path

import keras
import naive
import numpy as np
import pytest

import lface_tf as lf

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
_generator = np.random.default_rng(0)
W, Y = _generator.normal(size=(4, 5)).astype("f4"), np.repeat(np.arange(4, dtype="i4"), 3)
X = (W[Y] + 0.4 * Y[:, None] * _generator.normal(size=(12, 5))).astype("f4")
# The margins after one epoch in which nothing is learnt.
D_C = naive.favoritism(X, W, Y, np.zeros(4), np.ones(4), "margin", 4, 0.3, 10, 1)[1]


def new_head(kind=lf.FairClassMargin, **settings):
    head = kind(4, scale=4, embedding_size=5, **settings)
    head.class_weights.assign(W)
    return head


def example():
    path = Path(__file__).parents[2] / f"examples/{keras.backend.backend()}_loop.py"
    assert sum(map(bool, path.read_text().splitlines())) <= 45
    return runpy.run_path(str(path), run_name="__main__")


def assert_face_model_agrees(train, batches):
    """`train(kernel, head)` gives d_c after three epochs of a linear embedder with no bias."""
    kernel = np.random.default_rng(0).normal(0, 0.02, (576, 64)).astype("f4")
    heads = [lf.FairClassMargin(40, scale=16, embedding_size=64) for _ in range(2)]
    heads[1].set_weights(heads[0].get_weights())
    embedder = keras.Sequential([keras.Input((576,)), keras.layers.Dense(64, use_bias=False)])
    embedder.set_weights([kernel])
    model = lf.FaceModel(embedder, heads[1])
    model.compile(keras.optimizers.SGD(0.01))
    repeated = (batch for _ in range(3) for batch in batches)
    model.fit(repeated, epochs=3, steps_per_epoch=len(batches), shuffle=False, verbose=0)
    assert np.ptp(heads[1].d_c.numpy()) > 1
    np.testing.assert_allclose(train(kernel, heads[0]), heads[1].d_c.numpy(), atol=1e-4)


def assert_gradient_is_naive(kind, loss_and_gradient):
    """`loss_and_gradient(head)` gives the loss of (X, Y), and its gradient to the class weights."""
    head, d = new_head(getattr(lf, kind)), np.linspace(0.1, 1.9, 4)
    if kind == "LookalikeMargin":
        head.isolation.assign(d)
    x, w = X.astype("f8"), W.astype("f8")

    def expected(live):
        return naive.head_loss(kind, x, live, Y, 4, (x, w), d, np.zeros(12))

    loss, gradient = loss_and_gradient(head)
    assert float(loss) == pytest.approx(expected(w), rel=1e-5)
    np.testing.assert_allclose(gradient, naive.gradient(expected, w), 1e-3, 1e-4)


def test_the_bare_layer_in_fit_needs_the_callback_and_then_counts_training_rows_alone():
    head, inputs = new_head(), (keras.Input((5,)), keras.Input((), dtype="int32"))
    frozen = keras.layers.Dropout(0.0)(inputs[0], training=False)
    model = keras.Model(inputs, head(frozen, inputs[1]))
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    with pytest.raises(ValueError, match="FavoritismCallback"):
        model.fit((X, Y), Y, verbose=0)
    callback = lf.FavoritismCallback(held_out=((X, Y), Y))
    model.fit((X, Y), Y, 6, validation_data=((-X, Y), Y), callbacks=[callback], verbose=0)
    np.testing.assert_allclose(head.d_c.numpy(), D_C, atol=1e-4)
    assert callback.tables[0].held_out_photos.tolist() == [3] * 4


def test_a_bad_label_raises_outside_a_compiled_step():
    with pytest.raises(ValueError, match=r"from 0 to 3. Received: \[4 4 4\]"):
        new_head()(X, Y + 1)
