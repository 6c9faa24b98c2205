"""The heads in a pure JAX loop. `test_backends.py` and `.ci/check-heads` run this file."""

import jax
import keras
import numpy as np
import pytest
from heads.on_any_backend import *  # noqa: F403  Its tests run here too.
from heads.on_any_backend import (
    D_C,
    LOSS,
    W,
    X,
    Y,
    assert_face_model_agrees,
    assert_gradient_is_naive,
    example,
    new_head,
)

import lface_tf as lf
from lface_tf.heads.lookalike import class_isolation

jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time here.


def state_of(layer):
    return [variable.value for variable in layer.non_trainable_variables]


def step_of(head, training=True):
    return lambda state, x, y: head.stateless_call([W], state, x, y, training=training)


def test_the_example_ends_with_the_margins_of_face_model():
    names = example()
    batches = names["load_batches"]()
    assert_face_model_agrees(lambda kernel, head: names["train"](kernel, head, batches, 3), batches)


@pytest.mark.parametrize("kind", ["LookalikeMargin", "AdaFace", "CIFP"])
def test_loss_and_gradient_match_the_naive_head(kind):
    def loss(w, head):
        inputs = [w], state_of(head), X, jax.numpy.array(Y)
        logits, _, added = head.stateless_call(*inputs, training=True, return_losses=True)
        return LOSS(Y, logits) + sum(added)

    assert_gradient_is_naive(
        kind, lambda head: jax.jit(jax.value_and_grad(lambda w: loss(w, head)))(W)
    )


def test_a_step_is_pure_and_the_epochs_end_names_a_bad_label():
    head = new_head()
    step = jax.jit(step_of(head))
    assert "callback" not in str(jax.make_jaxpr(step)(state_of(head), X, Y))
    state = head.stateless_end_epoch(step(state_of(head), X, Y)[1])
    np.testing.assert_allclose(state[0], D_C, atol=1e-4)
    assert (head.d_c.numpy() == 1).all() and not any(values.any() for values in state[2:])
    assert (head.stateless_end_epoch(step(state, X, Y)[1], gamma=0)[0] == 1).all()
    logits, state = step(state, X, Y + 1)
    assert np.isnan(logits).any(axis=1).tolist() == [False] * 9 + [True] * 3
    with pytest.raises(ValueError, match="Received 3 others"):
        head.stateless_end_epoch(state)


def test_a_loop_that_would_train_plain_arcface_raises():
    head = new_head()
    state = jax.jit(step_of(head, training=False))(state_of(head), X, Y)[1]
    with pytest.raises(ValueError, match="training=True"):
        head.stateless_end_epoch(state)
    with pytest.raises(ValueError, match="stateless_end_epoch"):
        head.end_epoch()


def test_two_devices_give_the_margins_of_one():
    head, mesh = new_head(), jax.sharding.Mesh(jax.devices(), "batch")
    assert mesh.size == 2
    rows, whole = (
        jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)) for axes in (["batch"], [])
    )
    _, state = jax.jit(step_of(head))(
        jax.device_put(state_of(head), whole), *jax.device_put((X, Y), rows)
    )
    d_c = head.stateless_end_epoch(state)[0]
    np.testing.assert_allclose(d_c, D_C, atol=1e-4)
    assert d_c.sharding == state[0].sharding

    copies = [np.stack([values] * 2) for values in state_of(head)]
    _, state = jax.pmap(step_of(head))(copies, X.reshape(2, 6, 5), Y.reshape(2, 6))
    np.testing.assert_allclose(head.stateless_end_epoch(state)[0], [D_C] * 2, atol=1e-4)


def test_a_rule_gets_the_loops_own_class_weights_within_a_whole_model():
    head, inputs = (
        lf.ArcFace(20, lookalike=0.2),
        (keras.Input((5,)), keras.Input((), dtype="int32")),
    )
    embeddings = keras.layers.BatchNormalization(center=False, scale=False)(inputs[0])
    model = keras.Model(inputs, head(embeddings, inputs[1]))
    with pytest.raises(ValueError, match="`model`"):
        head.stateless_end_epoch(state_of(model))
    with pytest.raises(ValueError, match="trainable_variables"):
        head.stateless_end_epoch(state_of(model), model=model)
    w = np.random.default_rng(0).normal(size=(20, 5)).astype("f4")
    state = head.stateless_end_epoch(state_of(model), trainable_variables=[w], model=model)
    assert len(state) == 3
    np.testing.assert_allclose(state[2], class_isolation(w), atol=1e-6)
