"""`lf.study`."""

import dataclasses
import hashlib
import logging
import os
import signal
import sys
import tempfile
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import joblib
from joblib.externals.loky import ProcessPoolExecutor

from lface_tf.audit.compare import compare
from lface_tf.audit.evaluate import evaluate
from lface_tf.audit.settings import EvaluateConfig
from lface_tf.calibration.calibrate import calibrate
from lface_tf.calibration.methods import METHODS
from lface_tf.data.prepare import DEMO, unpack_demo
from lface_tf.data.prepared import PreparedData, is_prepared, own_name
from lface_tf.data.sources import read_source
from lface_tf.errors import STATUS, LfaceError, some_of
from lface_tf.flags import Setting, read_flagfile, read_settings
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folders import list_folder, people_of, person_of
from lface_tf.formats.image_lists import select_subset
from lface_tf.formats.protocols import read_pairs
from lface_tf.heads.registry import HEADS
from lface_tf.models.embed import embed
from lface_tf.options import Options, PathLike, check_inputs, command, option, reads, writes
from lface_tf.runtime import THREAD_VARIABLES, end_with, start_tensorflow
from lface_tf.storage import read_stamped, replacing_files, stamp, write_text
from lface_tf.training.command import Diverged, train
from lface_tf.training.run import RunFolder, is_intact, read_progress
from lface_tf.training.settings import IMPLIED, PLUGINS, TrainConfig
from lface_tf.training.study_table import Table

# MERGED: The settings of `study`.


# ruff: noqa: RUF009


_EVALUATE = {field.name: field for field in dataclasses.fields(EvaluateConfig)}


