"""`lface compare` and `lf.compare`: audits of the same pairs, each at its own threshold."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.audit import changes
from lface_tf.audit.comparison import PAGE, Comparison, cautions, doubts_of, prefer
from lface_tf.audit.figures import Summary
from lface_tf.audit.provenance import (
    Provenance,
    Setting,
    portable_path,
    provenance_of,
    python_call,
    shell_command,
)
from lface_tf.audit.report import NextStep
from lface_tf.audit.result import Evaluation
from lface_tf.audit.stored import Entry, StoredAudit, gather_entries, read_evaluation
from lface_tf.audit.verdict import overall
from lface_tf.errors import STATUS, LfaceError
from lface_tf.formats.folders import loose_tail
from lface_tf.options import Options, PathLike, check_inputs, option, running, writes
from lface_tf.text import printable

One = str | Path | Evaluation
Some = One | Iterable[One]
Named = list[tuple[str, StoredAudit]]
OUTPUT = "runs/comparison"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(Options):
    """Compare evaluations made on the same pairs. The first is the baseline."""

    tolerance: float | None = option(
        None,
        "Require that no overall or group rate rises by more than this; 0.01 is one point. "
        "The exit status is then 0 for meets, 3 for fails and 4 for undecided.",
        at_least=0,
        below=1,
    )
    fmr_tolerance: float | None = option(
        None, "The same for the FMRs alone. Default: `tolerance`.", at_least=0, below=1
    )
    output: PathLike = writes(
        "The folder for the table, the plot and the JSON.", default=OUTPUT, kind="comparison"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fmr_tolerance is not None and self.tolerance is None:
            raise LfaceError("`fmr_tolerance` has no effect without `tolerance`.")


def compare_command(config: CompareConfig, *folders: str) -> int:
    """`lface compare`."""
    comparison = compare(*folders, **vars(config))
    print(repr(comparison))
    print(printable(f"Report: {Path(config.output, PAGE)}"))
    return STATUS[comparison.verdict]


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
        content = _measure(entries)
        if config.tolerance is not None:
            content = _judge(content, entries, config.tolerance, config.fmr_tolerance)
        content["provenance"] = _provenance(given, entries, config)
        comparison = _conclude(content, given, entries, config)
        comparison.save(config.output)
        return comparison


def _measure(entries: list[Entry]) -> dict[str, Any]:
    """Most of comparison.json. The first entry is the baseline."""
    baseline, *others = entries
    audits = [audit for entry in entries for audit in entry.seeds]
    first, figures = audits[0].content, changes.compared_summaries(audits)
    missed_others = len({frozenset(map(loose_tail, own.missed_faces)) for own in audits}) > 1
    for audit in audits:
        if missed_others and not audit.counts_missed_faces:
            raise LfaceError(f"Evaluate {audit.label} again, so that its missed faces can count.")
    tests = len(figures) * len(others)
    rates = {other.name: changes.rate_changes(baseline, other) for other in others}
    return {
        "baseline": baseline.name,
        **{key: first[key] for key in ("target_fmr", "people", "genuine", "impostor")},
        "replicates": min(audit.bootstrap.replicates for audit in audits),
        "paired": len({audit.bootstrap.drawn for audit in audits} - {None}) <= 1,
        "tests": tests,
        "counting_missed": missed_others,
        "safe_left_out": first.get("safe", {}).get("left_out", []),
        "entries": {entry.name: _entry_figures(entry, figures) for entry in entries},
        "differences": {
            other.name: {
                name: changes.summary_change(figure, baseline, other, tests)
                for name, figure in figures.items()
            }
            for other in others
        },
        "overall_changes": {n: [c for c in own if c.group is None] for n, own in rates.items()},
        "group_changes": {n: [c for c in own if c.group is not None] for n, own in rates.items()},
    }


def _entry_figures(entry: Entry, figures: dict[str, Summary]) -> dict[str, Any]:
    def mean(*key: str) -> float:
        return float(np.mean([seed.value(key) for seed in entry.seeds]))

    return {
        "folders": [seed.label for seed in entry.seeds],
        "no_face": [len(seed.missed_faces) for seed in entry.seeds],
        "threshold": mean("threshold"),
        "lookalikes": {
            name: mean("lookalikes", name)
            for name in ("fmr", "over_target", "high_fnmr", "threshold", "fnmr")
        },
        "metrics": {
            name: changes.over_seeds([seed.estimate(figure.key) for seed in entry.seeds])
            for name, figure in figures.items()
        },
    }


def _judge(
    content: dict[str, Any], entries: list[Entry], tolerance: float, fmr_tolerance: float | None
) -> dict[str, Any]:
    """Adds whether each rate of each entry rises by no more than the tolerance."""
    fmr_tolerance = tolerance if fmr_tolerance is None else fmr_tolerance
    checks, verdicts = {}, {}
    for other in entries[1:]:
        rates = content["overall_changes"][other.name] + content["group_changes"][other.name]
        own = [rate.check(fmr_tolerance if rate.rate == "fmr" else tolerance) for rate in rates]
        doubted = ["undecided"] if doubts_of(other) else []
        checks[other.name] = own
        verdicts[other.name] = overall([*(check["verdict"] for check in own), *doubted])
    requirement: dict[str, Any] = {"tolerance": tolerance, "fmr_tolerance": fmr_tolerance}
    requirement |= {"verdicts": verdicts, "checks": checks}
    return {"verdict": overall(verdicts.values()), **content, "requirement": requirement}


def _conclude(
    content: dict[str, Any], given: Named, entries: list[Entry], config: CompareConfig
) -> Comparison:
    """Adds which entry to deploy. Of several that beat the baseline, it takes the cheapest."""
    baseline, *others = entries
    found = [prefer(baseline, other, content) for other in others]
    winners = [own.winner for own in found if own.winner and own.winner is not baseline]
    deploy, command = None, _command(given, entries, config)

    def cost(entry: Entry) -> list[float]:
        metrics = content["entries"][entry.name]["metrics"]
        return [metrics[m]["mean"] for m in ("safe_fnmr", "lookalike_fnmr", "eer") if m in metrics]

    if winners or (found and all(own.winner for own in found)):
        deploy = min(winners, key=cost, default=baseline)
        heading = f"{'Keep' if deploy is baseline else 'Deploy'} “{deploy.shown_as}”"
        if (own := deploy.seeds[0].content.get("verdict")) in ("fails", "undecided"):
            stands = "fails your limits" if own == "fails" else "is undecided"
            heading = f"Prefer “{deploy.shown_as}”, though its own audit {stands}"
        step = _before_deploying(deploy)
    else:
        heading = "The evidence does not say which to deploy"
        if any(own.needs_people for own in found):
            step = NextStep("Audit each on more people, and compare again:", command)
        elif config.tolerance is None and content["replicates"] and others:
            said = "Say how far any rate may rise, for example by one point:"
            step = NextStep(said, _command(given, entries, config, tolerance=0.01))
        else:
            step = NextStep("Put that right, and compare again:", command)
    content["deploy"] = deploy.name if deploy else None
    reasons = [reason for own in found for reason in own.reasons]
    content["reasons"] = reasons or ["These are all one evaluation."]
    content["cautions"] = list(cautions(entries, content))
    return Comparison(content, {entry.name: entry.shown_as for entry in entries}, heading, step)


def _before_deploying(entry: Entry) -> NextStep:
    """A comparison shows only which is better. The entry's own audit says if it is good enough."""
    audit = entry.seeds[0].content
    command = (audit.get("provenance") or {}).get("command", "")
    if audit.get("verdict") == "meets":
        return NextStep("Its audit meets your limits. Repeat it when anything changes:", command)
    if audit.get("verdict") or not command.startswith("lface evaluate"):
        return NextStep("Better is not yet good enough, so see that it meets your limits.", command)
    limit = f"{min(2 * audit['target_fmr'], 0.99):g}"
    text = "Better is not yet good enough, so audit it against your limits, for example:"
    return NextStep(text, f"{command} --max_group_fmr={limit} --max_fnmr=0.05")


