"""`lface doctor`: tries, in a temporary folder, what a first run needs of the machine."""

import dataclasses
import logging
import platform
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from lface_tf.errors import LfaceError
from lface_tf.options import Options, option
from lface_tf.runtime import start_tensorflow
from lface_tf.training.command import train
from lface_tf.training.settings import PRECISIONS

_SHOWN = ("tensorflow", "keras", "numpy", "onnxruntime")
_INSTALL = "In the source folder, in a new virtual environment, run: pip install ."
# Later builds need CUDA 13, and TensorFlow brings CUDA 12:
# https://github.com/microsoft/onnxruntime/issues/29500
_ONNX_ON_A_GPU = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu>=1.21,<1.27'"
)
_ONNX_REMEDY = (
    f"For the CUDA that the gpu extra installs, run: {_ONNX_ON_A_GPU}. To go back to the CPU, run: "
    "pip uninstall -y onnxruntime-gpu && pip install --force-reinstall onnxruntime"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoctorConfig(Options):
    """Check that this machine can train and export, and say how to mend what fails."""

    precision: str = option("float32", "The policy to train with.", choices=PRECISIONS)
    xla: bool = option(True, "Train with the compiled kernels, as train does.")


class Finding(NamedTuple):
    """The result of one check. A check that passed has no remedy."""

    name: str
    found: str
    remedy: str = ""


def doctor_command(config: DoctorConfig) -> int:
    logging.getLogger("lface_tf").setLevel(logging.ERROR)
    failed = False
    for name, found, remedy in examine(config):
        print(f"{'FAILED' if remedy else 'ok':<7} {name:<11} {found}", flush=True)
        if remedy:
            print(f"{'':<7} {'Remedy':<11} {remedy}")
            failed = True
    return int(failed)


def examine(config: DoctorConfig) -> Iterator[Finding]:
    """Runs the checks. It goes on past a failure, unless the later checks need what failed."""
    yield _tried("Versions", _versions, _INSTALL)
    yield _tried("ONNX", _onnx_runtime, _ONNX_REMEDY)
    yield (started := _tried("TensorFlow", _start, _INSTALL))
    if started.remedy:
        return
    from lface_tf.training.distributed import GPU_REMEDY

    yield _tried("Devices", _devices, GPU_REMEDY)
    with tempfile.TemporaryDirectory() as scratch:
        run, base = Path(scratch, "run"), Path(scratch, "export")
        remedy = (
            "Try --noxla, then --precision=float32, then CUDA_VISIBLE_DEVICES=-1, and give train "
            "whichever passes. TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own log."
        )
        yield (trained := _tried("Training", lambda: _train(config, run), remedy))
        if not trained.remedy:
            remedy = f"Check that {Path(scratch).parent} has space, then export on the CPU: "
            yield _tried("Export", lambda: _export(run, base), remedy + "CUDA_VISIBLE_DEVICES=-1.")


def _tried(name: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(name, check())
    except Exception as error:
        # TensorFlow gives the Python stack first, and the cause last.
        cause = " ".join(str(error).split())
        kind = "" if isinstance(error, LfaceError) else f"{type(error).__name__}: "
        return Finding(name, kind + "…" * (len(cause) > 400) + cause[-400:], remedy)


def _versions() -> str:
    wrong = [
        f"{need.name} is {_version(need.name)}, and must be {need.specifier}"
        for need in map(Requirement, metadata.requires("lface-tf") or ())
        if not need.marker and not need.specifier.contains(_version(need.name), True)
    ]
    if wrong:
        raise LfaceError("; ".join(wrong))
    shown = (f"{name} {_version(name)}" for name in _SHOWN)
    return ", ".join([f"Python {platform.python_version()}", *shown])


def _version(package: str) -> str:
    if package != "onnxruntime":
        return metadata.version(package)
    # A GPU's build is the same module, in a package of another name.
    from lface_tf.onnx_session import VERSION

    return VERSION


def _onnx_runtime() -> str:
    from lface_tf.onnx_session import CPU, gpu_provider, working_provider

    installed, working = gpu_provider(), working_provider()
    if installed and working != installed:
        raise LfaceError(f"{installed} is installed, but does not start")
    advice = f". For an NVIDIA GPU, run: {_ONNX_ON_A_GPU}" if working == CPU else ""
    return f"imported models run on ONNX Runtime's {working}{advice}"


def _start() -> str:
    start_tensorflow()
    import keras
    import tensorflow as tf

    cuda = "built for CUDA" if tf.test.is_built_with_cuda() else "built without CUDA"
    return f"{cuda}; Keras's back end is {keras.backend.backend()}"


def _devices() -> str:
    from lface_tf.training.distributed import Replicas, unseen_gpu

    if unseen := unseen_gpu():
        raise LfaceError(unseen)
    return str(Replicas())


def _train(config: DoctorConfig, run: Path) -> str:
    from lface_tf.training.distributed import Replicas

    train(
        data="demo", run_dir=run, image_size=48, batch_size=8 * Replicas().count,
        strategy="mirrored", stop_at_step=2, **vars(config),
    )  # fmt: skip
    return f"two steps in {config.precision}, with a finite loss and weights"


def _export(run: Path, base: Path) -> str:
    from lface_tf.models.model import load_model
    from lface_tf.serving.export import check_agreement, export_saved_model, probe_images

    model = load_model(run)
    loaded = load_model(export_saved_model(model, base))
    pixels = probe_images(model.info.spec.image_size)[1]
    check_agreement("embedding", loaded.embed(pixels), model.embed(pixels))
    return "the reloaded SavedModel gives the run's embeddings"
