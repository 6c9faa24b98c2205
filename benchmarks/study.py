"""Trains each method with each seed, audits it raw and calibrated, and compares the methods.

Run the same command again to resume, or to add methods and seeds. See docs/study.md.
"""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lface_tf.cli.flags import help_text
from lface_tf.commands.flags import parse
from lface_tf.config.options import Options, option
from lface_tf.config.train import TrainConfig
from lface_tf.errors import LfaceError, some_of
from lface_tf.evaluation.stored import METRICS
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folder import list_folder
from lface_tf.formats.pairs import read_pairs
from lface_tf.formats.people import people_of
from lface_tf.formats.subset import select_subset
from lface_tf.runtime import THREAD_VARIABLES
from lface_tf.storage import write_text

# The flags that tell each method from the shared recipe.
METHODS = {
    "arcface": ["--head=arcface", "--margin=0.3"],
    "margin": ["--head=labellessface", "--margin=0.3", "--confidence=margin"],
    "plain": ["--head=labellessface", "--margin=0.3", "--confidence=plain"],
    "base": ["--head=labellessface", "--margin=0.3", "--confidence=base"],
    "lookalike": ["--head=arcface", "--margin=0.3", "--lookalike=0.2"],
    **{h: [f"--head={h}"] for h in ("magface", "cifp", "mixfairface", "cosface", "adaface")},
}
CALIBRATED = "+calibration"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(Options):
    """Compare training methods under one recipe. The first method is the baseline."""

    data: str = option("", "The training set, as for `lface train`.", required=True)
    recipe: str = option("", "The train flagfile that all the methods share.", required=True)
    images: str = option("", "The folder of the test and cohort photos.", required=True)
    test: str = option("", "The list of the photos to audit, on all their pairs.", required=True)
    cohort: str = option("", "The list of other people's photos, to calibrate on.", required=True)
    attributes: str = option("", "The test photos' attributes.", required=True)
    groups: str = option("", "Some of the attributes, for a second audit over them alone.")
    pairs: str = option("", "A list of pairs, such as LFW's, to evaluate without calibration.")
    fmr: float = option(1e-2, "The overall FMR that sets the threshold.", above=0, below=1)
    calibration: str = option("isolation", "The --method of `lface calibrate`.")
    bootstrap: int = option(200, "Replicates for the intervals.", at_least=20)
    methods: str = option(
        "arcface:3,margin:3,plain:3,lookalike:3,magface:1,cifp:1,mixfairface:1",
        f"Each method and its number of seeds, from {', '.join(METHODS)}.",
    )
    jobs: int = option(1, "Runs at a time. They share the cores equally.", at_least=1)
    output: str = option("runs/study", "The folder for the runs and the comparisons.")

    def seeds(self) -> dict[str, int]:
        counts = {}
        for entry in self.methods.lower().replace(" ", "").split(","):
            name, _, count = entry.partition(":")
            if name not in METHODS or name in counts or not count.isdecimal() or not int(count):
                raise LfaceError(
                    f"--methods: {entry!r} must be METHOD:SEEDS, such as arcface:3, and name "
                    f"one of {', '.join(METHODS)} once."
                )
            counts[name] = int(count)
        return counts

    def protocols(self) -> dict[str, list[str]]:
        """The flags of each evaluation."""
        protocols = {"attributes": [f"--subset={self.test}"]}
        if self.groups:
            protocols["groups"] = [f"--subset={self.test}", f"--groups={self.groups}"]
        if self.pairs:
            protocols["pairs"] = [f"--pairs={self.pairs}"]
        return protocols


def scorings(protocol: str) -> list[str]:
    """A list of pairs is not calibrated, since it may hold the cohort's people."""
    return [""] if protocol == "pairs" else ["", CALIBRATED]


def check_inputs(study: Study) -> None:
    """Finds now the mistakes that would otherwise show after hours of training."""
    for name in ("data", "test", "cohort", "attributes", "pairs"):
        if (path := getattr(study, name)) and not Path(path).exists():
            raise LfaceError(f"--{name}: {path} does not exist.")
    paths = list_folder(Path(study.images)).paths
    people = people_of(paths, 0, study.images)
    test, cohort = (
        {people[row] for row in select_subset(Path(subset), paths)}
        for subset in (study.test, study.cohort)
    )
    if both := sorted(test & cohort):
        raise LfaceError(f"--test and --cohort must not share people: {some_of(both)}.")
    chosen = [name.strip() for name in study.groups.split(",") if name.strip()]
    for columns in ([], chosen):
        read_attributes(Path(study.attributes), paths, columns)
    if study.pairs:
        read_pairs(Path(study.pairs))


