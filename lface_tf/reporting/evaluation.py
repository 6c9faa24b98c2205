"""An evaluation as a program gets it: typed figures that can be printed, shown and saved."""

import functools
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lface_tf.config.evaluate import Criteria
from lface_tf.evaluation.assess import assess
from lface_tf.evaluation.images import Images
from lface_tf.evaluation.protocol import all_pairs
from lface_tf.evaluation.provenance import portable_path, provenance_of
from lface_tf.evaluation.record import Record
from lface_tf.evaluation.result import Metrics
from lface_tf.evaluation.stored import REPORT, record_of, write_evaluation
from lface_tf.evaluation.subject import Subject
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.paths import person_of
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.reporting.cautions import cautions
from lface_tf.reporting.summary import summary
from lface_tf.reporting.text import paragraphs


class Evaluation(Metrics):
    """What `lf.audit` and `lf.evaluate` return. A notebook shows it as its page.

    >>> faces = np.random.default_rng(0).normal(size=(120, 8))
    >>> result = lf.audit(faces, np.arange(120) // 4, fmr=0.1, bootstrap=20)
    >>> result.eer.low < result.eer < result.eer.high, result.to_dict()["genuine"]
    (True, 180)
    >>> result.save("runs/audit").name
    'report.html'
    """

    @classmethod
    def of(cls, metrics: Metrics) -> "Evaluation":
        return cls(**vars(metrics))

    @functools.cached_property
    def cautions(self) -> list[str]:
        """What a reader must know before trusting the figures. Unlike the page, it names people."""
        return cautions(self, show_names=True)

    @functools.cached_property
    def record(self) -> Record:
        """What `lf.compare` reads of it."""
        return record_of(self)

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface evaluate` writes, and returns the report's path."""
        write_evaluation(Path(folder), self, self._page)
        return Path(folder, REPORT)

    def summary(self) -> str:
        """What `lface evaluate` prints, without the cautions."""
        return summary(self)

    def __repr__(self) -> str:
        return f"{self.summary()}\n\n{paragraphs(self.cautions, 'Warning: ')}".rstrip()

    def _repr_html_(self) -> str:
        return self._page

    @functools.cached_property
    def _page(self) -> str:
        from lface_tf.reporting.report import render_report  # Matplotlib is slow to load.

        return render_report(self)


def evaluate_run(
    run: Path, info: ModelInfo, embeddings: np.ndarray, paths: Sequence[str], fmr: float
) -> Evaluation:
    """All pairs of a run's held-out images, whose paths are `<person>/<anything>`."""
    ordered, criteria = sorted(paths), Criteria(fmr=fmr)
    embedded = Embeddings(list(paths), embeddings).only(ordered)
    protocol = all_pairs(Images(ordered, [*map(person_of, ordered)]), embedded)
    provenance = provenance_of(
        f"lface train --flagfile={shlex.quote(portable_path(run))}/resolved.flags",
        criteria,
        model=info.fingerprint,
        photos=protocol.content,
        photos_from="embeddings",
        labels=protocol.labels_digest,
    )
    return Evaluation.of(assess(protocol, Subject.of_model(run, info), criteria, provenance))
