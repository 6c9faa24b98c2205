"""What an evaluation found at the threshold for its target, in plain words."""

from lface_tf.evaluation.result import Metrics
from lface_tf.evaluation.words import VERBS, counted, people, quoted
from lface_tf.metrics.catalogue import RATES, Rate, percent, round_percent
from lface_tf.metrics.estimate import Estimate
from lface_tf.reporting.decision import safe_setters, unjudged


def findings(metrics: Metrics) -> list[str]:
    """A sentence or two at a time."""
    if not metrics.eer.known:
        kind = "of two people" if metrics.impostor else "of one person"
        return [f"Every pair is {kind}. The equal error rate, among others, needs both kinds."]
    if metrics.fmr_supported:
        overall = (
            f"At one threshold for everyone, {metrics.threshold.text}, the model falsely matches "
            f"{metrics.fmr.text} of pairs of different people, and {_refusals(metrics)} Its equal "
            f"error rate is {metrics.eer.full_text}."
        )
    else:
        overall = f"The model's equal error rate is {metrics.eer.full_text}."
    return [overall, *group_findings(metrics)]


def group_findings(metrics: Metrics) -> list[str]:
    if not metrics.groups:
        return ["There are no attributes, so this says nothing about any demographic group."]
    if not metrics.fmr_supported:
        return [_eer_gap(metrics)]
    return [*filter(None, [*(_gap(metrics, rate) for rate in RATES), _safe(metrics)])]


def fnmr_text(metrics: Metrics) -> str:
    """A verdict gives it an interval of its own, and one is enough."""
    asked = metrics.requirement
    return metrics.fnmr.text if asked and asked.limits.overall_fnmr else metrics.fnmr.full_text


def _refusals(metrics: Metrics) -> str:
    if metrics.fnmr:
        return f"refuses {fnmr_text(metrics)} of pairs of the same person."
    rated = metrics.people_with_genuine
    among = people(rated) if rated else counted(metrics.genuine, "pair")
    return (
        f"refuses no pair of the same person, which among {among} still allows a rate of "
        f"{percent(metrics.fnmr.high)}."
    )


def _gap(metrics: Metrics, rate: Rate) -> str:
    """The worst group against everyone. Groups may be of any attributes."""
    point = metrics.at("target")
    if point is None or not metrics.rate(rate) > 0:
        return ""
    if worst := point.surely_worst(rate):
        group = metrics.groups[worst.group]
        text = _against(worst.group, rate, group.ratio(rate), group.rate(rate), metrics.rate(rate))
    elif point.worst(rate):
        text = f"No group is detectably {VERBS[rate]} more often than everyone."
    else:
        text = unjudged(metrics, rate)
    if higher := [standing.group for standing in point.above(rate, worst)]:
        text += f" A higher {rate.upper()}, which may be chance: {quoted(higher)}."
    return text


def _eer_gap(metrics: Metrics) -> str:
    """For a protocol with too few impostor pairs to set a threshold on."""
    judged = {name: metrics.groups[name] for name in metrics.judged_groups("eer")}
    if not judged:
        return "No group has enough data to compare its EER with everyone's."
    worse = [name for name, group in judged.items() if group.eer_ratio.low > 1]
    if not worse:
        return "No group's EER is detectably worse than everyone's."
    name = max(worse, key=lambda name: judged[name].eer)
    return _against(name, "eer", judged[name].eer_ratio, judged[name].eer, metrics.eer)


def _against(name: str, rate: str, ratio: Estimate, own: Estimate, overall: Estimate) -> str:
    interval = f" ({ratio.interval_text})" if ratio.interval_text else ""
    return (
        f"The group “{name}” is {VERBS[rate]} {ratio.text} as often as everyone{interval}: "
        f"{own.text} against {overall.text}."
    )


def _safe(metrics: Metrics) -> str:
    safe, target = metrics.safe, round_percent(metrics.target_fmr)
    if safe.worst_group is None:
        return ""
    if safe.set_by is None:
        text = f"That threshold already holds each group to an FMR of {target}."
    else:
        text = (
            f"Holding every group to an FMR of {target} takes the safe threshold, "
            f"{safe.threshold.text}, which refuses {safe.fnmr.full_text} of pairs of the same "
            "person."
        )
    return f"{text} {safe_setters(metrics)}".strip()
