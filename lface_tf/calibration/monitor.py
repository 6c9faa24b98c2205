"""`lface monitor` and `lf.monitor`: look for signs that a threshold no longer holds.

The photos have no names, so it links them into people, and takes every other pair for an impostor
pair. It is an alarm: it names the problems that the traffic shows, and proves nothing when it finds
none.
"""

import collections
import dataclasses
import functools
import itertools
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lface_tf.audit.page import render_page
from lface_tf.audit.provenance import Provenance, content_digest, provenance_of, shell_command
from lface_tf.audit.stored import METRICS, REPORT, as_json
from lface_tf.calibration.calibrate import CalibrateConfig
from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.fitting import MIN_PEOPLE, find_looks
from lface_tf.calibration.formulas import MOST_FACES, CohortSample, chunks
from lface_tf.calibration.linking import (
    PHOTOS_PER_VISITOR,
    Links,
    disagreement,
    find_merged_people,
    first_photos,
    kept_photos,
    link,
)
from lface_tf.errors import STATUS
from lface_tf.formats.embeddings import Embeddings
from lface_tf.metrics.intervals import RateEvidence, interval, person_weights
from lface_tf.metrics.lookalikes import SHARE, Population, draw, high_percentile, impostor_pairs
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import count_errors
from lface_tf.metrics.templates import Templates, unit
from lface_tf.models.embed import open_images
from lface_tf.models.settings import PhotoOptions
from lface_tf.options import PathLike, command, reads, writes
from lface_tf.storage import replacing_files, stamp, write_text
from lface_tf.text import paragraphs, percent, printable, round_percent, table, times

# The problems that traffic can show, with the verdict of each. A cause comes before its effects.
PROBLEMS = {
    "camera": "fails",
    "other_model": "fails",
    "few_faces": "undecided",
    "over_limit": "fails",
    "unlike_cohort": "undecided",
    "maybe_over_limit": "undecided",
    "crowd": "undecided",
    "few_people": "undecided",
}
# An FMR over this many times the target is a problem.
TOLERANCE = 2
MAX_SAMPLED_PHOTOS = 10_000
# The largest shares that are no problem: of photos with no face, and of people unlike the cohort's.
_MOST_FAILED, _MOST_UNLIKE = 0.05, 0.05
# Traffic can show a problem only if an FMR at the limit would give this many false matches.
_FEWEST_MATCHES = 3
# Two embeddings with a higher cosine than this are of one frame, which a stuck camera repeats.
_SAME_FRAME, _FRAME_PROBES = 1 - 1e-7, 500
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


@dataclasses.dataclass(frozen=True)
class LinkedRate:
    """An FMR among photos that were linked into people.

    Attributes:
        interval: it allows for the sample of people, and for doubtful links.
        at_least: the interval's lower end, supposing that the links can be trusted.
        cannot_tell: why `fmr` may be far from what true names would give, or "".
    """

    fmr: float = math.nan
    interval: tuple[float, float] = (0.0, 1.0)
    at_least: float = 0.0
    cannot_tell: str = ""


@dataclasses.dataclass(frozen=True)
class Novelty:
    """The share of the traffic's people who are unlike the cohort, and what chance would give."""

    share: float
    by_chance: float


