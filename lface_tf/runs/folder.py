"""The layout of a run folder."""

import dataclasses
from pathlib import Path
from typing import Any

from lface_tf.errors import LfaceError
from lface_tf.runs.spec import EmbedderSpec
from lface_tf.storage import open_arrays, read_stamped, stamp, unstamp, write_text


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What a run is: its network, its settings, and a description of its data."""

    spec: EmbedderSpec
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
        self.exports = path / "export"
        self.lock = path / ".lock"

    def exists(self) -> bool:
        return self.record_file.is_file()

    def read_record(self) -> RunRecord:
        if not self.exists():
            raise LfaceError(f"{self.path} is not a run folder: it has no run.json.")
        stored = read_stamped("run", self.record_file)
        return RunRecord(EmbedderSpec(**stored["spec"]), stored["recipe"], stored["data"])

    def write_record(self, record: RunRecord) -> None:
        write_text(self.record_file, stamp("run", dataclasses.asdict(record)))

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:010d}.npz"

    def saved_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.checkpoints.glob("step-*.npz"))

    def latest_checkpoint(self) -> Path:
        if saved := self.saved_checkpoints():
            return saved[-1]
        raise LfaceError(f"{self.path} has no checkpoint yet.")


def read_progress(checkpoint: Path) -> Progress:
    with open_arrays(checkpoint) as arrays:
        return Progress(**unstamp("run", arrays["progress"].tobytes(), checkpoint))
