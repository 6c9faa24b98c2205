"""The kind and the format version that every stored thing carries."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lface_tf.errors import LfaceError

FORMAT_VERSIONS = {
    "prepared data": 1,
    "run": 2,
    "export": 2,
    "model": 1,
    "gallery": 3,
    "gate": 1,
    "calibration": 5,
    "evaluation": 2,
    "comparison": 1,
    "monitoring": 1,
    "study": 1,
}


def stamp(kind: str, content: Mapping[str, Any]) -> str:
    """Strict JSON of `content`, with its kind and format version."""
    stamped = {"format": f"lface {kind}", "format_version": FORMAT_VERSIONS[kind], **content}
    return json.dumps(stamped, indent=2, allow_nan=False) + "\n"


def unstamp(kind: str, text: str | bytes, origin: Path) -> dict[str, Any]:
    """The content that `stamp` wrote."""
    try:
        content = json.loads(text)
        found, version = content.pop("format"), int(content.pop("format_version"))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise LfaceError(f"{origin} is damaged, or is not lface's {kind} file.") from None
    if found != f"lface {kind}":
        raise LfaceError(f"{origin} holds {found!r}, not 'lface {kind}'.")
    if version > FORMAT_VERSIONS[kind]:
        raise LfaceError(
            f"{origin} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}. Upgrade lface-tf."
        )
    return dict(content)


def read_stamped(kind: str, path: Path) -> dict[str, Any]:
    return unstamp(kind, path.read_bytes(), path)