def claim_output(study: Study) -> None:
    """Finished steps are skipped, so the folder must not have been made with other settings."""
    settings = dataclasses.asdict(study)
    for name in ("methods", "jobs", "output"):
        del settings[name]
    shared = [f"--flagfile={study.recipe}", f"--data={study.data}", f"--run_dir={study.output}"]
    settings["recipe"] = parse(TrainConfig, shared)[0].recipe()
    settings["recipe"]["head"] = TrainConfig.head  # Each method names its own.
    record = Path(study.output, "study.json")
    if record.exists() and any(Path(study.output).glob("runs/*/embeddings.npz")):
        stored = json.loads(record.read_text())
        if changed := [f"--{name}" for name in stored if stored[name] != settings[name]]:
            raise LfaceError(
                f"{study.output} holds a study with another {', '.join(changed)}. "
                "Undo the change, or choose another --output."
            )
    write_text(record, json.dumps(settings, indent=2))


def lface(log: Path, *arguments: str) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        command = [sys.executable, "-m", "lface_tf", *arguments]
        if subprocess.run(command, stdout=file, stderr=file, check=False).returncode:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise LfaceError(f"`lface {arguments[0]}` did not finish; see {log}.\n{last}")


def one_run(study: Study, method: str, seed: int) -> None:
    run = Path(study.output, "runs", f"{method}-{seed}")
    log = run.with_suffix(".log")
    embeddings, calibration = run / "embeddings.npz", run / "calibration.npz"
    if not embeddings.exists():
        flags = [f"--flagfile={study.recipe}", f"--data={study.data}", *METHODS[method]]
        lface(log, "train", *flags, f"--seed={seed}", f"--run_dir={run}")
        lface(log, "embed", f"--model={run}", f"--images={study.images}", f"--output={embeddings}")
    faces = [f"--embeddings={embeddings}", f"--fmr={study.fmr}"]
    if not calibration.exists():
        cohort = [f"--subset={study.cohort}", f"--method={study.calibration}"]
        lface(log, "calibrate", *faces, *cohort, f"--output={calibration}")
    faces += [f"--attributes={study.attributes}", f"--bootstrap={study.bootstrap}"]
    for protocol, flags in study.protocols().items():
        for scoring in scorings(protocol):
            folder = run / f"{protocol}{scoring}"
            if not (folder / METRICS).exists():
                applied = [f"--calibration={calibration}"] if scoring else []
                lface(log, "evaluate", *faces, *flags, *applied, f"--output={folder}")
    print(f"{run} is done.", flush=True)


def compare(study: Study, protocol: str, suffixes: list[str], name: str) -> None:
    entries = [
        f"{method}{scoring}="
        + ",".join(f"runs/{method}-{seed}/{protocol}{scoring}" for seed in range(seeds))
        for scoring in suffixes
        for method, seeds in study.seeds().items()
    ]
    if sum(study.seeds().values()) * len(suffixes) > 1:
        print(f"\n== {name} ==", flush=True)
        command = [sys.executable, "-m", "lface_tf", "compare", *entries, f"--output={name}"]
        if subprocess.run(command, cwd=study.output, check=False).returncode:
            raise LfaceError(f"`lface compare` did not finish for {name}.")


def main(argv: list[str]) -> None:
    if "--help" in argv:
        print(help_text("python benchmarks/study.py [flags]", Study))
        return
    study = parse(Study, argv)[0]
    # Seed by seed, so that a study cut short has every method.
    runs = sorted(
        ((method, seed) for method, seeds in study.seeds().items() for seed in range(seeds)),
        key=lambda run: run[1],
    )
    check_inputs(study)
    claim_output(study)
    if study.jobs > 1:
        threads = str(max(1, (os.cpu_count() or 1) // study.jobs))
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, threads)
    with ThreadPoolExecutor(study.jobs) as pool:
        list(pool.map(lambda run: one_run(study, *run), runs))
    for protocol in study.protocols():
        compare(study, protocol, scorings(protocol), protocol)
        if CALIBRATED in scorings(protocol):
            compare(study, protocol, [CALIBRATED], protocol + CALIBRATED)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (LfaceError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")
