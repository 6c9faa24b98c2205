"""Reads and writes the files that pack many images: RecordIO, WebDataset, `.bin` and TFRecord.

None of it needs the framework that the format comes from. Each format has a section below.
"""

from __future__ import annotations

import gzip
import io
import pickle
import pickletools
import re
import struct
import tarfile
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

import google_crc32c
import numpy as np
from PIL import Image

from lface_tf.errors import LfaceError
from lface_tf.formats.folders import is_image_name
from lface_tf.formats.images import MAX_BYTES, Spans, encode_png, read_spans
from lface_tf.formats.lines import content_lines, line_error, to_count


class RecordImages:
    """Lists the labels of images in record files, and where they lie, in 20 bytes an image."""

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


# MXNet's RecordIO, in which InsightFace publishes its training sets.

_RECORDIO_MAGIC = b"\x0a\x23\xd7\xce"
_RECORDIO_HEADER = struct.Struct("<IfQQ")
_LENGTH_BITS = 29
# A frame holds a whole record or a part of one. These two kinds of frame end a record.
_WHOLE, _LAST = 0, 3


def scan_recordio(path: Path) -> RecordImages:
    """Lists the images of an MXNet `.rec` file. A record's first label is its person.

    InsightFace's header and identity records have no image. The count in the header is a float32,
    and is often off by one, so it serves only to notice a file that was cut between two records.
    """
    size, images, promised = path.stat().st_size, RecordImages(), 0.0
    with path.open("rb") as file:
        for spans in _recordio_records(path, file, size):
            head = read_spans(file, spans, _RECORDIO_HEADER.size + 4)
            if len(head) < _RECORDIO_HEADER.size:
                raise _damaged_record(path, spans[0][0])
            flag, label, key, _ = _RECORDIO_HEADER.unpack_from(head)
            before_image = _RECORDIO_HEADER.size + 4 * flag
            if before_image > sum(length for _, length in spans):
                raise _damaged_record(path, spans[0][0])
            if flag:
                (label,) = struct.unpack_from("<f", head, _RECORDIO_HEADER.size)
            if image := _without_start(spans, before_image):
                if not label.is_integer() or abs(label) > 2**62:
                    raise LfaceError(f"{path}: record {key} has the label {label}, not a person.")
                images.add(int(label), image)
            elif flag and key == 0 and not images:
                promised = promised or label - 1
    if promised * (1 - 2**-22) - 1 > len(images):
        raise LfaceError(f"{path} is truncated: it has {len(images):,} of {promised:,.0f} images.")
    _check_index(path, size)
    return images


def _recordio_records(path: Path, file: BinaryIO, size: int) -> Iterator[Spans]:
    """Yields the byte ranges of each record's data."""
    position, spans = 0, list[tuple[int, int]]()
    while position < size or spans:
        file.seek(position)
        frame = file.read(8)
        part, length = divmod(int.from_bytes(frame[4:], "little"), 1 << _LENGTH_BITS)
        if len(frame) < 8 or frame[:4] != _RECORDIO_MAGIC or position + 8 + length > size:
            raise _damaged_record(path, position)
        if spans:  # The writer splits a record where its data holds the magic, and drops that.
            spans.append((position, 4))
        spans.append((position + 8, length))
        position += 8 + length + -length % 4
        if part in (_WHOLE, _LAST):
            yield tuple(spans)
            spans = []


def _without_start(spans: Spans, skipped: int) -> Spans:
    kept = []
    for start, length in spans:
        if skipped < length:
            kept.append((start + skipped, length - skipped))
        skipped = max(0, skipped - length)
    return tuple(kept)


def _check_index(path: Path, size: int) -> None:
    """Refuses a `.rec` file that is shorter than its `.idx` file says."""
    index = path.with_suffix(".idx")
    for number, line in content_lines(index) if index.is_file() else ():
        offset = to_count(line.split()[-1])
        if offset is None:
            raise line_error(index, number, "expected a key and an offset.")
        if offset >= size:
            raise LfaceError(f"{path} is truncated: {index.name} lists records past its end.")


def _damaged_record(path: Path, position: int) -> LfaceError:
    return LfaceError(f"{path} is truncated or is not RecordIO: bad record at byte {position:,}.")


# WebDataset's shards, in which Glint360K and WebFace are published.

WEBDATASET_ENDINGS = (".tar", ".tar.gz", ".tgz")
_MAX_LABEL_BYTES = 64
# Images hardly compress, so a shard may unpack to this many times its size, plus `MAX_BYTES`.
MAX_EXPANSION = 100


