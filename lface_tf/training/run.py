"""A training run from start to export. Running it again continues it."""

import contextlib
import dataclasses
import functools
import logging
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import tensorflow as tf

from lface_tf.config.train import TrainConfig
from lface_tf.data.cache import DEMO
from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError
from lface_tf.formats.flagfile import flagfile_text
from lface_tf.internals import op_determinism
from lface_tf.recognition.embedder import new_backbone
from lface_tf.runs.folder import Progress, RunFolder, is_intact, read_progress
from lface_tf.runs.outcome import Outcome
from lface_tf.runs.spec import DETECTOR_FILE, NETWORK_FILES, UNTUNED_FILES, network_file
from lface_tf.storage import atomic_file, clear_partials, write_text
from lface_tf.training.assembly import assemble
from lface_tf.training.checkpoints import Checkpoints
from lface_tf.training.devices import GPU_REMEDY, unseen_gpu, use_threads
from lface_tf.training.ending import conclude
from lface_tf.training.loop import Loop
from lface_tf.training.plan import Plan, check_resumable, make_plan
from lface_tf.training.strategy import Replicas, worker_place
from lface_tf.training.supervisor import Paused
from lface_tf.training.user_callbacks import UserCallbacks, sort_callbacks

_log = logging.getLogger(__name__)


def train(config: TrainConfig, callbacks: Sequence[object] | None = None) -> Outcome:
    theirs = sort_callbacks(callbacks)
    config = theirs.applied_to(config)
    run = RunFolder(Path(config.run_dir))
    rank, workers = worker_place(config.strategy)
    _check_folders(config, run, rank, workers)
    use_threads(config.threads)
    with (
        op_determinism() if config.deterministic else contextlib.nullcontext(),
        _sole_writer(run) if rank == 0 else contextlib.nullcontext(),
    ):
        replicas = Replicas(config.strategy, config.cpu_replicas)
        replicas.check_batch(config.batch_size)
        for warning in config.head_warnings():
            _log.warning("%s", warning)
        if unseen := unseen_gpu():
            _log.warning("%s %s", unseen, GPU_REMEDY)
        plan = make_plan(config, run, theirs.rule)
        if config.shard_classes and len(plan.training.names) < 2 * replicas.count:
            raise LfaceError("`shard_classes` needs at least two people for each replica.")
        progress = _starting_point(plan, run, replicas)
        if progress.step >= plan.steps:
            _log.info("%s has already finished its %d epochs.", run.path, config.epochs)
        else:
            try:
                _train_from(progress, plan, run, replicas, theirs)
            except Paused as paused:
                return Outcome(
                    run.path, progress.step, False, progress.history, paused.signal_number
                )
        outcome = Outcome(run.path, progress.step, True, progress.history)
        return conclude(outcome, plan, run) if replicas.is_chief else outcome


def _check_folders(config: TrainConfig, run: RunFolder, rank: int, workers: int) -> None:
    data = Path(config.data)
    if config.data != DEMO and not data.exists():
        raise LfaceError(f"`data`: {data} does not exist.")
    if workers > 1 and not is_prepared(data):
        raise LfaceError("Several workers need prepared `data`. Run `lface prepare` first.")
    if run.path.is_file():
        raise LfaceError(f"`run_dir`: {run.path} is a file.")
    if run.exists():
        run.read_record()  # It refuses a run.json that is somebody else's.
    begun = rank > 0 or run.exists() or run.lock.exists()
    if not begun and (taken := [path for path in run.parts() if path.exists()]):
        raise LfaceError(f"{taken[0]} exists, and is not part of a run. Choose another `run_dir`.")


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
            clear_partials(folder)
        try:
            yield
        finally:
            if created and not run.exists():
                shutil.rmtree(run.path)


