"""Reads what earlier releases stored, and converts it to what this release stores.

Code that exists only for an older format belongs here, so that every other module reads one
layout. Each function takes old content and returns today's. `lface verify` imports this module, so
it imports nothing heavy, and nothing of ours but `errors`.
"""

import contextlib
import dataclasses
import errno
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError

# Calibrations
#
# Format 3 added the method's name, the counts of images and of impostor pairs, and the curve of
# FMRs. Format 4 added `threshold_for`, and format 5 the margin and the counts of refusals.


def upgrade_calibration(header: dict[str, Any]) -> dict[str, Any]:
    """Fills in what the header of a calibration of format 1 to 4 lacks."""
    impostors = header.get("impostors") or round(header["false_matches"] / header["fmr"])
    return {"name": "", "threshold_for": "everyone", **header, "impostors": impostors}


def calibration_method(header: dict[str, Any]) -> str:
    """The method whose formula a calibration holds.

    Formats 1 and 2 name no method. All of theirs have the formula of `none`, with other settings.
    """
    return str(header["name"] or "none")


# Galleries
#
# Format 1 keeps its latest changes in SQLite's write-ahead log, and stores only two fingerprints
# beside the templates. Format 2 added the alignment, the impostors' scores and the revisions.
# Format 3 added the FPIR and the checksum.

# The face finder that filled galleries of format 1 cut each face a little differently. The two
# embeddings of one photo usually have a cosine of 0.999, and the lowest that we saw was 0.964.
SAME_PHOTO_IN_GALLERY_1 = 0.95


def upgrade_gallery_settings(version: int, row: Sequence[Any]) -> tuple[Any, ...]:
    """Converts the row of the table `gallery` to today's columns, with None for what it lacks."""
    if version == 1:
        model, calibration = row[:2]
        return model, calibration, None, None, version, None, None
    if version > 2:
        return tuple(row)
    model, calibration, alignment, impostors, first_version = row
    # A calibration for everyone left no headroom for look-alikes. Without its impostor scores,
    # the gallery finds them again, with headroom, when it is next opened with its model.
    if calibration and impostors and json.loads(impostors).get("threshold_for") != "lookalikes":
        impostors = None
    return model, calibration, alignment, impostors, first_version, None, None


def check_gallery_vectors(vectors: np.ndarray) -> None:
    """Formats 1 and 2 have no checksum, so only the length of a vector can show damage."""
    if not np.allclose(np.einsum("ij,ij->i", vectors, vectors), 1, atol=1e-3):
        raise ValueError("a template is not a unit vector")


def gallery_1_revision(path: Path) -> str:
    """Format 1 stores no revision, so the size and the time of its files stand in for one."""
    files = [file for file in (path, write_ahead_log(path)) if file.exists()]
    return repr([(status.st_size, status.st_ctime_ns) for status in map(os.stat, files)])


def write_ahead_log(path: Path) -> Path:
    """Where SQLite keeps the log of the gallery at `path`, which may be a symbolic link."""
    return Path(f"{os.path.realpath(path)}-wal")


def has_write_ahead_log(path: Path) -> bool:
    """Whether some of the gallery's people may be in a log. Another file's log does not count."""
    return write_ahead_log(path).exists() and _uses_write_ahead_log(path)


