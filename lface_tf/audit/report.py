"""An audit in words, for a terminal or a page: the answer, who is served worst, and what to do."""

import math
import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from lface_tf import text
from lface_tf.audit.groups import MIN_PEOPLE
from lface_tf.audit.page import Cell, Dot, favoritism_plots, render_page
from lface_tf.audit.provenance import Setting, python_call, shell_command
from lface_tf.audit.settings import EvaluateConfig
from lface_tf.audit.stored import estimates_in
from lface_tf.audit.verdict import Check
from lface_tf.errors import some_of
from lface_tf.metrics.figures import SUMMARIES, Summary
from lface_tf.metrics.rates import MIN_ERRORS, RATES
from lface_tf.text import counted, one_in, people, percent, quoted, round_percent, times

if TYPE_CHECKING:
    from lface_tf.audit.result import Evaluation

GroupDict = dict[str, Any]
HEADINGS = {
    "meets": "It meets your limits",
    "fails": "Do not deploy it: it fails your limits",
    "undecided": "Undecided: these photos cannot show that it meets your limits",
    None: "No verdict, since no limit was given",
}
RATE_NAMES = {"fmr": "Strangers accepted (FMR)", "fnmr": "Genuine users refused (FNMR)"}
KIND_LABELS = {"lookalikes": "Look-alikes", "everyone": "Everyone"}
TOO_LITTLE_DATA = "too little data"
# The rows of the table that are not folded away.
OPEN_ROWS = 12
# `lface evaluate` adds two lines: where the report is, and perhaps that there are too few people.
_TERMINAL_LINES = 23
# The other summaries are in metrics.json.
_SUMMARIES_SHOWN = ("eer", "auc", "accuracy", "std", "gini", "ser", "garbe", "worst_tenth")
# A group that is surely above this many times the target is worth a calibration.
_TOO_HIGH = 2
# Few deployments can turn away more of their genuine users than this.
_COSTLY_FNMR = 0.1
# The limits to start from, for a user who has stated none.
USUAL_FNMR_LIMIT = 0.05
# The settings of an audit that say which faces it was of, and that `calibrate` takes too.
_FACES = (
    "model", "embeddings", "images", "subset", "align", "landmarks", "detector", "appearance_from",
    "quality_gate", "person_depth",
)  # fmt: skip


class NextStep(NamedTuple):
    text: str
    command: str


def terminal_text(result: "Evaluation") -> tuple[str, str]:
    """The summary and the warnings. The table and the warnings are cut to fit one screen."""
    opening = f"Verdict: {result.verdict}." if result.verdict else f"{HEADINGS[None]}."
    step = next_step(result)
    head = text.paragraphs([" ".join([opening, *_reasons(result, 1)])])
    head += "\n" + text.paragraphs(f"{name}: {fact}" for name, fact in _facts(result).items())
    foot = f"{text.paragraphs([f'Next: {step.text}'])}\n  {text.printable(step.command)}"
    room = _TERMINAL_LINES - len(f"{head}\n{foot}".splitlines()) - 2
    rows, cautions = _ranked(result), result.cautions

    warned: list[str] = []
    for number, caution in enumerate(cautions):
        lines = text.paragraphs([caution], "Warning: ").splitlines()
        if len(warned) + len(lines) + (caution != cautions[-1]) > room - min(len(rows), 4):
            warned.append(f"The page has {counted(len(cautions) - number, 'more warning')}.")
            break
        warned += lines
    room = max(room - len(warned), 1)
    shown = rows if len(rows) <= room else rows[: room - 1]
    table = [["Group", *RATE_NAMES.values()]]
    for row in [_everyone(result), *shown]:
        cells = [_cell(result, row, rate) for rate in RATES]
        table.append([_label(row), *(" ".join(filter(None, cell[:3])) for cell in cells)])
    more = [f"  and {len(rows) - len(shown)} more on the page"] if len(shown) < len(rows) else []
    return "\n".join([head, text.table(table), *more, foot]), "\n".join(warned)


