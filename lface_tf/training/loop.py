"""The epochs of a run."""

import contextlib
import functools
import logging
import time

import keras
import numpy as np

from lface_tf.data.pipeline import Batches
from lface_tf.data.records import untuned
from lface_tf.heads.base import MarginHead
from lface_tf.heads.callback import FavoritismCallback
from lface_tf.heads.epoch import ClassTable, Favoritism, class_table
from lface_tf.internals import changed_device_datasets
from lface_tf.recognition.embedder import Embedder, embed_pixels, new_backbone
from lface_tf.runs.folder import Progress, RunFolder
from lface_tf.runs.outcome import Diverged
from lface_tf.training.assembly import Trained
from lface_tf.training.change import save_start
from lface_tf.training.checkpoints import Checkpoints, diverged
from lface_tf.training.fine_tuning import class_means
from lface_tf.training.journal import Journal
from lface_tf.training.known_people import keep_known_people
from lface_tf.training.parts import Part
from lface_tf.training.plan import Plan
from lface_tf.training.rebalancing import Rebalancer
from lface_tf.training.strategy import Replicas
from lface_tf.training.supervisor import Supervisor
from lface_tf.training.user_callbacks import Relay, UserCallbacks
from lface_tf.training.validation import Validation

_log = logging.getLogger(__name__)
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