@dataclasses.dataclass(frozen=True, repr=False)
class Monitoring:
    """What `lf.monitor` returns. It holds no face and no name. A notebook shows it as its page.

    An FMR is at the calibration's threshold, or is NaN if it is unknown.

    Attributes:
        problems: those of `PROBLEMS` that the traffic shows, in that order.
        threshold_for: whom the threshold was set for: "everyone" or "lookalikes".
        photos: how many were given. `sampled` of them were looked at.
        people: how many the faces were linked into. `most_photos` are of one of them.
        crowded_photos: how many were linked into one visitor, but seem to be of several people.
        failures: how many of the sampled photos gave no usable face, by their status. Many copies
            of one frame count too, as "frozen".
        unlike_cohort: None where there are too few people to say.
        calibrate_command: the command that calibrates on this traffic. It runs from any folder.
    """

    problems: list[str]
    threshold: float
    threshold_for: str
    target_fmr: float
    everyone: LinkedRate
    lookalikes: LinkedRate
    photos: int
    sampled: int
    people: int
    most_photos: int
    crowded_photos: int
    failures: dict[str, int]
    unlike_cohort: Novelty | None
    provenance: Provenance
    calibrate_command: str

    @property
    def verdict(self) -> Literal["meets", "fails", "undecided"]:
        if any(PROBLEMS[problem] == "fails" for problem in self.problems):
            return "fails"
        return "undecided" if self.problems else "meets"

    @property
    def limit(self) -> float:
        return TOLERANCE * self.target_fmr

    @property
    def other_model(self) -> bool:
        return "other_model" in self.problems

    @property
    def promised(self) -> LinkedRate:
        """The rate of those whom the threshold was set for."""
        return self.everyone if self.threshold_for == "everyone" else self.lookalikes

    @property
    def fmr(self) -> float:
        return self.promised.fmr

    @property
    def interval(self) -> tuple[float, float]:
        return self.promised.interval

    @property
    def cannot_tell(self) -> str:
        return self.promised.cannot_tell

    @property
    def over_target(self) -> float:
        return self.fmr / self.target_fmr

    @property
    def everyones_fmr(self) -> float:
        return self.everyone.fmr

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
        everyone = f"Everyone's FMR is {percent(self.everyone.fmr)}."
        if math.isnan(self.lookalikes.fmr):
            return f"Unknown, since these embeddings do not show who looks alike. {everyone}"
        lookalikes = percent(self.lookalikes.fmr)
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
        return dict(as_json(derived | dataclasses.asdict(self)))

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
        value, low, high = map(percent, (rate.fmr, *rate.interval))
        return value, f"{low} to {high}; {times(rate.fmr / self.target_fmr)} the target"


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
    traffic = images.try_to_embed(_sample_paths(paths))
    provenance = provenance_of(
        shell_command("monitor", config),
        config,
        model=traffic.model,
        calibration=calibration,
        photos=content_digest([traffic.vectors]),
        photos_from="embeddings",
    )
    again = _command_with_whole_paths(_recalibration_settings(config, calibration))
    result = _assess(calibration, traffic, len(paths), provenance, again)
    result.save(config.output)
    return result


def monitor_command(config: MonitorConfig) -> int:
    """Monitors, prints the summary, and returns the verdict's exit status."""
    result = monitor(**vars(config))
    print(result.summary())
    print(f"\nReport:  {Path(config.output, REPORT)}\nFigures: {Path(config.output, METRICS)}")
    return STATUS[result.verdict]


def _sample_paths(paths: list[str]) -> list[str]:
    """Returns all the paths, or `MAX_SAMPLED_PHOTOS` of them that are drawn at random."""
    rows = np.random.default_rng(0).permutation(len(paths))[:MAX_SAMPLED_PHOTOS]
    return [paths[row] for row in np.sort(rows)]


def _assess(
    calibration: Calibration,
    traffic: Embeddings,
    photos: int,
    provenance: Provenance,
    calibrate_command: str,
) -> Monitoring:
    """Finds the problems in `traffic`, which is a sample of this many `photos`."""
    sampled, problems = len(traffic.paths) + len(traffic.failures), set[str]()
    failures = collections.Counter(why.status for why in traffic.failures.values())
    if (frozen := _most_copies(traffic.vectors)) > PHOTOS_PER_VISITOR:
        failures["frozen"] = frozen
    if _is_over(failures.total(), sampled, _MOST_FAILED) or not traffic.paths:
        problems.add("camera")
    everyone = lookalikes = LinkedRate(cannot_tell="no photo gave a face")
    photos_each, crowded, novelty = np.zeros(0, int), 0, None

    if traffic.paths:
        features = traffic.features
        calibration.check_model(traffic.model, traffic.vectors.shape[1])
        calibration.check_features(
            traffic.features_model, 0 if features is None else features.shape[1]
        )
        links, cohort_links = (
            link(vectors)
            for vectors in (traffic.vectors, calibration.cohort.embeddings[:MOST_FACES])
        )
        faces = CohortSample(unit(traffic.vectors), links.usual, features)
        photos_each = np.bincount(links.usual)
        people = len(photos_each)
        can_link = links.are_clear or cohort_links.are_clear
        everyone, lookalikes = _measure_rates(calibration, faces, links, can_link)

        # Each person counts by one photo. Faces are compared by their broad appearance where the
        # calibration has features, and otherwise by their embeddings.
        visitors, cohort_firsts = (
            faces.take(first_photos(links.usual)),
            first_photos(cohort_links.usual),
        )
        traffic_vectors, cohort_vectors = calibration.cohort.likenesses(
            visitors.embeddings, visitors.features
        )
        novelty = measure_novelty(traffic_vectors, cohort_vectors[cohort_firsts])

        problems |= _rate_problems(calibration, everyone, lookalikes)
        has_fingerprints = traffic.model and calibration.model
        if not has_fingerprints and calibration.looks_foreign(visitors.embeddings):
            problems.add("other_model")
        if novelty and _is_over(novelty.share * people, people, _MOST_UNLIKE):
            problems.add("unlike_cohort")
        if crowded := int(find_merged_people(faces.embeddings, faces.people).sum()):
            problems.add("crowd")
        if math.comb(people, 2) * TOLERANCE * calibration.fmr < _FEWEST_MATCHES:
            problems.add("few_people")

    return Monitoring(
        problems=[problem for problem in PROBLEMS if problem in problems],
        threshold=calibration.threshold,
        threshold_for=calibration.threshold_for,
        target_fmr=calibration.fmr,
        everyone=everyone,
        lookalikes=lookalikes,
        photos=photos,
        sampled=sampled,
        people=len(photos_each),
        most_photos=int(photos_each.max(initial=0)),
        crowded_photos=crowded,
        failures=dict(failures),
        unlike_cohort=novelty,
        provenance=provenance,
        calibrate_command=calibrate_command,
    )


