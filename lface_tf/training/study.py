"""`lface study`: it trains each method with each seed, tests every run, and writes their table.

Each step's result lies in its run's folder, under a name that is a digest of the step's inputs. So
a finished step is never repeated, and other test photos or groups need no new training.
"""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import joblib
from joblib.externals.loky import ProcessPoolExecutor

from lface_tf.audit.benchmarks import (
    BenchmarkRow,
    benchmark_paths,
    name_of,
    read_benchmarks,
)
from lface_tf.audit.compare import compare
from lface_tf.audit.evaluate import audit_files
from lface_tf.audit.settings import EvaluateConfig
from lface_tf.audit.stored import METRICS
from lface_tf.calibration.calibrate import calibrate
from lface_tf.data.prepare import DEMO
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.errors import STATUS, LfaceError
from lface_tf.formats.folders import list_folder
from lface_tf.models.embed import embed
from lface_tf.models.hub import file_sha256
from lface_tf.models.model import load_model
from lface_tf.options import check_inputs, command
from lface_tf.runtime import THREAD_VARIABLES, end_with, start_tensorflow
from lface_tf.storage import read_stamped, replacing_files, stamp, write_text
from lface_tf.training.command import train
from lface_tf.training.run import Diverged, RunFolder, is_intact, read_progress
from lface_tf.training.settings import TrainConfig, recipe_changes
from lface_tf.training.study_plan import (
    Method,
    StudyConfig,
    check_methods,
    check_test_files,
    read_methods,
    read_recipe,
)
from lface_tf.training.study_table import StudyTable

RECORD = "study.json"
CALIBRATED = "+calibration"
# If a run has any of these, the recipe cannot change, even once its checkpoints are deleted.
_RESULTS = ("checkpoints/step-*", "embeddings-*", "audit-*", "cohort-*", "calibrat*", "benchmark-*")
_FIELDS = {field.name: field for field in dataclasses.fields(StudyConfig)}
_log = logging.getLogger(__name__)


def study_command(config: StudyConfig) -> int:
    table = study(**vars(config))
    print(f"{table}\n\nTable:  {Path(config.output, 'table.md')}, and .csv, .tex and .svg")
    if len(table.audits) > 1:
        print(f"Open:   {Path(config.output, 'comparison', 'comparison.html')}")
    return STATUS["fails"] if table.diverged else 0


@command(StudyConfig)
def study(config: StudyConfig) -> StudyTable:
    """Trains each method with each seed, tests them on the same pairs, and writes their table.

    It takes `lface study`'s flags. Calling it again with the same `output` continues the study,
    and may add methods or seeds. A method that diverges has no row, and is in `diverged`.

    >>> from pathlib import Path
    >>> recipe = "--data=demo\\n--image_size=32\\n--epochs=1\\n--batch_size=16\\n--noxla"
    >>> _ = Path("r.flags").write_text(recipe)
    >>> table = lf.study(recipe="r.flags", methods="cosface", seeds=1, images="photos", bootstrap=0)
    >>> table["cosface"].eer < 0.5, Path("runs/study/table.tex").exists()
    (True, True)
    """
    output, recipe = Path(config.output), read_recipe(config)
    methods = read_methods(config, recipe)
    check_inputs(config, [recipe["data"]], "the training set")
    check_inputs(config, benchmark_paths(config.benchmarks), "`benchmarks`")
    steps = _name_steps(config)
    check_test_files(config, read_benchmarks(config.benchmarks), recipe["data"])
    runs = [StudyRun(config, steps, method, seed) for method in methods for seed in method.seeds]
    to_train = {run.method.name for run in runs if not (run.is_finished() or run.is_trained())}
    check_methods([method for method in methods if method.name in to_train])
    _bind_to_recipe(output, recipe)

    # The runs go seed by seed, so that a study that is cut short has every method.
    diverged = _finish_runs(sorted(runs, key=lambda run: run.seed), config.jobs)
    # The whole method is left out, since the mean of the seeds that survived would flatter it.
    runs = [run for run in runs if run.method.name not in diverged]
    if not runs:
        reasons = " ".join(f"{name}. {reason}" for name, reason in diverged.items())
        raise LfaceError(f"Every method diverged. {reasons}")

    table = _tabulate(runs, output / "comparison", list(diverged))
    with replacing_files(output, "study") as draft:
        write_text(draft / RECORD, (output / RECORD).read_text())
        for name, text in table.files().items():
            write_text(draft / name, text)
    return table