def _starting_point(plan: Plan, run: RunFolder, replicas: Replicas) -> Progress:
    """The last checkpoint that is intact. Damaged ones after it are set aside."""
    saved, damaged, progress = run.saved_checkpoints(), [], Progress()
    if saved:
        check_resumable(plan, run)
        while saved and not is_intact(saved[-1]):
            damaged.append(saved.pop())
        if not saved:
            raise LfaceError(
                f"{damaged[0]} is damaged, and there is no good checkpoint before it. Restore it, "
                f"or delete {run.checkpoints} to start again."
            )
        progress = read_progress(saved[-1])
    if len(set(replicas.from_all(progress.step))) > 1:
        raise LfaceError("The workers see different checkpoints. They must share `run_dir`.")
    described = repr((plan.record.recipe, plan.record.data, plan.config.stop_at_step))
    if len(set(replicas.from_all(zlib.crc32(described.encode())))) > 1:
        raise LfaceError("The workers have different flags or data. They must be the same.")
    for path in damaged if replicas.is_chief else ():
        _log.warning("%s is damaged. Going on from %s, the one before.", path, saved[-1])
        path.replace(path.with_suffix(".damaged"))
    return progress


def _train_from(
    progress: Progress, plan: Plan, run: RunFolder, replicas: Replicas, callbacks: UserCallbacks
) -> None:
    """`progress` follows the training."""
    config, origin, names = plan.config, plan.origin, plan.training.names
    if replicas.is_chief:
        _describe(plan, run)
    replicas.from_all(0)  # The others build their networks from the files that it has copied.
    held_out = f"{len(plan.validation.names):,} others" if plan.validation else "nobody"
    _log.info(
        "%s %s with %s on %s images of %s people (%s held out), on %s.",
        f"Resuming at step {progress.step:,}:" if progress.step else "Training",
        config.backbone or config.init_from,
        config.head,
        f"{len(plan.training.rows):,}",
        f"{len(names):,}",
        held_out + (f" and {len(plan.known.rows):,} photos" if plan.known else ""),
        replicas,
    )
    try:
        network = functools.partial(new_backbone, plan.record.spec, run.path)
        model = assemble(config, network, len(names), plan.steps_per_epoch, replicas)
        loop = Loop(plan, run, replicas, model, callbacks)
        checkpoints = Checkpoints(run, model, replicas, loop.rebalancer.variables)
        if progress.step:
            checkpoints.restore(run.checkpoint_at(progress.step))
        else:
            if origin:
                origin.load_weights(model.embedder)
            loop.start()
        loop.finish(checkpoints, progress)
    except tf.errors.ResourceExhaustedError:
        raise LfaceError(
            "Out of memory or disk. For memory, lower `batch_size` or `sample_rate`, or use "
            "`shard_classes`."
        ) from None
    except (tf.errors.UnavailableError, tf.errors.AbortedError):
        raise LfaceError("Lost another worker. Start them all again to resume.") from None


def _describe(plan: Plan, run: RunFolder) -> None:
    """Writes what makes the folder a run that needs nothing outside it but the data."""
    was_a_run = run.exists()
    run.write_record(plan.record)
    # Without `plugins`, so that resuming somebody else's run never runs code that it names.
    flags = dataclasses.asdict(plan.config) | {"stop_at_step": None, "plugins": None}
    write_text(run.flags, flagfile_text(flags))
    write_text(run.classes, "".join(f"{name}\n" for name in plan.training.names))
    spec = plan.record.spec
    if (
        was_a_run
        and spec.backbone in NETWORK_FILES
        and (file := network_file(spec, run.path)).is_file()
    ):
        file.replace(run.path / UNTUNED_FILES[spec.backbone])  # Format 1 had another name for it.
    if run.saved_checkpoints():
        return
    run.start.unlink(missing_ok=True)
    origin, data, files = plan.origin, plan.training.data, {}
    if (data.folder / DETECTOR_FILE).is_file():
        files[DETECTOR_FILE] = data.folder / DETECTOR_FILE
    elif origin and origin.detector and data.manifest.alignment != "detect":  # That was MTCNN.
        files[DETECTOR_FILE] = origin.detector
    if origin and origin.network:
        files[UNTUNED_FILES[origin.spec.backbone]] = origin.network
    for name, source in files.items():
        with source.open("rb") as original, atomic_file(run.path / name) as copy:
            shutil.copyfileobj(original, copy)