def scan_webdataset(shard: Path, unpacked: BinaryIO | None = None) -> Iterator[tuple[int, Spans]]:
    """Yields the label and the place of each image in a tar file of `<key>.jpg` and `<key>.cls`.

    A compressed shard cannot be read at random. It needs `unpacked`, a file to which its images are
    copied, and the places are then in that file. No member is ever written under its own name.
    """
    images: dict[str, tuple[str, Spans]] = {}
    labels: dict[str, int] = {}
    for member, content in _tar_members(shard):
        key, _, ending = member.name.rpartition(".")
        is_label = ending.lower() == "cls"
        if key in (labels if is_label else images):
            raise _bad_member(shard, member.name, "repeats the key of an earlier member")
        if is_label:
            labels[key] = _read_label(shard, member, content)
        elif unpacked:
            images[key] = member.name, ((unpacked.tell(), unpacked.write(content)),)
        else:
            images[key] = member.name, ((member.offset_data, member.size),)
        if key in images and key in labels:
            yield labels.pop(key), images.pop(key)[1]
    for name, _ in images.values():
        problem = "has no .cls file for its label. If this is a packed folder of photos, unpack it"
        raise _bad_member(shard, name, problem)
    for key in labels:
        raise _bad_member(shard, f"{key}.cls", "has no image")


def is_compressed(shard: Path) -> bool:
    """Goes by the content, since browsers unpack a download without renaming it."""
    with shard.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _tar_members(shard: Path) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yields each image and label of a shard, with its content."""
    try:
        with gzip.open(shard) if is_compressed(shard) else shard.open("rb") as opened:
            file = _BoundedShard(shard, opened)
            with tarfile.open(fileobj=cast(BinaryIO, file), mode="r:") as archive:
                while member := archive.next():
                    cast(Any, archive).members.clear()  # `tarfile` would keep every header.
                    if _is_image_or_label(shard, member):
                        yield member, cast(BinaryIO, archive.extractfile(member)).read()
                file.check_end(archive.offset)
    except LfaceError:
        raise
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise LfaceError(f"{shard} is truncated, or is not a tar file: {error}.") from None


def _is_image_or_label(shard: Path, member: tarfile.TarInfo) -> bool:
    name = PurePosixPath(member.name).name
    is_wanted = is_image_name(name) or name.lower().endswith(".cls")
    if not is_wanted or name.startswith(".") or member.isdir():
        return False
    if not member.isfile() or member.issparse():
        raise _bad_member(shard, member.name, "is a link or a special file, not a plain one")
    if member.size > MAX_BYTES:
        raise _bad_member(shard, member.name, f"is larger than {MAX_BYTES >> 20} MiB")
    return True


def _read_label(shard: Path, member: tarfile.TarInfo, content: bytes) -> int:
    text = content[:_MAX_LABEL_BYTES].decode("utf-8-sig", "replace").strip()
    if member.size > _MAX_LABEL_BYTES or not re.fullmatch(r"[0-9]{1,18}", text):
        raise _bad_member(shard, member.name, f"holds {text!r}, not the number of a person")
    return int(text)


def _bad_member(shard: Path, name: str, problem: str) -> LfaceError:
    return LfaceError(f"{shard}: {name[:200]!r} {problem}.")


class _BoundedShard:
    """A shard's bytes for `tarfile`, which would trust any size that a header gives."""

    def __init__(self, shard: Path, file: Any) -> None:
        self._shard, self._file, self.tell = shard, file, file.tell
        self._end = MAX_EXPANSION * shard.stat().st_size + MAX_BYTES

    def seek(self, position: int) -> None:
        self._check(position)
        self._file.seek(position)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_BYTES:
            raise LfaceError(f"{self._shard} has a header of more than {MAX_BYTES >> 20} MiB.")
        self._check(self.tell() + size)
        return bytes(self._file.read(size))

    def seekable(self) -> bool:
        return True

    def check_end(self, position: int) -> None:
        """Requires the zeros that end a tar file, since `tarfile` stops silently at any damage."""
        self.seek(position)
        if self.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {position:,}")
        while rest := self.read(1 << 20):  # gzip checks its checksum only at the very end.
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more data follows its end")

    def _check(self, position: int) -> None:
        if position > self._end:
            raise LfaceError(
                f"{self._shard} claims to hold more than {MAX_EXPANSION} times its own size."
            )


# InsightFace's `.bin` test sets.

MAX_PAIRS = 1_000_000
# A pickle can name one image many times. All uses together may be this many times its size.
MAX_REPETITION = 100
_PLAIN_TYPES = ("u1", "b1", "i1", "i2", "i4", "i8", "f4", "f8")
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}


