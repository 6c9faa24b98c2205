"""A training run from start to export. Running it again continues it."""

import contextlib
import dataclasses
import functools
import logging
import shutil
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import keras
import numpy as np
import tensorflow as tf

from lface_tf.audit.result import Evaluation
from lface_tf.data.pipeline import Batches, untuned
from lface_tf.data.prepare import DEMO
from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError
from lface_tf.flags import flagfile_text
from lface_tf.heads.base import MarginHead
from lface_tf.heads.callback import FavoritismCallback
from lface_tf.heads.epoch import ClassTable, Favoritism, class_table
from lface_tf.models.embedder import Embedder, embed_pixels, new_backbone
from lface_tf.models.model import LoadedModel, load_model
from lface_tf.models.record import (
    DETECTOR_FILE,
    NETWORK_FILES,
    UNTUNED_FILES,
    network_file,
    read_info,
    versions,
)
from lface_tf.runtime import changed_device_datasets, op_determinism
from lface_tf.serving.export import export_saved_model
from lface_tf.storage import atomic_file, clear_partials, write_text
from lface_tf.training.callbacks import (
    Paused,
    Rebalancer,
    Relay,
    Supervisor,
    UserCallbacks,
    sort_callbacks,
)
from lface_tf.training.checkpoints import Checkpoints, Journal, diverged
from lface_tf.training.command import Diverged, Outcome
from lface_tf.training.distributed import (
    GPU_REMEDY,
    Replicas,
    unseen_gpu,
    use_threads,
    worker_place,
)
from lface_tf.training.fine_tuning import class_means, keep_known_people
from lface_tf.training.model import Trained, assemble
from lface_tf.training.plan import Part, Plan, check_resumable, make_plan
from lface_tf.training.run import Progress, RunFolder, is_intact, read_progress
from lface_tf.training.settings import TrainConfig
from lface_tf.training.validation import Validation, measure_change, save_start

# MERGED: What follows the last epoch: the export, the reports, and whether the run helped.


_log = logging.getLogger(__name__)
# Guessing gives an EER of 0.5. One above this, or whose interval reaches 0.5, counts as chance.
_CHANCE_EER = 0.45


def conclude(outcome: Outcome, plan: Plan, run: RunFolder) -> Outcome:
    model, size = load_model(run.path), plan.record.spec.image_size
    evaluation, known, change = None, None, None
    if plan.validation:
        validation = Validation(plan.validation)
        embeddings = plan.validation.embedded(model.embed, size)
        change = measure_change(run, validation, embeddings)
        evaluation = validation.report(model.info, embeddings, run.path, run.validation)
    if plan.known and len(plan.known.rows) > len(plan.known.names) > 1:
        photos = plan.known.capped()
        embeddings = photos.embedded(model.embed, size)
        known = Validation(photos).report(model.info, embeddings, run.path, run.known)
    outcome = dataclasses.replace(
        outcome,
        evaluation=evaluation,
        known=known,
        change=change,
        threshold=model.info.threshold,
        at_chance=_is_at_chance(outcome.history[-1], evaluation, len(plan.training.names)),
    )
    if outcome.at_chance:
        _log.warning("This model is no better than chance.")
    if outcome.worse:
        _log.warning("This run made the model worse, so it is not exported: %s.", change)
        return outcome
    if plan.config.init_from and not plan.validation:
        _log.warning("Nobody was held out, so nothing shows whether this run harmed the model.")
    return dataclasses.replace(outcome, export=_export(model, run))


def _is_at_chance(last_epoch: dict[str, float], evaluation: Evaluation | None, people: int) -> bool:
    """With nobody held out, it goes by how many training images were given the right class."""
    if not evaluation:
        return last_epoch["accuracy"] < min(3 / people, 1 / people + 0.1)
    _, highest = evaluation.eer.interval or (0, 0)
    return evaluation.eer > _CHANCE_EER or highest >= 0.5


def _export(model: LoadedModel, run: RunFolder) -> Path:
    """The export of these weights, written unless it is already there and loads."""
    for version in reversed(versions(run.exports)):
        try:
            if read_info(version).fingerprint == model.info.fingerprint:
                load_model(version)
                return version
        except (LfaceError, OSError):
            _log.warning("%s is damaged, so it is not used. It can be deleted.", version)
    return export_saved_model(model, run.exports)


# MERGED: The epochs of a run.


_WATCHED_IMAGES = 32
# Unit embeddings have collapsed when their mean squared distance from their centre is below this.
_COLLAPSED = 1e-5
# Until BatchNorm's moving statistics have caught up, a healthy network's embeddings are alike too.
_BATCH_NORM_STEPS = 200


