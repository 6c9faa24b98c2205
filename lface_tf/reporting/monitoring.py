"""What `monitor` found, as a program gets it, in words, and as a page."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from lface_tf.calibration.linked_rates import MOST_PHOTOS
from lface_tf.evaluation import words
from lface_tf.evaluation.provenance import Provenance
from lface_tf.evaluation.stored import METRICS, REPORT
from lface_tf.evaluation.traffic import TOLERANCE, TrafficMetrics
from lface_tf.metrics.catalogue import FMR, round_percent
from lface_tf.reporting.pages import render_page
from lface_tf.reporting.text import paragraphs, printable, table
from lface_tf.storage import replacing_files, stamp, write_text

# Shares that are pointed out: of people unlike the cohort's, and of photos that gave no face.
_MANY_UNLIKE, _MANY_FAILED = 0.05, 0.05
_ONE_VISITOR = 0.05
_FAR_UNDER = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Monitoring(TrafficMetrics):
    """What `lf.monitor` returns. It holds no face and no name. A notebook shows it as its page.

    Attributes:
        calibrate_command: the command that calibrates on this traffic, with no absolute path.
        local_command: the same with the paths as they were given. It is printed, and not stored.
    """

    provenance: Provenance
    calibrate_command: str
    local_command: str

    @property
    def finding(self) -> str:
        """The reason for the verdict."""
        subject = f"{self._whose} FMR"
        limit = f"{round_percent(self.limit)}, which is {TOLERANCE} times the target"
        if self.verdict == "meets":
            return f"The threshold holds. {subject} is surely under {limit}."
        if self.verdict == "fails":
            return f"The threshold does not hold here. {subject} is surely over {limit}."
        return f"{subject} may be under or over {limit}."

    @property
    def advice(self) -> str:
        """What to do."""
        calibrate = f"Calibrate on this traffic: `{self.calibrate_command}`"
        if self.other_model:
            return "First check that this model is the one that the calibration was made for."
        if self.verdict == "fails":
            return calibrate
        if self.verdict == "undecided" and self.cannot_tell:
            return "Monitor a longer period, or name some of these photos and evaluate them."
        if self.verdict == "undecided":
            more = "Monitor a longer period, with more people."
            return f"{more} Or play safe. {calibrate}" if self.fmr > self.limit else more
        if self._many_unlike:
            return f"People unlike the cohort's may match each other too often. {calibrate}"
        if self.threshold_for == "everyone" and self.interval[1] < self.target_fmr / _FAR_UNDER:
            return f"The threshold is stricter here than the target needs. {calibrate}"
        return "Nothing. Monitor the next period."

    @property
    def cautions(self) -> list[str]:
        """What a reader must know before trusting the figures."""
        found = []
        if self.cannot_tell:
            found.append(f"Without names, it cannot tell the FMR closely: {self.cannot_tell}.")
        if self.other_model:
            found.append("These embeddings lie unlike the cohort's, as another model's would.")
        if self.most_photos > max(MOST_PHOTOS, _ONE_VISITOR * self.sampled):
            found.append(
                f"{self.most_photos:,} photos were taken for one person. If nobody came that "
                "often, the model cannot tell some people apart, and the FMR leaves them out."
            )
        if (failed := sum(self.failures.values()) / self.sampled) > _MANY_FAILED:
            found.append(f"{failed:.0%} of the photos gave no face. Check the camera and light.")
        return found

    def figures(self) -> list[list[str]]:
        """Each one's name, its value, and what to read it by."""
        rows = [[f"{self._whose} FMR", *self._fmr_cells()]]
        if self.threshold_for == "lookalikes":
            rows.append(["Everyone's FMR", FMR.format(self.everyones_fmr), ""])
        if unlike := self.unlike_cohort:
            chance = f"{unlike.by_chance:.1%} would be by chance"
            rows.append(["People unlike any in the cohort", f"{unlike.share:.1%}", chance])
        failed = sum(self.failures.values())
        kinds = ", ".join(f"{count:,} {status}" for status, count in sorted(self.failures.items()))
        return [*rows, ["Photos that gave no face", f"{failed / self.sampled:.1%}", kinds]]

    def scope(self) -> str:
        """What was looked at."""
        photos = words.counted(self.photos, "photo")
        if self.sampled < self.photos:
            photos = f"A sample of {self.sampled:,} of the {photos}"
        return (
            f"{photos}, linked into {words.people(self.people)}. The threshold is "
            f"{self.threshold:.4f}, for an FMR of {round_percent(self.target_fmr)}."
        )

    def summary(self) -> str:
        """What `lface monitor` prints, without the cautions."""
        command = f"\n  {printable(self.local_command)}"
        advice = "What to do: " + self.advice.replace(f" `{self.calibrate_command}`", command)
        verdict = paragraphs([f"Verdict: {self.verdict}. {self.finding}"])
        return f"{paragraphs([self.scope()])}\n\n{table(self.figures())}\n\n{verdict}\n{advice}"

    def to_dict(self) -> dict[str, Any]:
        """What metrics.json holds. A figure that is unknown is None."""
        derived = {"limit": self.limit, "over_target": self.over_target}
        values = dataclasses.asdict(self) | derived | {"interval": list(self.interval)}
        values |= {"advice": self.advice, "cautions": self.cautions}
        del values["local_command"]
        unknown = [key for key, own in values.items() if isinstance(own, float) and math.isnan(own)]
        return values | dict.fromkeys(unknown)

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface monitor` writes, and returns the report's path."""
        with replacing_files(Path(folder), "monitoring") as draft:
            write_text(draft / REPORT, self._repr_html_())
            write_text(draft / METRICS, stamp("monitoring", self.to_dict()))
        return Path(folder, REPORT)

    def __repr__(self) -> str:
        return f"{self.summary()}\n\n{paragraphs(self.cautions, 'Warning: ')}".rstrip()

    def _repr_html_(self) -> str:
        title = "Does the threshold still hold?"
        return render_page("monitor.html", title=title, provenance=self.provenance, result=self)

    @property
    def _whose(self) -> str:
        return "Everyone's" if self.threshold_for == "everyone" else "The look-alikes'"

    @property
    def _many_unlike(self) -> bool:
        return self.unlike_cohort is not None and self.unlike_cohort.share > _MANY_UNLIKE

    def _fmr_cells(self) -> tuple[str, str]:
        if math.isnan(self.fmr):
            return "cannot tell", ""
        between = " to ".join(map(FMR.format, self.interval))
        if self.cannot_tell:
            return between, "it cannot tell more closely"
        return FMR.format(self.fmr), f"{between}; {self.over_target:.2g} times the target"
