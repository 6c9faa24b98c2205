"""InsightFace's `.bin` test sets: a pickle of (images, same), read without running any of it."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lface_tf.errors import LfaceError
from lface_tf.formats.images import encode_png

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
