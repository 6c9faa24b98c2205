"""What is being evaluated."""

import dataclasses
import re
from pathlib import Path

from lface_tf.recognition.metadata import ModelInfo
from lface_tf.runs.folder import RunFolder

# A trained model's method: its head, and a hash of its recipe and data.
RECIPE = re.compile(r".+-[0-9a-f]{6}(\+calibration)?")


@dataclasses.dataclass(frozen=True)
class Subject:
    """
    Attributes:
        method: `compare` takes evaluations of one method as its seeds.
        threshold: the one that the model or the calibration decides by, if it has one.
        run: the run that trained it, if it is one.
    """

    name: str
    method: str | None = None
    threshold: float | None = None
    fingerprint: str = ""
    run: RunFolder | None = None

    @classmethod
    def of_model(cls, folder: Path, info: ModelInfo) -> "Subject":
        """It is named by its folder; `mine/export/3` is still `mine`."""
        run, named = RunFolder(folder), folder.resolve()
        if named.name.isdecimal() and not run.exists():
            named = named.parent
        if named.name == run.exports.name and RunFolder(named.parent).exists():
            named = named.parent
        trained = run if run.exists() else None
        method = info.method if RECIPE.fullmatch(info.method) else None
        return cls(named.name, method, info.threshold, info.fingerprint, trained)