def _tabulate(runs: Sequence[StudyRun], page: Path, diverged: list[str]) -> StudyTable:
    audits, benchmarks = dict[str, list[Path]](), dict[str, list[list[BenchmarkRow]]]()
    for run in runs:
        benchmarks.setdefault(run.method.name, []).append(run.benchmark_rows())
    for calibrated in runs[0].audit_kinds:
        for run in runs:
            name = run.method.name + CALIBRATED * calibrated
            audits.setdefault(name, []).append(run.audit_folder(calibrated=calibrated))
    comparison = {}
    if len(audits) > 1:
        comparison = compare(audits, output=page).to_dict()
    elif audits:
        (seeds,) = audits.values()
        with tempfile.TemporaryDirectory() as scratch:  # A lone method is set against itself.
            comparison = compare(audits, {"itself": seeds}, output=scratch).to_dict()
    return StudyTable(comparison, audits, benchmarks, diverged)


# One seed of one method


@dataclasses.dataclass(frozen=True)
class StudyRun:
    """A run that is trained, scored on each benchmark, audited, and audited once calibrated."""

    config: StudyConfig
    steps: StepNames
    method: Method
    seed: int

    def __str__(self) -> str:
        return f"{self.method.name}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return Path(self.config.output, "runs", self.method.folder, f"seed-{self.seed}")

    @property
    def audit_kinds(self) -> list[bool]:
        """For each audit that the run needs, whether that one is calibrated."""
        return [False, True] if self.config.cohort else [False] if self.config.has_audit else []

    def audit_folder(self, *, calibrated: bool) -> Path:
        return self.folder / (self.steps.calibrated_audit if calibrated else self.steps.audit)

    def benchmark_rows(self) -> list[BenchmarkRow]:
        stored = (read_stamped("study", self.folder / name) for name in self.steps.benchmarks)
        return [BenchmarkRow(**row) for result in stored for row in result["rows"]]

    def is_finished(self) -> bool:
        return not (self._missing_benchmarks() or self._missing_audits())

    def is_trained(self) -> bool:
        run = RunFolder(self.folder)
        saved = run.saved_checkpoints()
        if not saved or not is_intact(saved[-1]):
            return False
        return len(read_progress(saved[-1]).history) == run.read_record().recipe["epochs"]

    def finish(self) -> list[str]:
        """Takes the steps that are missing, and returns the cautions of its new audits."""
        if not self.is_trained():
            outcome = train(**self.method.settings, seed=self.seed, run_dir=self.folder)
            if outcome.signal:
                _log.info("Saved at step %d. The same command continues the study.", outcome.step)
                signal.raise_signal(outcome.signal)
                # Where the signal is ignored, a half-trained run must still not be audited.
                raise KeyboardInterrupt
        for file, path in self._missing_benchmarks().items():
            model, (benchmark,) = load_model(self.folder), read_benchmarks(str(path))
            rows = benchmark.score(model.embed_raw, model.info.spec.image_size, self.config.fmr)
            write_text(file, stamp("study", {"rows": [*map(dataclasses.asdict, rows)]}))
        cautions = []
        for calibrated in self._missing_audits():
            settings = EvaluateConfig(
                **self._faces(),
                **self.config.protocol(),
                calibration=self._calibration() if calibrated else "",
                name=self.method.name,
                output=self.audit_folder(calibrated=calibrated),
            )
            evaluation = audit_files(settings)
            evaluation.save(settings.output)
            cautions += evaluation.cautions
        return cautions

    def _missing_benchmarks(self) -> dict[Path, Path]:
        """The file that each result will be in, with its benchmark's path."""
        wanted = {self.folder / name: path for name, path in self.steps.benchmarks.items()}
        return {file: path for file, path in wanted.items() if not file.exists()}

    def _missing_audits(self) -> list[bool]:
        return [
            calibrated
            for calibrated in self.audit_kinds
            if not (self.audit_folder(calibrated=calibrated) / METRICS).exists()
        ]

    def _faces(self) -> dict[str, Any]:
        """What to audit. With a list of pairs, the audit embeds only the photos that it needs."""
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


# Running side by side

# A run gives its audits' cautions, or the error that says how it diverged.
RunResult = list[str] | Diverged


def _finish_runs(runs: Sequence[StudyRun], jobs: int) -> dict[str, str]:
    """Returns the methods of which a run diverged, each with what happened."""
    left = [run for run in runs if not run.is_finished()]
    done = len(runs) - len(left)
    finishing = (
        _side_by_side(left, jobs) if jobs > 1 and left else ((run, _finish(run)) for run in left)
    )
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


def _finish(run: StudyRun) -> RunResult:
    try:
        return run.finish()
    except Diverged as error:
        return error


