"""The bare layer in a user's `fit`: an epoch's margins come from its training rows, each once."""

import functools

import keras
import naive
import numpy as np
import pytest

from lface_tf import AdaFace, ArcFace, FairClassMargin, FavoritismCallback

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


def test_a_fit_without_the_callback_raises_whether_or_not_its_step_is_traced_already():
    model, head = around(frozen_backbone, run_eagerly=False)
    model.train_on_batch((X[:6], Y[:6]), Y[:6])
    for epochs in (1, 2):
        with pytest.raises(ValueError, match="FavoritismCallback"):
            fit(model, CtrlC(0))
        fit(model, FavoritismCallback())
        np.testing.assert_allclose(head.d_c.numpy(), margins(epochs), atol=1e-4)


def test_a_head_with_nothing_to_update_needs_no_callback():
    frozen, head = around(lambda head, x, y: head(keras.layers.Dense(5)(x), y))
    head.trainable = False
    other, _ = around()
    peek = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: other.test_on_batch((X, Y), Y))
    for model in (frozen, around(kind=ArcFace)[0]):
        assert np.isfinite(fit(model, peek)["loss"])


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_using_the_callback_elsewhere_within_an_epoch_changes_nothing(method):
    (model, head), callback = around(), FavoritismCallback()
    data = [(-X, Y), Y][: 2 if method == "evaluate" else 1]

    def elsewhere(batch, logs):
        getattr(model, method)(*data, callbacks=[callback], verbose=0)

    peek = keras.callbacks.LambdaCallback(on_train_batch_end=elsewhere)
    history = fit(model, callback, peek, validation_data=((X, Y), Y))
    assert callback.latest[0].images.sum() == 12
    np.testing.assert_allclose(head.d_c.numpy(), margins(1), atol=1e-4)
    assert history["val_loss"] == [pytest.approx(float(LOSS(Y, head(X, Y))), rel=1e-5)]


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("run_eagerly", [True, False])
def test_an_epoch_for_which_the_data_has_run_out_changes_nothing(run_eagerly):
    model, head = around(run_eagerly=run_eagerly)
    once = (((X, Y), Y) for _ in range(1))
    settings = {"epochs": 2, "steps_per_epoch": 1, "shuffle": False, "verbose": 0}
    model.fit(once, callbacks=[FavoritismCallback()], **settings)
    np.testing.assert_allclose(head.d_c.numpy(), margins(1), atol=1e-4)


def test_an_interrupted_fit_leaves_nothing_behind():
    (model, head), callback = around(), FavoritismCallback()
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


def test_a_callback_that_is_listed_first_sees_the_new_margins_of_data_with_no_length():
    (model, head), seen = around(), []
    first = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: seen.append((head.d_c.numpy(), logs["d_c_mean"]))
    )
    batches = (((X, Y), Y) for _ in range(1))
    model.fit(batches, callbacks=[first, FavoritismCallback()], shuffle=False, verbose=0)
    ((d_c, mean),) = seen
    np.testing.assert_allclose([*d_c, mean], [*margins(1), margins(1).mean()], atol=1e-4)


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


def test_accuracy_is_true_on_a_second_output_and_refused_on_the_first():
    def both(head, x, y):
        return {"logits": head(x, y), "cosines": head(x)}

    model, _ = around(both, loss={"logits": LOSS}, metrics={"cosines": "accuracy"})
    history = fit(model, FavoritismCallback(), targets={"logits": Y, "cosines": Y})
    assert history["cosines_accuracy"] == [
        pytest.approx(np.mean(naive.cosines(X, W).argmax(1) == Y))
    ]
    for metric in ("accuracy", keras.metrics.SparseCategoricalAccuracy(name="hits")):
        with pytest.raises(ValueError, match="far too low"):
            fit(around(metrics=[metric])[0], FavoritismCallback())


@pytest.mark.parametrize(
    "loss", ["sparse_categorical_crossentropy", keras.losses.SparseCategoricalCrossentropy()]
)
def test_a_loss_that_takes_logits_for_probabilities_is_refused(loss):
    with pytest.raises(ValueError, match="from_logits=True"):
        fit(around(loss=loss)[0], FavoritismCallback())
    softmax, _ = around(lambda head, x, y: keras.layers.Softmax()(head(x, y)), loss=loss)
    assert np.isfinite(fit(softmax, FavoritismCallback())["loss"])


def test_a_schedule_and_a_loss_need_not_be_serialisable():
    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.0

    model, head = around()
    model.compile(keras.optimizers.SGD(Schedule()), functools.partial(LOSS), run_eagerly=True)
    fit(model, FavoritismCallback())
    np.testing.assert_allclose(head.d_c.numpy(), margins(1), atol=1e-4)


def test_a_second_callback_is_refused_before_any_step():
    with pytest.raises(ValueError, match="Pass one FavoritismCallback"):
        fit(around()[0], FavoritismCallback(), FavoritismCallback(), CtrlC(0))
