"""Opens what `data` names, and prepares it first where it is a plain folder or the demo."""

import hashlib
import logging
import tarfile
import tempfile
from importlib import resources
from pathlib import Path

from lface_tf.data.prepare import prepare
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.data.sources import Source, read_source, source_of_files
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.cropping import Cropper
from lface_tf.formats.folder import list_folder
from lface_tf.formats.people import AmbiguousLayout

DEMO = "demo"
_log = logging.getLogger(__name__)


def unpack_demo(folder: Path) -> Path:
    """Writes the ORL faces as `<person>/<photo>`. Credit: AT&T Laboratories Cambridge."""
    packed = resources.files("lface_tf.data") / "orl" / "orl.tar.gz"
    with packed.open("rb") as file, tarfile.open(fileobj=file) as archive:
        for member in archive:
            if content := archive.extractfile(member):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(content.read())
    return folder / "orl"


def open_data(
    data: str, cache: Path, image_size: int, alignment: str = "none", detector: bytes | None = None
) -> PreparedData:
    """Records in `cache` are reused only while every file of their source is untouched.

    A plain folder is aligned as `Cropper` does with the last three arguments.
    """
    if data != DEMO and is_prepared(Path(data)):
        return PreparedData(Path(data))
    state = DEMO if data == DEMO else _state(Path(data))
    if detector:
        state += f"+{hashlib.sha256(detector).hexdigest()}"
    if cached := _cached(cache, state, image_size, alignment):
        return cached
    with tempfile.TemporaryDirectory() as scratch:
        try:
            source = read_source(unpack_demo(Path(scratch)) if data == DEMO else Path(data))
        except AmbiguousLayout as error:
            raise LfaceError(
                f"{error} Give that to `lface prepare`, and train on its output."
            ) from None
        return _pack(source, cache, Cropper(image_size, alignment, detector), state)


def open_originals(data: PreparedData, cache: Path, cropper: Cropper) -> PreparedData:
    """The same people and photos as in `data`, cropped afresh from its source folder."""
    if cached := _cached(cache, data.manifest.digest, cropper.size, cropper.alignment):
        return cached
    folder, names = data.originals()
    people = dict(
        zip(names, map(data.manifest.classes.__getitem__, data.index["label"]), strict=True)
    )
    source = source_of_files(data.folder, folder, people, {}, None)
    return _pack(source, cache, cropper, data.manifest.digest)


def _cached(cache: Path, state: str, image_size: int, alignment: str) -> PreparedData | None:
    if not is_prepared(cache):
        return None
    cached = PreparedData(cache)
    was = cached.manifest
    same = (was.source_state, was.image_size, was.alignment) == (state, image_size, alignment)
    return cached if same else None


def _pack(source: Source, cache: Path, cropper: Cropper, state: str) -> PreparedData:
    summary = prepare(source, cache, cropper, overwrite=True, source_state=state)
    if summary.left_out:
        reasons = some_of([f"{path} ({reason})" for path, reason in summary.left_out.items()])
        _log.warning("Left out: %s. The full list is %s.", reasons, cache / "left_out.csv")
    if summary.duplicates:
        _log.warning("Some images are filed under two people: see %s.", cache / "duplicates.csv")
    return PreparedData(cache)


def _state(folder: Path) -> str:
    if folder.is_file():
        raise LfaceError(f"{folder} is not a folder. Turn it into one with `lface prepare`.")
    state = hashlib.sha256()
    for name in list_folder(folder).paths:
        status = (folder / name).stat()
        state.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return state.hexdigest()