def headline(result: "Evaluation") -> str:
    """Everyone's figures, as `train` prints them."""
    figures = [SUMMARIES[name] for name in ("eer", "auc", "fmr", "fnmr")]
    rows = [[figure.name, " ".join(_summary_cell(result, figure)[:2])] for figure in figures]
    rows.insert(2, ["Threshold", _threshold(result)])
    return text.table(
        [*rows, ["Pairs", f"{result.genuine:,} genuine, {result.impostor:,} impostor"]]
    )


def render_report(result: "Evaluation") -> str:
    rows, show_names = _ranked(result), result.settings.show_names
    # "Not Asian" and the like are most of everyone, so they are shown only where they stand out.
    standing_out = [*result.worst_group.values(), *(row["group"] for row in rows[:3])]
    plotted = [
        row
        for row in rows
        if row["kind"] != "complement" or row["group"] in standing_out or len(rows) <= OPEN_ROWS
    ]
    opened = [_everyone(result), *plotted[:OPEN_ROWS]]
    opened += [row for row in plotted[OPEN_ROWS:] if row["group"] in standing_out]
    limits = result.settings.limits.of_groups()
    return render_page(
        "report.html",
        title=f"Face verification report: {result.name}",
        provenance=result.provenance,
        result=result,
        scope=scope(result.people, result.genuine, result.impostor),
        heading=HEADINGS[result.verdict],
        reasons=[*_limits(result), *_reasons(result, 2)],
        facts=_facts(result),
        step=next_step(result),
        warnings=list(warnings(result, show_names)),
        notes=list(notes(result, show_names)),
        plot=[(_label(row), _dots(row, "fmr"), _dots(row, "fnmr")) for row in opened[:1] + plotted],
        marks=[limits.get("fmr"), limits.get("fnmr")],
        groups=_group_table(result, opened),
        other_groups=_group_table(result, [row for row in rows if row not in opened]),
        thresholds=_threshold_table(result),
        summaries=_summary_table(result),
        favoritism=favoritism_plots(result.favoritism_file),
    )


# The first screen.


def scope(count: int | None, genuine: int, impostor: int) -> str:
    whose = f"{people(count)}: " if count else ""
    return f"{whose}{genuine:,} pairs of one person, and {impostor:,} pairs of strangers."


def _reasons(result: "Evaluation", most: int) -> list[str]:
    """Why the audit got its verdict: any doubts, and the checks that are furthest out."""
    said = [f"{text.capitalised(doubt)}." for doubt in result.doubts]
    if not result.requirement or result.verdict == "meets":
        return said
    if not result.requirement.checks:
        return ["There is no pair of strangers to set a threshold on."]
    deciding = [check for check in result.requirement.checks if check.verdict == result.verdict]
    end = 0 if result.verdict == "fails" else 1
    deciding.sort(key=lambda check: (not check.pairs, -check.interval[end] / check.limit))
    said += [_reason(result, check) for check in deciding[:most]]
    if len(deciding) > most:
        state = "fail" if result.verdict == "fails" else "are undecided"
        said.append(f"In all, {len(deciding)} checks {state}.")
    return said


def _facts(result: "Evaluation") -> dict[str, str]:
    """The threshold, who is served worst at it, and what the audit cannot know."""
    found = {"Threshold": _threshold(result)}
    for rate, name in (("fmr", "Most often falsely matched"), ("fnmr", "Most often refused")):
        if result.by_group and result.threshold.known:
            found[name] = _worst(result, rate)
    if accuracy := result.group_accuracy:
        each = some_of([f"“{name}” {percent(value)}" for name, value in accuracy.groups.items()], 8)
        found["Accuracy, each group at its own threshold"] = (
            f"{each}. Their mean is {percent(accuracy.mean)}, and their standard deviation "
            f"{100 * accuracy.std:.2f} points."
        )
    unknown = [] if result.groups else ["how any demographic group fares, as there are no labels"]
    if not result.lookalikes.fmr.known:
        unknown.append(f"how look-alikes fare ({result.lookalikes.fmr.reason})")
    if unknown:
        found["Not known"] = "; ".join(unknown) + "."
    return found


