"""Finds a model's file: by its name, on Hugging Face, or on disk."""

import dataclasses
import hashlib
import logging
from pathlib import Path

from lface_tf.errors import LfaceError

_log = logging.getLogger(__name__)
_PREFIX = "hf://"


@dataclasses.dataclass(frozen=True)
class Named:
    """A published file. `scaling` and `channels` are how its makers feed it."""

    repository: str
    file: str
    sha256: str
    scaling: str
    channels: str
    terms: str


EMBEDDERS = {
    "sface": Named(
        "opencv/face_recognition_sface",
        "face_recognition_sface_2021dec_int8bq.onnx",
        "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee",
        "raw",
        "rgb",
        "OpenCV's SFace is under the Apache 2.0 licence. Its training data is undocumented, so "
        "neither its terms nor the consent of the people in it is known.",
    ),
}
DETECTORS = {
    "yunet": Named(
        "opencv/face_detection_yunet",
        "face_detection_yunet_2023mar.onnx",
        "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
        "raw",
        "bgr",
        "OpenCV's YuNet is under the MIT licence. It was trained on WIDER FACE, whose own terms "
        "are non-commercial.",
    ),
}


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def recognised(digest: str) -> Named | None:
    """The named model with this SHA-256, however it was come by."""
    return next((n for n in (EMBEDDERS | DETECTORS).values() if n.sha256 == digest), None)


def is_on_hub(source: str, names: dict[str, Named]) -> bool:
    return source.lower() in names or source.startswith(_PREFIX)


def locate(source: str, names: dict[str, Named]) -> Path:
    """`source` is one of `names`, hf://OWNER/REPO/FILE, or a path."""
    if named := names.get(source.lower()):
        path = _download(source, named.repository, named.file)
        if digest_of(path) != named.sha256:
            raise LfaceError(
                f"{named.file} is not the file that was tested: its SHA-256 should be "
                f"{named.sha256}. Delete {path.resolve()} and try again."
            )
        return path
    if source.startswith(_PREFIX):
        parts = source.removeprefix(_PREFIX).split("/", 2)
        if len(parts) < 3 or not all(parts):
            raise LfaceError(f"Write a file on Hugging Face as hf://OWNER/REPO/FILE; got {source}.")
        return _download(source, "/".join(parts[:2]), parts[2])
    if not Path(source).is_file():
        raise LfaceError(
            f"{source} is not a file. Give an .onnx file, hf://OWNER/REPO/FILE, or "
            f"{' or '.join(names)}."
        )
    return Path(source)


def _download(source: str, repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The errors of the hub and of its HTTP library share no base.
        raise LfaceError(
            f"Cannot download {source} ({type(error).__name__}). Fetch {file} from the Hugging "
            f"Face repository {repository}, put it in this folder, and give {Path(file).name} in "
            f"place of {source}."
        ) from None


def read_detector(source: str | Path) -> bytes | None:
    """A detector as one checked, self-contained graph. None where `source` is empty."""
    if not source:
        return None
    from lface_tf.faces.detector_file import check_detector

    path = locate(str(source), DETECTORS)
    content = check_detector(path)
    if named := recognised(digest_of(path)):
        _log.info(named.terms)
    return content
