"""What is known of the run that trained the model."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lface_tf.evaluation.section import Section
from lface_tf.evaluation.words import counted, naming
from lface_tf.metrics.result import UNSTORED, Audit
from lface_tf.runs.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class Training(Section):
    """`people_in_training` are the test people who have the name of a training person."""

    template = "training.html"

    people_in_training: list[str]
    favoritism_file: Path | None = dataclasses.field(metadata=UNSTORED)

    @classmethod
    def measure(cls, run: RunFolder, people: list[str]) -> "Training":
        trained = set(run.classes.read_text(encoding="utf-8").splitlines())
        logged = run.favoritism.is_file() and run.favoritism.stat().st_size
        return cls(
            [person for person in people if person.rpartition("/")[2] in trained],
            run.favoritism.resolve() if logged else None,
        )

    def favoritism(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The epoch, f_c and d_c, with a row for each class in each epoch."""
        assert self.favoritism_file
        epochs, f_c, d_c = np.loadtxt(
            self.favoritism_file, delimiter=",", skiprows=1, usecols=(0, 4, 5), unpack=True,
            quotechar='"', comments=None, encoding="utf-8",
        )  # fmt: skip
        return epochs, f_c, d_c

    def cautions(self, audit: Audit, show_names: bool) -> Iterator[str]:
        if names := self.people_in_training:
            yield (
                f"{counted(len(names), 'test person has', 'test people have')} the name of a "
                f"training person, and may flatter the model{naming(names, show_names)}"
            )