def subject_of(rate: str, group: str | None) -> str:
    """Names a rate as the subject of a sentence, such as "The FMR of “Asian”"."""
    name = rate.upper().replace("_RATIO", " ratio")
    if group is None:
        return f"Everyone's {name}"
    return f"The look-alikes' {name}" if group == "lookalikes" else f"The {name} of “{group}”"


def _limits(result: "Evaluation") -> list[str]:
    limits, said = result.settings.limits, []
    for rate in RATES:
        for kind, where in (("max", "overall"), ("max_group", "in every group")):
            if limit := getattr(limits, f"{kind}_{rate}"):
                said.append(f"an {rate.upper()} of {round_percent(limit)} {where}")
    if limits.max_group_ratio:
        said.append(f"no group above {limits.max_group_ratio:g}× the others")
    return [f"Your limits: {', '.join(said)}."] if said else []


def _reason(result: "Evaluation", check: Check) -> str:
    subject = subject_of(check.rate, check.group)
    if math.isnan(check.value):
        return f"{subject} cannot be measured on these pairs."
    if check.rests_on_duplicates:
        return f"{subject} passes only thanks to copied photos, or to people with two names."
    shown = times if check.rate.endswith("ratio") else percent
    limit = f"{check.limit:g}×" if shown is times else round_percent(check.limit)
    low, high = map(shown, check.interval)
    said = f"{subject} is {shown(check.value)} ({low} to {high}), against a limit of {limit}."
    if check.people_needed:
        more = "people" if result.resampled == "people" else "pairs"
        said += f" About {check.people_needed:,} more such {more} would decide it."
    return said


def _threshold(result: "Evaluation") -> str:
    if not result.threshold.known:
        return "none, as there is no pair of strangers to set it on."
    source = {
        "given": "as given",
        "stored": f"the {'calibration' if result.calibration else 'model'}'s own",
        "target": f"set on these pairs for an FMR of {round_percent(result.target_fmr)}",
    }
    kind = "a distance of " if result.distances else ""
    return f"{kind}{_in_users_units(result, result.threshold)}, {source[result.threshold_role]}."


def _in_users_units(result: "Evaluation", threshold: float) -> str:
    return f"{-threshold if result.distances else threshold:.4f}"


def _worst(result: "Evaluation", rate: str) -> str:
    """The highest row with enough data. Any higher row with too little is named too."""
    worst = next((row for row in result.by_group if row["group"] == result.worst_group[rate]), None)
    if worst is None:
        return "no group has enough data to tell."
    if not worst[rate]:
        said = "no such error was seen in any group with enough data."
    else:
        size = f" ({people(worst['people'])} who look alike)" if worst["kind"] == "found" else ""
        name = "look-alikes" if worst["kind"] == "lookalikes" else f"“{worst['group']}”"
        overall = getattr(result, rate)
        said = f"{name}{size}, {one_in(worst[rate])}, against {one_in(overall)} for everyone."
        if worst[f"{rate}_low"] <= overall < worst[rate]:
            said += " That may be chance."
    if higher := [row["group"] for row in result.by_group if row[rate] > worst[rate]]:
        said += f" Higher, on {TOO_LITTLE_DATA}: {quoted(higher, 2)}."
    return said


# The list of groups.


def _ranked(result: "Evaluation") -> list[GroupDict]:
    """The worst first: those that fail, then by FMR, with too little data last."""
    return sorted(
        result.by_group, key=lambda row: (row["verdict"] != "fails", not row["fmr_enough_data"])
    )


def _label(row: GroupDict) -> str:
    return KIND_LABELS.get(row["kind"]) or row["group"]


def _everyone(result: "Evaluation") -> GroupDict:
    row: GroupDict = {"group": None, "kind": "everyone", "people": result.people}
    for rate in RATES:
        estimate = getattr(result, rate)
        row |= {rate: estimate, f"{rate}_low": estimate.low, f"{rate}_high": estimate.high}
        row[f"{rate}_enough_data"] = True  # A warning says so where it has not.
    return row


