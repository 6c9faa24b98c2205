"""A training run from start to export: data, model and optimiser, resume, fit, export.

Running it again with the same folder continues the run from its last checkpoint.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import keras
import tensorflow as tf

from lface_tf.audit.benchmarks import (
    Benchmark,
    benchmark_paths,
    benchmarks_csv,
    headline_figures,
    read_benchmarks,
)
from lface_tf.data.pipeline import Batches, untuned
from lface_tf.data.prepare import DEMO
from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError
from lface_tf.heads.callback import FavoritismCallback
from lface_tf.models.embedder import load_backbone_weights, new_backbone
from lface_tf.models.model import LoadedModel, load_model
from lface_tf.models.record import read_info, versions
from lface_tf.options import check_inputs
from lface_tf.runtime import changed_device_datasets, op_determinism
from lface_tf.serving.export import export_saved_model
from lface_tf.storage import clear_partials, write_text
from lface_tf.training.callbacks import (
    CheckpointAndStop,
    EpochReport,
    HistoryWriter,
    Paused,
    Rebalancer,
    RunCallbacks,
    UserCallbacks,
)
from lface_tf.training.checkpoints import Checkpoints, find_progress
from lface_tf.training.distributed import (
    GPU_REMEDY,
    Replicas,
    unseen_gpu,
    use_threads,
    worker_place,
)
from lface_tf.training.fine_tuning import (
    class_means,
    keep_known_people,
    measure_changes,
    save_start,
)
from lface_tf.training.model import InferenceCopy, Trained, assemble
from lface_tf.training.outcome import Outcome
from lface_tf.training.plan import Plan, make_plan, write_plan
from lface_tf.training.run import Progress, RunFolder
from lface_tf.training.settings import TrainConfig
from lface_tf.training.validation import audit_held_out, is_at_chance

_log = logging.getLogger(__name__)


def run_training(
    config: TrainConfig,
    callbacks: Sequence[object] | None = None,
    network: keras.Model | None = None,
) -> Outcome:
    """`callbacks` and `network` are the Keras objects that a program gave to `lf.train`."""
    user_callbacks = UserCallbacks.of(callbacks)
    config = user_callbacks.applied_to(config)
    run = RunFolder(Path(config.run_dir))
    with _session(config, run) as replicas:
        # Data
        benchmarks = read_benchmarks(config.benchmarks) if replicas.is_chief else []
        plan = make_plan(config, run, user_callbacks.rule, network)
        config, spec, people = plan.config, plan.record.spec, len(plan.training.names)
        if config.shard_classes and people < 2 * replicas.count:
            raise LfaceError("`shard_classes` needs at least two people for each replica.")
        progress = find_progress(plan, replicas)
        benchmarks = [benchmark.decoded(spec.image_size) for benchmark in benchmarks]
        if progress.step >= plan.steps:
            _log.info("%s has already finished its %d epochs.", run.path, config.epochs)
            return _finish(plan, progress, benchmarks, replicas)
        if replicas.is_chief:
            write_plan(plan)
        replicas.wait_for_all()  # The other workers build their networks from the chief's files.
        _announce(plan, progress, replicas)

        # Model and optimiser
        model = assemble(
            config,
            lambda: new_backbone(spec, run.path, config.dropout),
            people,
            plan.steps_per_epoch,
            replicas,
        )
        inference = InferenceCopy(model, spec, run)
        rebalancer = Rebalancer(config, model, people)

        # Resume
        checkpoints = Checkpoints(run, model, replicas, rebalancer.variables)
        if progress.step:
            checkpoints.restore(run.checkpoint_at(progress.step))
        else:
            _set_first_weights(plan, model, inference, replicas)
            rebalancer.update(epochs_done=0)

        # Fit. At the end of each epoch, the callbacks run in this order.
        favoritism = user_callbacks.favoritism or FavoritismCallback()
        favoritism.follow(model.head, *config.gamma_and_h())
        report = EpochReport(plan, progress, favoritism, inference, benchmarks)
        stopper = CheckpointAndStop(plan, progress, checkpoints, replicas)
        in_order = (
            [favoritism, rebalancer, report] if replicas.is_chief else [favoritism, rebalancer]
        )
        in_order += [*user_callbacks.others, stopper]
        try:
            _fit(model, plan, progress, in_order, rebalancer, stopper, replicas)
        except Paused as paused:
            return Outcome(run.path, progress.step, False, progress.history, paused.signal_number)
        if user_callbacks.others:  # EarlyStopping may have restored the best weights.
            if replicas.is_chief:
                report.renew_threshold()
            checkpoints.save(progress)

        # Export
        return _finish(plan, progress, benchmarks, replicas)


def _set_first_weights(
    plan: Plan, model: Trained, inference: InferenceCopy, replicas: Replicas
) -> None:
    """Takes over what `init_from` has learnt, and measures how good it is."""
    config, earlier = plan.config, plan.initial and plan.initial.checkpoint
    if earlier:
        # The copy has no dropout, so it loads a checkpoint whether or not that run had any.
        load_backbone_weights(inference.backbone, earlier)
        model.embedder.set_weights(inference.backbone.get_weights())
    if config.class_weights == "means":
        means = class_means(plan.training, inference.embed, replicas)
        model.head.set_class_values("class_weights", means)
    if earlier:
        keep_known_people(earlier, model.head, plan.training.names, config)
    if config.init_from and plan.validation and replicas.is_chief:
        save_start(plan.run, plan.validation, *inference.describe(plan.validation))


def _fit(
    model: Trained,
    plan: Plan,
    progress: Progress,
    in_order: list[keras.callbacks.Callback],
    rebalancer: Rebalancer,
    stopper: CheckpointAndStop,
    replicas: Replicas,
) -> None:
    """Calls `fit` once an epoch, since an epoch's order can depend on the epoch before."""
    config, training, steps = plan.config, plan.training, plan.steps_per_epoch
    size = plan.record.spec.image_size
    batches = Batches(
        training.data, training.rows, size, config.batch_size, config.seed, config.augment
    )
    callbacks = RunCallbacks(in_order, model, epochs=config.epochs, steps=steps)

    def rest_of_epoch(context: tf.distribute.InputContext) -> tf.data.Dataset:
        return batches.epoch(*divmod(progress.step, steps), context, rebalancer.weights())

    # When an iterator is dropped, tf.data's tuner thread can miss the signal to stop and sleep out
    # its period, which grows to a minute. About half of all epochs would end on that wait.
    with stopper.watching(), batches.reporting_damage(), changed_device_datasets(untuned):
        while progress.step < plan.steps and not stopper.stopped_early:
            epoch, callbacks.first_step = divmod(progress.step, steps)
            model.fit(
                replicas.strategy.distribute_datasets_from_function(rest_of_epoch),
                initial_epoch=epoch,
                epochs=epoch + 1,
                steps_per_epoch=steps - callbacks.first_step,
                shuffle=False,
                verbose=0,
                callbacks=callbacks,
            )
        callbacks.end_run()


