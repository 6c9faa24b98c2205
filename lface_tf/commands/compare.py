"""`lf.compare`."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lface_tf.commands.running import check_inputs, running
from lface_tf.config.compare import OUTPUT, CompareConfig
from lface_tf.errors import LfaceError
from lface_tf.evaluation import compare as comparing
from lface_tf.evaluation.entries import Entry, gather_entries
from lface_tf.evaluation.provenance import (
    Provenance,
    portable_path,
    provenance_of,
    python_call,
    shell_command,
)
from lface_tf.evaluation.record import Record
from lface_tf.evaluation.stored import read_evaluation
from lface_tf.reporting.comparison import Comparison
from lface_tf.reporting.evaluation import Evaluation

One = str | Path | Evaluation
Some = One | Iterable[One]


def compare(
    *evaluations: Some | Mapping[str, Some],
    tolerance: float | None = None,
    fmr_tolerance: float | None = None,
    output: str | Path = OUTPUT,
) -> Comparison:
    """Compares evaluations of the same pairs with the first, and writes the page to `output`.

    Each is a folder or a result. A dictionary gives names to them, or to lists of seeds. With a
    `tolerance`, the verdict says whether no rate is worse than the first's by more than that.

    >>> people, generator = np.arange(160) // 4, np.random.default_rng(0)
    >>> faces, noise = generator.normal(size=(40, 8))[people], generator.normal(size=(160, 8))
    >>> old, new = (lf.audit(faces + n * noise, people, fmr=0.05, bootstrap=20) for n in (0.4, 1))
    >>> lf.compare({"old": old, "new": new}, tolerance=0.02).verdict
    'fails'
    """
    limits = {"tolerance": tolerance, "fmr_tolerance": fmr_tolerance}
    with running(CompareConfig, output=output, **limits) as config:
        given = list(_records(evaluations))
        check_inputs(config, [one.folder for _, one in given if one.folder], "the evaluation")
        entries = gather_entries(given)
        if len(entries) < 2 and config.tolerance is not None:
            raise LfaceError("These are all one evaluation, so `tolerance` has nothing to judge.")
        provenance = _provenance(given, entries, config)
        compared = comparing.compare(entries, provenance, config.tolerance, config.fmr_tolerance)
        comparison = Comparison(compared)
        comparison.save(config.output)
        return comparison


def _provenance(
    given: list[tuple[str, Record]], entries: list[Entry], config: CompareConfig
) -> Provenance:
    """Its own, with that of each evaluation."""
    sources = {}
    for entry in entries:
        for number, seed in enumerate(entry.seeds, 1):
            name = f"{entry.shown_as}, seed {number}" if len(entry.seeds) > 1 else entry.shown_as
            sources[name] = seed.provenance
    folders = [(name, portable_path(record.folder)) for name, record in given if record.folder]
    if len(folders) == len(given):
        arguments = [f"{name}={folder}" if name else folder for name, folder in folders]
        command = shell_command("compare", config, arguments)
    else:
        results = ", ".join(f"{entry.shown_as!r}: ..." for entry in entries)
        command = python_call("compare", config, [f"{{{results}}}"])
    return dataclasses.replace(provenance_of(command, config), sources=sources)


def _records(given: object, name: str = "") -> Iterator[tuple[str, Record]]:
    if isinstance(given, Evaluation):
        yield name, given.record
    elif isinstance(given, str) and "=" in given and not name and not Path(given).exists():
        name, _, folders = given.partition("=")
        yield from _records([Path(folder) for folder in folders.split(",")], name)
    elif isinstance(given, str | os.PathLike):
        yield name, read_evaluation(Path(given))
    elif isinstance(given, Mapping) and not name:
        for own, seeds in given.items():
            yield from _records(seeds, str(own))
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        for one in given:
            yield from _records(one, name)
    else:
        raise LfaceError(f"An evaluation is a folder, or what lf.audit returns; got {given!r:.80}.")