def _side_by_side(runs: Sequence[StudyRun], jobs: int) -> Iterator[tuple[StudyRun, RunResult]]:
    """Finishes the runs in `jobs` processes, each of which keeps its own cores and GPUs.

    An error other than divergence ends every run. Each resumes from its last checkpoint.
    """
    threads = str(max(1, joblib.cpu_count() // min(jobs, len(runs))))
    cores = {name: os.environ.get(name, threads) for name in THREAD_VARIABLES}
    workers = [
        ProcessPoolExecutor(
            1,
            initializer=end_with,
            initargs=(os.getpid(),),
            env=cores | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)},
        )
        for gpus in share_gpus(_visible_gpus(), jobs)[: len(runs)]
    ]
    waiting = iter(runs[len(workers) :])
    try:
        busy = {
            worker.submit(_finish_in_worker, run): (worker, run)
            for worker, run in zip(workers, runs, strict=False)
        }
        while busy:
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                (worker, run), (outcome, warnings) = busy.pop(future), future.result()
                if following := next(waiting, None):
                    busy[worker.submit(_finish_in_worker, following)] = worker, following
                for warning in warnings:
                    _log.warning("%s: %s", run, warning)
                yield run, outcome
    finally:
        for worker in workers:
            worker.shutdown(kill_workers=True)


def share_gpus(gpus: Sequence[str], jobs: int) -> list[Sequence[str]]:
    """Each job's GPUs. Jobs share one only if there are more jobs than GPUs.

    Every job gets equally many, since BatchNorm makes a run depend on how its batch is split.
    """
    each = max(1, len(gpus) // jobs)
    starts = (job * each % len(gpus) if gpus else 0 for job in range(jobs))
    return [gpus[start : start + each] for start in starts]


def _visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in named.split(",") if name.strip()]
    start_tensorflow()
    import tensorflow as tf

    return [str(number) for number, _ in enumerate(tf.config.list_physical_devices("GPU"))]


def _finish_in_worker(run: StudyRun) -> tuple[RunResult, list[str]]:
    """Returns the warnings that the run logged too, since only the parent may show them."""
    log, kept = logging.getLogger("lface_tf"), BufferingHandler(sys.maxsize)
    log.handlers, log.propagate = [kept], False
    log.setLevel(logging.WARNING)
    return _finish(run), [record.getMessage() for record in kept.buffer]


# The study's folder


@dataclasses.dataclass(frozen=True)
class StepNames:
    """The name of each step's result within a run's folder. A benchmark's comes with its path."""

    embeddings: str
    audit: str
    cohort: str
    calibration: str
    calibrated_audit: str
    benchmarks: dict[str, Path]


def _name_steps(config: StudyConfig) -> StepNames:
    photos = _digest(_with_contents(config.photos()))
    cohort = _digest(photos, _with_contents({"cohort": config.cohort}))
    audit = _digest(photos, _with_contents(config.protocol()))
    calibration = _digest(cohort, config.calibration_method, config.fmr, config.person_depth)
    benchmarks = {}
    for path in benchmark_paths(config.benchmarks):
        digest = _digest(name_of(path), _content_of("benchmarks", path), config.fmr)
        benchmarks[f"benchmark-{digest}.json"] = path
    return StepNames(
        embeddings=f"embeddings-{photos}.npz",
        audit=f"audit-{audit}",
        cohort=f"cohort-{cohort}.npz",
        calibration=f"calibration-{calibration}.npz",
        calibrated_audit=f"calibrated-{_digest(audit, calibration)}",
        benchmarks=benchmarks,
    )


def _bind_to_recipe(output: Path, recipe: Mapping[str, Any]) -> None:
    """Records the recipe, or refuses one that differs from what the runs there were trained by."""
    settings = TrainConfig(**recipe, run_dir=output).recipe()
    record = {"recipe": settings, "data": _describe_data(recipe["data"])}
    results = (found for pattern in _RESULTS for found in output.glob(f"runs/*/*/{pattern}"))
    if (output / RECORD).exists() and any(results):
        stored = read_stamped("study", output / RECORD)
        changes = list(recipe_changes(stored["recipe"], settings).values())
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
    return _digest(_content_of("data", Path(data)))


def _with_contents(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with what each path holds in its place."""
    contents = dict(settings)
    for name, value in settings.items():
        rules = _FIELDS[name].metadata
        if value and rules.get("role") == "reads" and value not in rules["names"]:
            contents[name] = _content_of(name, Path(value))
    return contents


def _content_of(setting: str, path: Path) -> object:
    """A file's bytes, or a folder's names and sizes, which stay the same when it is copied."""
    if path.is_dir():
        return [(name, (path / name).stat().st_size) for name in list_folder(path).paths]
    if not path.exists():
        raise LfaceError(f"`{setting}`: {path} does not exist.")
    return file_sha256(path)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]