def _most_copies(embeddings: np.ndarray) -> int:
    """How many photos have the commonest embedding. A few probes find any that is common."""
    faces = unit(embeddings)
    probes = faces[:: 1 + len(faces) // _FRAME_PROBES]
    return int(np.count_nonzero(probes @ faces.T > _SAME_FRAME, axis=1).max(initial=0))


def _is_over(count: float, total: int, share: float) -> bool:
    """Whether `count` is over that share of `total` by more than two standard errors."""
    return count > share * total + 2 * math.sqrt(share * total)


# The FMRs

# If this share of all pairs match, the photos may be those of a handful of people.
_HANDFUL_FMR = 0.15
# Look-alikes match about this many times as often as everyone does.
_LOOKALIKES_OVER_EVERYONE = 10
# With fewer people in a neighbourhood, one false match would be several times the usual target.
_FEWEST_NEIGHBOURS = 50
# Where no false match is seen, up to this many could be expected (the rule of three).
_UNSEEN_MATCHES = 3
_REPLICATES = 200
# The 95th percentile of another draw of neighbourhoods lies between these percentiles of ours.
_OTHER_DRAWS = 92, 98


class _FmrInterval(NamedTuple):
    """An FMR under one set of links, with its 95% interval over people."""

    value: float
    low: float
    high: float


def _measure_rates(
    calibration: Calibration, faces: CohortSample, links: Links, can_link: bool
) -> tuple[LinkedRate, LinkedRate]:
    """Returns everyone's FMR and the look-alikes'. Each interval spans strict and loose links."""
    if len(np.unique(faces.people)) < MIN_PEOPLE:
        unknown = LinkedRate(cannot_tell=f"there seem to be fewer than {MIN_PEOPLE} people")
        return unknown, unknown
    templates = calibration.templates(faces.embeddings, faces.features)

    def measure(rate_of: Callable[..., _FmrInterval], rows: np.ndarray) -> LinkedRate:
        strict, usual, loose = (
            rate_of(templates.take(rows), people[rows], calibration.threshold)
            for people in (links.strict, links.usual, links.loose)
        )
        low, high = min(loose.low, usual.low), max(strict.high, usual.high)
        if can_link:
            return LinkedRate(
                usual.value, (low, high), low, disagreement(strict.value, loose.value)
            )
        # Unlinked genuine pairs can only raise the rate, so its upper end still holds.
        doubt = "the model may be too weak to show who came twice"
        return LinkedRate(usual.value, (0.0, high), low, doubt)

    kept = kept_photos(links.usual)
    everyone = measure(_everyones_fmr, kept)
    if everyone.fmr > max(_HANDFUL_FMR, 2 * TOLERANCE * calibration.fmr):
        unknown = LinkedRate(cannot_tell=f"{everyone.fmr:.0%} of all pairs match")
        return unknown, unknown
    looks, reason = find_looks(faces.take(kept))
    if looks is None:
        return everyone, LinkedRate(cannot_tell=reason)
    # As in a calibration, two photos of a person count. A frequent visitor would fill a
    # neighbourhood, and each photo of theirs that was not linked would match all the others.
    two_each = kept_photos(links.usual[kept], 2)
    share = max(SHARE, _FEWEST_NEIGHBOURS / (links.usual.max() + 1))
    neighbourhoods = draw(looks[two_each], np.random.default_rng(0), share)
    rate_of = functools.partial(_lookalikes_fmr, neighbourhoods=neighbourhoods)
    lookalikes = measure(rate_of, kept[two_each])
    # Among a few people, the look-alikes' rate is no surer than everyone's.
    ends = lookalikes.interval[0], max(lookalikes.interval[1], everyone.interval[1])
    return everyone, dataclasses.replace(lookalikes, interval=ends)


def _rate_problems(
    calibration: Calibration, everyone: LinkedRate, lookalikes: LinkedRate
) -> set[str]:
    """The look-alikes are judged whomever the threshold is for, since they are served worst.

    Their rate is a high percentile of noisy rates, and is often over the limit by chance. So it
    is a problem only if its lower end is over half the target as well.
    """
    target, limit = calibration.fmr, TOLERANCE * calibration.fmr
    if math.isnan(everyone.fmr):
        return {"few_faces"}
    if any(rate.interval[0] > limit for rate in (everyone, lookalikes)):
        return {"over_limit"}
    judged = [(rate.fmr, rate.at_least) for rate in (everyone, lookalikes)]
    if calibration.threshold_for == "lookalikes" and math.isnan(lookalikes.fmr):
        times = _LOOKALIKES_OVER_EVERYONE
        judged.append((times * everyone.fmr, times * everyone.at_least))
    seems_over = any(fmr > limit and at_least > target / 2 for fmr, at_least in judged)
    return {"maybe_over_limit"} if seems_over else set()


def _everyones_fmr(templates: Templates, people: np.ndarray, threshold: float) -> _FmrInterval:
    errors = count_errors(AllPairs(templates, people, people.max() + 1), [threshold])
    evidence = RateEvidence.of_errors(errors["fmr"])
    return _FmrInterval(evidence.rate, *evidence.interval())


def _lookalikes_fmr(
    templates: Templates, people: np.ndarray, threshold: float, neighbourhoods: np.ndarray
) -> _FmrInterval:
    """The 95th percentile of the neighbourhoods' FMRs.

    Noise in those rates raises their percentile, so the interval's ends are found in two ways. The
    lower is a percentile of the neighbourhoods' lower ends. The upper comes from a bootstrap.
    """
    population = Population(templates, people)
    copies = np.stack(list(person_weights(population.num_people, _REPLICATES, seed=0)), axis=1)
    rates, lows, resampled, sizes = [], [], [], []
    for members in neighbourhoods:
        tail = population.tail(members, threshold, fmr=0)
        if not tail.impostors:
            continue
        evidence = tail.evidence(threshold)
        matched = tail.pairs.where(tail.pairs.scores > np.float32(threshold))
        present = tail.photos > 0
        pairs = impostor_pairs(tail.photos[present, None] * copies[present])
        resampled.append((copies[matched.a] * copies[matched.b]).sum(axis=0) / np.maximum(pairs, 1))
        rates.append(evidence.rate)
        lows.append(evidence.interval()[0])
        sizes.append(tail.impostors)
    if not rates:
        return _FmrInterval(math.nan, 0.0, 1.0)
    rate, replicates = float(high_percentile(np.array(rates))), high_percentile(np.array(resampled))
    high = max(
        rate + interval(replicates)[1] - np.median(replicates),
        rate + _UNSEEN_MATCHES / np.median(sizes),
        np.percentile(rates, _OTHER_DRAWS[1]),
    )
    return _FmrInterval(rate, float(np.percentile(lows, _OTHER_DRAWS[0])), min(1.0, float(high)))


# People who are unlike the cohort

# At most this share of people like the cohort's are called unlike it by chance.
_CHANCE = 0.01


def measure_novelty(traffic: np.ndarray, cohort: np.ndarray) -> Novelty | None:
    """Takes one unit vector for each person, and returns None if the traffic has too few.

    A face is unlike the cohort if several other visitors are nearer to it than any of the cohort.
    How often that happens by chance follows from the two sets' sizes alone, whatever the model.
    """
    others = len(traffic) - 1
    if others < 1:
        return None
    visitors_share = others / (others + len(cohort))
    nearer = math.ceil(math.log(_CHANCE) / math.log(visitors_share))
    if nearer > others:
        return None
    novel = 0
    for rows in chunks(len(traffic)):
        nearest = (traffic[rows] @ cohort.T).max(axis=1, keepdims=True)
        alike = traffic[rows] @ traffic.T
        alike[np.arange(len(alike)), np.arange(len(traffic))[rows]] = -np.inf
        novel += int(np.count_nonzero(np.count_nonzero(alike > nearest, axis=1) >= nearer))
    return Novelty(novel / len(traffic), visitors_share**nearer)


# The advised command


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
