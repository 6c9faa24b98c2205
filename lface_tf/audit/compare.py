"""`lface compare` and `lf.compare`: which of some audited models to deploy, and why.

The audits are of the same pairs, and each model is taken at its audit's threshold.
"""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lface_tf import text
from lface_tf.audit import page
from lface_tf.audit.changes import (
    Entry,
    RateChange,
    compared_summaries,
    gather_entries,
    over_seeds,
    rate_changes,
    summary_change,
)
from lface_tf.audit.groups import MIN_PEOPLE
from lface_tf.audit.page import Cell, Dot, render_page
from lface_tf.audit.provenance import (
    Provenance,
    Setting,
    portable_path,
    provenance_of,
    python_call,
    shell_command,
)
from lface_tf.audit.report import (
    KIND_LABELS,
    OPEN_ROWS,
    RATE_NAMES,
    TOO_LITTLE_DATA,
    USUAL_FNMR_LIMIT,
    NextStep,
    safe_groups,
    scope,
    subject_of,
    usual_fmr_limit,
)
from lface_tf.audit.result import Evaluation
from lface_tf.audit.stored import StoredAudit, as_json, read_evaluation
from lface_tf.audit.verdict import Verdict, overall
from lface_tf.errors import STATUS, LfaceError
from lface_tf.formats.folders import loose_tail
from lface_tf.formats.tables import csv_text
from lface_tf.metrics.figures import SUMMARIES, Summary
from lface_tf.options import Options, PathLike, check_inputs, option, running, writes
from lface_tf.storage import replacing_files, stamp, write_text
from lface_tf.text import counted, people, percent, printable, quoted, round_percent

One = str | Path | Evaluation
Some = One | Iterable[One]
Named = list[tuple[str, StoredAudit]]
OUTPUT = "runs/comparison"
PAGE = "comparison.html"
# The columns of comparison.csv: what an operator pays, the paper's five, and then the rest.
_MAIN = (
    "safe_fnmr", "worst_over_target", "eer", "auc", "std", "gini", "ser", "fnmr", "fmr_max_min",
    "fmr_gini", "fmr_mean", "fmr_worst", "spread", "worst_tenth", "rank1", "fnir",
)  # fmt: skip
_PLOTTED = ("safe_fnmr", "worst_over_target", "eer", "fnmr", "gini", "fmr_max_min")
_SUMMARIES_SHOWN = (
    "eer", "auc", "accuracy", "safe_fnmr", "lookalike_fnmr", "std", "gini", "ser", "worst_tenth",
    "rank1", "fnir",
)  # fmt: skip
_TERMINAL_ROWS = 6
# Entries at different thresholds trade one error for the other. These figures do not depend on
# that, so the first of them that differs beyond chance decides. Each has its key in metrics.json.
_COSTS = {"safe_fnmr": "safe", "lookalike_fnmr": "lookalikes"}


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
) -> "Comparison":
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
    first, figures = audits[0].content, compared_summaries(audits)
    missed_others = len({frozenset(map(loose_tail, audit.missed_faces)) for audit in audits}) > 1
    for audit in audits:
        if missed_others and not audit.counts_missed_faces:
            raise LfaceError(f"Evaluate {audit.label} again, so that its missed faces can count.")
    tests = len(figures) * len(others)
    rates = {other.name: rate_changes(baseline, other) for other in others}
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
                name: summary_change(figure, baseline, other, tests)
                for name, figure in figures.items()
            }
            for other in others
        },
        "overall_changes": {
            n: [c for c in changes if c.group is None] for n, changes in rates.items()
        },
        "group_changes": {
            n: [c for c in changes if c.group is not None] for n, changes in rates.items()
        },
    }