def _finish(
    plan: Plan, progress: Progress, benchmarks: list[Benchmark], replicas: Replicas
) -> Outcome:
    """Measures the saved model, and exports it unless fine-tuning has made it worse."""
    run, size = plan.run, plan.record.spec.image_size
    outcome = Outcome(run.path, progress.step, True, progress.history)
    if not replicas.is_chief:
        return outcome
    model = load_model(run.path)
    evaluation, known, changes = None, None, {}
    if plan.validation:
        embeddings, features = plan.validation.described(model.embed_with_features, size)
        evaluation = audit_held_out(run, model.info, plan.validation, embeddings, features)
        evaluation.save(run.validation)
        changes = measure_changes(run, model.info, plan.validation, embeddings, evaluation)
    if (
        plan.held_out_photos
        and len(plan.held_out_photos.rows) > len(plan.held_out_photos.names) > 1
    ):
        photos = plan.held_out_photos.capped()
        known = audit_held_out(
            run, model.info, photos, *photos.described(model.embed_with_features, size)
        )
        known.save(run.known)
    outcome = dataclasses.replace(
        outcome,
        evaluation=evaluation,
        known=known,
        change=changes.pop("eer", None),
        fairness=changes,
        threshold=model.info.threshold,
        at_chance=is_at_chance(
            evaluation, progress.history[-1]["accuracy"], len(plan.training.names), plan.config
        ),
    )
    if outcome.at_chance:
        _log.warning("This model is no better than chance.")
    if plan.config.init_from and not plan.validation:
        _log.warning("Nobody was held out, so nothing shows whether this run harmed the model.")
    if outcome.worse:
        _log.warning("This run made the model worse, so it is not exported: %s.", outcome.change)
    else:
        outcome = dataclasses.replace(outcome, export=_export(model, run))

    # These come after the export, since IJB can take hours.
    rows = [
        row for benchmark in benchmarks for row in benchmark.score(model.embedder.embed_raw, size)
    ]
    if rows:
        write_text(run.benchmarks, benchmarks_csv(rows))
        # What the last epoch has measured itself stays as it is.
        figures = headline_figures(rows) | progress.history[-1]
        HistoryWriter(run, plan.training.names, progress).amend_last_epoch(figures)
    return dataclasses.replace(outcome, benchmarks=rows)


