"""The files of a run folder. Reading them loads no framework."""

from __future__ import annotations

import dataclasses
import itertools
import zipfile
from pathlib import Path
from typing import Any

from lface_tf.errors import LfaceError
from lface_tf.models.record import DETECTOR_FILE, UNTUNED_FILES, ModelInfo
from lface_tf.storage import open_arrays, read_stamped, stamp, unstamp, write_text

# In a checkpoint with sharded classes: the first class of each block, then the number of classes.
BLOCKS = "class_blocks"


class Diverged(LfaceError):
    """Training stopped, because its numbers were not finite or its embeddings collapsed."""


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What run.json holds: the run's network, its recipe, and a description of its data."""

    spec: ModelInfo
    recipe: dict[str, Any]
    data: dict[str, Any]


@dataclasses.dataclass
class Progress:
    """How far a checkpoint has come.

    Attributes:
        history: each finished epoch's figures.
        favoritism_bytes: the length of `favoritism.csv`, which is cut back to it on resuming.
    """

    step: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    favoritism_bytes: int = 0


class RunFolder:
    """The path of each file of a run, and its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.flags = path / "resolved.flags"
        self.classes = path / "classes.txt"
        self.favoritism = path / "favoritism.csv"
        self.history = path / "history.csv"
        self.checkpoints = path / "checkpoints"
        self.logs = path / "logs"
        self.records = path / "records"
        self.validation = path / "validation"
        self.known = path / "validation_known"
        self.class_table = path / "classes.csv"
        self.class_state = path / "class_state.csv"
        self.start = path / "start.npz"
        self.change = path / "change.csv"
        self.benchmarks = path / "benchmarks.csv"
        self.exports = path / "export"
        self.lock = path / ".lock"

    def parts(self) -> list[Path]:
        """Everything that a run may write."""
        copies = [self.path / name for name in (DETECTOR_FILE, *UNTUNED_FILES.values())]
        return [part for part in vars(self).values() if part != self.path] + copies

    def exists(self) -> bool:
        return self.record_file.is_file()

    def read_record(self) -> RunRecord:
        if not self.exists():
            raise LfaceError(f"{self.path} is not a run folder: it has no run.json.")
        stored = read_stamped("run", self.record_file)
        return RunRecord(ModelInfo(**stored["spec"]), stored["recipe"], stored["data"])

    def write_record(self, record: RunRecord) -> None:
        stored = {**vars(record), "spec": record.spec.network_fields()}
        write_text(self.record_file, stamp("run", stored))

    def class_names(self) -> list[str]:
        """The training people in the order of their labels."""
        return self.classes.read_bytes().decode(errors="replace").split("\n")[:-1]

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:010d}.npz"

    def block_at(self, step: int, start: int, stop: int) -> Path:
        return _block(self.checkpoint_at(step), start, stop)

    def keep_checkpoints(self, count: int) -> None:
        """Deletes all but the last `count` checkpoints, and the blocks that these do not need."""
        saved = self.saved_checkpoints()
        for old in saved[:-count]:
            old.unlink()
        if blocks := set(self.checkpoints.glob("classes-step-*.npz")):
            named = {block for path in saved[-count:] for *_, block in class_blocks(path)}
            for block in blocks - named:
                # A later block is from a worker that has already begun the next checkpoint.
                if block.name.split("-")[2] <= saved[-1].stem.split("-")[1]:
                    block.unlink()

    def saved_checkpoints(self) -> list[Path]:
        """Their paths, with the oldest first."""
        return sorted(self.checkpoints.glob("step-*.npz"))

    def latest_checkpoint(self) -> Path:
        saved = self.saved_checkpoints()
        if not saved:
            raise LfaceError(f"{self.path} has no checkpoint yet.")
        if len(saved) > 1 and not zipfile.is_zipfile(saved[-1]):
            raise LfaceError(
                f"{saved[-1]} is cut short. Delete it to use {saved[-2]}, the one before, or run "
                "the training command again, which goes on from there."
            )
        return saved[-1]

    def diverged(self, what: str, step: int) -> Diverged:
        """Makes the error, which names the checkpoint that is still good."""
        saved = self.saved_checkpoints()
        kept = f"The last good checkpoint is {saved[-1]}." if saved else "No checkpoint was saved."
        return Diverged(
            f"Training diverged: {what} at step {step:,}. {kept} A lower `learning_rate`, more "
            "`warmup_epochs` or a `clip_norm` usually cures it."
        )


def read_progress(checkpoint: Path) -> Progress:
    with open_arrays(checkpoint) as arrays:
        return Progress(**unstamp("run", arrays["progress"].tobytes(), checkpoint))


def class_blocks(checkpoint: Path) -> list[tuple[int, int, Path]]:
    """The start, the stop and the file of each block of sharded classes."""
    with open_arrays(checkpoint) as arrays:
        edges = arrays[BLOCKS].tolist() if BLOCKS in arrays.names else []
    return [(a, b, _block(checkpoint, a, b)) for a, b in itertools.pairwise(edges)]


def _block(checkpoint: Path, start: int, stop: int) -> Path:
    return checkpoint.with_name(f"classes-{checkpoint.stem}-{start}-{stop}.npz")


def is_intact(checkpoint: Path) -> bool:
    """Whether every byte of the checkpoint and of its blocks passes its checksum."""

    def passes(path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        except (zipfile.BadZipFile, EOFError, FileNotFoundError):
            return False

    return passes(checkpoint) and all(passes(block) for *_, block in class_blocks(checkpoint))