def _entry_figures(entry: Entry, figures: dict[str, Summary]) -> dict[str, Any]:
    return {
        "folders": [seed.label for seed in entry.seeds],
        "no_face": [len(seed.missed_faces) for seed in entry.seeds],
        "threshold": entry.mean("threshold"),
        "lookalikes": {
            name: entry.mean("lookalikes", name)
            for name in ("fmr", "over_target", "high_fnmr", "threshold", "fnmr")
        },
        "metrics": {
            name: over_seeds([seed.estimate(figure.key) for seed in entry.seeds])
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
        entry_checks = [
            rate.check(fmr_tolerance if rate.rate == "fmr" else tolerance) for rate in rates
        ]
        doubted = ["undecided"] if _doubts_of(other) else []
        checks[other.name] = entry_checks
        verdicts[other.name] = overall([*(check["verdict"] for check in entry_checks), *doubted])
    requirement: dict[str, Any] = {"tolerance": tolerance, "fmr_tolerance": fmr_tolerance}
    requirement |= {"verdicts": verdicts, "checks": checks}
    return {"verdict": overall(verdicts.values()), **content, "requirement": requirement}


def _conclude(
    content: dict[str, Any], given: Named, entries: list[Entry], config: CompareConfig
) -> "Comparison":
    """Adds which entry to deploy. Of several that beat the baseline, it takes the cheapest."""
    baseline, *others = entries
    found = [_prefer(baseline, other, content) for other in others]
    winners = [
        preference.winner
        for preference in found
        if preference.winner and preference.winner is not baseline
    ]
    deploy, command = None, _command(given, entries, config)

    def cost(entry: Entry) -> list[float]:
        metrics = content["entries"][entry.name]["metrics"]
        return [metrics[m]["mean"] for m in ("safe_fnmr", "lookalike_fnmr", "eer") if m in metrics]

    if winners or (found and all(preference.winner for preference in found)):
        deploy = min(winners, key=cost, default=baseline)
        heading = f"{'Keep' if deploy is baseline else 'Deploy'} “{deploy.shown_as}”"
        if (verdict := deploy.seeds[0].content.get("verdict")) in ("fails", "undecided"):
            stands = "fails your limits" if verdict == "fails" else "is undecided"
            heading = f"Prefer “{deploy.shown_as}”, though its own audit {stands}"
        step = _before_deploying(deploy)
    else:
        heading = "The evidence does not say which to deploy"
        if any(preference.needs_people for preference in found):
            step = NextStep("Audit each on more people, and compare again:", command)
        elif config.tolerance is None and content["replicates"] and others:
            said = "Say how far any rate may rise, for example by one point:"
            step = NextStep(said, _command(given, entries, config, tolerance=0.01))
        else:
            step = NextStep("Put that right, and compare again:", command)
    content["deploy"] = deploy.name if deploy else None
    reasons = [reason for preference in found for reason in preference.reasons]
    content["reasons"] = reasons or ["These are all one evaluation."]
    content["cautions"] = list(_cautions(entries, content))
    return Comparison(content, entries, heading, step)


def _before_deploying(entry: Entry) -> NextStep:
    """A comparison shows only which is better. The entry's own audit says if it is good enough."""
    audit = entry.seeds[0].content
    command = (audit.get("provenance") or {}).get("command", "")
    if audit.get("verdict") == "meets":
        return NextStep("Its audit meets your limits. Repeat it when anything changes:", command)
    if audit.get("verdict") or not command.startswith("lface evaluate"):
        return NextStep("The better one must still meet your limits in its own audit.", command)
    limit = usual_fmr_limit(audit["target_fmr"])
    said = "Audit the better one against your limits before you deploy it, for example:"
    return NextStep(said, f"{command} --max_group_fmr={limit:g} --max_fnmr={USUAL_FNMR_LIMIT}")


def _command(given: Named, entries: list[Entry], config: CompareConfig, **more: Setting) -> str:
    folders = [(name, portable_path(audit.folder)) for name, audit in given if audit.folder]
    if len(folders) == len(given):
        arguments = [f"{name}={folder}" if name else folder for name, folder in folders]
        return shell_command("compare", config, arguments, **more)
    results = ", ".join(f"{entry.shown_as!r}: ..." for entry in entries)
    return python_call("compare", config, [f"{{{results}}}"], **more)


def _provenance(given: Named, entries: list[Entry], config: CompareConfig) -> Provenance:
    """The comparison's own provenance, with that of each evaluation."""
    sources = {}
    for entry in entries:
        for number, seed in enumerate(entry.seeds, 1):
            name = f"{entry.shown_as}, seed {number}" if len(entry.seeds) > 1 else entry.shown_as
            sources[name] = seed.content.get("provenance")
    provenance = provenance_of(_command(given, entries, config), config)
    return dataclasses.replace(provenance, sources=sources)


def _records(given: object, name: str = "") -> Iterator[tuple[str, StoredAudit]]:
    if isinstance(given, Evaluation):
        yield name, given.record
    elif isinstance(given, str) and "=" in given and not name and not Path(given).exists():
        name, _, folders = given.partition("=")
        yield from _records([Path(folder) for folder in folders.split(",")], name)
    elif isinstance(given, str | os.PathLike):
        yield name, read_evaluation(Path(given).expanduser())
    elif isinstance(given, Mapping) and not name:
        for entry_name, seeds in given.items():
            yield from _records(seeds, str(entry_name))
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        for one in given:
            yield from _records(one, name)
    else:
        raise LfaceError(f"An evaluation is a folder, or what lf.audit returns; got {given!r:.80}.")


# The result, in words, as a page and as files.


class Comparison:
    """What `lf.compare` returns. A notebook shows it as its page.

    Attributes:
        deploy: the name of the entry to deploy, or None if the evidence does not say.
        verdict: whether every entry is within the tolerance of the baseline, if one was given.
        entries: for each entry's name, the mean over its seeds of each figure.
    """

    def __init__(
        self, content: dict[str, Any], entries: list[Entry], heading: str, step: NextStep
    ) -> None:
        """`content` is that of comparison.json."""
        self._content, self._heading, self._step = content, heading, step
        self._shown = {entry.name: entry.shown_as for entry in entries}
        self._thresholds = [f"{entry.threshold_text()} for “{entry.shown_as}”" for entry in entries]
        self.baseline: str = content["baseline"]
        self.deploy: str | None = content["deploy"]
        self.verdict: Verdict | None = content.get("verdict")
        self.entries: dict[str, dict[str, float | None]] = {
            name: {metric: as_json(found["mean"]) for metric, found in entry["metrics"].items()}
            for name, entry in content["entries"].items()
        }

    def to_dict(self) -> dict[str, Any]:
        """What comparison.json holds."""
        return dict(json.loads(stamp("comparison", as_json(self._content))))

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface compare` writes, and returns the page's path."""
        entries = self._content["entries"]
        main = [metric for metric in _MAIN if metric in self.entries[self.baseline]]
        plotted = [metric for metric in _PLOTTED if metric in main][:4]
        rows = [["Method", "Seeds", *(SUMMARIES[metric].name for metric in main)]]
        for name, entry in entries.items():
            rows.append([name, str(len(entry["folders"])), *(self._mean(name, m) for m in main)])
        metrics = {self._shown[name]: entry["metrics"] for name, entry in entries.items()}
        with replacing_files(Path(folder), "comparison") as draft:
            write_text(draft / "comparison.svg", page.comparison_plot(metrics, plotted))
            write_text(draft / "comparison.csv", csv_text(rows))
            write_text(draft / PAGE, self._repr_html_())
            write_text(draft / "comparison.json", stamp("comparison", self.to_dict()))
        return Path(folder, PAGE)

    def __repr__(self) -> str:
        verdict = f"Verdict: {self.verdict}. " if self.verdict else ""
        said = [" ".join([f"{verdict}{self._heading}.", *self._content["reasons"]])]
        parts = [text.paragraphs([*said, *(f"{k}: {v}" for k, v in self._facts().items())])]
        for name in self._content["differences"]:
            rows = self._group_rows(name)
            heading, *body = self._group_table(rows[:_TERMINAL_ROWS])
            cells = [[f"{cell.text} {cell.mark}".strip() for cell in row] for row in body]
            parts += [printable(f"{self._title(name)}:"), text.table([heading, *cells])]
            if len(rows) > _TERMINAL_ROWS:
                parts.append(f"  and {len(rows) - _TERMINAL_ROWS} more on the page")
        parts.append(text.paragraphs([f"Next: {self._step.text}"]))
        parts.append(self._step.command and f"  {printable(self._step.command)}")
        parts.append(text.paragraphs(self._content["cautions"], "Warning: "))
        return "\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        content, entries = self._content, []
        for name in content["differences"]:
            rows = self._group_rows(name)
            plotted = [row for n, row in enumerate(rows) if row[0].kind != "complement" or n < 4]
            opened = plotted[: OPEN_ROWS + 1]
            entry = {
                "title": self._title(name),
                "plot": [(_label(row[0]), *map(_dots, row)) for row in plotted],
                "groups": self._group_table(opened),
                "other_groups": self._group_table([row for row in rows if row not in opened]),
                "summaries": list(self._summary_table(name)),
            }
            entries.append(entry)
        left_out = content["safe_left_out"]
        return render_page(
            PAGE,
            title="Comparison of face models",
            provenance=content["provenance"],
            scope=scope(content["people"], content["genuine"], content["impostor"]),
            verdict=self.verdict,
            heading=self._heading,
            reasons=content["reasons"],
            facts=self._facts(),
            step=self._step,
            warnings=content["cautions"],
            entries=entries,
            left_out=left_out and f"The safe FNMR leaves out, as too small, {quoted(left_out)}.",
        )

    def _title(self, name: str) -> str:
        return f"From “{self._shown[self.baseline]}” to “{self._shown[name]}”"

    def _facts(self) -> dict[str, str]:
        all_changes = self._content["group_changes"]
        facts = {"Thresholds": f"each audit's own, {' and '.join(self._thresholds)}."}
        for name, changes in all_changes.items():
            which = f" with “{self._shown[name]}”" if len(all_changes) > 1 else ""
            for verdict, title in (("worse", "Who pays"), ("better", "Who gains")):
                if changes and self._content["replicates"]:
                    facts[title + which] = _who(changes, verdict)
        if not any(
            change.kind == "label" for changes in all_changes.values() for change in changes
        ):
            facts["Not known"] = "how any demographic group fares, as there are no labels."
        return facts

    def _group_rows(self, name: str) -> list[tuple[RateChange, RateChange]]:
        """Each group's FMR and FNMR. Everyone is first, and then the highest FMRs."""
        overall = [
            change for change in self._content["overall_changes"][name] if change.rate in RATE_NAMES
        ]
        changes = self._content["group_changes"][name]
        rows = sorted(
            zip(changes[::2], changes[1::2], strict=True),
            key=lambda row: (not row[0].enough_data, -_highest(row[0])),
        )
        return [(overall[0], overall[1]), *rows]

    def _group_table(self, rows: list[tuple[RateChange, RateChange]]) -> list[list[Any]]:
        table: list[list[Any]] = [["Group", *RATE_NAMES.values()]]
        return table + [[Cell(_label(row[0])), *map(_cell, row)] for row in rows]

    def _summary_table(self, name: str) -> Iterator[list[Any]]:
        yield ["Figure", self._shown[self.baseline], self._shown[name]]
        for metric in _SUMMARIES_SHOWN:
            if change := self._content["differences"][name].get(metric):
                moved = change["verdict"] if change["verdict"] in ("better", "worse") else ""
                mark = moved if change["robust"] or not moved else f"{moved} (weak)"
                figure, after = SUMMARIES[metric], Cell(self._mean(name, metric), "", mark, moved)
                yield [Cell(figure.name, figure.meaning), self._mean(self.baseline, metric), after]

    def _mean(self, name: str, metric: str) -> str:
        """An entry's mean over seeds, ± their standard deviation."""
        figure, found = SUMMARIES[metric], self._content["entries"][name]["metrics"][metric]
        mean, spread = figure.format(found["mean"]), found["seed_std"]
        return mean if math.isnan(spread) else f"{mean} ± {figure.format(spread)}"


def _highest(change: RateChange) -> float:
    return max((rate for rate in (change.before, change.after) if rate.known), default=0.0)


def _label(change: RateChange) -> str:
    return KIND_LABELS.get(change.kind, change.group or "")


def _cell(change: RateChange) -> Cell:
    went = f"{percent(change.before)} → {percent(change.after)}"
    if not change.enough_data:
        return Cell(went, mark=TOO_LITTLE_DATA, style="thin")
    moved = change.verdict if change.verdict in ("better", "worse") else ""
    return Cell(went, mark=moved, style=moved)


def _dots(change: RateChange) -> list[Dot]:
    before, after = change.before, change.after
    return [Dot(before, before.low, before.high, "before"), Dot(after, after.low, after.high)]


def _who(changes: list[RateChange], verdict: str) -> str:
    """The groups that are better or worse off beyond chance, the largest changes first."""
    said = []
    for rate, verb in (("fmr", "falsely matched"), ("fnmr", "refused")):
        moved = [change for change in changes if change.verdict == verdict and change.rate == rate]
        # Any group that seems to pay is named, but a gain must hold among all the tests.
        moved = [change for change in moved if change.robust or verdict == "worse"]
        moved.sort(
            key=lambda change: (change.kind == "complement", -abs(change.after - change.before))
        )
        if moved:
            often = "more" if verdict == "worse" else "less"
            said.append(f"{verb} {often} often are {quoted([*map(_label, moved)], 2)}")
    return f"{'; '.join(said) or 'no group, beyond chance'}."


# Which entry to deploy, and why.


class Preference(NamedTuple):
    """One entry against the baseline. `winner` is None where the evidence does not say."""

    winner: Entry | None
    reasons: list[str]
    needs_people: bool = False


def _prefer(baseline: Entry, other: Entry, content: dict[str, Any]) -> Preference:
    """Chooses between an entry and the baseline, from what comparison.json holds so far."""
    if not content["replicates"]:
        return Preference(None, ["An audit has no bootstrap, so no difference can be judged."])
    by_cost = _by_cost(baseline, other, content)
    if "requirement" in content:
        found = _by_tolerance(baseline, other, content["requirement"])
        return found._replace(reasons=found.reasons + (by_cost.reasons if by_cost else []))
    if 0 < (content["people"] or 0) < MIN_PEOPLE:
        return Preference(None, [f"With only {people(content['people'])}, it is too rough."], True)
    found = (
        _by_limits(baseline, other, "meets")
        or by_cost
        or _by_limits(baseline, other, "undecided")
        or _by_rates(baseline, other, content)
    )
    if found.winner and (doubts := _doubts_of(found.winner)):
        return Preference(None, [*found.reasons, *doubts])
    return found


def _doubts_of(entry: Entry) -> list[str]:
    """Why an entry's audits cannot show that it is fit to deploy."""
    doubts = {doubt for seed in entry.seeds for doubt in seed.content.get("doubts", [])}
    return [f"In the audit of “{entry.shown_as}”, {doubt}." for doubt in sorted(doubts)]


def _cautions(entries: list[Entry], content: dict[str, Any]) -> Iterator[str]:
    """What the audits warned of, and what weakens the comparison."""
    for entry in entries:
        audit, name = entry.seeds[0].content, f"“{entry.shown_as}”"
        if audit.get("verdict") == "fails":
            yield f"{name} fails the limits of its own audit."
        if seen := (audit.get("calibration") or {}).get("people_in_cohort"):
            count = counted(len(seen), "test person is", "test people are")
            yield f"{count} in the cohort of the calibration of {name}."
        if seen := audit.get("people_in_training"):
            count = counted(len(seen), "test person has", "test people have")
            yield f"{count} the name of someone whom {name} was trained on."
    if content["counting_missed"]:
        missed = ", ".join(f"“{e.shown_as}” {len(e.seeds[0].missed_faces):,}" for e in entries)
        yield f"The models found no face in different photos ({missed}). The FNMRs count those."
    changes = (change for changes in content["group_changes"].values() for change in changes)
    if any(
        change.kind == "found" and not (change.before.known and change.after.known)
        for change in changes
    ):
        yield "A found group cannot be measured in every audit. Evaluate each again, with features."
    if not content["paired"]:
        yield "An earlier version resampled an audit over other people, so the intervals are wide."


def _by_tolerance(baseline: Entry, other: Entry, requirement: dict[str, Any]) -> Preference:
    verdict, checks = requirement["verdicts"][other.name], requirement["checks"][other.name]
    if verdict == "meets":
        said = f"With “{other.shown_as}”, no rate of any group rises by more than the tolerance."
        return Preference(other, [said])
    deciding = [check for check in checks if check["verdict"] == verdict]
    if not deciding:
        return Preference(None, _doubts_of(other))
    end = 0 if verdict == "fails" else 1
    check = max(deciding, key=lambda check: _or_zero(check["interval"][end] - check["limit"]))
    subject = _subject(check["rate"], check["group"])
    went = f"{subject} goes from {percent(check['baseline'])} to {percent(check['value'])}"
    allowed = f"the {round_percent(check['limit'])[:-1]}-point tolerance"
    if verdict == "fails":
        return Preference(baseline, [f"{went}, which is surely past {allowed}."])
    if math.isnan(check["interval"][1]):
        said = f"{subject} cannot be compared, since an audit does not measure it."
        return Preference(None, [said])
    said = f"{went}, but {people(check['people'])} leave room for a rise past {allowed}."
    return Preference(None, [said], needs_people=True)


def _by_limits(baseline: Entry, other: Entry, verdict: Verdict) -> Preference | None:
    """Prefers the entry whose audit has `verdict`, if the other fails the same limits."""

    def limits(entry: Entry) -> dict[str, float]:
        asked = entry.seeds[0].content.get("requirement") or {}
        return {name: limit for name, limit in asked.items() if name.startswith("max_") and limit}

    for winner, loser in ((baseline, other), (other, baseline)):
        verdicts = [
            {seed.content.get("verdict") for seed in entry.seeds} for entry in (winner, loser)
        ]
        if verdicts == [{verdict}, {"fails"}] and limits(winner) == limits(loser):
            stands = "meets them" if verdict == "meets" else "may meet them"
            said = f"“{loser.shown_as}” fails the audits' limits, and “{winner.shown_as}” {stands}."
            return Preference(winner, [said])
    return None


def _by_cost(baseline: Entry, other: Entry, content: dict[str, Any]) -> Preference | None:
    """Which refuses fewer genuine users once its threshold holds the groups to the target."""
    for metric, key in _COSTS.items():
        change = content["differences"][other.name].get(metric, {})
        if metric == "safe_fnmr" and change and not other.seeds[0].content["safe"]["worst_group"]:
            continue  # No labelled group is large enough to be held.
        if change.get("verdict") in ("better", "worse"):
            winner, loser = (
                (other, baseline) if change["verdict"] == "better" else (baseline, other)
            )
            less, more = (content["entries"][e.name]["metrics"][metric] for e in (winner, loser))
            groups = safe_groups(content["safe_left_out"]) if key == "safe" else "the look-alikes"
            at = winner.threshold_text(key)
            at = at if at.startswith("a distance") else f"a threshold of {at}"
            where = f" at {at}" if len(winner.seeds) == 1 else ""
            said = (
                f"To hold {groups} to an FMR of {round_percent(content['target_fmr'])}, "
                f"“{winner.shown_as}” refuses {percent(less['mean'])} of genuine users{where}, and "
                f"“{loser.shown_as}” refuses {percent(more['mean'])}."
            )
            return Preference(winner, [said])
    return None


def _by_rates(baseline: Entry, other: Entry, content: dict[str, Any]) -> Preference:
    """An entry wins if some rate is surely better with it, and none is surely worse."""
    changes: list[RateChange] = content["overall_changes"][other.name]
    changes = changes + content["group_changes"][other.name]
    moved = {
        verdict: next(
            (change for change in changes if change.verdict == verdict and change.robust), None
        )
        for verdict in ("better", "worse")
    }
    said = [
        f"{_subject(change.rate, change.group)} goes from {percent(change.before)} to "
        f"{percent(change.after)} with “{other.shown_as}”."
        for change in moved.values()
        if change
    ]
    if not said:
        alike = f"No rate differs beyond chance with “{other.shown_as}”, though a small one may."
        return Preference(None, [alike], needs_people=True)
    if len(said) > 1:
        return Preference(
            None, [*said, "Each is better in some way, so it depends on your limits."]
        )
    return Preference(
        other if moved["better"] else baseline, [*said, "No rate surely goes the other way."]
    )


def _subject(rate: str, group: str | None) -> str:
    return "The error of the worst tenth" if rate == "worst_tenth" else subject_of(rate, group)


def _or_zero(value: float) -> float:
    return 0.0 if math.isnan(value) else value
