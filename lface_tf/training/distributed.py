"""Chooses the devices of a run, and passes values between its workers."""

from __future__ import annotations

import functools
import json
import logging
import os
import subprocess
from typing import Any

import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.runtime import require_keras_on_tensorflow

_log = logging.getLogger(__name__)
FRESH_PROCESS = "TensorFlow cannot change that once it has started, so use a new process"
GPU_REMEDY = (
    "On Linux or WSL2, run in the source folder: pip install '.[gpu]'. If it is still unseen, "
    "TF_CPP_MIN_LOG_LEVEL=0 shows the library that fails to load."
)


class Replicas:
    """The strategy of a run: every GPU of every worker, or else their CPUs."""

    def __init__(self, strategy: str = "mirrored", cpu_replicas: int = 1) -> None:
        require_keras_on_tensorflow()
        self.rank, self.workers = worker_place(strategy)
        if self.workers == 1:
            self.strategy = _mirrored(local_devices(cpu_replicas))
        elif cpu_replicas > 1:
            raise LfaceError("`cpu_replicas` is for one machine with no GPU.")
        else:
            self.strategy = _multi_worker(os.environ["TF_CONFIG"])
        self.count: int = self.strategy.num_replicas_in_sync
        self.devices: tuple[str, ...] = self.strategy.extended.worker_devices
        self._gather = tf.function(self._gather_graph)
        self._sum = tf.function(self._sum_graph)

    def __str__(self) -> str:
        names = ", ".join(dict.fromkeys(gpu_names()))
        device = "GPU" if names else "CPU"
        text = f"{self.count} {device} {'replicas' if self.count > 1 else 'replica'}"
        if names:
            text += f" ({names})"
        if self.workers > 1:
            text += f" of {self.workers} workers"
        return text

    def check_batch(self, batch_size: int) -> None:
        if batch_size % self.count or batch_size < 2 * self.count:
            raise LfaceError(
                f"`batch_size={batch_size}` must be divisible by the {self.count} "
                "replicas, with at least 2 images for each."
            )

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def wait_for_all(self) -> None:
        self.from_all(0)

    def _gather_graph(self, value: tf.Tensor) -> tf.Tensor:
        return self.strategy.gather(self.strategy.run(lambda: value[None]), axis=0)

    def from_all(self, value: int) -> np.ndarray:
        """Every replica's `value`. With several workers, all of them must call this together."""
        if self.workers == 1:
            return np.array([value])
        return self._gather(tf.constant(value, tf.int64)).numpy()

    def _sum_graph(self, values: tf.Tensor) -> tf.Tensor:
        def once() -> tf.Tensor:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            return values * tf.cast(replica % len(self.devices) == 0, values.dtype)

        return self.strategy.reduce("SUM", self.strategy.run(once), axis=None)

    def summed(self, values: np.ndarray) -> np.ndarray:
        """The sum of every worker's `values`. All of them must call this together."""
        return values if self.workers == 1 else self._sum(tf.constant(values)).numpy()


def worker_place(strategy: str) -> tuple[int, int]:
    """This process's rank and the number of workers. Rank 0 writes the run folder."""
    text = os.environ.get("TF_CONFIG", "")
    if strategy == "mirrored" or (strategy == "auto" and not text):
        return 0, 1
    try:
        described = json.loads(text)
        cluster, task = described["cluster"], described["task"]
        places = [(job, i) for job in ("chief", "worker") for i in range(len(cluster.get(job, ())))]
        return places.index((task["type"], int(task["index"]))), len(places)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LfaceError(
            'Several workers need TF_CONFIG, such as {"cluster": {"worker": ["a:1234", "b:1234"]}, '
            f'"task": {{"type": "worker", "index": 0}}}}; got {text!r}.'
        ) from None


def replica_number() -> int:
    """Which replica, counted over all workers, the step that is being traced belongs to."""
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))


def local_devices(cpu_replicas: int) -> tuple[str, ...]:
    """Every GPU, or else the CPU in that many parts."""
    if tf.config.list_physical_devices("GPU"):
        if cpu_replicas > 1:
            raise LfaceError("`cpu_replicas` is for one machine with no GPU.")
        return tuple(device.name for device in tf.config.list_logical_devices("GPU"))
    cpu = tf.config.list_physical_devices("CPU")[0]
    if cpu_replicas > max(len(tf.config.get_logical_device_configuration(cpu) or ()), 1):
        try:
            parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
            tf.config.set_logical_device_configuration(cpu, parts)
        except RuntimeError:
            raise LfaceError(
                f"`cpu_replicas={cpu_replicas}` needs more devices. {FRESH_PROCESS}."
            ) from None
    return tuple(device.name for device in tf.config.list_logical_devices("CPU")[:cpu_replicas])


def use_threads(threads: int) -> None:
    if not threads or os.environ.get("TF_NUM_INTRAOP_THREADS") == str(threads):
        return
    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(threads)
    except RuntimeError:
        _log.warning("The number of threads stays as it is. %s.", FRESH_PROCESS)


def gpu_names() -> list[str]:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [detail.get("device_name", "unnamed") for detail in details]


def unseen_gpu() -> str:
    """A message if NVIDIA's driver lists a GPU that TensorFlow cannot use, and nobody hid it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or tf.config.list_physical_devices("GPU"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    name = listed.stdout.strip().partition("\n")[0]
    return name and (
        f"This machine has an NVIDIA GPU ({name}) that TensorFlow cannot see, so the CPU is used."
    )


class _MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """With a `reduce` that `fit` can use: https://github.com/keras-team/keras/issues/20585.

    Keras gives it whole batches as nested values, and scalar logs with `axis=0`.
    """

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        reduce_one = super().reduce

        def reduce_leaf(leaf: Any) -> Any:
            scalar = self.experimental_local_results(leaf)[0].shape.rank == 0
            return reduce_one(reduce_op, leaf, None if scalar else axis)

        return tf.nest.map_structure(reduce_leaf, value)


@functools.cache
def _mirrored(devices: tuple[str, ...]) -> tf.distribute.MirroredStrategy:
    """A process keeps one, since a second would reuse the first one's collective keys."""
    return tf.distribute.MirroredStrategy(devices)


@functools.cache
def _multi_worker(cluster: str) -> _MultiWorkerStrategy:
    """A process can join only one cluster, and only before its first operation."""
    # TensorFlow's own choice between machines is a ring over gRPC, even where they have GPUs.
    ways = tf.distribute.experimental.CommunicationImplementation
    way = ways.NCCL if tf.config.list_physical_devices("GPU") else ways.RING
    options = tf.distribute.experimental.CommunicationOptions(implementation=way)
    try:
        return _MultiWorkerStrategy(communication_options=options)
    except RuntimeError:
        raise LfaceError(f"This process is not one of the workers. {FRESH_PROCESS}.") from None
