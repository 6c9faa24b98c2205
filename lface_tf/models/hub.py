"""Finds a model's file: by its name, on Hugging Face, or on disk."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import logging
import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lface_tf.errors import LfaceError

_log = logging.getLogger(__name__)
_PREFIX = "hf://"
# As Hugging Face's own tools write it. A revision that holds a slash is one of refs/, or is quoted.
# It may also follow the file's extension.
_ADDRESS = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<before>refs/\w+/[^/]+|[^/]+))?"
    r"/(?P<file>.+?)(((?<=\.onnx)|(?<=\.keras))@(?P<after>.+))?"
)


@dataclasses.dataclass(frozen=True)
class PublishedModel:
    """A file that has a short name. `scaling` and `channels` are how its makers feed it."""

    repository: str
    revision: str
    file: str
    sha256: str
    scaling: str
    channels: str
    terms: str


EMBEDDERS = {
    "sface": PublishedModel(
        "opencv/face_recognition_sface",
        "3d7082438a6e4551e840c9b2bb60b71e8da4b524",
        "face_recognition_sface_2021dec_int8bq.onnx",
        "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee",
        "raw",
        "rgb",
        "OpenCV's SFace is under the Apache 2.0 licence. Its training data is undocumented, so "
        "neither its terms nor the consent of the people in it is known.",
    ),
}
DETECTORS = {
    "yunet": PublishedModel(
        "opencv/face_detection_yunet",
        "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
        "face_detection_yunet_2023mar.onnx",
        "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
        "raw",
        "bgr",
        "OpenCV's YuNet is under the MIT licence. It was trained on WIDER FACE, whose own terms "
        "are non-commercial.",
    ),
}


def locate(source: str, names: dict[str, PublishedModel]) -> Path:
    """The file on this machine. `source` is in `names`, an hf:// address, or a path."""
    if named := names.get(source.lower()):
        return _download_named(source, named)
    if source.startswith(_PREFIX):
        return _download(source, _address(source))
    if not Path(source).is_file():
        raise LfaceError(
            f"{source} is not a file. Give a model's file, hf://OWNER/REPO/FILE, or "
            f"{' or '.join(names)}."
        )
    return Path(source)


def read_detector(source: str | Path) -> bytes | None:
    """A detector as one checked, self-contained graph. None where `source` is empty."""
    if not source:
        return None
    from lface_tf.faces.detect import check_detector

    path = locate(str(source), DETECTORS)
    content = check_detector(path)
    if named := recognised(file_sha256(path)):
        _log.info(named.terms)
    return content


def beside(source: str, path: Path) -> Callable[[PurePosixPath], Path] | None:
    """A function that fetches the files beside an hf:// `source`, from the same commit.

    `path` is where `locate` put the source.
    """
    if not source.startswith(_PREFIX):
        return None
    address = _address(source)
    file = PurePosixPath(address.file)
    commit = path.parents[len(file.parts) - 1].name  # The cache is snapshots/COMMIT/FILE.

    @functools.cache
    def fetch(name: PurePosixPath) -> Path:
        return _download(source, _Address(address.repository, commit, str(file.parent / name)))

    return fetch


def recognised(digest: str) -> PublishedModel | None:
    """The named model with this SHA-256, wherever its file came from."""
    return next((n for n in (EMBEDDERS | DETECTORS).values() if n.sha256 == digest), None)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class DownloadError(LfaceError):
    """The hub cannot be reached, or does not have the file."""


class _Address(NamedTuple):
    repository: str
    revision: str
    file: str


def _address(source: str) -> _Address:
    found = _ADDRESS.fullmatch(source)
    if not found or (found["before"] and found["after"]):
        raise LfaceError(
            "Write a file on Hugging Face as hf://OWNER/REPO/FILE or "
            f"hf://OWNER/REPO@REVISION/FILE; got {source}."
        )
    revision = urllib.parse.unquote(found["before"] or found["after"] or "main")
    return _Address(found["repository"], revision, found["file"])


def _download_named(source: str, named: PublishedModel) -> Path:
    try:
        path = _download(source, _Address(named.repository, named.revision, named.file))
    except DownloadError:  # A mirror, or a cache with no network, may have only the main branch.
        path = _download(source, _Address(named.repository, "main", named.file))
    if file_sha256(path) != named.sha256:
        raise LfaceError(
            f"{named.file} is not the file that was tested: its SHA-256 should be "
            f"{named.sha256}. Delete {path.resolve()} and try again."
        )
    return path


def _download(source: str, address: _Address) -> Path:
    from huggingface_hub import hf_hub_download

    repository, revision, file = address
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The errors of the hub and of its HTTP library share no base.
        raise DownloadError(
            f"Cannot download {source} ({type(error).__name__}). Fetch {file} from the Hugging "
            f"Face repository {repository}, put it in this folder, and give {Path(file).name} in "
            f"place of {source}."
        ) from None