def _export(model: LoadedModel, run: RunFolder) -> Path:
    """Returns the export of these weights, and writes it unless it is already there and loads."""
    calibrated = False
    for version in reversed(versions(run.exports)):
        try:
            info = read_info(version)
            calibrated |= bool(info.calibration)
            if info.fingerprint == model.info.fingerprint:
                load_model(version)
                return version
        except (LfaceError, OSError):
            _log.warning("%s is damaged, so it is not used. It can be deleted.", version)
    if calibrated:
        raise LfaceError(
            f"The run is finished and saved, but it is not exported: {run.exports} holds a "
            "calibrated model, and a server would switch to the uncalibrated new one. Run "
            "`lface calibrate` on the run, and then `lface export` with `replace`."
        )
    return export_saved_model(model, run.exports)


@contextlib.contextmanager
def _session(config: TrainConfig, run: RunFolder) -> Iterator[Replicas]:
    """Locks the run folder, starts the devices, and puts TensorFlow's errors into plain words."""
    rank, workers = worker_place(config.strategy)
    _check_paths(config, run, rank, workers)
    use_threads(config.threads)
    with (
        op_determinism() if config.deterministic else contextlib.nullcontext(),
        _locked(run) if rank == 0 else contextlib.nullcontext(),
    ):
        replicas = Replicas(config.strategy, config.cpu_replicas)
        replicas.check_batch(config.batch_size)
        for warning in config.head_warnings():
            _log.warning("%s", warning)
        if unseen := unseen_gpu():
            _log.warning("%s %s", unseen, GPU_REMEDY)
        try:
            yield replicas
        except tf.errors.ResourceExhaustedError:
            raise LfaceError(
                "Out of memory or disk. For memory, lower `batch_size` and raise "
                "`accumulate_steps`, lower `sample_rate`, or use `shard_classes`."
            ) from None
        except (tf.errors.UnavailableError, tf.errors.AbortedError):
            raise LfaceError("Lost another worker. Start them all again to resume.") from None


def _check_paths(config: TrainConfig, run: RunFolder, rank: int, workers: int) -> None:
    inputs: dict[str, Sequence[str | Path]] = {
        "data": [config.data] if config.data != DEMO else [],
        "init_from": [config.init_from],
        "validation_data": [config.validation_data],
        "benchmarks": benchmark_paths(config.benchmarks),
    }
    for name, paths in inputs.items():
        check_inputs(config, filter(None, paths), f"`{name}`")
    data = Path(config.data)
    if config.data != DEMO and not data.exists():
        raise LfaceError(f"`data`: {data} does not exist.")
    if workers > 1 and not is_prepared(data):
        raise LfaceError("Several workers need prepared `data`. Run `lface prepare` first.")
    if run.path.is_file():
        raise LfaceError(f"`run_dir`: {run.path} is a file.")
    if run.exists():
        run.read_record()  # This refuses a run.json that some other program wrote.
    begun = rank > 0 or run.exists() or run.lock.exists()
    if not begun and (taken := [path for path in run.parts() if path.exists()]):
        raise LfaceError(f"{taken[0]} exists, and is not part of a run. Choose another `run_dir`.")


@contextlib.contextmanager
def _locked(run: RunFolder) -> Iterator[None]:
    """The kernel holds the lock, so a killed process does not leave it behind."""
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


def _announce(plan: Plan, progress: Progress, replicas: Replicas) -> None:
    held_out = f"{len(plan.validation.names):,} others" if plan.validation else "nobody"
    _log.info(
        "%s %s with %s on %s images of %s people (%s held out), on %s.",
        f"Resuming at step {progress.step:,}:" if progress.step else "Training",
        plan.config.backbone or plan.config.init_from,
        plan.config.head,
        f"{len(plan.training.rows):,}",
        f"{len(plan.training.names):,}",
        held_out
        + (f" and {len(plan.held_out_photos.rows):,} photos" if plan.held_out_photos else ""),
        replicas,
    )
