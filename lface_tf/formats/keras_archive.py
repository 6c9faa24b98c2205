"""Looks inside a `.keras` file without loading it."""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from lface_tf.errors import LfaceError

MAX_BYTES = 4 * 2**30
_CONFIG, _MAX_CONFIG_BYTES = "config.json", 64 * 2**20


class Needed(NamedTuple):
    """A class or a function that a file names, and that Keras must find to load it."""

    name: str
    module: str
    registered_name: str


def is_keras_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _CONFIG in archive.namelist()
    except zipfile.BadZipFile:
        return False


def needed_objects(path: Path) -> set[Needed]:
    """What the network is made of. Its optimiser, losses and metrics are left out."""
    waiting, found = [_config(path)], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):
            waiting += [value for key, value in item.items() if key != "compile_config"]
            if "class_name" in item:
                found.add(_needed(item))
    return found


def _needed(item: dict[str, Any]) -> Needed:
    module = str(item.get("module") or "")
    if item["class_name"] == "function":  # Keras keeps a function's name where its settings go.
        return Needed(str(item.get("config")), module, str(item.get("config")))
    return Needed(str(item["class_name"]), module, str(item.get("registered_name") or ""))


def _config(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            fits = unpacked <= MAX_BYTES and archive.getinfo(_CONFIG).file_size <= _MAX_CONFIG_BYTES
            config = json.loads(archive.read(_CONFIG)) if fits else None
    except Exception:  # Each decompressor, and the parser, has errors of its own.
        raise LfaceError(f"{path} is not a .keras file, or is cut short.") from None
    if not fits:
        raise LfaceError(
            f"{path} is past the limits for a model: {MAX_BYTES >> 30} GiB, of which "
            f"{_MAX_CONFIG_BYTES >> 20} MiB may describe its layers."
        )
    return config