class Loop:
    """One `fit` call an epoch, since each epoch has its own order and may begin part-way."""

    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        replicas: Replicas,
        model: Trained,
        callbacks: UserCallbacks,
    ) -> None:
        self._plan, self._run, self._replicas, self._model = plan, run, replicas, model
        config, part = plan.config, plan.training
        self._batches = Batches(
            part.data,
            part.rows,
            plan.record.spec.image_size,
            config.batch_size,
            config.seed,
            config.augment,
        )
        self._callback = callbacks.favoritism or FavoritismCallback()
        self._callback.follow(model.head, *config.response())
        self._relay = Relay(
            callbacks.others, model, epochs=config.epochs, steps=plan.steps_per_epoch
        )
        self.rebalancer = Rebalancer(config, model, len(part.names))

    def start(self) -> None:
        """What comes before a run's first step."""
        plan = self._plan
        if plan.config.class_weights == "means":
            means = class_means(plan.training, self._embed, self._replicas)
            self._model.head.set_class_values("class_weights", means)
        if plan.origin and plan.origin.checkpoint:
            names = plan.training.names
            keep_known_people(plan.origin.checkpoint, self._model.head, names, plan.config)
        self.rebalancer.update(epochs_done=0)
        if plan.origin and plan.validation and self._replicas.is_chief:
            save_start(self._run.start, Validation(plan.validation), self._embed(plan.validation))

    def finish(self, checkpoints: Checkpoints, progress: Progress) -> None:
        """Trains from `progress` to the last epoch."""
        plan, journal = self._plan, None
        supervisor = Supervisor(plan, self._run, self._replicas, checkpoints, progress)
        with supervisor.catching_signals(), contextlib.ExitStack() as stack:
            if self._replicas.is_chief:
                journal = Journal(self._run, plan.training.names, progress)
                stack.callback(journal.close)
            self._relay.begin_run()
            for epoch in range(progress.step // plan.steps_per_epoch, plan.config.epochs):
                with supervisor.epoch(epoch):
                    figures = self._fit(epoch, progress.step % plan.steps_per_epoch, supervisor)
                (summary,) = self._callback.summaries
                figures |= summary.figures
                self.rebalancer.update(epochs_done=epoch + 1)
                if journal:
                    self._check_for_collapse(progress.step)
                    if plan.validation:
                        figures |= Validation(plan.validation).figures(self._embed(plan.validation))
                    if table := self._class_table(summary.favoritism):
                        figures["known_accuracy"] = float(np.nanmean(table.held_out_accuracy))
                    progress.history.append({"epoch": epoch + 1, "step": progress.step, **figures})
                    journal.record(summary, table)
                    _log.info(_epoch_line(epoch + 1, plan.config.epochs, figures))
                self._relay.end_epoch(epoch, figures)
                supervisor.save_or_pause(due=True)
                if self._replicas.from_all(int(self._relay.stop_requested)).any():
                    break
            if self._relay.callbacks:
                self._relay.end_run(figures)
                checkpoints.save(progress)  # EarlyStopping may have restored the best weights.

    def _fit(self, epoch: int, first_step: int, supervisor: Supervisor) -> dict[str, float]:
        self._relay.begin_epoch(epoch, first_step)
        steps, start = self._plan.steps_per_epoch - first_step, time.monotonic()
        weights = self.rebalancer.weights()
        dataset = self._replicas.strategy.distribute_datasets_from_function(
            lambda context: self._batches.epoch(epoch, first_step, context, weights)
        )
        # When an iterator is dropped, tf.data's tuner thread can miss the signal to stop and sleep
        # out its period, which grows to a minute. About half of all epochs would end on that wait.
        with self._batches.reporting_damage(), changed_device_datasets(untuned):
            logs = self._model.fit(
                dataset,
                initial_epoch=epoch,
                epochs=epoch + 1,
                steps_per_epoch=steps,
                shuffle=False,
                verbose=0,
                callbacks=[self._callback, self._relay, supervisor],
            ).history
        return {
            "loss": logs["loss"][0],
            "accuracy": logs["accuracy"][0],
            "learning_rate": float(self._model.optimizer.learning_rate),
            "images_per_second": steps * self._batches.batch_size / (time.monotonic() - start),
        }

    def _check_for_collapse(self, step: int) -> None:
        """The loss stays finite when every face gets one embedding, so it does not show this."""
        plan, config = self._plan, self._plan.config
        early = step < _BATCH_NORM_STEPS and not config.freeze_batch_norm
        if early and step < plan.steps:
            return
        embeddings = self._embed(plan.training.take(slice(_WATCHED_IMAGES)))
        if embeddings.var(axis=0).sum() < _COLLAPSED:
            short = " So few steps may also be too few for BatchNorm: try more `epochs`."
            raise Diverged(
                f"All embeddings had collapsed to one by step {step:,}, so nothing is exported. "
                f"The usual cause is too high a `learning_rate` ({config.learning_rate:g}) or "
                f"`weight_decay` ({config.weight_decay:g}): lower them, in another `run_dir`."
                + (short if early else "")
            )

    def _class_table(self, favoritism: Favoritism | None) -> ClassTable | None:
        known = self._plan.known
        if known is None:
            return None
        head, labels = self._model.head, self._plan.training.classes_of(known)
        assert isinstance(head, MarginHead)  # Held-out photos are refused with shards.
        weights = head.class_values("class_weights")
        return class_table(self._embed(known), labels, weights, head.scale, favoritism)

    @functools.cached_property
    def _twin(self) -> tuple[keras.Model, Embedder]:
        """A float32 copy outside the strategy: the network that an export will hold."""
        backbone = new_backbone(self._plan.record.spec, self._run.path)
        return backbone, Embedder(backbone, self._plan.record.spec)

    def _embed(self, part: Part) -> np.ndarray:
        """By the weights as they are now."""
        backbone, embedder = self._twin
        backbone.set_weights(self._model.embedder.get_weights())
        size = self._plan.record.spec.image_size
        embeddings = part.embedded(functools.partial(embed_pixels, embedder), size)
        if not np.isfinite(embeddings).all():
            step = int(self._model.optimizer.iterations.numpy())
            raise diverged("the embeddings are not finite", step, self._run)
        return embeddings


def _epoch_line(epoch: int, epochs: int, figures: dict[str, float]) -> str:
    known = f" ({figures['known_accuracy']:.3f} held out)" if "known_accuracy" in figures else ""
    held_out = f"  held-out EER {figures['val_eer']:.4f}" if "val_eer" in figures else ""
    return (
        f"Epoch {epoch:>{len(str(epochs))}}/{epochs}  loss {figures['loss']:7.3f}  "
        f"accuracy {figures['accuracy']:.3f}{known}{held_out}  "
        f"{figures['images_per_second']:,.0f} images/s"
    )


# MERGED: A training run from start to export. Running it again continues it.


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
