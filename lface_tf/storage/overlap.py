"""Keeps a command's output apart from its inputs, however the paths are spelled or linked."""

from pathlib import Path

from lface_tf.errors import LfaceError
from lface_tf.storage.drafts import real

_MODEL_MARKS = ("run.json", "model.json", "saved_model.pb", "[0-9]*/saved_model.pb")
_MODEL_PARTS = frozenset({"checkpoints", "records", "variables", "assets", "assets.extra"})


def check_apart(output: Path, output_name: str, source: Path, source_name: str, kind: str) -> None:
    """Refuses an output that is, holds or lies in `source`.

    Two cases can lose nothing, and pass. A model's folder may take outputs beside its own parts,
    and a folder of exports only ever gains a version, so it may hold its input.
    """
    if not source.exists():
        return
    below, above = _within(output, source), _within(source, output)
    if below == () or above == ():
        relation = None if kind == "export" and any(output.glob(_MODEL_MARKS[-1])) else "is"
    elif below is not None:
        is_model = any(any(source.glob(mark)) for mark in _MODEL_MARKS)
        relation = None if is_model and _MODEL_PARTS.isdisjoint(below) else "is inside"
    else:
        relation = "holds" if above is not None and kind != "export" else None
    if relation:
        raise LfaceError(
            f"{output_name} ({output}) {relation} {source_name} ({source}), which is an input. "
            f"Choose another {output_name}."
        )


def _within(path: Path, place: Path) -> tuple[str, ...] | None:
    """The way from `place` down to `path`, with or without its links followed, if there is one."""
    spellings = [real(path)]
    if ".." not in path.parts:
        spellings.append(path.absolute())
    for spelling in spellings if place.exists() else ():
        for parent in (spelling, *spelling.parents):
            if parent.exists() and parent.samefile(place):
                return spelling.relative_to(parent).parts
    return None
