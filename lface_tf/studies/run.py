"""One seed of one method: trained, audited, and audited again with a calibration."""

import dataclasses
import logging
import signal
from pathlib import Path
from typing import Any

from lface_tf.audit.evaluate import evaluate
from lface_tf.commands.calibrate import calibrate
from lface_tf.commands.embed import embed
from lface_tf.commands.train import train
from lface_tf.config.study import StudyConfig
from lface_tf.runs.folder import RunFolder, is_intact, read_progress
from lface_tf.studies.folder import Steps, run_folder
from lface_tf.studies.methods import Method

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    config: StudyConfig
    steps: Steps
    method: Method
    seed: int

    def __str__(self) -> str:
        return f"{self.method.name}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return run_folder(Path(self.config.output), self.method.folder, self.seed)

    def audit(self, *, calibrated: bool) -> Path:
        return self.folder / (self.steps.calibrated_audit if calibrated else self.steps.audit)

    def is_finished(self) -> bool:
        return not self._missing_audits()

    def finish(self) -> list[str]:
        """Takes the steps that are missing, and returns the cautions of its new audits."""
        if not self.is_trained():
            outcome = train(**self.method.settings, seed=self.seed, run_dir=self.folder)
            if outcome.signal:
                _log.info("Saved at step %d. The same command continues the study.", outcome.step)
                signal.raise_signal(outcome.signal)
                # Where the signal is ignored, a half-trained run must still not be audited.
                raise KeyboardInterrupt
        cautions = []
        for calibrated in self._missing_audits():
            evaluation = evaluate(
                **self._faces(),
                **self.config.protocol(),
                calibration=self._calibration() if calibrated else "",
                name=self.method.name,
                output=self.audit(calibrated=calibrated),
            )
            cautions += evaluation.cautions
        return cautions

    def _missing_audits(self) -> list[bool]:
        """Whether each is the calibrated one."""
        wanted = (False, True) if self.config.cohort else (False,)
        return [c for c in wanted if not (self.audit(calibrated=c) / "metrics.json").exists()]

    def is_trained(self) -> bool:
        run = RunFolder(self.folder)
        saved = run.saved_checkpoints()
        if not saved or not is_intact(saved[-1]):
            return False
        return len(read_progress(saved[-1]).history) == run.read_record().recipe["epochs"]

    def _faces(self) -> dict[str, Any]:
        """Only `evaluate` knows which photos a list of pairs needs, so there it embeds them."""
        if self.config.pairs:
            return {"model": self.folder, **self.config.photos()}
        return {"embeddings": self._embedded(self.steps.embeddings, self.config.photos())}

    def _calibration(self) -> Path:
        config, file = self.config, self.folder / self.steps.calibration
        if file.exists():
            return file
        if Path(config.cohort).is_dir():  # The test's landmarks are not for these photos.
            photos = {"images": config.cohort, "align": config.align, "detector": config.detector}
        else:
            photos = config.photos() | {"subset": config.cohort}
        calibrate(
            embeddings=self._embedded(self.steps.cohort, photos),
            method=config.calibration_method,
            fmr=config.fmr,
            threshold_for="everyone",  # Every row of the table is at one FMR over all pairs.
            person_depth=0 if Path(config.cohort).is_dir() else config.person_depth,
            output=file,
        )
        return file

    def _embedded(self, name: str, photos: dict[str, Any]) -> Path:
        file = self.folder / name
        if not file.exists():
            embed(model=self.folder, **photos, output=file)
        return file
