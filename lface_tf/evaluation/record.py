"""What `compare` needs of an evaluation, read from the content of any release's metrics.json."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.evaluation.provenance import Provenance
from lface_tf.evaluation.roster import Roster
from lface_tf.evaluation.sections.coverage import REFUSED
from lface_tf.formats.paths import loose_tail
from lface_tf.formats.status import Failure
from lface_tf.metrics.bounds import bound_unseen_rate
from lface_tf.metrics.catalogue import Key, Rate
from lface_tf.metrics.difference import Runs

# The figures under this key count each genuine pair that got no score as a refusal.
MISSED = "counting_missed"


@dataclasses.dataclass(frozen=True)
class Size:
    """Of everyone or a group. What an older release did not store is None."""

    people: int | None
    people_with_genuine: int | None
    people_worth: float | None
    images: int | None
    genuine: int
    impostor: int
    false_matches: int | None

    def trials(self, rate: Rate) -> int:
        """The people behind a rate; or its pairs, where the people are unknown."""
        if rate == "fmr":
            return self.people or self.impostor
        return min(self.people_with_genuine or self.people or self.genuine, self.genuine)

    def unseen(self, rate: Rate) -> float:
        """The highest rate of some event that these people could have failed to show."""
        if rate == "fmr":
            return bound_unseen_rate(self.trials(rate), self.false_matches if self.people else None)
        effective = self.trials(rate) if self.people_worth is None else self.people_worth
        return bound_unseen_rate(effective)


@dataclasses.dataclass(frozen=True)
class Record:
    """
    Attributes:
        calibration: its method, which tells two calibrations of one model apart.
        drawn: the people that the bootstrap drew from.
        figures: each one that has replicates, as one seed's.
        left_out: the images that have no score, with the reasons.
        missed_faces: those of them that count as refusals, by the ends of their paths.
        search: the gallery's digest and the target FPIR, if identification was audited.
        roster, provenance: None in evaluations of the releases that had none.
    """

    name: str
    method: str | None
    model: str | None
    calibration: str
    target_fmr: float
    seed: int
    replicates: int
    drawn: int | None
    pairs_digest: str
    everyone: Size
    groups: dict[str, Size]
    figures: dict[Key, Runs]
    tar_unsupported: list[str]
    left_out: dict[str, str]
    missed_faces: frozenset[str]
    search: tuple[str, float] | None
    roster: Roster | None
    provenance: Provenance | None
    folder: Path | None

    @property
    def label(self) -> str:
        return str(self.folder or self.name)

    def value(self, key: Key) -> float:
        return float(self.figures[key].values[0])


def read_record(
    content: dict[str, Any],
    replicates: dict[Key, np.ndarray],
    roster: Roster | None,
    folder: Path | None = None,
) -> Record:
    calibration, bootstrap = content.get("calibration") or {}, content["bootstrap"]
    search, provenance = content.get("identification"), content.get("provenance")
    return Record(
        name=content["name"],
        method=content["method"],
        model=content.get("model"),
        calibration=calibration.get("name") or json.dumps(calibration.get("method")),
        target_fmr=content["target_fmr"],
        seed=bootstrap["seed"],
        replicates=bootstrap["replicates"],
        drawn=bootstrap.get("drawn", content["people"]),
        pairs_digest=content["pairs_digest"],
        everyone=_fields(Size, content),
        groups={name: _fields(Size, own) for name, own in content["groups"].items()},
        figures={
            key: Runs(np.array([_number(content, key)]), drawn[None])
            for key, drawn in replicates.items()
        },
        tar_unsupported=content["tar_unsupported"],
        left_out=content.get("images_left_out", {}),
        missed_faces=frozenset(map(loose_tail, _missed_faces(content))),
        search=(search["enrolled_digest"], search["target_fpir"]) if search else None,
        roster=roster,
        provenance=_fields(Provenance, provenance) if provenance else None,
        folder=folder,
    )


def _fields(kind: Any, content: dict[str, Any]) -> Any:
    return kind(**{field.name: content.get(field.name) for field in dataclasses.fields(kind)})


def _number(content: Any, key: Key) -> float:
    for part in key:
        content = content.get(part) if isinstance(content, dict) else None
    return math.nan if content is None else float(content)


def _missed_faces(content: dict[str, Any]) -> list[str]:
    if "statuses_left_out" in content:
        return [path for path, code in content["statuses_left_out"].items() if code in REFUSED]
    reasons = content.get("images_left_out", {})
    return [path for path, why in reasons.items() if Failure.of_stored_reason(why).missed_face]
