"""MXNet RecordIO, without MXNet."""

import io
import pickle
import pickletools
import struct
import tarfile
from array import array
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from PIL import Image

from lface_tf.errors import LfaceError
from lface_tf.formats.images import encode_png
from lface_tf.formats.text import content_lines, line_error, to_count

# MERGED: MXNet RecordIO, without MXNet.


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


# MERGED: InsightFace's `.bin` test sets: a pickle of (images, same), read without running any of it.


MAX_PAIRS = 1_000_000
# A pickle can name one image many times. Together they may have this many times its size.
MAX_REPETITION = 100
_PLAIN_TYPES = ("u1", "b1", "i1", "i2", "i4", "i8", "f4", "f8")
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}


class _Type:
    """Stands in for `numpy.dtype`. The pickle never reaches NumPy's own constructors."""

    def __init__(self, code: Any, *_: Any) -> None:
        if code not in _PLAIN_TYPES:
            raise pickle.UnpicklingError("an array that is not of plain numbers")
        self.code, self.order = code, "<"

    def __setstate__(self, state: Any) -> None:
        self.order = ">" if state[1] == ">" else "<"


class _Array:
    """Stands in for `numpy.ndarray`, and copies nothing until it is asked for its value."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, fortran, data = state
        self.parts = (data, kind, shape, "F" if fortran else "C")

    def value(self) -> np.ndarray:
        data, kind, shape, order = self.parts
        return np.frombuffer(_raw(data), kind.order + kind.code).reshape(shape, order=order)


def _raw(data: Any) -> bytes:
    """Python 2 strings, and Python 3 bytes under protocols 0 to 2, arrive as Latin-1 text."""
    if not isinstance(data, str | bytes | bytearray):
        raise TypeError(f"a {type(data).__name__} in place of an image")
    return data.encode("latin-1") if isinstance(data, str) else bytes(data)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed: dict[tuple[str, str], Any] = {
            ("numpy", "dtype"): _Type,
            ("numpy", "ndarray"): _Array,
            ("numpy.core.multiarray", "_reconstruct"): _Array,
            ("numpy.core.multiarray", "scalar"): lambda kind, data: _Array(data, kind, (), "C"),
            ("numpy.core.numeric", "_frombuffer"): _Array,
            ("_codecs", "encode"): lambda text, _: text,
            ("__builtin__", "bytes"): lambda: b"",
        }
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"a reference to {module}.{name}")
        return allowed[key]


def read_bin(path: Path) -> tuple[list[bytes], np.ndarray]:
    """Encoded images, two for each pair, and whether each pair is of one person."""
    data = path.read_bytes()
    try:
        _check_opcodes(data)
        images, flags = map(_plain, _Unpickler(io.BytesIO(data), encoding="latin-1").load())
        if not 0 < len(images) == 2 * len(flags) <= 2 * MAX_PAIRS:
            raise LfaceError(
                f"{path} has {len(images):,} images for {len(flags):,} pairs. "
                f"Expected two for each of 1 to {MAX_PAIRS:,} pairs."
            )
        if sum(map(_size, [*images, *flags])) > MAX_REPETITION * len(data):
            raise LfaceError(f"{path} repeats its images more than {MAX_REPETITION} times over.")
        images = list(images)
        distinct = {id(image): image for image in images}
        encoded = {key: _image(_plain(image)) for key, image in distinct.items()}
        same = np.array([_flag(_plain(flag)) for flag in flags], bool)
    except LfaceError:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise LfaceError(f"{path} is not a .bin of images and flags alone: {error}.") from None
    return [encoded[id(image)] for image in images], same


def _check_opcodes(data: bytes) -> None:
    """`pickletools.genops` would do, but it refuses Python 2's strings under protocol 0."""
    file = io.BytesIO(data)
    while (opcode := _OPCODES.get(file.read(1))) and opcode.name != "STOP":
        if "DICT" in opcode.name or "SET" in opcode.name:  # Hashing a nest of tuples has no end.
            raise pickle.UnpicklingError("a dictionary or a set")
        if opcode.name == "STRING":
            file.readline()
        elif opcode.arg:
            argument = opcode.arg.reader(file)
            # The unpickler would allocate a table of that size.
            if opcode.name.endswith("PUT") and argument > len(data):
                raise pickle.UnpicklingError("an impossible index")


def _plain(value: Any) -> Any:
    return value.value() if isinstance(value, _Array) else value


def _size(value: Any) -> int:
    value = value.parts[0] if isinstance(value, _Array) else value
    return len(value) if isinstance(value, str | bytes | bytearray) else 0


def _image(value: Any) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        is_pixels = value.ndim == 3 and value.shape[2] == 3
        return encode_png(Image.fromarray(value)) if is_pixels else value.tobytes()
    return _raw(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, int | np.generic | np.ndarray) or value not in (0, 1):
        raise TypeError("a flag that is neither true nor false")
    return bool(value)


# MERGED: Writes TFRecords of protocol buffers. Importing TensorFlow for it would take a gigabyte.


IMAGE, LABEL = "image/encoded", "image/source_id"
# A record's data lies between a length with its checksum and the data's own checksum.
BEFORE, AFTER = 12, 4


def framed(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def field(number: int, content: bytes) -> bytes:
    """A length-delimited protocol buffer field."""
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def map_entry(number: int, key: str, value: bytes) -> bytes:
    return field(number, field(1, key.encode()) + field(2, value))


def face_example(image: bytes, label: int) -> bytes:
    """A `tf.train.Example`, in arcface-tf2's layout."""
    bytes_list, int64_list = field(1, field(1, image)), field(3, field(1, _varint(label)))
    return field(1, map_entry(1, IMAGE, bytes_list) + map_entry(1, LABEL, int64_list))


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def read_orl() -> dict[str, bytes]:
    """Reads the bundled ORL faces, by their paths. Credit: AT&T Laboratories Cambridge."""
    packed = resources.files("lface_tf") / "data" / "orl" / "orl.tar.gz"
    with packed.open("rb") as file, tarfile.open(fileobj=file) as archive:
        files = ((member.name, archive.extractfile(member)) for member in archive)
        return {name: content.read() for name, content in files if content}
