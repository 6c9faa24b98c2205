"""Held-out photos: the table of the classes, and the callback that fills it."""

import math

import keras
import naive
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from lface_tf import CosFace, FairClassMargin, FavoritismCallback
from lface_tf.heads import epoch as module
from lface_tf.heads.epoch import ClassTable, Favoritism, class_table

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def photos(rows=150):
    """Class 0 is the easiest, and class 5 has none."""
    generator = np.random.default_rng(0)
    w, labels = generator.normal(size=(6, 7)), np.arange(rows) % 5
    x = w[labels] + 0.7 * generator.normal(size=(rows, 7)) * labels[:, None]
    return x.astype("f4"), labels, w


def test_the_table_matches_naive_loops(monkeypatch):
    monkeypatch.setattr(module, "_LOGITS_AT_ONCE", 40)
    x, labels, w = photos()
    table, cosines = class_table(x, labels, w, 8.0), naive.cosines(x, w)
    for c in range(5):
        own = cosines[labels == c]
        probabilities = [math.exp(8 * row[c]) / sum(np.exp(8 * row)) for row in own]
        assert table.held_out_confidence[c] == pytest.approx(np.mean(probabilities), abs=1e-5)
        assert table.held_out_accuracy[c] == np.mean([row.argmax() == c for row in own])
    assert table.neglected().tolist() == np.argsort(table.held_out_confidence[:5]).tolist()
    assert table.rows("abcdef")[-1] == ("f", "", "", 0, "", "", "", "")
    assert math.isnan(table.agreement)


@pytest.mark.parametrize("sign", [1, -1])
def test_agreement_is_a_rank_correlation_over_the_measured_classes(sign):
    x, labels, w = photos()
    f_c = sign * np.nan_to_num(class_table(x, labels, w, 8.0).held_out_confidence) ** 3
    update = Favoritism(np.ones(6, int), f_c, f_c, np.ones(6))
    assert class_table(x, labels, w, 8.0, update).agreement == pytest.approx(sign)


def test_agreement_gives_tied_classes_the_same_rank():
    f_c, confidence = np.random.default_rng(0).integers(4, size=(2, 30)).astype(float)
    table = ClassTable(*[None] * 3, confidence, None, f_c, None)
    assert table.agreement == pytest.approx(stats.spearmanr(f_c, confidence)[0])


@pytest.mark.parametrize("labels", [[0, 6], [0, -1], [0, 0.5], [0]])
def test_photos_of_other_people_are_refused(labels):
    with pytest.raises(ValueError, match="from 0 to 5"):
        class_table(np.ones((2, 7)), np.array(labels), np.ones((6, 7)), 8.0)


class Subclassed(keras.Model):
    def __init__(self, head):
        super().__init__()
        self.dense, self.dropout, self.head = keras.layers.Dense(4), keras.layers.Dropout(0.5), head

    def call(self, inputs, training=False):
        embeddings = self.dropout(self.dense(inputs["x"]), training=training)
        return self.head(embeddings, inputs["y"] if training else None, training=training)


@pytest.mark.parametrize("kind", [FairClassMargin, CosFace])
def test_the_callback_scores_held_out_data_in_any_form_and_learns_nothing_from_it(kind):
    x, labels, _ = photos()
    data, model = ({"x": x, "y": labels}, labels), Subclassed(kind(6, scale=4))
    model.compile("sgd", LOSS, run_eagerly=True)
    batched = tf.data.Dataset.from_tensor_slices(data).batch(64)
    for held_out in (data, batched, list(batched.as_numpy_iterator())):
        callback = FavoritismCallback(held_out=held_out)
        model.fit({"x": -x[:30], "y": labels[:30]}, labels[:30], callbacks=[callback], verbose=0)
        (table,) = callback.tables
        expected = class_table(model.dense(x).numpy(), labels, model.head.class_weights.numpy(), 4)
        np.testing.assert_allclose(table.held_out_confidence, expected.held_out_confidence, 1e-5)
        assert table.held_out_photos.tolist() == [30] * 5 + [0]
        if kind is FairClassMargin:
            assert table.photos.tolist() == [6] * 5 + [0]
            np.testing.assert_allclose(table.d_c, model.head.d_c.numpy(), 1e-6)


def test_held_out_data_that_would_run_dry_is_refused():
    with pytest.raises(ValueError, match="generator"):
        FavoritismCallback(held_out=iter([]))


@pytest.mark.parametrize(
    ("confidences", "gamma", "warnings"),
    [
        ([0.99, 0.97, 0.95], 10, 1),
        ([0.99, 0.97, 0.95], 0, 0),
        ([0.9, 0.8, 0.7], 1, 0),
        ([0] * 3, 9, 0),
    ],
)
def test_memorising_is_warned_of_once(caplog, confidences, gamma, warnings):
    head, callback = FairClassMargin(3, embedding_size=2), FavoritismCallback(gamma)
    for _ in range(2):
        head.confidence_sum.assign(confidences)
        head.images_seen.assign(np.ones(3))
        callback.end_epoch([head])
    assert caplog.text.count("no longer tells the classes apart") == warnings
