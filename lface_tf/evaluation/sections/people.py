"""How unequally single people are served. It needs no attributes."""
# ruff: noqa: E501

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from lface_tf.evaluation.section import Section
from lface_tf.evaluation.words import people
from lface_tf.metrics.catalogue import Figure
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.fairness import gini
from lface_tf.metrics.individuals import MIN_PHOTOS, MIN_RATED, individuals
from lface_tf.metrics.result import UNSTORED, Audit
from lface_tf.metrics.trials import AllPairs, Trials

# fmt: off
MEAN = Figure("individuals.mean", "Mean person's error", "A person's error is the mean of their FMR and FNMR at the EER's threshold; this is its mean over people")
SPREAD = Figure("individuals.spread", "Spread of people", "The standard deviation of people's errors, with sampling noise taken out", compared_as="spread")
WORST_TENTH = Figure("individuals.worst_tenth", "Worst tenth", "The mean error of the worst tenth of the people, chosen on half their photos and measured on the rest", compared_as="worst_tenth")
FMR_GINI = Figure("per_person.fmr.gini", "Gini of people's FMRs", "How unequal people's own FMRs are at the shared threshold, noise included", "plain", compared_as="person_fmr_gini")
FNMR_GINI = Figure("per_person.fnmr.gini", "Gini of people's FNMRs", "The same for their FNMRs", "plain")
# fmt: on
_WORST_LISTED = 10


@dataclasses.dataclass(frozen=True)
class Individuals(Section):
    """People's errors, over the `people` who have four images or more."""

    figures = MEAN, SPREAD, WORST_TENTH

    mean: Estimate
    spread: Estimate
    worst_tenth: Estimate
    people: int

    @classmethod
    def measure(cls, trials: Trials, audit: Audit) -> "Individuals":
        if not (isinstance(trials, AllPairs) and audit.eer.known):
            reason = audit.eer.reason or "it needs all pairs of some images, not a list"
            mean, spread, tenth = (Estimate(own, math.nan, reason=reason) for own in cls.figures)
            return cls(mean, spread, tenth, 0)
        rated = individuals(trials, audit.eer_threshold, audit.bootstrap.seed)
        drawn = [rated.figures(copies) for copies in audit.bootstrap.draws()]
        reason = f"it needs {MIN_RATED} people with at least {MIN_PHOTOS} images each"
        return cls(
            Estimate.of_draws(MEAN, [own["mean"] for own in drawn], reason),
            Estimate.of_draws(SPREAD, [own["spread"] for own in drawn], reason),
            Estimate.of_draws(WORST_TENTH, [own["worst_tenth"] for own in drawn], reason),
            len(rated.people),
        )

    def findings(self, audit: Audit) -> Iterator[str]:
        if self.spread.known:
            yield (
                f"Over the {people(self.people)} with four images or more, a person's error is "
                f"{self.mean.text} on average, with a spread of {self.spread.full_text}, and "
                f"{self.worst_tenth.full_text} in the worst tenth."
            )


@dataclasses.dataclass(frozen=True)
class PersonRate:
    person: str
    rate: float
    errors: int
    pairs: int


@dataclasses.dataclass(frozen=True)
class RateSpread:
    """One rate over the `people` who have it, of whom the `affected` met an error."""

    people: int
    affected: int
    mean: float
    median: float
    p90: float
    max: float
    std: float
    gini: Estimate
    worst: list[PersonRate]
    rates: np.ndarray = dataclasses.field(metadata=UNSTORED, repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class PerPerson(Section):
    """Each person's own rates at the shared threshold."""

    template = "people.html"
    figures = FMR_GINI, FNMR_GINI

    fmr: RateSpread
    fnmr: RateSpread

    @classmethod
    def measure(cls, names: list[str], audit: Audit) -> "PerPerson | None":
        """It needs the people's names, and both kinds of pair."""
        if not (names and audit.eer.known):
            return None
        own = audit.person_errors
        return cls(
            _spread(FMR_GINI, own.false_matches, own.impostor, names, audit),
            _spread(FNMR_GINI, own.false_non_matches, own.genuine, names, audit),
        )

    def findings(self, audit: Audit) -> Iterator[str]:
        if audit.fmr_supported:
            yield (
                f"At the shared threshold, {self.fnmr.affected:,} of the {people(self.fnmr.people)} "
                f"with a genuine pair met a refusal, and {self.fmr.affected:,} of "
                f"{self.fmr.people:,} a false match."
            )


def _spread(
    figure: Figure, errors: np.ndarray, pairs: np.ndarray, names: list[str], audit: Audit
) -> RateSpread:
    rated = np.flatnonzero(pairs)
    errors, pairs = errors[rated], pairs[rated]
    rates = errors / pairs
    ginis = [gini(rates.repeat(copies[rated].astype(int))) for copies in audit.bootstrap.draws()]
    worst = np.lexsort((-errors, -rates))[:_WORST_LISTED]
    return RateSpread(
        people=len(rated),
        affected=int(np.count_nonzero(errors)),
        mean=float(rates.mean()),
        median=float(np.median(rates)),
        p90=float(np.quantile(rates, 0.9)),
        max=float(rates.max()),
        std=float(rates.std(ddof=1)) if len(rated) > 1 else math.nan,
        gini=Estimate.of_draws(figure, ginis, "fewer than two people have that rate"),
        worst=[
            PersonRate(names[rated[row]], float(rates[row]), int(errors[row]), int(pairs[row]))
            for row in worst
            if errors[row]
        ],
        rates=rates,
    )
