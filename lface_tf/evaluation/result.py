"""Everything that an evaluation found, as one typed result."""

import dataclasses
import json
import math
from typing import Any

from lface_tf.errors import LfaceError
from lface_tf.evaluation.as_json import as_json, estimates_in, put
from lface_tf.evaluation.provenance import Provenance
from lface_tf.evaluation.roster import Roster
from lface_tf.evaluation.section import Section
from lface_tf.evaluation.sections.calibration import CalibrationUsed, Uncalibrated
from lface_tf.evaluation.sections.coverage import Coverage
from lface_tf.evaluation.sections.duplicates import Duplicates
from lface_tf.evaluation.sections.identification import Identification
from lface_tf.evaluation.sections.lookalikes import Lookalikes
from lface_tf.evaluation.sections.people import Individuals, PerPerson
from lface_tf.evaluation.sections.requirement import Requirement
from lface_tf.evaluation.sections.training import Training
from lface_tf.evaluation.verdict import Verdict
from lface_tf.metrics import catalogue
from lface_tf.metrics.result import INLINE, UNSTORED, Audit
from lface_tf.storage import stamp

FIGURES = (*catalogue.FIGURES, *(own for kind in Section.__subclasses__() for own in kind.figures))
COMPARED = {figure.compared_as: figure for figure in FIGURES if figure.compared_as}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Metrics(Audit):
    """An audit with its sections. The attributes have the names of the keys of metrics.json.

    A figure is an `Estimate`: a float with `low` and `high`, which is NaN where the file has null.

    Attributes:
        method: `compare` takes evaluations of one method as its seeds.
        model: its fingerprint.
        person_names: by their places in `person_errors`.
        show_names: whether the page may name people.
    """

    name: str
    method: str | None
    model: str | None = None
    verdict: Verdict | None = None
    # The sections, in the order of the page.
    requirement: Requirement | None = None
    lookalikes: Lookalikes
    calibration: CalibrationUsed | None = None
    uncalibrated: Uncalibrated | None = None
    coverage: Coverage = dataclasses.field(metadata=INLINE)
    duplicates: Duplicates | None = None
    identification: Identification | None = None
    per_person: PerPerson | None
    individuals: Individuals
    training: Training | None = dataclasses.field(default=None, metadata=INLINE)

    groups_digest: str
    provenance: Provenance
    roster: Roster = dataclasses.field(metadata=UNSTORED)
    person_names: list[str] = dataclasses.field(metadata=UNSTORED)
    show_names: bool = dataclasses.field(metadata=UNSTORED)

    @property
    def sections(self) -> list[Section]:
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return [value for value in values if isinstance(value, Section)]

    def interval(self, *key: str) -> tuple[float, float]:
        """The 95% interval of a figure such as `("groups", "Asian", "fmr")`, or two NaNs."""
        if (estimate := estimates_in(self).get(key)) is not None:
            return estimate.low, estimate.high
        found: Any = self.to_dict()
        for part in key:
            found = found.get(part, {}) if isinstance(found, dict) else {}
        if isinstance(found, dict | list):
            raise LfaceError(f"There is no figure {'.'.join(key)!r}.")
        return math.nan, math.nan

    def to_dict(self) -> dict[str, Any]:
        """What metrics.json holds."""
        intervals: dict[str, Any] = {}
        reasons = {}
        for key, estimate in estimates_in(self).items():
            if estimate.interval:
                put(
                    intervals, key, None if math.isnan(estimate.low) else as_json(estimate.interval)
                )
            if not estimate.known:
                reasons[".".join(key)] = estimate.reason
        if not self.person_names:
            reasons |= dict.fromkeys(("people", "per_person"), "the scores have no paths")
        elif not self.per_person:
            reasons["per_person"] = self.eer.reason
        content = {"name": self.name, **as_json(self), "intervals": intervals, "reasons": reasons}
        return dict(json.loads(stamp("evaluation", content)))
