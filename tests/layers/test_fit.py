"""The bare layer in a user's `fit`: an epoch's margins come from its training rows, each once."""

import keras
import naive
import numpy as np
import pytest

from lface_tf import AdaFace, FairClassMargin, FavoritismCallback

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
_generator = np.random.default_rng(0)
W, Y = _generator.normal(size=(4, 5)), np.arange(12) % 4
X = (W[Y] + 0.4 * Y[:, None] * _generator.normal(size=(12, 5))).astype("f4")


def margins(epochs):
    f, d = np.zeros(4), np.ones(4)
    for _ in range(epochs):
        f, d = naive.favoritism(X, W, Y, f, d, "margin", 4, 0.3, 10, 1)
    return np.array(d)


def around(outputs=lambda head, x, y: head(x, y), kind=FairClassMargin, loss=LOSS, **compiling):
    """A model that learns nothing, so that its margins are known."""
    head, inputs = kind(4, scale=4), (keras.Input((5,)), keras.Input((), dtype="int32"))
    model = keras.Model(inputs, outputs(head, *inputs))
    head.class_weights.assign(W)
    model.compile(keras.optimizers.SGD(0.0), loss, **{"run_eagerly": True, **compiling})
    return model, head


def fit(model, *callbacks, targets=Y, **settings):
    settings = {"batch_size": 6, "verbose": 0, **settings}
    return model.fit((X, Y), targets, callbacks=list(callbacks), **settings).history


class CtrlC(keras.callbacks.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_begin(self, batch, logs=None):
        if not self.steps:
            raise KeyboardInterrupt
        self.steps -= 1


def frozen_backbone(head, x, y):
    return head(keras.layers.Dropout(0.0)(x, training=False), y)


@pytest.mark.parametrize(
    "outputs",
    [
        frozen_backbone,
        lambda head, x, y: head(x, y, training=True),
        lambda head, x, y: head(x, y, training=False) + head(x, y),
    ],
)
def test_no_training_flag_changes_the_margins(outputs):
    (model, head), callback = around(outputs), FavoritismCallback()
    peek = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: model.predict_on_batch((-X, Y))
    )
    fit(model, peek, callback, validation_data=((-X, Y), Y))
    assert callback.latest[0].images.tolist() == [3] * 4
    np.testing.assert_allclose(head.d_c.numpy(), margins(1), atol=1e-4)
    assert not head.images_seen.numpy().any()


def test_nor_does_it_switch_off_a_running_statistic():
    model, head = around(frozen_backbone, AdaFace)
    fit(model, FavoritismCallback())
    assert head.norm_mean.numpy() < 20


@pytest.mark.slow
def test_a_step_that_was_traced_without_the_callback_is_traced_again():
    model, head = around(frozen_backbone, run_eagerly=False)
    fit(model)
    fit(model, FavoritismCallback())
    np.testing.assert_allclose(head.d_c.numpy(), margins(1), atol=1e-4)


def test_an_earlier_or_interrupted_fit_leaves_nothing_behind():
    (model, head), callback = around(), FavoritismCallback()
    fit(model)
    with pytest.raises(KeyboardInterrupt):
        fit(model, callback, CtrlC(1))
    fit(model, callback)
    assert callback.latest[0].images.sum() == 12
    np.testing.assert_allclose(head.d_c.numpy(), margins(1), atol=1e-4)


@pytest.mark.parametrize("save_freq", ["epoch", 1])
def test_a_backup_that_is_listed_first_restores_the_right_margins(save_freq, tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq)

    with pytest.raises(KeyboardInterrupt):
        fit(around()[0], backup(), FavoritismCallback(), CtrlC(3), epochs=2)
    (model, head), callback = around(), FavoritismCallback()
    fit(model, backup(), callback, epochs=2)
    assert callback.latest[0].images.sum() == 12
    np.testing.assert_allclose(head.d_c.numpy(), margins(2), atol=1e-4)


def test_a_save_that_came_before_the_update_is_named(caplog):
    model, head = around()
    head(X, Y, training=True)
    batches = (((X, Y), Y) for _ in range(1))
    model.fit(batches, callbacks=[FavoritismCallback()], shuffle=False, verbose=0)
    assert "list FavoritismCallback first" in caplog.text
    np.testing.assert_allclose(head.d_c.numpy(), margins(1), atol=1e-4)


def test_history_shows_the_margins_of_each_epoch():
    history = fit(around()[0], FavoritismCallback(), epochs=2)
    np.testing.assert_allclose(history["d_c_mean"], [margins(n).mean() for n in (1, 2)], atol=1e-4)
    np.testing.assert_allclose(history["d_c_std"], [margins(n).std() for n in (1, 2)], atol=1e-4)
    saturated = [np.mean(np.abs(margins(n) - 1) > 0.75) for n in (1, 2)]
    assert history["d_c_saturated"] == saturated


def test_a_rule_of_ones_own_sets_the_margins():
    model, head = around()
    fit(model, FavoritismCallback(rule=lambda f_c: 1 - f_c))
    assert np.ptp(head.f_c.numpy()) > 0.1
    np.testing.assert_allclose(head.d_c.numpy(), 1 - head.f_c.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("d_c", "named"),
    [(1.5, r"\(4,\).*1\.5"), ([1, 1], r"\(2,\)"), ([1, np.nan, 1, 1], "nan for class 1")],
)
def test_a_rule_that_gives_no_usable_margins_is_refused_and_changes_nothing(d_c, named):
    _, head = around()
    head(X, Y, training=True)
    with pytest.raises(ValueError, match=named):
        head.end_epoch(rule=lambda f_c: d_c)
    assert (head.d_c.numpy() == 1).all() and not head.f_c.numpy().any()


def test_accuracy_is_true_on_a_second_output_and_draws_a_warning_on_the_first(caplog):
    def both(head, x, y):
        return {"logits": head(x, y), "cosines": head(x)}

    model, _ = around(both, loss={"logits": LOSS}, metrics={"cosines": "accuracy"})
    history = fit(model, FavoritismCallback(), targets={"logits": Y, "cosines": Y})
    assert history["cosines_accuracy"] == [
        pytest.approx(np.mean(naive.cosines(X, W).argmax(1) == Y))
    ]
    assert "far too low" not in caplog.text
    fit(around(metrics=["accuracy"])[0], FavoritismCallback())
    assert "far too low" in caplog.text


@pytest.mark.parametrize(
    "loss", ["sparse_categorical_crossentropy", keras.losses.SparseCategoricalCrossentropy()]
)
def test_a_loss_that_takes_logits_for_probabilities_is_refused(loss):
    with pytest.raises(ValueError, match="from_logits=True"):
        fit(around(loss=loss)[0], FavoritismCallback())
    softmax, _ = around(lambda head, x, y: keras.layers.Softmax()(head(x, y)), loss=loss)
    assert np.isfinite(fit(softmax, FavoritismCallback())["loss"])
