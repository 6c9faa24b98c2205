"""What a reader must know before trusting an evaluation's figures."""

from collections.abc import Iterator

from lface_tf.evaluation.result import Metrics
from lface_tf.evaluation.words import counted, one_in, people, quoted
from lface_tf.metrics.catalogue import RATES, round_percent
from lface_tf.metrics.result import MIN_GENUINE, MIN_PEOPLE
from lface_tf.metrics.safe import MIN_ERRORS
from lface_tf.reporting.decision import chosen_point

# Few deployments can turn away more of their genuine users than this.
_COSTLY_FNMR = 0.1


def cautions(metrics: Metrics, show_names: bool) -> list[str]:
    said = [*_scores(metrics), *_too_little(metrics), *_cost(metrics)]
    for section in metrics.sections:
        said += section.cautions(metrics, show_names)
    return said


def _scores(metrics: Metrics) -> Iterator[str]:
    distances = metrics.coverage.distances
    if metrics.scores_all_equal and metrics.genuine + metrics.impostor > 1:
        yield (
            "Every pair has the same score, so no figure here means anything. Are the embeddings "
            "all the same?"
        )
    elif metrics.eer > 0.5 and distances is not None:
        side, kind = ("Higher", "similarities") if distances else ("Lower", "distances")
        step = "drop" if distances else "pass"
        yield f"{side} scores seem to mean more alike, as {kind} do. If so, {step} `distances`."
    elif metrics.is_useless:
        yield f"With an EER of {metrics.eer.text}, the scores are no better than chance."
    if distances:
        yield (
            "The scores are the distances with a minus sign, so a threshold of -0.6 accepts a "
            "distance below 0.6."
        )


def _too_little(metrics: Metrics) -> Iterator[str]:
    genuine, with_genuine = counted(metrics.genuine, "genuine pair"), metrics.people_with_genuine
    rough = "the figures and their intervals are too rough to rely on"
    if metrics.people and metrics.people < MIN_PEOPLE:
        yield f"With only {people(metrics.people)} and {genuine}, {rough}."
    elif 0 < metrics.genuine < MIN_GENUINE or 0 < (with_genuine or 0) < MIN_PEOPLE:
        whose = f", of {people(with_genuine)}" if with_genuine else ""
        yield f"With only {genuine}{whose}, {rough}."
    if metrics.impostor and not metrics.fmr_supported:
        yield (
            f"{counted(metrics.impostor, 'impostor pair')} cannot support an FMR of "
            f"{round_percent(metrics.target_fmr)}, which needs "
            f"{MIN_ERRORS / metrics.target_fmr:,.0f}. The rates at its threshold are "
            "unreliable; raise `fmr`, or use more pairs."
        )
    for rate in RATES:
        if names := metrics.extremes[rate].without_pairs:
            yield f"With no pairs for an {rate.upper()}, which is unknown: {quoted(names)}."


def _cost(metrics: Metrics) -> Iterator[str]:
    point = chosen_point(metrics)
    if point and point.fnmr > _COSTLY_FNMR and not metrics.is_useless:
        remedy = "A calibration may lower that: see `lface calibrate`."
        if metrics.calibration or not metrics.duplicates:
            remedy = "It takes a better model, or better photos, to lower that."
        yield (
            f"The threshold {point.threshold:.4f} refuses {one_in(point.fnmr)} genuine users, "
            f"which few deployments can accept. {remedy}"
        )
