"""Sharded classes, on one replica. `test_resume.py` has them on several."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from samples import last_checkpoint

from lface_tf.training.distributed import Replicas
from lface_tf.training.fine_tuning import keep_known_people
from lface_tf.training.model import assemble
from lface_tf.training.settings import TrainConfig

pytestmark = pytest.mark.slow


def sharded(regularizer=None, **settings):
    def backbone():
        inputs = keras.Input((3,))
        dense = keras.layers.Dense(16, kernel_regularizer=regularizer)
        trunk = keras.Model(inputs, dense(inputs), name="trunk")
        return keras.Model(inputs, trunk(inputs))

    config = TrainConfig(
        data="-", run_dir="-", learning_rate=0.1, weight_decay=0.1, batch_size=4, xla=False,
        shard_classes=True, **settings,
    )  # fmt: skip
    return config, assemble(config, backbone, 4, 10, Replicas())


def test_one_infinite_embedding_in_float16_skips_the_step():
    _, model = sharded(precision="mixed_float16")
    before, x = model.head.class_values("class_weights"), np.ones((4, 3), "f4")
    x[1] = 1e9
    model.make_train_function()
    assert np.isfinite(model.train_function([(tf.constant(x), tf.range(4))])["loss"])
    np.testing.assert_array_equal(model.head.class_values("class_weights"), before)
    assert model.head.class_values("images_seen").tolist() == [1, 0, 1, 1]


def test_a_networks_regulariser_adds_its_gradient_and_its_loss():
    steps = []
    for regularizer in (None, keras.regularizers.L2(0.5)):
        _, model = sharded(regularizer, optimizer="sgd", warmup_epochs=0)
        kernel = model.embedder.trainable_weights[0]
        first = kernel.numpy()
        model.make_train_function()
        loss = model.train_function([(tf.eye(4, 3) + 1, tf.range(4))])["loss"]
        steps.append((float(loss), kernel.numpy()))
    (plain_loss, plain), (loss, regularised) = steps
    assert loss - plain_loss == pytest.approx(0.5 * np.sum(first**2), abs=1e-4)
    np.testing.assert_allclose(plain - regularised, 0.1 * first, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"head": "arcface"}, {"gamma": 0}])
def test_known_people_keep_their_margins_only_under_the_same_rule(trained, settings):
    (config, model), stored = sharded(**settings), last_checkpoint(trained)
    earlier = (trained / "classes.txt").read_text().split()
    names = ["new", earlier[7], "newer", earlier[2]]
    keep_known_people(max(trained.glob("checkpoints/step-*")), model.head, names, config)
    weights = model.head.class_values("class_weights")
    np.testing.assert_array_equal(weights[[1, 3]], stored["head/class_weights"][[7, 2]])
    kept = [1, stored["head/d_c"][7], 1, stored["head/d_c"][2]]
    assert model.head.class_values("d_c").tolist() == ([1] * 4 if settings else kept)
