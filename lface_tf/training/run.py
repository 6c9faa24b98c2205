"""A training run from start to export. Running it again continues it."""

import contextlib
import dataclasses
import logging
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import tensorflow as tf

from lface_tf.config.train import TrainConfig
from lface_tf.data.cache import DEMO
from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError
from lface_tf.formats.flagfile import flagfile_text
from lface_tf.recognition.embedder import load_backbone_weights
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.metadata import read_info, versions
from lface_tf.recognition.model import LoadedModel
from lface_tf.runs.folder import Progress, RunFolder, read_progress
from lface_tf.serving.export import export_saved_model
from lface_tf.storage import PARTIAL, write_text
from lface_tf.training.assembly import assemble
from lface_tf.training.checkpoints import Checkpoints
from lface_tf.training.loop import Loop
from lface_tf.training.plan import Plan, check_resumable, make_plan
from lface_tf.training.strategy import Replicas, worker_place
from lface_tf.training.validation import Validation

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A finished run. `evaluation` holds the figures on its held-out people, if it has any."""

    run: RunFolder
    export: Path
    evaluation: dict | None


def train(config: TrainConfig) -> Outcome | None:
    """Returns None on every worker but the first. Raises `Paused` when stopped early."""
    run = RunFolder(Path(config.run_dir))
    rank, workers = worker_place(config)
    _check_folders(config, run, rank, workers)
    if config.deterministic:
        tf.config.experimental.enable_op_determinism()
    with _sole_writer(run) if rank == 0 else contextlib.nullcontext():
        replicas = Replicas(config)
        plan = make_plan(config, run)
        step = _starting_step(plan, run, replicas)
        size = plan.record.spec.image_size
        validation = Validation(plan.validation, size) if plan.validation else None
        if step < plan.steps_per_epoch * config.epochs:
            _train_from(step, plan, run, replicas, validation)
        else:
            _log.info("%s has already finished its %d epochs.", run.path, config.epochs)
        if not replicas.is_chief:
            return None
        model = load_model(run.path)
        export = _export(model, run)
        return Outcome(run, export, validation.report(model, run) if validation else None)


def _check_folders(config: TrainConfig, run: RunFolder, rank: int, workers: int) -> None:
    data = Path(config.data)
    if config.data != DEMO and not data.exists():
        raise LfaceError(f"--data: {data} does not exist.")
    if workers > 1 and not is_prepared(data):
        raise LfaceError("Several workers need prepared --data. Run `lface prepare` first.")
    if config.data != DEMO and run.path.resolve().is_relative_to(data.resolve()):
        raise LfaceError(f"--run_dir is inside --data, {data}. Choose a folder outside it.")
    if run.path.is_file():
        raise LfaceError(f"--run_dir: {run.path} is a file.")
    if rank == 0 and run.path.exists() and not (run.exists() or run.lock.exists()):
        own = (run.favoritism, run.history, run.classes, run.checkpoints, run.records, run.exports)
        if taken := next((path for path in own if path.exists()), None):
            raise LfaceError(f"{taken} exists, and is not part of a run. Choose another --run_dir.")


@contextlib.contextmanager
def _sole_writer(run: RunFolder) -> Iterator[None]:
    """The lock is the kernel's, so it goes when its process is killed."""
    created = not run.path.exists()
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run.lock).acquire(timeout=0)
    except filelock.Timeout:
        raise LfaceError(f"Another process is already training in {run.path}.") from None
    with lock:
        for folder in (run.path, run.checkpoints, run.exports):
            for draft in folder.glob(f".*{PARTIAL}*"):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        try:
            yield
        finally:
            if created and not run.exists():
                shutil.rmtree(run.path)


def _starting_step(plan: Plan, run: RunFolder, replicas: Replicas) -> int:
    step = 0
    if run.saved_checkpoints():
        check_resumable(plan, run)
        step = read_progress(run.latest_checkpoint()).step
    if len(set(replicas.from_all(step))) > 1:
        raise LfaceError("The workers see different checkpoints. They must share --run_dir.")
    described = repr((plan.record.recipe, plan.record.data, plan.config.stop_at_step))
    if len(set(replicas.from_all(zlib.crc32(described.encode())))) > 1:
        raise LfaceError("The workers have different flags or data. They must be the same.")
    return step


def _train_from(
    step: int, plan: Plan, run: RunFolder, replicas: Replicas, validation: Validation | None
) -> None:
    config, names = plan.config, plan.training.names
    with replicas.strategy.scope():
        model = assemble(config, plan.record.spec, len(names), plan.steps_per_epoch)
    checkpoints, progress = Checkpoints(run, model, replicas), Progress()
    if step:
        progress = checkpoints.restore(run.checkpoint_at(step))
    elif config.init_from:
        load_backbone_weights(model.backbone, RunFolder(Path(config.init_from)).latest_checkpoint())
    if replicas.is_chief:
        run.write_record(plan.record)
        resolved = dataclasses.asdict(config) | {"stop_at_step": None}
        write_text(run.flags, flagfile_text(resolved))
        write_text(run.classes, "".join(f"{name}\n" for name in names))
    _log.info(
        "%s %s with %s on %s images of %s people (%s), on %d %s replica%s.",
        f"Resuming at step {step:,}:" if step else "Training",
        config.backbone,
        config.head,
        f"{len(plan.training.rows):,}",
        f"{len(names):,}",
        f"{len(validation.names):,} others held out" if validation else "nobody held out",
        replicas.count,
        replicas.kind,
        "s" * (replicas.count > 1),
    )
    try:
        Loop(plan, run, replicas, model, validation).finish(checkpoints, progress)
    except tf.errors.ResourceExhaustedError:
        raise LfaceError(
            "Out of memory or disk. For memory, lower --batch_size or --sample_rate."
        ) from None
    except tf.errors.UnavailableError:
        raise LfaceError("Lost another worker. Start them all again to resume.") from None


def _export(model: LoadedModel, run: RunFolder) -> Path:
    """The export of these weights, written unless it is already there."""
    for version in versions(run.exports):
        if read_info(version) == model.info:
            return version
    return export_saved_model(model, run.exports)