def read_bin(path: Path) -> tuple[list[bytes], np.ndarray]:
    """Returns the encoded images, two for each pair, and whether each pair shows one person.

    The file is a pickle of (images, same). Nothing in it is ever run.
    """
    data = path.read_bytes()
    try:
        _check_opcodes(data)
        images, flags = map(_unwrapped, _Unpickler(io.BytesIO(data), encoding="latin-1").load())
        if not 0 < len(images) == 2 * len(flags) <= 2 * MAX_PAIRS:
            raise LfaceError(
                f"{path} has {len(images):,} images for {len(flags):,} pairs. "
                f"Expected two for each of 1 to {MAX_PAIRS:,} pairs."
            )
        if sum(map(_stored_size, [*images, *flags])) > MAX_REPETITION * len(data):
            raise LfaceError(f"{path} repeats its images more than {MAX_REPETITION} times over.")
        images = list(images)
        distinct = {id(image): image for image in images}
        encoded = {key: _encoded_image(_unwrapped(image)) for key, image in distinct.items()}
        same = np.array([_as_flag(_unwrapped(flag)) for flag in flags], bool)
    except LfaceError:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise LfaceError(f"{path} is not a .bin of images and flags alone: {error}.") from None
    return [encoded[id(image)] for image in images], same


def _check_opcodes(data: bytes) -> None:
    """Refuses a pickle that would take endless time or memory to load.

    `pickletools.genops` cannot do this walk, since it refuses Python 2's strings under protocol 0.
    """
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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed: dict[tuple[str, str], Any] = {
            ("numpy", "dtype"): _PickledType,
            ("numpy", "ndarray"): _PickledArray,
            ("numpy.core.multiarray", "_reconstruct"): _PickledArray,
            ("numpy.core.multiarray", "scalar"): lambda kind, data: _PickledArray(
                data, kind, (), "C"
            ),
            ("numpy.core.numeric", "_frombuffer"): _PickledArray,
            ("_codecs", "encode"): lambda text, _: text,
            ("__builtin__", "bytes"): lambda: b"",
        }
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"a reference to {module}.{name}")
        return allowed[key]


class _PickledType:
    """Stands in for `numpy.dtype`. The pickle never reaches NumPy's own constructors."""

    def __init__(self, code: Any, *_: Any) -> None:
        if code not in _PLAIN_TYPES:
            raise pickle.UnpicklingError("an array that is not of plain numbers")
        self.code, self.order = code, "<"

    def __setstate__(self, state: Any) -> None:
        self.order = ">" if state[1] == ">" else "<"


class _PickledArray:
    """Stands in for `numpy.ndarray`, and copies nothing until it is asked for its value."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, fortran, data = state
        self.parts = (data, kind, shape, "F" if fortran else "C")

    def value(self) -> np.ndarray:
        data, kind, shape, order = self.parts
        return np.frombuffer(_as_bytes(data), kind.order + kind.code).reshape(shape, order=order)


def _unwrapped(value: Any) -> Any:
    return value.value() if isinstance(value, _PickledArray) else value


def _as_bytes(data: Any) -> bytes:
    """Python 2 strings, and Python 3 bytes under protocols 0 to 2, arrive as Latin-1 text."""
    if not isinstance(data, str | bytes | bytearray):
        raise TypeError(f"a {type(data).__name__} in place of an image")
    return data.encode("latin-1") if isinstance(data, str) else bytes(data)


def _stored_size(value: Any) -> int:
    value = value.parts[0] if isinstance(value, _PickledArray) else value
    return len(value) if isinstance(value, str | bytes | bytearray) else 0


def _encoded_image(value: Any) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        is_pixels = value.ndim == 3 and value.shape[2] == 3
        return encode_png(Image.fromarray(value)) if is_pixels else value.tobytes()
    return _as_bytes(value)


def _as_flag(value: Any) -> bool:
    if not isinstance(value, int | np.generic | np.ndarray) or value not in (0, 1):
        raise TypeError("a flag that is neither true nor false")
    return bool(value)


# TFRecords. They are written here, because importing TensorFlow would take a gigabyte of memory.

IMAGE, LABEL = "image/encoded", "image/source_id"
# A record's data lies between a length with its checksum and the data's own checksum.
BEFORE, AFTER = 12, 4


def face_example(image: bytes, label: int) -> bytes:
    """Encodes a `tf.train.Example`, in arcface-tf2's layout."""
    bytes_list, int64_list = field(1, field(1, image)), field(3, field(1, _varint(label)))
    return field(1, map_entry(1, IMAGE, bytes_list) + map_entry(1, LABEL, int64_list))


def framed(record: bytes) -> bytes:
    """Adds the length and the checksums that a record has in a TFRecord file."""
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def field(number: int, content: bytes) -> bytes:
    """Encodes a length-delimited field of a protocol buffer."""
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def map_entry(number: int, key: str, value: bytes) -> bytes:
    """Encodes one entry of a protocol buffer's map."""
    return field(number, field(1, key.encode()) + field(2, value))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
