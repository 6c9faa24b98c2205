"""One image of one person, wherever its bytes are."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lface_tf.formats.images import read_file
from lface_tf.formats.landmarks import read_landmarks
from lface_tf.formats.recordio import Spans, read_spans


class SourceImage(NamedTuple):
    """`name` is a file under `origin`, or a label for `spans` of the record file `origin`.

    An image that is already in memory has its `content`.
    """

    name: str
    person: str
    origin: Path
    spans: Spans = ()
    landmarks: np.ndarray | None = None
    content: bytes | None = None

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        if self.spans:
            with self.origin.open("rb") as file:
                return read_spans(file, self.spans)
        return read_file(self.origin / self.name)


def with_landmarks(faces: list[SourceImage], path: Path) -> list[SourceImage]:
    points = read_landmarks(path, [face.name for face in faces])
    return [face._replace(landmarks=row) for face, row in zip(faces, points, strict=True)]
