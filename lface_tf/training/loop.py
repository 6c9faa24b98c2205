"""The epochs of a run."""

import functools
import logging
import time

import keras
import numpy as np

from lface_tf.callbacks import FavoritismCallback
from lface_tf.data.pipeline import Batches
from lface_tf.data.records import untuned
from lface_tf.internals import changed_device_datasets
from lface_tf.layers.fair_class_margin import FairClassMargin
from lface_tf.recognition.embedder import Embedder, embed_pixels, new_backbone
from lface_tf.runs.folder import Progress, RunFolder
from lface_tf.training.checkpoints import Checkpoints, diverged
from lface_tf.training.face_model import FaceModel
from lface_tf.training.journal import Journal
from lface_tf.training.plan import Plan
from lface_tf.training.strategy import Replicas
from lface_tf.training.supervisor import Supervisor
from lface_tf.training.validation import Validation

_log = logging.getLogger(__name__)


class Loop:
    """One `fit` call an epoch, since each epoch has its own order and may begin part-way."""

    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        replicas: Replicas,
        model: FaceModel,
        validation: Validation | None,
    ) -> None:
        self._plan, self._run, self._replicas = plan, run, replicas
        self._model, self._validation = model, validation
        config, part = plan.config, plan.training
        self._batches = Batches(
            part.data,
            part.rows,
            plan.record.spec.image_size,
            config.batch_size,
            config.seed,
            config.augment,
        )
        self._favoritism = None
        if isinstance(model.head, FairClassMargin):
            gamma = config.gamma if config.head == "labellessface" else 0.0
            self._favoritism = FavoritismCallback(gamma, config.h)

    def finish(self, checkpoints: Checkpoints, progress: Progress) -> None:
        """Trains from `progress` to the last epoch."""
        plan, chief = self._plan, self._replicas.is_chief
        journal = Journal(self._run, plan.training.names, progress) if chief else None
        supervisor = Supervisor(plan, self._run, self._replicas, checkpoints, progress)
        with supervisor.catching_signals():
            for epoch in range(progress.step // plan.steps_per_epoch, plan.config.epochs):
                with supervisor.epoch(epoch):
                    figures = self._fit(epoch, progress.step % plan.steps_per_epoch, supervisor)
                favoritism = self._favoritism.latest[0] if self._favoritism else None
                if favoritism is not None:
                    figures["d_c_saturated"] = favoritism.saturated
                if journal:
                    figures |= self._validate(progress.step)
                    progress.history.append({"epoch": epoch + 1, "step": progress.step, **figures})
                    journal.record(favoritism)
                    _log.info(_epoch_line(epoch + 1, plan.config.epochs, figures))
                supervisor.save_or_pause(due=True)

    def _fit(self, epoch: int, first_step: int, supervisor: Supervisor) -> dict[str, float]:
        steps, start = self._plan.steps_per_epoch - first_step, time.monotonic()
        dataset = self._replicas.strategy.distribute_datasets_from_function(
            lambda context: self._batches.epoch(epoch, first_step, context).map(_as_inputs)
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
                callbacks=[supervisor, *filter(None, [self._favoritism])],
            ).history
        return {
            "loss": logs["loss"][0],
            "accuracy": logs["accuracy"][0],
            "learning_rate": float(self._model.optimizer.learning_rate),
            "images_per_second": steps * self._batches.batch_size / (time.monotonic() - start),
        }

    @functools.cached_property
    def _twin(self) -> tuple[keras.Model, Embedder]:
        """A float32 copy outside the strategy: the network that an export will hold."""
        backbone = new_backbone(self._plan.record.spec)
        return backbone, Embedder(backbone, self._plan.record.spec)

    def _validate(self, step: int) -> dict[str, float]:
        if self._validation is None:
            return {}
        backbone, embedder = self._twin
        backbone.set_weights(self._model.backbone.get_weights())
        embeddings = embed_pixels(embedder, self._validation.pixels)
        if not np.isfinite(embeddings).all():
            raise diverged("the embeddings are not finite", step, self._run)
        return self._validation.figures(embeddings)


def _as_inputs(pixels: object, labels: object) -> tuple[tuple[object, object]]:
    return ((pixels, labels),)


def _epoch_line(epoch: int, epochs: int, figures: dict[str, float]) -> str:
    held_out = f"  held-out EER {figures['val_eer']:.4f}" if "val_eer" in figures else ""
    return (
        f"Epoch {epoch:>{len(str(epochs))}}/{epochs}  loss {figures['loss']:7.3f}  "
        f"accuracy {figures['accuracy']:.3f}{held_out}  "
        f"{figures['images_per_second']:,.0f} images/s"
    )