def _cell(result: "Evaluation", row: GroupDict, rate: str) -> Cell:
    if math.isnan(row[rate]):
        return Cell(text.UNKNOWN, style="thin")
    interval = f"({percent(row[f'{rate}_low'])} to {percent(row[f'{rate}_high'])})"
    checks = result.requirement.checks if result.requirement else []
    of_rate = [c for c in checks if c.group == row["group"] and c.rate.startswith(rate)]
    if failing := [check for check in of_rate if check.verdict == "fails"]:
        mark = "fails" if failing[0].rate == rate else f"fails at {times(failing[0].value)}"
        return Cell(percent(row[rate]), interval, mark, "fails")
    if not row[f"{rate}_enough_data"]:
        return Cell(percent(row[rate]), interval, TOO_LITTLE_DATA, "thin")
    state = "undecided" if any(check.verdict == "undecided" for check in of_rate) else ""
    return Cell(percent(row[rate]), interval, state, state)


def _dots(row: GroupDict, rate: str) -> list[Dot]:
    style = "" if row[f"{rate}_enough_data"] else "thin"
    return [Dot(row[rate], row[f"{rate}_low"], row[f"{rate}_high"], style)]


def _group_table(result: "Evaluation", rows: list[GroupDict]) -> list[list[Any]]:
    table: list[list[Any]] = [["Group", *RATE_NAMES.values()]]
    for row in rows:
        size = people(row["people"]) if result.people else ""
        size += " at a time" if row["kind"] == "lookalikes" else ""
        table.append([Cell(_label(row), size), *(_cell(result, row, rate) for rate in RATES)])
    return table


# What is folded away.


def safe_groups(left_out: list[str]) -> str:
    """Names the groups that the safe threshold holds to the target."""
    return f"the labelled groups but {quoted(left_out, 2)}" if left_out else "the labelled groups"


def _threshold_table(result: "Evaluation") -> list[list[Any]]:
    purposes = {
        "given": "given",
        "stored": f"the {'calibration' if result.calibration else 'model'}'s own",
        "safe": f"holds {safe_groups(result.safe.left_out)} to the target",
        "lookalikes": "holds look-alikes to the target",
    }
    table: list[list[Any]] = [["Threshold", *RATE_NAMES.values()]]
    table[0] += ["FMR of the worst group"] if result.worst_group["fmr"] else []
    for point in result.thresholds:
        notes = ["this audit's"] if point.threshold == result.threshold else []
        notes += [purposes[role] for role in point.roles if role in purposes]
        row: list[Any] = [Cell(_in_users_units(result, point.threshold), "; ".join(notes))]
        row += [percent(point.fmr), percent(point.fnmr)]
        if worst := point.worst_fmr:
            row.append(Cell(percent(worst.fmr), worst.group if worst.fmr else ""))
        table.append(row)
    return table if result.has_enough_data else table[:1]


def _summary_cell(result: "Evaluation", figure: Summary) -> Cell:
    estimate = dict(estimates_in(result))[figure.key]
    interval = f"({figure.format(estimate.low)} to {figure.format(estimate.high)})"
    return Cell(figure.format(estimate), "" if math.isnan(estimate.low) else interval)


def _summary_table(result: "Evaluation") -> list[list[Any]]:
    estimates = dict(estimates_in(result))
    enough = sum(row["kind"] == "label" and row["fnmr_enough_data"] for row in result.by_group) > 1
    table: list[list[Any]] = [["Figure", "Value"]]
    for figure in (SUMMARIES[name] for name in _SUMMARIES_SHOWN):
        # A gap between groups that are all small would flatter, or alarm, by chance.
        if estimates[figure.key].known and (enough or figure.key[0] != "fairness"):
            table.append([Cell(figure.name, figure.meaning), _summary_cell(result, figure)])
    return table


# Cautions.


