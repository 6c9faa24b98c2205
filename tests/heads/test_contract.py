"""Heads from outside the package. `training/test_resume.py` shards and kills the manual's."""

import runpy

import keras
import naive
import numpy as np
import pytest
from samples import ROOT

import lface_tf as lf
from lface_tf.heads.registry import HEADS

EXAMPLE = ROOT / "examples/own_head.py"
Distant = runpy.run_path(str(EXAMPLE))["Distant"]
del HEADS["distant"]
_generator = np.random.default_rng(0)
W, X, Y = _generator.normal(size=(4, 5)), _generator.normal(size=(9, 5)), np.arange(9) % 3


def built(head, weights=W):
    head.build((None, 5))
    head.class_weights.assign(weights)
    return head


def test_its_rule_runs_is_logged_and_round_trips(tmp_path):
    head = built(Distant(4, 0.25))
    model = lf.FaceModel(keras.Sequential([keras.Input((5,)), keras.layers.Identity()]), head)
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    history = model.fit(X, Y, batch_size=5, verbose=0).history
    cosines = naive.cosines(X, W)
    expected = [1 - 0.25 * cosines[c == Y, c].mean() for c in range(3)] + [1]
    assert history["distance_std"] == pytest.approx([np.std(expected)], abs=1e-6)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras").head
    assert loaded.rate == 0.25
    np.testing.assert_allclose(loaded.distance.numpy(), expected, atol=1e-6)


def test_frozen_it_keeps_its_state():
    head = built(Distant(4, trainable=False))
    head(X, Y, training=True)
    assert not head.photos.numpy().any()
    assert (head.end_epoch().state["distance"] == 1).all()


def test_a_state_may_have_a_vector_for_each_class_and_skips_rows_that_are_not_finite():
    class Centres(lf.MarginHead):
        def build_state(self):
            self.add_class_sum("total", shape=(5,))

        def target_entries(self, batch):
            self.accumulate(batch, total=keras.ops.log(batch.embeddings))
            return batch.target

    head, x = built(Centres(4)), np.exp(X)
    x[0, 2] = -1
    head(x, Y, training=True)
    expected = [X[1:][Y[1:] == c].sum(axis=0) for c in range(4)]
    np.testing.assert_allclose(head.end_epoch().sums["total"], expected, atol=1e-5)


class Bonus(lf.FairClassMargin):
    """It has no `get_config`, and its state depends on an argument of its own."""

    def __init__(self, num_classes, width=1, **kwargs):
        super().__init__(num_classes, **kwargs)
        self._columns = width

    def build_state(self):
        super().build_state()
        self.bonus = self.add_weight((self.num_classes, self._columns), "ones", trainable=False)


def test_embedding_size_builds_a_head_once_its_own_init_has_finished():
    head = Bonus(4, 3, embedding_size=5)
    for one in (head, Bonus.from_config(head.get_config())):
        assert one.class_weights.shape == (4, 5) and one.bonus.shape == (4, 3)
    assert lf.MixFairFace(4, embedding_size=5).built
    mixin = type("Mixin", (lf.MarginHead,), {})
    assert type("Both", (mixin, Bonus), {})(4, 3, embedding_size=5).bonus.shape == (4, 3)


class Passing(lf.ArcFace):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Unregistered(lf.Penalty):
    def __call__(self, head, batch):
        return batch.target


@pytest.mark.parametrize(
    "head",
    [
        Bonus(4, 2, lookalike=0.1),
        Passing(4, 8.0, penalties=[Unregistered()]),
        Distant(4, rate=0.1, sample_rate=0.5, embedding_size=5),
        lf.LookalikeMargin(4, lookalike=0),
        lf.AdaFace(4, penalties=[lf.LookalikePenalty(0.3)]),
    ],
    ids=lambda head: type(head).__name__,
)
def test_more_classes_keep_the_old_ones_rows_and_state(head):
    built(head)(X, Y, training=True)
    head.end_epoch()
    grown = head.with_more_classes(2)
    assert grown.get_config() == head.get_config() | {"num_classes": 6}
    np.testing.assert_allclose(np.array(grown(X, Y))[:, :4], head(X, Y), atol=1e-4)
    fresh = grown.from_config(grown.get_config() | {"penalties": grown._given_penalties})
    fresh.build((None, 5))
    for old, new, start in list(zip(head.weights, grown.weights, fresh.weights, strict=True))[1:]:
        expected = np.concatenate([old.numpy(), start.numpy()[4:]]) if old.ndim else old.numpy()
        np.testing.assert_array_equal(new.numpy(), expected, err_msg=old.name)


def test_the_penalty_as_an_object_equals_its_shorthand():
    heads = lf.ArcFace(20, lookalike=0.3), lf.ArcFace(20, penalties=[lf.LookalikePenalty(0.3)])
    weights = np.random.default_rng(0).normal(size=(20, 5))
    states = [built(head, weights).end_epoch().state["isolation"] for head in heads]
    np.testing.assert_allclose(*states, atol=1e-6)
    losses = [head.training_loss(X, np.arange(9))[0] for head in heads]
    np.testing.assert_array_equal(*losses)
    without = built(lf.ArcFace(20), weights).training_loss(X, np.arange(9))[0]
    assert not np.allclose(losses[0], without)