def merge_write_ahead_log(path: Path) -> None:
    """Moves the people in a gallery's log into the file itself, if it has a log."""
    import sqlite3

    if not _uses_write_ahead_log(path):
        return
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        try:
            db.executescript("PRAGMA trusted_schema = OFF; PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY":
                raise
            reason = "it is of format 1, and another program has it open"
            raise OSError(errno.EBUSY, reason) from None


def _uses_write_ahead_log(path: Path) -> bool:
    """Reads the two bytes of the header that say so (https://sqlite.org/fileformat.html)."""
    with path.open("rb") as file:
        return file.read(20)[18:] == b"\2\2"


# Models and exports


def describe_function(graph: Any) -> Any:
    """An export of format 1 gives embeddings alone, where later ones give features too."""
    return graph.describe if hasattr(graph, "describe") else graph.embed


def raw_embedding_function(graph: Any) -> Any:
    """An export of 0.3 or older holds only the functions that give unit embeddings."""
    if not hasattr(graph, "embed_raw"):
        raise LfaceError(
            "This export is from an older release, and gives only embeddings of unit length. "
            "Give the run or the imported model that it was made from, or export that again."
        )
    return graph.embed_raw


def without_loose_threshold(
    info: Any, highest_fmr: float, enough_people: Callable[[int], bool]
) -> Any:
    """A model's record, less a threshold that an older run set for a high FMR or on few people.

    A calibration's threshold stays, as does one that the user gave, which has no FMR.
    """
    if info.calibration or info.fmr is None:
        return info
    supported = info.threshold_people is None or enough_people(info.threshold_people)
    if info.threshold is not None and info.fmr <= highest_fmr and supported:
        return info
    return dataclasses.replace(
        info, threshold=None, fmr=None, threshold_people=None, threshold_pairs=None
    )


# Embeddings
#
# Release 0.2 stored why a photo failed, but no status. These are the ways in which a reason began.
_STATUS_OF_REASON = {
    "no face good enough": "low_quality",
    "no face": "no_face",
    "more than": "too_large",
    "too large": "too_large",
    "larger than": "too_large",
}


def failure_status(reason: str) -> str:
    """Recovers the status of a photo from a reason that was stored without one."""
    found = (status for start, status in _STATUS_OF_REASON.items() if reason.startswith(start))
    return next(found, "unreadable")


# Audits
#
# Format 1 has no list of groups, and keeps the FNMRs that count missed faces under
# `counting_missed`. Its figures are at the threshold for its target FMR.


def upgrade_evaluation(content: dict[str, Any], replicates: dict[tuple[str, ...], Any]) -> None:
    """Changes what metrics.json and replicates.npz hold, as far as `compare` reads them."""
    if "by_group" in content:
        return
    for key in [key for key in replicates if key[0] == "counting_missed" and "fnmr" in key[-1]]:
        replicates[key[1:]] = replicates[key]
        for tree in (content, content["intervals"]):
            source, target = tree.get("counting_missed", {}), tree
            for part in key[1:-1]:
                source, target = source.get(part, {}), target.setdefault(part, {})
            target[key[-1]] = source.get(key[-1])
    if "counting_missed" in content:
        content["unscored_genuine"] = None  # They are counted, but their number was not stored.

    content["by_group"] = [{"group": name, "kind": "label"} for name in content["groups"]]
    if (alike := content.get("lookalikes", {})).get("fmr") is not None:
        row: dict[str, Any] = {"group": "lookalikes", "kind": "lookalikes"}
        for rate, name in (("fmr", "fmr"), ("fnmr", "high_fnmr")):
            low, high = content["intervals"]["lookalikes"].get(name) or (None, None)
            row |= {rate: alike[name], f"{rate}_low": low, f"{rate}_high": high}
        content["by_group"].append(row)


def other_pairs_without_roster(first: Any, second: Any) -> str:
    """How the pairs of two stored audits differ, or "". The first release stored only a digest."""
    digests = [audit.content["pairs_digest"] for audit in (first, second)]
    asked = {a.roster.digest if a.roster else a.content["pairs_digest"] for a in (first, second)}
    if digests[0] == digests[1] or len(asked) == 1:
        return ""
    for path in sorted(first.left_out.keys() ^ second.left_out.keys()):
        which, audit = ("first", first) if path in first.left_out else ("second", second)
        return (
            f"only the {which} left out {path} ({audit.left_out[path]}). "
            "Evaluate both with this version, which can count a missed face against its model"
        )
    counted = {"people": "people", "genuine": "genuine pairs", "impostor": "impostor pairs"}
    for key, what in counted.items():
        ours, theirs = first.content[key], second.content[key]
        if ours != theirs:
            return f"they have {ours or 0:,} and {theirs or 0:,} {what}"
    return "the images' names differ. Evaluate both with this version to be told which"


def group_sizes_without_roster(first: Any, second: Any) -> list[dict[str, Any]]:
    """For each of two stored audits, the counts that stand in for each group's digest."""
    same_pairs = first.content["pairs_digest"] == second.content["pairs_digest"]
    keys = ("people", "genuine", "impostor") if same_pairs else ("images",)
    return [
        {name: [group.get(key) for key in keys] for name, group in audit.content["groups"].items()}
        for audit in (first, second)
    ]


# Runs


def run_recipe(recipe: dict[str, Any], *, takes_gamma: bool) -> dict[str, Any]:
    """For a head that takes no γ, 0.2 recorded the γ that it was given, and not the 0 it used."""
    return recipe if takes_gamma else {**recipe, "gamma": 0.0}


def checkpoint_may_lack(name: str) -> bool:
    """0.2 saved one of a head's variables of each name, and no generator of a sharded head."""
    return "#" in name or name.removeprefix("head/") in ("seed_generator_state", "sampler", "mixer")
