"""The heads as PyTorch modules. `test_backends.py` and `.ci/check-heads` run this file."""

import numpy as np
import pytest
import torch
from heads.on_any_backend import *  # noqa: F403  Its tests run here too.
from heads.on_any_backend import (
    D_C,
    X,
    Y,
    assert_face_model_agrees,
    assert_gradient_is_naive,
    example,
    new_head,
)

import lface_tf as lf

torch.set_num_threads(1)  # A process that has threads cannot be forked.
x, y = torch.tensor(X), torch.tensor(Y).long()


class Network(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, embeddings, labels):
        return torch.nn.functional.cross_entropy(self.head(embeddings, labels), labels)


def _one_of_two_processes(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    network = Network(new_head())
    parallel = torch.nn.parallel.DistributedDataParallel(network)
    for rows in torch.arange(12).reshape(2, 2, 3)[rank]:  # Each process sees two of the classes.
        parallel(x[rows], y[rows]).backward()
    np.save(folder / f"{rank}.npy", network.head.end_epoch().state["d_c"])


def test_two_processes_give_the_margins_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(_one_of_two_processes, [tmp_path], 2, start_method="fork")
    for rank in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), D_C, atol=1e-4)


def test_the_example_ends_with_the_margins_of_face_model():
    names = example()
    batches = names["load_batches"]()

    def train(kernel, head):
        embedder = torch.nn.Linear(576, 64, bias=False)
        embedder.weight.data = torch.tensor(kernel.T)
        return names["train"](embedder, head, batches, epochs=3)

    assert_face_model_agrees(train, batches)


@pytest.mark.parametrize("kind", ["LookalikeMargin", "MagFace", "AdaFace", "CIFP", "MixFairFace"])
def test_loss_and_gradient_match_the_naive_head(kind):
    def loss_and_gradient(head):
        loss = head.training_loss(x, y, torch.zeros(12))[0].mean()
        loss.backward()
        return loss.detach(), head.class_weights.value.grad

    assert_gradient_is_naive(kind, loss_and_gradient)


def test_the_class_weights_are_parameters_from_the_start_or_the_head_raises():
    trained = [one.shape for one in Network(new_head()).parameters() if one.requires_grad]
    assert trained == [(4, 5)]
    lazy = Network(lf.ArcFace(4))
    assert not list(lazy.parameters())
    with pytest.raises(ValueError, match="embedding_size=5"):
        lazy(x, y)
    with pytest.raises(ValueError, match="embedding_size=5"):
        lazy.head.training_loss(x, y)


@pytest.mark.parametrize("kind", [lf.LookalikeMargin, lf.AdaFace])
def test_unfreezing_the_module_trains_only_the_class_weights(kind):
    head = new_head(kind).requires_grad_()
    head.training_loss(x, y)[0].mean().backward()
    assert [one.shape for one in head.parameters() if one.grad is not None] == [(4, 5)]


@pytest.mark.parametrize("method", ["__call__", "training_loss"])
def test_it_follows_train_and_eval(method):
    head = new_head()
    getattr(head.eval(), method)(-x, y)
    with torch.no_grad():
        getattr(head.train(), method)(-x, y)
    getattr(head, method)(x, y)
    np.testing.assert_allclose(head.end_epoch().state["d_c"], D_C, atol=1e-4)


@pytest.mark.parametrize("wrap", [Network, lambda head: head])
def test_its_state_dict_loads_into_another_instance(wrap):
    first = new_head(lookalike=0.2, sample_rate=0.5)
    first.training_loss(x, y)
    first.end_epoch()
    second = type(first).from_config(first.get_config())
    wrap(second).load_state_dict(wrap(first).state_dict())
    for saved, loaded in zip(first.variables, second.variables, strict=True):
        np.testing.assert_array_equal(loaded.numpy(), saved.numpy())
    with pytest.raises(RuntimeError, match="Unexpected key"):
        wrap(new_head(lf.ArcFace)).load_state_dict(wrap(first).state_dict())


def test_autocast_does_not_reach_it():
    head = new_head(lookalike=0.2)
    head.isolation.assign(np.ones(4))
    expected = head(x, y), head(x), head.training_loss(x, y)[0]
    with torch.autocast("cpu", torch.bfloat16):
        found = head(x, y), head(x), head.training_loss(x, y)[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_network_in_bfloat16_leaves_it_in_float32_but_can_move_it():
    network = Network(new_head()).to(torch.bfloat16)
    assert {one.dtype for one in network.parameters()} == {torch.float32}
    network(x, y)
    np.testing.assert_allclose(network.head.end_epoch().state["d_c"], D_C, atol=1e-4)
    moved = network.to("meta", torch.float16).parameters()
    assert {(one.is_meta, one.dtype) for one in moved} == {(True, torch.float32)}


def test_it_compiles_into_one_graph_that_gathers_and_counts_bad_labels():
    network = Network(new_head())
    compiled = torch.compile(network.head, fullgraph=True, backend="eager")
    compiled(x, y)
    np.testing.assert_allclose(network.head.end_epoch().state["d_c"], D_C, atol=1e-4)
    assert compiled(x, y + 1).isnan().any(dim=1).tolist() == [False] * 9 + [True] * 3
    with pytest.raises(ValueError, match="Received 3 others"):
        network.head.end_epoch()