def warnings(result: "Evaluation", show_names: bool) -> Iterator[str]:
    """What makes the figures unreliable."""
    if result.scores_all_equal and result.genuine + result.impostor > 1:
        yield "Every pair has the same score. Are the embeddings all the same?"
    if not (result.genuine and result.impostor):
        kind = "of two people" if result.impostor else "of one person"
        yield f"Every pair is {kind}. The equal error rate, among others, needs both kinds."
    elif (count := result.people_with_genuine or result.genuine) < MIN_PEOPLE:
        few = people(count) + " with two photos" if result.people else counted(count, "pair")
        yield f"With only {few}, the figures are too rough to rely on."
    if result.impostor and not result.fmr_supported and result.threshold_role == "target":
        yield (
            f"{counted(result.impostor, 'pair')} of strangers cannot support an FMR of "
            f"{round_percent(result.target_fmr)}, which needs "
            f"{MIN_ERRORS / result.target_fmr:,.0f}."
        )
    if result.calibration and (names := result.calibration.people_in_cohort):
        count_of = counted(len(names), "test person is", "test people are")
        yield f"{count_of} in the calibration's cohort{_naming(names, show_names)}"
    if names := result.people_in_training:
        count_of = counted(len(names), "test person has", "test people have")
        yield f"{count_of} the name of a training person{_naming(names, show_names)}"
    if result.resampled != "people":
        yield (
            f"The paths do not say who is who, so the intervals resample {result.resampled}, not "
            "people. They are too narrow if people recur."
        )
    if (search := result.identification) and search.strangers and not search.fpir_supported:
        yield (
            f"{counted(search.strangers, 'image')} of strangers cannot support an FPIR of "
            f"{round_percent(search.target_fpir)}."
        )


def notes(result: "Evaluation", show_names: bool) -> Iterator[str]:
    """What was left out or counted twice. The figures and the verdict allow for all of it."""
    if failed := result.images_left_out:
        kinds = Counter((result.statuses_left_out or {}).get(path, failed[path]) for path in failed)
        why = some_of([f"{count:,} {kind.replace('_', ' ')}" for kind, count in kinds.items()], 3)
        count_of = counted(len(failed), "image was", "images were")
        yield f"{count_of} left out ({why}){_naming(failed, show_names)}"
    if result.unscored_lines:
        count_of = counted(result.pairs_left_out or 0, "pair has", "pairs have")
        yield f"{count_of} no score. The first is on line {result.unscored_lines[0]}."
    if result.unscored_genuine:
        count_of = counted(result.unscored_genuine, "genuine pair")
        yield f"The FNMR counts {count_of} that got no score as refused."
    if result.several_faces:
        count_of = counted(result.several_faces, "photo holds", "photos hold")
        yield f"{count_of} a larger face than the one that was scored."
    if without := result.images_without_attributes:
        yield f"{counted(without, 'image has', 'images have')} no attributes, and so no group."
    if missing := result.missing_values:
        columns = some_of([f"“{column}” {images:,}" for column, images in missing.items()], 3)
        yield f"Images whose value is missing are in no group of that column: {columns}."
    if (twice := result.duplicates) and twice.copies:
        count_of = counted(twice.copies, "photo is a copy", "photos are copies")
        yield count_of + (_naming(twice.copy_paths, show_names) if twice.copy_paths else ".")
    if twice and twice.same_people:
        count_of = counted(len(twice.same_people), "person seems", "people seem")
        names = ["” = “".join(same[:2]) for same in twice.same_people]
        yield f"{count_of} to have more than one name{_naming(names, show_names)}"
    if result.identification and (names := result.identification.not_enrolled):
        yield f"{people(len(names))} could not be enrolled{_naming(names, show_names)}"


def _naming(names: Collection[str], show_names: bool) -> str:
    """The end of a sentence about some people or their photos."""
    return f": {quoted(names, 2)}." if show_names else ". metrics.json lists them."


# The next step, as a sentence and a command that runs.


def next_step(result: "Evaluation") -> NextStep:
    if result.arguments is None and not isinstance(result.settings, EvaluateConfig):
        return _after_training(result)
    if result.eer > 0.5 and result.distances is not None:
        kind = "similarities" if result.distances else "distances"
        again = _again(result, distances=not result.distances)
        return NextStep(f"The scores seem to be {kind}. Audit them as such:", again)
    if result.doubts and not (result.verdict == "fails" and result.has_enough_data):
        return NextStep("Put that right, and audit again:", _again(result))
    if not result.has_enough_data and result.verdict != "meets":
        said = "There is too little data to advise from. Add people, and audit again:"
        return NextStep(said, _again(result))
    if result.verdict == "meets":
        said = "Deploy it at this threshold. Audit again when the model, cameras or users change:"
        return NextStep(said, _again(result))
    return _toward_the_limits(result) if result.requirement else _without_limits(result)


