"""`lf.study`."""

import tempfile
from pathlib import Path

from lface_tf.audit.compare import compare
from lface_tf.commands.running import check_inputs, command
from lface_tf.config.study import StudyConfig
from lface_tf.errors import LfaceError
from lface_tf.storage import replacing_files, write_text
from lface_tf.studies.folder import RECORD, bind_to_recipe, name_steps
from lface_tf.studies.inputs import check_methods, check_test_files
from lface_tf.studies.jobs import finish_runs
from lface_tf.studies.methods import read_methods, read_recipe
from lface_tf.studies.run import Run
from lface_tf.studies.table import Table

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