def _as_in_evaluate(name: str) -> Any:
    return dataclasses.field(default=_EVALUATE[name].default, metadata=_EVALUATE[name].metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(Options):
    """Train several methods by one recipe, audit each, and write the paper's table."""

    recipe: PathLike = reads("The flagfile of `lface train` that all methods share.", required=True)
    data: PathLike = reads("The training set. Default: the recipe's.", names=("demo",))
    methods: str = option(
        "arcface,labellessface",
        "Heads, with commas between, each with any of train's settings after colons, as in "
        "labellessface:gamma=3:h=0. The first is the baseline.",
    )
    seeds: int = option(
        3, "Runs of each method. One may have its own, as in cifp:seeds=1.", at_least=1, at_most=100
    )
    plugins: str = option("", PLUGINS)
    jobs: int = option(1, "Runs side by side. They share the cores.", at_least=1, at_most=256)

    images: PathLike = reads("The test photos, as <person>/<photo>.")
    subset: PathLike = _as_in_evaluate("subset")
    pairs: PathLike = _as_in_evaluate("pairs")
    skip_missing: bool = _as_in_evaluate("skip_missing")
    align: str = _as_in_evaluate("align")
    landmarks: PathLike = _as_in_evaluate("landmarks")
    detector: PathLike = _as_in_evaluate("detector")
    person_depth: int = _as_in_evaluate("person_depth")
    attributes: PathLike = _as_in_evaluate("attributes")
    groups: str = _as_in_evaluate("groups")
    fmr: float = option(1e-3, "The overall FMR that sets each threshold.", above=0, below=1)
    bootstrap: int = _as_in_evaluate("bootstrap")

    cohort: PathLike = reads(
        "Also give each row calibrated, on other people: a folder, or a list of `images`."
    )
    calibration_method: str = option("auto", "How to calibrate.", choices=METHODS)
    output: PathLike = writes(
        "The folder for the runs and the table. An existing study resumes.",
        default="runs/study",
        kind="study",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.images and not self.pairs:
            raise LfaceError("Give `images` to test on, or `pairs` that hold their own.")
        if self.groups and not (self.attributes or self.pairs):
            raise LfaceError("`groups` has no effect without `attributes`.")
        self._only_with("cohort", "calibration_method")
        EvaluateConfig(model=self.output, **self.photos(), **self.protocol())

    def photos(self) -> dict[str, Any]:
        """The arguments of `lf.embed` and `lf.evaluate` that say which crops are tested."""
        names = ("images", "subset", "align", "landmarks", "detector")
        return {name: getattr(self, name) for name in names}

    def protocol(self) -> dict[str, Any]:
        """The arguments of `lf.evaluate` that say how they are tested."""
        pairs = ("pairs", "skip_missing", "person_depth")
        figures = ("attributes", "groups", "fmr", "bootstrap")
        return {name: getattr(self, name) for name in (*pairs, *figures)}


# MERGED: A study's folder: the recipe that it is bound to, and where each step's result lies.
#
# A step's result is named by a digest of its inputs. So a finished step is never repeated, and
# other test photos or groups need no new training.


RECORD = "study.json"
# What a study reuses of a run. The others outlast the checkpoints, if those are deleted.
_RESULTS = ("checkpoints/step-*", "embeddings-*", "audit-*", "cohort-*", "calibrat*")
_FIELDS = {field.name: field for field in dataclasses.fields(StudyConfig)}


@dataclasses.dataclass(frozen=True)
class Steps:
    """The name of each step's result within a run's folder."""

    embeddings: str
    audit: str
    cohort: str
    calibration: str
    calibrated_audit: str


def name_steps(config: StudyConfig) -> Steps:
    photos = _digest(_contents(config.photos()))
    cohort = _digest(photos, _contents({"cohort": config.cohort}))
    audit = _digest(photos, _contents(config.protocol()))
    calibration = _digest(cohort, config.calibration_method, config.fmr, config.person_depth)
    return Steps(
        embeddings=f"embeddings-{photos}.npz",
        audit=f"audit-{audit}",
        cohort=f"cohort-{cohort}.npz",
        calibration=f"calibration-{calibration}.npz",
        calibrated_audit=f"calibrated-{_digest(audit, calibration)}",
    )


def run_folder(output: Path, method: str, seed: int) -> Path:
    return output / "runs" / method / f"seed-{seed}"


def bind_to_recipe(output: Path, recipe: Mapping[str, Any]) -> None:
    """Records the recipe, or refuses one that differs from what the runs there were trained by."""
    settings = TrainConfig(**recipe, run_dir=output).recipe()
    record = {"recipe": settings, "data": _describe_data(recipe["data"])}
    results = (found for pattern in _RESULTS for found in output.glob(f"runs/*/*/{pattern}"))
    if (output / RECORD).exists() and any(results):
        stored = read_stamped("study", output / RECORD)
        before, now = IMPLIED | stored["recipe"], IMPLIED | settings
        changes = [
            f"`{name}` was {was} and is now {now.get(name)}"
            for name, was in before.items()
            if now.get(name) != was
        ]
        if stored["data"] != record["data"]:
            changes.append("`data` has other images")
        if changes:
            raise LfaceError(
                f"{output} was trained by another `recipe`: {'; '.join(changes)}. Undo the change, "
                "give it to one of the `methods`, or choose another `output`."
            )
    write_text(output / RECORD, stamp("study", record))


def _describe_data(data: str) -> str:
    if data == DEMO:
        return DEMO
    if is_prepared(Path(data)):
        return PreparedData(Path(data)).manifest.digest[:16]
    return _digest(_content("data", Path(data)))


def _contents(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with what each path holds in its place."""
    contents = dict(settings)
    for name, value in settings.items():
        rules = _FIELDS[name].metadata
        if value and rules.get("role") == "reads" and value not in rules["names"]:
            contents[name] = _content(name, Path(value))
    return contents


def _content(setting: str, path: Path) -> object:
    """A file's bytes, or a folder's names and sizes, which stay the same when it is copied."""
    if path.is_dir():
        return [(name, (path / name).stat().st_size) for name in list_folder(path).paths]
    if not path.exists():
        raise LfaceError(f"`{setting}`: {path} does not exist.")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]


# MERGED: A study's recipe, and its methods: each a head, with settings of its own.


_TRAIN = {field.name for field in dataclasses.fields(TrainConfig)}
# A recipe may have these, so that `lface train` takes it too. The study sets them for each run.
_EACH_RUNS = ("head", "run_dir", "stop_at_step")
_NOT_A_METHODS = (*_EACH_RUNS, "data", "seed", "plugins", "head_options")
# Of the recipe, each head gets those that it takes.
_SOME_HEADS = ("margin", "confidence", "gamma", "h")


@dataclasses.dataclass(frozen=True)
class Method:
    """
    Attributes:
        name: its row in the table.
        folder: the same however its settings are spelled or ordered.
        settings: the arguments of `lf.train`, but for `run_dir` and `seed`.
    """

    name: str
    folder: str
    seeds: range
    settings: dict[str, Any]


def read_recipe(config: StudyConfig) -> dict[str, Any]:
    """The arguments of `lf.train` that the methods share."""
    given = read_flagfile(Path(config.recipe))
    for name in ("data", "plugins"):
        if value := getattr(config, name):
            given.append(Setting(name, str(value)))
    recipe = read_settings(TrainConfig, given)
    if not recipe.get("data"):
        raise LfaceError(f"{config.recipe} names no training set. Give `data`.")
    return {name: value for name, value in recipe.items() if name not in _EACH_RUNS}


def read_methods(config: StudyConfig, recipe: dict[str, Any]) -> list[Method]:
    methods: dict[str, Method] = {}
    for entry in filter(None, map(str.strip, config.methods.split(","))):
        try:
            method = _method(entry, recipe, config.seeds)
        except LfaceError as error:
            raise LfaceError(f"`methods`: in {entry!r}: {error}") from None
        if methods.setdefault(method.folder, method) is not method:
            raise LfaceError(f"`methods`: {entry!r} repeats {methods[method.folder].name!r}.")
    if not methods:
        raise LfaceError("`methods` names no method. Try arcface,labellessface.")
    return list(methods.values())


def _method(entry: str, recipe: dict[str, Any], seeds: int) -> Method:
    head, own = _split(entry)
    count = own.pop("seeds", str(seeds))
    seeds = read_settings(StudyConfig, [Setting("seeds", count)])["seeds"]
    takes = HEADS[head].options
    for name in own:
        if name in _NOT_A_METHODS:
            raise LfaceError(f"a method cannot have its own `{name}`.")
        if name in _SOME_HEADS and name not in takes:
            raise LfaceError(f"{head} does not take `{name}`.")

    heads_own = {name: own[name] for name in own if name in takes and name not in _TRAIN}
    flags = [Setting(name, value) for name, value in own.items() if name not in heads_own]
    values = read_settings(TrainConfig, flags)
    shared = {name: recipe[name] for name in recipe if name in takes or name not in _SOME_HEADS}
    head_options = _head_options(recipe.get("head_options", ""), heads_own, takes)
    settings: dict[str, Any] = {**shared, **values, "head": head, "head_options": head_options}
    first_seed = settings.pop("seed", 0)
    TrainConfig(**settings, run_dir="unused")  # Refuses now what would fail after other runs.

    label = ":".join([head, *(f"{name}={value}" for name, value in own.items())])
    folder = _folder(head, values | heads_own)
    return Method(label, folder, range(first_seed, first_seed + seeds), settings)


def _split(entry: str) -> tuple[str, dict[str, str]]:
    """The head, and the text of each of its settings."""
    first, *parts = map(str.strip, entry.split(":"))
    if (head := first.lower()) not in HEADS:
        raise LfaceError(
            f"a method begins with a head: {', '.join(HEADS)}. One of your own needs `plugins`."
        )
    own: dict[str, str] = {}
    for part in parts:
        name, _, value = map(str.strip, part.partition("="))
        name = name.replace("-", "_")
        if not name or not value or name in own:
            raise LfaceError(f"write each setting once, as name=value; got {part!r}.")
        own[name] = value
    return head, own


def _head_options(shared: str, own: dict[str, str], takes: tuple[str, ...]) -> str:
    """Those of the recipe's `head_options` that the head takes, under the method's own."""
    options = {}
    for entry in shared.split(","):
        name, _, value = entry.partition("=")
        if name.strip() in takes:
            options[name.strip()] = value.strip()
    options |= own
    return ",".join(f"{name}={value}" for name, value in sorted(options.items()))


def _folder(head: str, settings: dict[str, Any]) -> str:
    parts = [head]
    for name, value in sorted(settings.items()):
        text = str(value).removesuffix(".0")
        parts.append(f"{name}-{urllib.parse.quote(text, safe='')}")
    return "+".join(parts)


# MERGED: Checks a study's files and methods at its start, so that a mistake does not show after hours.


def check_test_files(config: StudyConfig, data: str) -> None:
    """`data` is the training set."""
    if config.pairs and not str(config.pairs).lower().endswith(".bin"):
        pairs = read_pairs(Path(config.pairs))
        _check_untrained("pairs", map(person_of, {*pairs.first, *pairs.second}), data)
    cohort_is_list = Path(config.cohort).is_file()
    if not config.images:
        if cohort_is_list:
            raise LfaceError("`cohort` is a list, so it needs `images`. Or give a folder.")
        return
    paths = list_folder(Path(config.images)).paths
    tested = select_subset(Path(config.subset), paths) if config.subset else range(len(paths))
    cohort = select_subset(Path(config.cohort), paths) if cohort_is_list else []
    # A list of pairs says who is who by itself, so its folders need not.
    people = [] if config.pairs else people_of(paths, config.person_depth, config.images)
    if people:
        _check_untrained("images", (people[row] for row in tested), data)
    if config.attributes:
        groups = [name.strip() for name in config.groups.split(",") if name.strip()]
        read_attributes(Path(config.attributes), paths, groups, people)
    if people and (both := {people[row] for row in tested} & {people[row] for row in cohort}):
        raise LfaceError(
            f"`cohort` has people who are tested: {some_of(sorted(both))}. Give a `subset` "
            "without them."
        )


def _check_untrained(setting: str, tested: Iterable[str], data: str) -> None:
    if both := set(map(own_name, tested)) & set(map(own_name, _training_people(data))):
        raise LfaceError(
            f"`{setting}` has people who are in the training set, which would flatter every "
            f"method: {some_of(sorted(both))}. Test on other people. If these only share a name "
            "or a number with those, rename their folders."
        )


def _training_people(data: str) -> list[str]:
    if data == DEMO:
        with tempfile.TemporaryDirectory() as scratch:
            return read_source(unpack_demo(Path(scratch))).people
    if not Path(data).exists():
        raise LfaceError(f"`data`: {data} does not exist.")
    if is_prepared(Path(data)):
        return PreparedData(Path(data)).manifest.classes
    return read_source(Path(data)).people


def check_methods(methods: Sequence[Method]) -> None:
    """Plans a run of each method, as training would. A plain folder is packed for that."""
    if not methods:
        return
    start_tensorflow(methods[0].settings.get("threads", 0))
    from lface_tf.training.plan import make_plan

    with tempfile.TemporaryDirectory() as scratch:
        for method in methods:
            try:
                config = TrainConfig(**method.settings, run_dir=scratch)
                plan = make_plan(config, RunFolder(Path(scratch)))
                plan.config.new_head(len(plan.training.names))
            except ValueError as error:  # Ours is one too, and a head raises it for an option.
                raise LfaceError(f"`methods`: in {method.name!r}: {error}") from None


# MERGED: One seed of one method: trained, audited, and audited again with a calibration.


_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    config: StudyConfig
    steps: Steps
    method: Method
    seed: int

    def __str__(self) -> str:
        return f"{self.method.name}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return run_folder(Path(self.config.output), self.method.folder, self.seed)

    def audit(self, *, calibrated: bool) -> Path:
        return self.folder / (self.steps.calibrated_audit if calibrated else self.steps.audit)

    def is_finished(self) -> bool:
        return not self._missing_audits()

    def finish(self) -> list[str]:
        """Takes the steps that are missing, and returns the cautions of its new audits."""
        if not self.is_trained():
            outcome = train(**self.method.settings, seed=self.seed, run_dir=self.folder)
            if outcome.signal:
                _log.info("Saved at step %d. The same command continues the study.", outcome.step)
                signal.raise_signal(outcome.signal)
                # Where the signal is ignored, a half-trained run must still not be audited.
                raise KeyboardInterrupt
        cautions = []
        for calibrated in self._missing_audits():
            evaluation = evaluate(
                **self._faces(),
                **self.config.protocol(),
                calibration=self._calibration() if calibrated else "",
                name=self.method.name,
                output=self.audit(calibrated=calibrated),
            )
            cautions += evaluation.cautions
        return cautions

    def _missing_audits(self) -> list[bool]:
        """Whether each is the calibrated one."""
        wanted = (False, True) if self.config.cohort else (False,)
        return [c for c in wanted if not (self.audit(calibrated=c) / "metrics.json").exists()]

    def is_trained(self) -> bool:
        run = RunFolder(self.folder)
        saved = run.saved_checkpoints()
        if not saved or not is_intact(saved[-1]):
            return False
        return len(read_progress(saved[-1]).history) == run.read_record().recipe["epochs"]

    def _faces(self) -> dict[str, Any]:
        """Only `evaluate` knows which photos a list of pairs needs, so there it embeds them."""
        if self.config.pairs:
            return {"model": self.folder, **self.config.photos()}
        return {"embeddings": self._embedded(self.steps.embeddings, self.config.photos())}

    def _calibration(self) -> Path:
        config, file = self.config, self.folder / self.steps.calibration
        if file.exists():
            return file
        if Path(config.cohort).is_dir():  # The test's landmarks are not for these photos.
            photos = {"images": config.cohort, "align": config.align, "detector": config.detector}
        else:
            photos = config.photos() | {"subset": config.cohort}
        calibrate(
            embeddings=self._embedded(self.steps.cohort, photos),
            method=config.calibration_method,
            fmr=config.fmr,
            threshold_for="everyone",  # Every row of the table is at one FMR over all pairs.
            person_depth=0 if Path(config.cohort).is_dir() else config.person_depth,
            output=file,
        )
        return file

    def _embedded(self, name: str, photos: dict[str, Any]) -> Path:
        file = self.folder / name
        if not file.exists():
            embed(model=self.folder, **photos, output=file)
        return file


# MERGED: Finishes a study's runs: in this process, or side by side in several.


def finish_runs(runs: Sequence[Run], jobs: int) -> dict[str, str]:
    """Returns the methods of which a run diverged, each with what happened."""
    left = [run for run in runs if not run.is_finished()]
    done, jobs = len(runs) - len(left), min(jobs, len(left))
    finishing = _side_by_side(left, jobs) if jobs > 1 else ((run, _finish(run)) for run in left)
    diverged, cautioned = dict[str, str](), False
    for run, result in finishing:
        done += 1
        if isinstance(result, Diverged):
            _log.warning("%s: %s", run, result)
            diverged.setdefault(run.method.name, f"Seed {run.seed}: {result}")
            continue
        _log.info("Finished %s: %d of %d runs.", run, done, len(runs))
        if not cautioned:  # They are mostly about the test set, which every run shares.
            for caution in dict.fromkeys(result):
                _log.warning("%s", caution)
        cautioned = True
    return diverged


def _finish(run: Run) -> list[str] | Diverged:
    try:
        return run.finish()
    except Diverged as error:
        return error


def _side_by_side(runs: Sequence[Run], jobs: int) -> Iterator[tuple[Run, list[str] | Diverged]]:
    """Any other failure ends the other runs too, which resume from their last checkpoints."""
    threads = str(max(1, joblib.cpu_count() // jobs))
    environment = {name: os.environ.get(name, threads) for name in THREAD_VARIABLES}
    pool = ProcessPoolExecutor(jobs, initializer=end_with, initargs=(os.getpid(),), env=environment)
    try:
        futures = {pool.submit(_finish_apart, run): run for run in runs}
        for future in as_completed(futures):
            result, warnings = future.result()
            for warning in warnings:
                _log.warning("%s: %s", futures[future], warning)
            yield futures[future], result
    finally:
        pool.shutdown(kill_workers=True)


def _finish_apart(run: Run) -> tuple[list[str] | Diverged, list[str]]:
    """The run's result, and the warnings that it logged, which only the parent may show."""
    log, kept = logging.getLogger("lface_tf"), BufferingHandler(sys.maxsize)
    log.handlers, log.propagate = [kept], False
    log.setLevel(logging.WARNING)
    return _finish(run), [record.getMessage() for record in kept.buffer]


# MERGED: `lf.study`.


CALIBRATED = "+calibration"


@command(StudyConfig)
def study(config: StudyConfig) -> Table:
    """Trains each method with each seed, audits them on the same pairs, and writes their table.

    It takes `lface study`'s flags. Calling it again with the same `output` continues the study,
    and may add methods or seeds. A method that diverges has no row, and is in `diverged`.

    >>> from pathlib import Path
    >>> _ = Path("r.flags").write_text("--data=prepared\\n--epochs=1\\n--batch_size=16\\n--noxla")
    >>> table = lf.study(recipe="r.flags", methods="cosface", seeds=1, images="photos", bootstrap=0)
    >>> table["cosface"].eer < 0.5, Path("runs/study/table.tex").exists()
    (True, True)
    """
    output, recipe = Path(config.output), read_recipe(config)
    methods = read_methods(config, recipe)
    check_inputs(config, [recipe["data"]], "the training set")
    steps = name_steps(config)
    check_test_files(config, recipe["data"])
    runs = [Run(config, steps, method, seed) for method in methods for seed in method.seeds]
    to_train = {run.method.name for run in runs if not (run.is_finished() or run.is_trained())}
    check_methods([method for method in methods if method.name in to_train])
    bind_to_recipe(output, recipe)

    # Seed by seed, so that a study that is cut short has every method.
    diverged = finish_runs(sorted(runs, key=lambda run: run.seed), config.jobs)
    # The whole method is left out, since the mean of the seeds that survived would flatter it.
    runs = [run for run in runs if run.method.name not in diverged]
    if not runs:
        reasons = " ".join(f"{name}. {reason}" for name, reason in diverged.items())
        raise LfaceError(f"Every method diverged. {reasons}")

    audits: dict[str, list[Path]] = {}
    for calibrated in (False, True) if config.cohort else (False,):
        for run in runs:
            name = run.method.name + CALIBRATED * calibrated
            audits.setdefault(name, []).append(run.audit(calibrated=calibrated))
    table = _tabulate(audits, output / "comparison", list(diverged))
    with replacing_files(output, "study") as draft:
        write_text(draft / RECORD, (output / RECORD).read_text())
        for name, text in table.files().items():
            write_text(draft / name, text)
    return table


def _tabulate(audits: dict[str, list[Path]], page: Path, diverged: list[str]) -> Table:
    if len(audits) > 1:
        return Table(compare(audits, output=page).to_dict(), audits, diverged)
    (seeds,) = audits.values()
    with tempfile.TemporaryDirectory() as scratch:  # A lone method is set against itself.
        comparison = compare(audits, {"itself": seeds}, output=scratch)
        return Table(comparison.to_dict(), audits, diverged)


# MERGED: `lface study`.


def study_command(config: StudyConfig) -> int:
    table = study(**vars(config))
    print(f"{table}\n\nTable:  {Path(config.output, 'table.md')}, and .csv, .tex and .svg")
    if len(table) > 1:
        print(f"Open:   {Path(config.output, 'comparison', 'comparison.html')}")
    return STATUS["fails"] if table.diverged else 0