def _command(given: Named, entries: list[Entry], config: CompareConfig, **more: Setting) -> str:
    folders = [(name, portable_path(audit.folder)) for name, audit in given if audit.folder]
    if len(folders) == len(given):
        arguments = [f"{name}={folder}" if name else folder for name, folder in folders]
        return shell_command("compare", config, arguments, **more)
    results = ", ".join(f"{entry.shown_as!r}: ..." for entry in entries)
    return python_call("compare", config, [f"{{{results}}}"], **more)


def _provenance(given: Named, entries: list[Entry], config: CompareConfig) -> Provenance:
    """Its own, with that of each evaluation."""
    sources = {}
    for entry in entries:
        for number, seed in enumerate(entry.seeds, 1):
            name = f"{entry.shown_as}, seed {number}" if len(entry.seeds) > 1 else entry.shown_as
            sources[name] = seed.content.get("provenance")
    own = provenance_of(_command(given, entries, config), config)
    return dataclasses.replace(own, sources=sources)


def _records(given: object, name: str = "") -> Iterator[tuple[str, StoredAudit]]:
    if isinstance(given, Evaluation):
        yield name, given.record
    elif isinstance(given, str) and "=" in given and not name and not Path(given).exists():
        name, _, folders = given.partition("=")
        yield from _records([Path(folder) for folder in folders.split(",")], name)
    elif isinstance(given, str | os.PathLike):
        yield name, read_evaluation(Path(given).expanduser())
    elif isinstance(given, Mapping) and not name:
        for own, seeds in given.items():
            yield from _records(seeds, str(own))
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        for one in given:
            yield from _records(one, name)
    else:
        raise LfaceError(f"An evaluation is a folder, or what lf.audit returns; got {given!r:.80}.")
