"""`lf.train(callbacks=...)`, `plugins` and `rebalance`."""

import keras
import naive
import numpy as np
import pytest
from samples import last_checkpoint, write
from training import tiny

import lface_tf as lf
from lface_tf.data.pipeline import Batches
from lface_tf.data.prepared import PreparedData
from lface_tf.flags import parse
from lface_tf.heads import lookalike
from lface_tf.heads.registry import HEADS
from lface_tf.training.run import RunFolder, read_progress
from lface_tf.training.settings import TrainConfig


@pytest.fixture
def train(prepared, tmp_path, monkeypatch, no_export):
    """Four steps an epoch, and no export."""
    tiny.install(monkeypatch)
    shared = {"data": prepared, "run_dir": tmp_path / "run", "backbone": "tiny", "xla": False}
    shared |= {"batch_size": 16, "scale": 16, "embedding_size": 16, "validation_people": 4}
    return lambda **settings: lf.train(**shared | settings)


class Recorder(keras.callbacks.Callback):
    """Asks to stop within the second epoch, and then changes weights, as EarlyStopping may."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def on_train_begin(self, logs=None):
        self.calls.append("begin")

    def on_train_batch_end(self, batch, logs=None):
        self.calls.append(batch)
        self.model.stop_training = self.calls[-3:] == ["epoch 0", 0, 1]

    def on_epoch_end(self, epoch, logs=None):
        self.calls.append(f"epoch {epoch}")
        self.logs = logs

    def on_train_end(self, logs=None):
        self.calls.append("end")
        self.model.head.class_weights.assign(np.ones((12, 16)))
        kernel = self.model.embedder.trainable_weights[0]
        kernel.assign(np.flip(kernel.numpy()))


@pytest.mark.slow
def test_callbacks_see_one_fit_and_their_rule_replaces_ours(train, tmp_path, monkeypatch):
    def linear(f_c):
        return 1 - f_c

    monkeypatch.setattr("lface_tf.training.validation.supports_threshold", lambda people: True)
    train(callbacks=[lf.FavoritismCallback(rule=linear)], stop_at_step=2)
    with pytest.raises(lf.LfaceError, match="rule"):
        train()
    recorder = Recorder()
    outcome = train(callbacks=[recorder, lf.FavoritismCallback(rule=linear)])
    assert recorder.calls == ["begin", 2, 3, "epoch 0", 0, 1, 2, 3, "epoch 1", "end"]
    assert outcome.finished and outcome.step == 8
    assert recorder.logs["val_eer"] == outcome.history[-1]["val_eer"]
    # The stored threshold is that of the changed weights, for which the audit has found its own.
    stored = read_progress(RunFolder(tmp_path / "run").latest_checkpoint()).history[-1]
    assert stored["val_threshold"] == pytest.approx(outcome.evaluation.threshold, abs=1e-5)
    assert stored["val_threshold"] != pytest.approx(recorder.logs["val_threshold"], abs=1e-4)
    saved = last_checkpoint(tmp_path / "run")
    assert np.ptp(saved["head/f_c"]) > 0 and (saved["head/class_weights"] == 1).all()
    np.testing.assert_allclose(saved["head/d_c"], 1 - saved["head/f_c"], atol=1e-6)


def test_callbacks_that_could_not_work_are_refused(train, tmp_path):
    for callbacks, settings, said in (
        ([print], {}, "Keras callbacks"),
        ([keras.callbacks.ReduceLROnPlateau()], {}, "`schedule`"),
        ([lf.FavoritismCallback(), lf.FavoritismCallback()], {}, "one FavoritismCallback"),
        ([lf.FavoritismCallback()], {"head": "arcface"}, "`head=arcface`"),
        ([lf.FavoritismCallback(gamma=2)], {"gamma": 3}, "`gamma`"),
    ):
        with pytest.raises(lf.LfaceError, match=said):
            train(callbacks=callbacks, **settings)
    assert not (tmp_path / "run").exists()


def test_a_flagfile_may_name_plugins_unless_it_is_a_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "my_heads.py", "import lface_tf as lf\nlf.register_head('mine', lf.CosFace)")
    text = "--head=mine\n--plugins=my_heads\n--data=demo\n--run_dir=run"
    with pytest.raises(lf.LfaceError, match="line 2: a stored run"):
        parse(TrainConfig, [f"--flagfile={write(tmp_path / 'run/resolved.flags', text)}"])
    assert "mine" not in HEADS
    config, _ = parse(TrainConfig, [f"--flagfile={write(tmp_path / 'a.flags', text)}"])
    assert HEADS.pop(config.head).layer is lf.CosFace and "plugins" not in config.recipe()

    write(tmp_path / "needy.py", "import a_package_that_is_absent")
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_absent"):
        lf.train(plugins="needy")
    with pytest.raises(lf.LfaceError, match="another module is called json"):
        lf.train(plugins=write(tmp_path / "json.py", ""))


def test_rebalancing_waits_for_class_weights_that_mean_something(train):
    for start, expected in (("random", [5, 6]), ("means", [0, 1])):
        config = TrainConfig(data="d", run_dir="r", epochs=10, rebalance=0.8, class_weights=start)
        assert [*filter(config.rebalances_after, range(11))] == expected
    with pytest.raises(lf.LfaceError, match="`rebalance` needs two `epochs`"):
        train(rebalance=0.8, epochs=1)


def with_a_small_group(classes=120, small=12):
    """Class weights of which the first few share a direction."""
    weights = np.random.default_rng(0).normal(size=(classes, 32)).astype(np.float32)
    weights[:small, 0] += 10
    return weights


def test_the_head_gives_a_small_group_the_weights_of_the_recipe():
    weights, head = with_a_small_group(), lf.CosFace(120)
    head.build((None, 32))
    head.class_weights.assign(weights)
    found = head.sampling_weights(0.6)
    z = naive.class_isolation(weights, range(120), 10, 36, 3)  # It is clipped at 2, not 2.5.
    np.testing.assert_allclose(np.minimum(np.log(found) / 0.6, 2), z, atol=1e-4)
    assert found[:12].min() > 3 and np.median(found) == 1
    assert found.max() == pytest.approx(np.exp(0.6 * 2.5))


def test_shards_of_many_classes_are_measured_against_the_same_sample(monkeypatch):
    monkeypatch.setattr(lookalike, "_MAX_REFERENCES", 50)
    weights = with_a_small_group(300, 30)
    classes = lookalike.reference_classes(300)
    references = lookalike.References(classes, weights[classes])
    shards = [references.contrast(weights[:101]), references.contrast(weights[101:], 101)]
    assert len(classes) == 50
    np.testing.assert_allclose(np.concatenate(shards), lookalike.class_contrast(weights), 1e-5)


def test_an_epoch_keeps_its_length_and_draws_images_by_their_class(prepared):
    data = PreparedData(prepared)
    rows = np.flatnonzero(data.index["label"] >= 4)  # Stored label 4 is class 0.
    batches, weights = Batches(data, rows, 32, 16), np.array([5.0] + [1.0] * 11)
    orders = np.stack([batches.order(epoch, weights) for epoch in range(200)])
    assert orders.shape == (200, 72) and np.isin(orders, rows).all()
    assert np.mean(data.index["label"][orders] == 4) == pytest.approx(5 / 16, abs=0.015)
    np.testing.assert_array_equal(orders[7], batches.order(7, weights))
