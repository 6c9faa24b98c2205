"""What LookalikeMargin adds to FairClassMargin. Its loss is checked with the other heads'."""

import naive
import numpy as np
import pytest
from samples import TINY

from lface_tf import FairClassMargin, LookalikeMargin
from lface_tf.heads import lookalike
from lface_tf.heads.lookalike import class_isolation
from lface_tf.training.settings import TrainConfig


@pytest.mark.parametrize(
    ("most", "stride", "counts"), [(4096, 1, (10, 36, 3)), (60, 2, (6, 18, 2))]
)
def test_isolation_matches_naive_loops(monkeypatch, most, stride, counts):
    monkeypatch.setattr(lookalike, "_MAX_REFERENCES", most)
    w = np.random.default_rng(0).normal(size=(120, 8))
    expected = naive.class_isolation(w, range(0, 120, stride), *counts)
    np.testing.assert_allclose(class_isolation(w), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_group_is_isolated_and_two_large_ones_are_not(seed):
    w = np.random.default_rng(seed).normal(size=(1500, 32))
    w[:100, 0] += 6
    w[100:800, 1] += 6
    w[800:, 2] += 6
    isolation = class_isolation(w)
    assert isolation[:100].mean() > 1.5 and isolation[100:].mean() < 0.1


@pytest.mark.parametrize("w", [np.eye(2), np.eye(5), np.ones((9, 3)), np.zeros((4, 3))])
def test_classes_that_are_all_alike_have_no_isolation(w):
    np.testing.assert_allclose(class_isolation(w), 0, atol=1e-6)


def test_it_is_its_parent_until_an_epoch_has_ended():
    generator, labels = np.random.default_rng(0), np.arange(40) // 2
    x, w = generator.normal(size=(40, 4)), generator.normal(size=(20, 4))
    losses = []
    for kind in (FairClassMargin, LookalikeMargin):
        head = kind(20, 8, embedding_size=4)
        head.class_weights.assign(w)
        for _ in range(2):
            losses.append(np.mean(head.training_loss(x, labels)[0]))
            head.end_epoch()
    assert losses[2] == pytest.approx(losses[0], rel=1e-6)
    assert losses[3] != pytest.approx(losses[1], rel=1e-4)
    np.testing.assert_allclose(head.isolation.numpy(), class_isolation(w), atol=1e-4)


@pytest.mark.slow
def test_a_run_without_it_keeps_its_recipe_and_cannot_resume_with_it(
    prepared, trained_copy, refused
):
    assert "lookalike" not in TrainConfig(data="-", run_dir="-").recipe()
    command = ("train", f"--data={prepared}", f"--run_dir={trained_copy}", *TINY, "--epochs=4")
    assert "--lookalike was 0.0 and is now 0.2" in refused(*command, "--lookalike=0.2")
