"""What can be known of a GPU run without a GPU."""

import itertools
import os

import keras
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels
from training import tiny

from lface_tf import load_model
from lface_tf.heads.registry import HEADS
from lface_tf.models.backbones import build_backbone
from lface_tf.serving import export
from lface_tf.serving.signatures import serving_module
from lface_tf.training import distributed
from lface_tf.training.distributed import Replicas
from lface_tf.training.kernels import fuse
from lface_tf.training.model import assemble
from lface_tf.training.settings import PRECISIONS, TrainConfig

pytestmark = pytest.mark.slow
needs_registry = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this wheel has no GPU kernels"
)
STEPS = [
    {"sample_rate": rate, "optimizer": optimizer, "precision": precision}
    for rate, optimizer, precision in itertools.product((1.0, 0.5), ("sgd", "adamw"), PRECISIONS)
]
LOSSES = [
    *({"head": name} for name in HEADS),
    {"lookalike": 0.2},
    {"shard_classes": True},
    {"shard_classes": True, "head": "adaface"},
    {"sync_batch_norm": True},
    {"clip_norm": 5.0, "accumulate_steps": 2},
]
# Each step and each loss, or all their combinations, which take two minutes.
SETTINGS = [
    step | loss | {"xla": bool(number % 2)}
    for number, (step, loss) in enumerate(
        itertools.product(STEPS, LOSSES)
        if os.environ.get("LFACE_EVERY_COMBINATION")
        else zip(STEPS, itertools.cycle(LOSSES))
    )
]


def nodes(function):
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def stranded(function):
    """The operations on floats that have no GPU kernel for their types."""

    def fits(node, kernel):
        return kernel.device_type in ("GPU", "DEFAULT") and all(
            {node.attr[rule.name].type, *node.attr[rule.name].list.type} - {0}
            <= set(rule.allowed_values.list.type)
            for rule in kernel.constraint
        )

    return {
        (node.op, tf.as_dtype(value.type).name)
        for node in nodes(function)
        for value in node.attr.values()
        if value.type and tf.as_dtype(value.type).is_floating
        if not any(fits(node, k) for k in kernels.get_registered_kernels_for_op(node.op).kernel)
    }


def traced_step(backbone, **settings):
    config = TrainConfig(
        data="-", run_dir="-", learning_rate=0.1, weight_decay=0.1, batch_size=8, **settings
    )
    replicas = Replicas()
    model = assemble(config, lambda: build_backbone(backbone, 16, 8), 40, 10, replicas)
    step = tf.function(lambda *batch: replicas.strategy.run(model.train_step, (batch,)))
    return step.get_concrete_function(tf.TensorSpec((8, 16, 16, 3)), tf.TensorSpec([8], "int32"))


@needs_registry
def test_the_check_finds_an_operation_that_has_no_gpu_kernel():
    w, v = tf.Variable([1.0]), tf.Variable([0.0])

    @tf.function
    def update():
        tf.raw_ops.ResourceSparseApplyMomentum(
            var=w.handle, accum=v.handle, lr=0.1, grad=[1.0], indices=[0], momentum=0.9
        )

    assert stranded(update.get_concrete_function()) == {("ResourceSparseApplyMomentum", "float32")}


@needs_registry
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda s: "-".join(map(str, s.values())))
def test_every_operation_on_floats_has_a_gpu_kernel(settings, monkeypatch):
    tiny.install(monkeypatch)
    step = traced_step("tiny", **settings)
    assert "Conv2DBackpropFilter" in {node.op for node in nodes(step)}
    assert not stranded(step)


def test_beside_a_gpu_the_convolutions_are_left_alone(monkeypatch):
    def operations():
        layer = keras.layers.Conv2D(64, 3, padding="same")
        layer.build((32, 28, 28, 64))
        fuse(layer)
        traced = tf.function(layer).get_concrete_function(tf.TensorSpec((32, 28, 28, 64)))
        return {node.op for node in nodes(traced)}

    assert "Conv2D" not in operations()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    assert "Conv2D" in operations()


def test_an_export_decodes_on_the_cpu_and_is_checked_without_tf32(trained, tmp_path, monkeypatch):
    model, enabled = load_model(trained), tf.config.experimental.tensor_float_32_execution_enabled
    made = _, signatures = serving_module(model)
    loops = [
        node
        for node in nodes(signatures["serving_default"].get_concrete_function())
        if node.op == "While" and node.name.startswith("map")
    ]
    assert loops and all("CPU" in node.device for node in loops)

    during = []
    monkeypatch.setattr("lface_tf.serving.signatures.serving_module", lambda _: made)
    monkeypatch.setattr(export, "_check_saved_model", lambda *_: during.append(enabled()))
    export.export_saved_model(model, tmp_path)
    assert during == [False] and enabled()


@pytest.mark.parametrize(("gpus", "expected"), [(["GPU"], "NCCL"), ([], "RING")])
def test_several_machines_use_nccl_if_they_have_gpus(gpus, expected, monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: gpus)
    monkeypatch.setattr(distributed, "_MultiWorkerStrategy", dict)
    options = distributed._multi_worker.__wrapped__("")["communication_options"]
    assert options.implementation.name == expected
