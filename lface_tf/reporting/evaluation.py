"""An evaluation as a program gets it: typed figures that can be printed, shown and saved."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lface_tf.config.evaluate import Criteria
from lface_tf.evaluation.assess import Assessment, assess
from lface_tf.evaluation.protocol import Images, all_pairs
from lface_tf.evaluation.result import Result
from lface_tf.evaluation.stored import REPORT, write_evaluation
from lface_tf.evaluation.subject import Subject
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.paths import person_of
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.reporting.cautions import cautions
from lface_tf.reporting.summary import summary
from lface_tf.reporting.text import paragraphs


class Evaluation(Result):
    """What `lf.audit` and `lf.evaluate` return. A notebook shows it as its page.

    >>> faces = np.random.default_rng(0).normal(size=(120, 8))
    >>> result = lf.audit(faces, np.arange(120) // 4, fmr=0.1, bootstrap=20)
    >>> low, high = result.interval("eer")
    >>> low < result.eer < high, result.to_dict()["genuine"]
    (True, 180)
    >>> result.save("runs/audit").name
    'report.html'

    Attributes:
        cautions: what a reader must know before trusting the figures.
    """

    def __init__(self, assessment: Assessment) -> None:
        super().__init__(assessment.record.figures)
        self._assessment, self.record = assessment, assessment.record
        self.cautions = cautions(self._figures)

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface evaluate` writes, and returns the report's path."""
        made = self._assessment
        write_evaluation(Path(folder), made.record, made.audit, made.people, self._page)
        return Path(folder, REPORT)

    def summary(self) -> str:
        """What `lface evaluate` prints, without the cautions."""
        return summary(self._figures)

    def __repr__(self) -> str:
        return f"{self.summary()}\n\n{paragraphs(self.cautions, 'Warning: ')}".rstrip()

    def _repr_html_(self) -> str:
        return self._page

    @functools.cached_property
    def _page(self) -> str:
        from lface_tf.reporting.report import render_report  # Matplotlib is slow to load.

        return render_report(self._assessment)


def evaluate_run(
    run: Path, info: ModelInfo, embeddings: np.ndarray, paths: Sequence[str], fmr: float
) -> Evaluation:
    """All pairs of a run's held-out images, whose paths are `<person>/<anything>`."""
    ordered = sorted(paths)
    embedded = Embeddings(list(paths), embeddings).only(ordered)
    protocol = all_pairs(Images(ordered, [*map(person_of, ordered)]), embedded)
    return Evaluation(assess(protocol, Subject.of_model(run, info), Criteria(fmr=fmr)))
