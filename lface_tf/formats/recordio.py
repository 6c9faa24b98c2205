"""MXNet RecordIO, without MXNet."""

import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lface_tf.errors import LfaceError
from lface_tf.formats.text import content_lines, line_error, to_count

_MAGIC = b"\x0a\x23\xd7\xce"
_HEADER = struct.Struct("<IfQQ")
_LENGTH_BITS = 29
_WHOLE, _LAST = 0, 3

# Byte ranges of a file, as (start, length), that make one image when joined.
Spans = tuple[tuple[int, int], ...]


class RecordImages:
    """Where the images of record files lie, and their labels, in 20 bytes an image."""

    def __init__(self) -> None:
        self.labels, self._starts, self._lengths = array("q"), array("q"), array("I")
        self._in_parts: dict[int, Spans] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, label: int, spans: Spans) -> None:
        if len(spans) > 1:
            self._in_parts[len(self)] = spans
        self.labels.append(label)
        self._starts.append(spans[0][0])
        self._lengths.append(spans[0][1])

    def spans(self, row: int) -> Spans:
        return self._in_parts.get(row) or ((self._starts[row], self._lengths[row]),)


def read_spans(file: BinaryIO, spans: Spans, limit: int | None = None) -> bytes:
    parts = []
    for start, length in spans:
        file.seek(start)
        parts.append(file.read(min(length, limit or length)))
    return b"".join(parts)


def scan_recordio(path: Path) -> RecordImages:
    """Every record that holds an image, with its first label.

    InsightFace's header and identity records have no image. The header's count is a float32,
    often off by one, so it serves only to notice a file cut between two records.
    """
    size, images, promised = path.stat().st_size, RecordImages(), 0.0
    with path.open("rb") as file:
        for spans in _records(path, file, size):
            head = read_spans(file, spans, _HEADER.size + 4)
            if len(head) < _HEADER.size:
                raise _damaged(path, spans[0][0])
            flag, label, key, _ = _HEADER.unpack_from(head)
            before_image = _HEADER.size + 4 * flag
            if before_image > sum(length for _, length in spans):
                raise _damaged(path, spans[0][0])
            if flag:
                (label,) = struct.unpack_from("<f", head, _HEADER.size)
            if image := _after(spans, before_image):
                if not label.is_integer() or abs(label) > 2**62:
                    raise LfaceError(f"{path}: record {key} has the label {label}, not a person.")
                images.add(int(label), image)
            elif flag and key == 0 and not images:
                promised = promised or label - 1
    if promised * (1 - 2**-22) - 1 > len(images):
        raise LfaceError(f"{path} is truncated: it has {len(images):,} of {promised:,.0f} images.")
    _check_index(path, size)
    return images


def _records(path: Path, file: BinaryIO, size: int) -> Iterator[Spans]:
    position, spans = 0, list[tuple[int, int]]()
    while position < size or spans:
        file.seek(position)
        frame = file.read(8)
        part, length = divmod(int.from_bytes(frame[4:], "little"), 1 << _LENGTH_BITS)
        if len(frame) < 8 or frame[:4] != _MAGIC or position + 8 + length > size:
            raise _damaged(path, position)
        if spans:  # The writer splits a record where its data holds the magic, and drops that.
            spans.append((position, 4))
        spans.append((position + 8, length))
        position += 8 + length + -length % 4
        if part in (_WHOLE, _LAST):
            yield tuple(spans)
            spans = []


def _after(spans: Spans, skipped: int) -> Spans:
    kept = []
    for start, length in spans:
        if skipped < length:
            kept.append((start + skipped, length - skipped))
        skipped = max(0, skipped - length)
    return tuple(kept)


def _check_index(path: Path, size: int) -> None:
    index = path.with_suffix(".idx")
    for number, line in content_lines(index) if index.is_file() else ():
        offset = to_count(line.split()[-1])
        if offset is None:
            raise line_error(index, number, "expected a key and an offset.")
        if offset >= size:
            raise LfaceError(f"{path} is truncated: {index.name} lists records past its end.")


def _damaged(path: Path, position: int) -> LfaceError:
    return LfaceError(f"{path} is truncated or is not RecordIO: bad record at byte {position:,}.")
