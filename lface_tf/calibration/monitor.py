"""`lface monitor` and `lf.monitor`: puts what `traffic` measures into words, a page and advice."""

import dataclasses
import itertools
import math
import shlex
from pathlib import Path
from typing import Any

from lface_tf.audit.page import render_page
from lface_tf.audit.provenance import Provenance, content_digest, provenance_of, shell_command
from lface_tf.audit.stored import METRICS, REPORT
from lface_tf.calibration.calibrate import CalibrateConfig
from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.traffic import (
    TOLERANCE,
    LinkedRate,
    TrafficMetrics,
    assess_traffic,
    sample_paths,
)
from lface_tf.errors import STATUS
from lface_tf.models.embed import open_images
from lface_tf.models.settings import PhotoOptions
from lface_tf.options import PathLike, command, reads, writes
from lface_tf.storage import replacing_files, stamp, write_text
from lface_tf.text import paragraphs, printable, round_percent, table

# Fewer people than this would make a poor cohort, so we do not advise calibrating on them.
_FEWEST_TO_CALIBRATE = 100
# The properties that metrics.json holds beside the fields.
_STORED_PROPERTIES = (
    "verdict", "advice", "cautions", "fmr", "interval", "over_target", "limit", "everyones_fmr",
    "cannot_tell", "other_model",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorConfig(PhotoOptions):
    """Check on a period's nameless traffic whether a calibration's threshold still holds."""

    images: PathLike = reads("A folder of the period's photos, for --model. No name is read.")
    embeddings: PathLike = reads("The period's embeddings, as `lface embed` writes them.")
    calibration: PathLike = reads("The file from `lface calibrate` that is in use.", required=True)
    output: PathLike = writes(
        "The folder for report.html and metrics.json. The exit status is 0 for meets, 3 for fails "
        "and 4 for undecided.",
        default="runs/monitor",
        kind="monitoring",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings")


@dataclasses.dataclass(frozen=True, repr=False)
class Monitoring(TrafficMetrics):
    """What `lf.monitor` returns. It holds no face and no name. A notebook shows it as its page.

    Attributes:
        calibrate_command: the command that calibrates on this traffic. It runs from any folder.
    """

    provenance: Provenance
    calibrate_command: str

    @property
    def finding(self) -> str:
        """The reason for the verdict."""
        return self._describe(self.problems[0]) if self.problems else "Nothing points to a problem."

    @property
    def cautions(self) -> list[str]:
        """The problems after the first. None is given after a wrong model or too few faces."""
        if self.problems[:1] in (["other_model"], ["few_faces"]):
            return []
        return [self._describe(problem) for problem in self.problems[1:]]

    @property
    def advice(self) -> str:
        """The next step, with its cause and any command."""
        step, command = self.next_step()
        return f"{step} `{command}`" if command else step

    def next_step(self) -> tuple[str, str]:
        """Returns what to do as a sentence, and the command that does it or ""."""
        problem = self.problems[0] if self.problems else ""
        if problem == "camera":
            return "Check the camera and the light, then monitor new photos.", ""
        if problem == "few_faces":
            return "Check that the camera is not frozen, then monitor a longer period.", ""
        if "crowd" in self.problems and problem != "other_model":
            step = "Some look-alikes pass for one person. File the photos by name, and calibrate."
            return step, ""
        if problem == "few_people":
            return "Monitor a longer period, with more people.", ""
        if not problem and self.threshold_for == "lookalikes":
            return "Nothing. Monitor the next period.", ""

        if problem == "other_model":
            step = "Go back to the model that the calibration was made for, or calibrate this one"
        elif "unlike_cohort" in self.problems:
            step = (
                "These faces are unlike the cohort's. Unless the camera or the model has changed "
                "by mistake, calibrate on them"
            )
        elif self.threshold_for == "everyone":
            step = "A threshold for everyone does not protect look-alikes. Calibrate for them"
        else:
            step = "Strangers match too often here. Calibrate on this traffic"
        if self.people < _FEWEST_TO_CALIBRATE:
            return f"{step}, once you have photos of {_FEWEST_TO_CALIBRATE} people or more.", ""
        return f"{step}:", self.calibrate_command

    def scope(self) -> str:
        """The threshold, and whom it was set for."""
        whom = "everyone" if self.threshold_for == "everyone" else "look-alikes"
        target = round_percent(self.target_fmr)
        return f"The threshold is {self.threshold:.4f}, for an FMR of {target} among {whom}."

    def served_worst(self) -> str:
        """Who is falsely matched most often, as far as traffic without names can show it."""
        if math.isnan(self.everyone.fmr):
            return "Unknown, since no FMR can be measured."
        everyone = f"Everyone's FMR is {_percent(self.everyone.fmr)}."
        if math.isnan(self.lookalikes.fmr):
            return f"Unknown, since these embeddings do not show who looks alike. {everyone}"
        lookalikes = _percent(self.lookalikes.fmr)
        return f"The faces that most resemble each other (look-alikes), at {lookalikes}. {everyone}"

    def figures(self) -> list[list[str]]:
        """Each figure's name, value and context. Those who are served worst come first."""
        rows = [
            ["Look-alikes' FMR", *self._rate_cells(self.lookalikes)],
            ["Everyone's FMR", *self._rate_cells(self.everyone)],
        ]
        if unlike := self.unlike_cohort:
            chance = f"of {self.people:,} people; {unlike.by_chance:.1%} would be by chance"
            rows.append(["Unlike the cohort", f"{unlike.share:.1%}", chance])
        photos = f"of {self.sampled:,} photos"
        if self.sampled < self.photos:
            photos += f", drawn from {self.photos:,}"
        return [*rows, ["No usable face", f"{self._failed_share:.1%}", photos]]

    def summary(self) -> str:
        """What `lface monitor` prints."""
        step, command = self.next_step()
        verdict = paragraphs([f"Verdict: {self.verdict}. {self.finding}", *self.cautions])
        advice = paragraphs([step], "What to do: ")
        if command:
            advice += f"\n  {printable(command)}"
        return f"{verdict}\n{self.scope()}\n\n{table(self.figures())}\n\n{advice}"

    def to_dict(self) -> dict[str, Any]:
        """What metrics.json holds. A figure that is unknown is None."""
        derived = {name: getattr(self, name) for name in _STORED_PROPERTIES}
        return _for_json(derived | dataclasses.asdict(self))

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface monitor` writes, and returns the report's path."""
        with replacing_files(Path(folder), "monitoring") as draft:
            write_text(draft / REPORT, self._repr_html_())
            write_text(draft / METRICS, stamp("monitoring", self.to_dict()))
        return Path(folder, REPORT)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        title = "Does the threshold still hold?"
        return render_page("monitor.html", title=title, provenance=self.provenance, result=self)

    @property
    def _failed_share(self) -> float:
        return sum(self.failures.values()) / self.sampled

    def _describe(self, problem: str) -> str:
        limit = f"{TOLERANCE} times the target"
        whose = "Everyone's" if self.everyone.fmr > self.limit else "The look-alikes'"
        unlike = self.unlike_cohort.share if self.unlike_cohort else 0
        return {
            "camera": f"{self._failed_share:.1%} of the photos gave no usable face.",
            "other_model": "These embeddings seem to come from another model than the cohort's.",
            "few_faces": f"No FMR can be measured: {self.everyone.cannot_tell}.",
            "over_limit": f"{whose} FMR is over {limit}.",
            "unlike_cohort": f"{unlike:.1%} of the people are unlike anyone in the cohort.",
            "maybe_over_limit": f"{whose} FMR seems to be over {limit}.",
            "crowd": f"{self.crowded_photos:,} photos pass for one visitor, but may be of several "
            "people whom the model cannot tell apart.",
            "few_people": f"{self.people:,} people are too few to show a problem.",
        }[problem]

    def _rate_cells(self, rate: LinkedRate) -> tuple[str, str]:
        if math.isnan(rate.fmr):
            if math.isnan(self.everyone.fmr):
                return "unknown", ""
            return "unknown", "it needs the features that `lface embed` writes"
        value, low, high = map(_percent, (rate.fmr, *rate.interval))
        return value, f"{low} to {high}; {_two_digits(rate.fmr / self.target_fmr)} times the target"


@command(MonitorConfig)
def monitor(config: MonitorConfig) -> Monitoring:
    """Checks a calibration's threshold on nameless traffic, and writes the report to `output`.

    It takes `lface monitor`'s flags.

    >>> _ = lf.calibrate(model="run", images="photos", fmr=0.1, output="calibration.npz")
    >>> result = lf.monitor(calibration="calibration.npz", model="run", images="photos")
    >>> result.photos, result.limit
    (96, 0.2)
    """
    calibration = Calibration.load(config.calibration)
    images = open_images(config, config.embeddings, gate_aligned=True)
    paths = images.subset(config.subset)
    traffic = images.try_to_embed(sample_paths(paths))
    metrics = assess_traffic(calibration, traffic, len(paths))
    provenance = provenance_of(
        shell_command("monitor", config),
        config,
        model=traffic.model,
        calibration=calibration,
        photos=content_digest([traffic.vectors]),
        photos_from="embeddings",
    )
    again = _command_with_whole_paths(_recalibration_settings(config, calibration))
    result = Monitoring(**vars(metrics), provenance=provenance, calibrate_command=again)
    result.save(config.output)
    return result


def monitor_command(config: MonitorConfig) -> int:
    """Monitors, prints the summary, and returns the verdict's exit status."""
    result = monitor(**vars(config))
    print(result.summary())
    print(f"\nReport:  {Path(config.output, REPORT)}\nFigures: {Path(config.output, METRICS)}")
    return STATUS[result.verdict]


def _recalibration_settings(config: MonitorConfig, calibration: Calibration) -> CalibrateConfig:
    """The settings that calibrate on the traffic, into a new file beside the report's folder."""
    photos = {field.name: getattr(config, field.name) for field in dataclasses.fields(PhotoOptions)}
    if config.model and calibration.needs_features:
        photos["appearance_from"] = config.appearance_from or calibration.features_path
    folder = Path(config.output).resolve().parent
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    files = (folder / f"recalibrated{suffix}.npz" for suffix in suffixes)
    return CalibrateConfig(
        **photos,
        embeddings=config.embeddings,
        nameless=True,
        method=calibration.name or "auto",
        fmr=calibration.fmr,
        output=next(file for file in files if not file.exists()),
    )


def _command_with_whole_paths(config: CalibrateConfig) -> str:
    """It runs from any folder. `~` stands for the home folder, whose path may name the user."""
    flags = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if value == field.default:
            continue
        if "role" in field.metadata and value not in field.metadata.get("names", ()):
            value = Path(value).resolve()
            if value.is_relative_to(Path.home()):
                value = "~" / value.relative_to(Path.home())
        flags.append(f"--{field.name}" if value is True else f"--{field.name}={value}")
    return shlex.join(["lface", "calibrate", *flags])


def _percent(rate: float) -> str:
    return f"{_two_digits(100 * rate)}%"


def _two_digits(value: float) -> str:
    """Two significant digits, or all those before the point, and never an exponent."""
    decimals = max(0, 1 - math.floor(math.log10(float(f"{value:.2g}")))) if value else 0
    return f"{value:,.{decimals}f}"


def _for_json(value: Any) -> Any:
    """Turns tuples into lists, and NaN into None."""
    if isinstance(value, dict):
        return {key: _for_json(own) for key, own in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return None if isinstance(value, float) and math.isnan(value) else value
