"""`.npz` files, whose declared sizes are checked before anything is allocated."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from lface_tf.errors import LfaceError
from lface_tf.storage.writing import atomic_file

# An array may unpack to the greater of these. Real embeddings hardly compress.
MAX_EXPANSION, ANY_FILE_MAY_HOLD = 20, 64 * 2**20


def write_arrays(path: Path, arrays: Mapping[str, Any], kind: str = "") -> None:
    with atomic_file(path, kind) as file:
        np.savez(file, **arrays)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator["Arrays"]:
    """The arrays of an `.npz` file, read on demand. Pickled content is never loaded."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
            raise LfaceError(f"{path} is not an .npz file, or is cut short.") from None
        with archive:
            yield Arrays(path, archive)


class Arrays:
    """An open `.npz` file whose errors name the file."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._archive = path, archive
        self._members = {item.filename.removesuffix(".npy"): item for item in archive.infolist()}
        self._limit = max(ANY_FILE_MAY_HOLD, MAX_EXPANSION * path.stat().st_size)
        self.names = list(self._members)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._members:
            raise LfaceError(f"{self.path} has no array '{name}'.")
        if (size := self._members[name].file_size) > self._limit:
            raise LfaceError(
                f"{self.path}: '{name}' would unpack to {size:,} bytes, past the limit of "
                f"{MAX_EXPANSION} times the file's size. If it is real, save it with np.savez."
            )
        try:
            return self._read(self._members[name])
        except MemoryError:
            raise
        except Exception as error:  # Each decompressor, and the header's parser, has its own.
            raise LfaceError(
                f"{self.path}: '{name}' is not a readable array of numbers or strings ({error})."
            ) from None

    def _read(self, member: zipfile.ZipInfo) -> np.ndarray:
        with self._archive.open(member) as file:
            first = npy.read_magic(file) == (1, 0)
            shape, _, kind = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
                file
            )
            # The sides of an empty array count too: a sum along another would allocate them.
            if math.prod(filter(None, shape)) * (kind.itemsize or 1) > (
                member.file_size if all(shape) else ANY_FILE_MAY_HOLD
            ):
                raise ValueError(f"it is too short for its shape, {shape}")
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)