def _toward_the_limits(result: "Evaluation") -> NextStep:
    assert result.requirement
    found, limits = result.requirement.meeting_range, result.settings.limits.of_everyone()
    if found is None:
        return NextStep(
            "Add people of the groups that do not pass, and audit again:", _again(result)
        )
    if found.example:
        threshold = -found.example.threshold if result.distances else found.example.threshold
        is_costly = found.example.fnmr > max(_COSTLY_FNMR, 2 * result.fnmr)
        if is_costly and _can_calibrate(result) and "fnmr" not in limits:
            setting = f"{'--' * (result.arguments is None)}threshold={threshold:.4f}"
            why = f"With {setting} the rates are within the limits, but far more users are refused."
            return _calibrate(result, f"{why} A calibration may cost less.")
        said = (
            f"At a threshold of {threshold:.4f}, each rate with enough data is within its limit. "
            "That was chosen on these people, so run this again on other people's photos:"
        )
        return NextStep(said, _again(result, threshold=threshold))
    if _can_calibrate(result):
        return _calibrate(result, "No threshold meets all the limits, but a calibration may.")
    said = (
        "No threshold meets all the limits. Get a better model or better photos, and audit again:"
    )
    return NextStep(said, _again(result))


def usual_fmr_limit(target: float) -> float:
    return float(f"{min(_TOO_HIGH * target, 0.99):.6g}")


def _without_limits(result: "Evaluation") -> NextStep:
    limit = usual_fmr_limit(result.target_fmr)
    too_high = any(row["fmr_enough_data"] and row["fmr_low"] > limit for row in result.by_group)
    if too_high and _can_calibrate(result):
        target = round_percent(result.target_fmr)
        return _calibrate(result, f"A calibration brings groups nearer to the target of {target}.")
    fmr_limit = "max_group_fmr" if result.by_group else "max_fmr"
    limits: dict[str, Setting] = {fmr_limit: limit, "max_fnmr": USUAL_FNMR_LIMIT}
    return NextStep("State your limits to get a verdict, for example:", _again(result, **limits))


def _after_training(result: "Evaluation") -> NextStep:
    flagfile = shlex.split(result.provenance.command)[-1].removeprefix("--flagfile=")
    run = shlex.quote(flagfile.rpartition("/")[0])
    said = "Audit it on other people, from a folder of <person>/<photo> that is like your users':"
    return NextStep(said, f"lface evaluate --model={run} --images=photos")


def _can_calibrate(result: "Evaluation") -> bool:
    """A calibration needs embeddings of people whose folders say who is who."""
    settings = result.settings
    has_faces = not isinstance(settings, EvaluateConfig) or not (settings.scores or settings.pairs)
    return has_faces and result.calibration is None


def _calibrate(result: "Evaluation", why: str) -> NextStep:
    said = f"{why} Fit one to these photos, and then audit it on other people:"
    if result.arguments is not None:
        given = [
            argument
            for argument in result.arguments
            if not argument.startswith(("groups", "enr", "paths"))
        ]
        return NextStep(said, f"lf.Calibration.fit({', '.join(given)}, fmr={result.target_fmr:g})")
    settings = result.provenance.settings
    flags = {name: settings[name] for name in _FACES if settings[name] not in (None, "", "auto")}
    flags = {name: value for name, value in flags.items() if value or name == "quality_gate"}
    if settings["embeddings"]:
        flags.pop("images", None)
    flags |= {"fmr": result.target_fmr, "output": f"{settings['output']}_calibration.npz"}
    return NextStep(said, shell_command("calibrate", None, (), **flags))


def _again(result: "Evaluation", **changes: Setting) -> str:
    """The audit's own command or call, with any `changes`."""
    if result.arguments is not None:
        return python_call("audit", result.settings, result.arguments, **changes)
    return shell_command("evaluate", result.settings, (), **changes)
