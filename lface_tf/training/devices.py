"""The devices of this machine, as TensorFlow sees them."""

import logging
import os
import subprocess

import tensorflow as tf

from lface_tf.errors import LfaceError

_log = logging.getLogger(__name__)
FRESH_PROCESS = "TensorFlow cannot change that once it has started, so use a new process"
GPU_REMEDY = (
    "On Linux or WSL2, run in the source folder: pip install '.[gpu]'. If it is still unseen, "
    "TF_CPP_MIN_LOG_LEVEL=0 shows the library that fails to load."
)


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
