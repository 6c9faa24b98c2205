"""The one next step that an audit advises, as a sentence and a command that runs."""

import shlex
from typing import TYPE_CHECKING, NamedTuple

from lface_tf.audit.provenance import Setting, python_call, shell_command
from lface_tf.audit.settings import EvaluateConfig
from lface_tf.text import round_percent

if TYPE_CHECKING:
    from lface_tf.audit.result import Evaluation

# A group that is surely above this many times the target is worth a calibration.
_TOO_HIGH = 2
# Few deployments can turn away more of their genuine users than this.
_COSTLY_FNMR = 0.1
# The limits to start from, for a user who has stated none.
_USUAL_FNMR = 0.05
# The settings of an audit that say which faces it was of, and that `calibrate` takes too.
_FACES = (
    "model", "embeddings", "images", "subset", "align", "landmarks", "detector", "appearance_from",
    "quality_gate", "person_depth",
)  # fmt: skip


class NextStep(NamedTuple):
    text: str
    command: str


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
        text = "There is too little data to advise from. Add people, and audit again:"
        return NextStep(text, _again(result))
    if result.verdict == "meets":
        text = "Deploy it at this threshold. Audit again when the model, cameras or users change:"
        return NextStep(text, _again(result))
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
        text = (
            f"At a threshold of {threshold:.4f}, each rate with enough data is within its limit. "
            "That was chosen on these people, so confirm it on others:"
        )
        return NextStep(text, _again(result, threshold=threshold))
    if _can_calibrate(result):
        return _calibrate(result, "No threshold meets all the limits, but a calibration may.")
    text = (
        "No threshold meets all the limits. Get a better model or better photos, and audit again:"
    )
    return NextStep(text, _again(result))


def _without_limits(result: "Evaluation") -> NextStep:
    limit = float(f"{min(_TOO_HIGH * result.target_fmr, 0.99):.6g}")
    too_high = any(row["fmr_enough_data"] and row["fmr_low"] > limit for row in result.by_group)
    if too_high and _can_calibrate(result):
        target = round_percent(result.target_fmr)
        return _calibrate(result, f"A calibration brings groups nearer to the target of {target}.")
    fmr_limit = "max_group_fmr" if result.by_group else "max_fmr"
    limits: dict[str, Setting] = {fmr_limit: limit, "max_fnmr": _USUAL_FNMR}
    return NextStep("State your limits to get a verdict, for example:", _again(result, **limits))


def _after_training(result: "Evaluation") -> NextStep:
    flagfile = shlex.split(result.provenance.command)[-1].removeprefix("--flagfile=")
    run = shlex.quote(flagfile.rpartition("/")[0])
    text = "Audit it on other people, from a folder of <person>/<photo> that is like your users':"
    return NextStep(text, f"lface evaluate --model={run} --images=photos")


def _can_calibrate(result: "Evaluation") -> bool:
    """A calibration needs embeddings of people whose folders say who is who."""
    settings = result.settings
    has_faces = not isinstance(settings, EvaluateConfig) or not (settings.scores or settings.pairs)
    return has_faces and result.calibration is None


def _calibrate(result: "Evaluation", why: str) -> NextStep:
    text = f"{why} Fit one to these photos, and then audit it on other people:"
    if result.arguments is not None:
        given = [own for own in result.arguments if not own.startswith(("groups", "enr", "paths"))]
        return NextStep(text, f"lf.Calibration.fit({', '.join(given)}, fmr={result.target_fmr:g})")
    settings = result.provenance.settings
    flags = {name: settings[name] for name in _FACES if settings[name] not in (None, "", "auto")}
    flags = {name: own for name, own in flags.items() if own or name == "quality_gate"}
    if settings["embeddings"]:
        flags.pop("images", None)
    flags |= {"fmr": result.target_fmr, "output": f"{settings['output']}_calibration.npz"}
    return NextStep(text, shell_command("calibrate", None, (), **flags))


def _again(result: "Evaluation", **changes: Setting) -> str:
    """The audit's own command or call, with any `changes`."""
    if result.arguments is not None:
        return python_call("audit", result.settings, result.arguments, **changes)
    return shell_command("evaluate", result.settings, (), **changes)
