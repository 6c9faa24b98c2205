"""From crops to one outcome for each photo: a failure, or an embedding that passed the gate."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lface_tf.faces import quality
from lface_tf.faces.crop import Crop
from lface_tf.faces.cropping import Cropper
from lface_tf.faces.offline import NUMPY
from lface_tf.formats.status import LOW_QUALITY, Failure
from lface_tf.recognition.engine import Described
from lface_tf.recognition.gate import Gate

_log = logging.getLogger(__name__)
_CHUNK = 64


class Outcomes(NamedTuple):
    """The first three have a row for each photo, and the rest for each that did not fail."""

    failures: list[Failure | None]
    boxes: np.ndarray
    several_faces: np.ndarray
    embeddings: np.ndarray
    features: np.ndarray | None

    @property
    def ok(self) -> np.ndarray:
        return np.array([failure is None for failure in self.failures], bool)


@dataclasses.dataclass(frozen=True)
class PhotoEmbedder:
    """The path that every photo takes through one model."""

    cropper: Cropper
    describe: Callable[[np.ndarray], Described]
    embedding_size: int
    gate: Callable[[], Gate] | None  # It is asked for only once there is a face to judge.

    def embed(self, results: Iterable[Crop | Failure]) -> Outcomes:
        """`results` is what `cropper` made of the photos. It is read a chunk at a time."""
        return self.joined([self.embed_part(results)])

    def embed_part(self, results: Iterable[Crop | Failure]) -> Outcomes:
        failures: list[Failure | None] = []
        boxes, several, parts, waiting = [], [], [], iter(results)
        while chunk := list(itertools.islice(waiting, _CHUNK)):
            verdicts: list[Failure | None] = []
            if crops := [result for result in chunk if isinstance(result, Crop)]:
                embeddings, features = self.describe(np.array([crop.pixels for crop in crops]))
                verdicts = self._judge(crops, embeddings)
                passed = np.array([verdict is None for verdict in verdicts])
                parts.append((embeddings[passed], None if features is None else features[passed]))
            judged = iter(verdicts)
            for result in chunk:
                failures.append(next(judged) if isinstance(result, Crop) else result)
                boxes.append(result.box if isinstance(result, Crop) else (0, 0, 0, 0))
                several.append(isinstance(result, Crop) and result.several_faces)
        places = np.array(boxes, np.float32).reshape(-1, 4)
        return Outcomes(failures, places, np.array(several, bool), *self._stacked(parts))

    def joined(self, parts: Sequence[Outcomes]) -> Outcomes:
        outcomes = Outcomes(
            [failure for part in parts for failure in part.failures],
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.several_faces for part in parts]),
            *self._stacked([(part.embeddings, part.features) for part in parts]),
        )
        self._warn_if_only_resized(outcomes.boxes[outcomes.ok])
        return outcomes

    def _judge(self, crops: list[Crop], embeddings: np.ndarray) -> list[Failure | None]:
        """The quality gate: the one place where a face that was found is still turned away."""
        if self.gate is None:
            return [None] * len(crops)
        return [
            Failure(LOW_QUALITY, f"no face good enough: {', '.join(faults)}") if faults else None
            for faults in self.gate().faults(embeddings, [_shortfalls(crop) for crop in crops])
        ]

    def _stacked(self, parts: list[Described]) -> Described:
        nothing = np.zeros((0, self.embedding_size), np.float32)
        embeddings = np.concatenate([nothing, *(rows for rows, _ in parts)])
        features = [rows for _, rows in parts if rows is not None]
        return embeddings, np.concatenate(features) if features and len(embeddings) else None

    def _warn_if_only_resized(self, boxes: np.ndarray) -> None:
        large = boxes[:, 2:].min(axis=1) > max(2 * self.cropper.size, 200)
        if self.cropper.alignment == "none" and 2 * large.sum() > len(large):
            _log.warning(
                "Most images are far larger than the model's %d pixels, and were only resized. "
                "If they are not already cropped like the training images, the scores mean little.",
                self.cropper.size,
            )


def _shortfalls(crop: Crop) -> tuple[str, ...]:
    empty = itertools.compress(quality.EMPTY, quality.emptiness(NUMPY, crop.pixels))
    return (*empty, *crop.shortfalls)
