"""The figures about single people: how unequally they are served, and how a gallery finds them."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from lface_tf.audit.dataset import AuditSet, digest_of
from lface_tf.errors import LfaceError
from lface_tf.formats.tables import csv_text
from lface_tf.metrics.bootstrap import Bootstrap, Estimate
from lface_tf.metrics.fairness import MIN_PHOTOS, MIN_RATED, gini, individuals
from lface_tf.metrics.identification import ProbeRates, Search, identify
from lface_tf.metrics.pairs import AllPairs, Trials
from lface_tf.metrics.rates import RATES, Errors, Rate, supports

_WORST_LISTED = 10


class Individuals(NamedTuple):
    """People's errors without sampling noise, over the `people` who have four images or more."""

    mean: Estimate
    spread: Estimate
    worst_tenth: Estimate
    people: int


class PersonRate(NamedTuple):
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


class PerPerson(NamedTuple):
    """Each person's own rates at the audit's threshold."""

    fmr: RateSpread
    fnmr: RateSpread


def measure_individuals(
    trials: Trials, eer: Estimate, eer_threshold: float, bootstrap: Bootstrap
) -> Individuals:
    if not (isinstance(trials, AllPairs) and eer.known):
        reason = eer.reason or "it needs all pairs of some images, not a list"
        unknown = Estimate(math.nan, reason=reason)
        return Individuals(unknown, unknown, unknown, 0)
    rated = individuals(trials, eer_threshold, bootstrap.seed)
    drawn = [rated.figures(copies) for copies in bootstrap.draws()]
    reason = f"it needs {MIN_RATED} people with at least {MIN_PHOTOS} images each"
    figures = {name: Estimate.of_draws([own[name] for own in drawn], reason) for name in drawn[0]}
    return Individuals(**figures, people=len(rated.people))


def measure_per_person(
    errors: dict[Rate, Errors], names: list[str], bootstrap: Bootstrap
) -> PerPerson | None:
    """It needs the people's names, and both kinds of pair."""
    if not (names and all(own.pairs for own in errors.values())):
        return None
    return PerPerson(*(_spread(errors[rate], names, bootstrap) for rate in RATES))


def _spread(of_all: Errors, names: list[str], bootstrap: Bootstrap) -> RateSpread:
    rated = np.flatnonzero(of_all.own_pairs)
    errors, pairs = of_all.own_errors[rated], of_all.own_pairs[rated]
    rates = errors / pairs
    ginis = [gini(rates.repeat(copies[rated].astype(int))) for copies in bootstrap.draws()]
    return RateSpread(
        people=len(rated),
        affected=int(np.count_nonzero(errors)),
        mean=float(rates.mean()),
        median=float(np.median(rates)),
        p90=float(np.quantile(rates, 0.9)),
        max=float(rates.max()),
        std=float(rates.std(ddof=1)) if len(rated) > 1 else math.nan,
        gini=Estimate.of_draws(ginis, "fewer than two people have that rate"),
        worst=[
            PersonRate(names[rated[row]], float(rates[row]), int(errors[row]), int(pairs[row]))
            for row in np.lexsort((-errors, -rates))[:_WORST_LISTED]
            if errors[row]
        ],
    )


def people_table(errors: dict[Rate, Errors], names: list[str], has_threshold: bool) -> str:
    """The text of people.csv."""

    def rates(own: Errors) -> list[float | None]:
        counts = zip(own.own_errors.tolist(), own.own_pairs.tolist(), strict=True)
        return [count / pairs if pairs and has_threshold else None for count, pairs in counts]

    matches, refusals = errors["fmr"], errors["fnmr"]
    columns = {
        "person": names,
        "fmr": rates(matches),
        "fnmr": rates(refusals),
        "genuine": refusals.own_pairs.tolist(),
        "impostor": matches.own_pairs.tolist(),
        "false_matches": matches.own_errors.tolist(),
        "false_non_matches": refusals.own_errors.tolist(),
    }
    return csv_text([tuple(columns), *zip(*columns.values(), strict=False)])


@dataclasses.dataclass(frozen=True)
class SearchRates:
    """`probes` are the enrolled people's other images, and `strangers` are everyone else's."""

    rank1: Estimate
    fpir: Estimate
    fnir: Estimate
    probes: int
    probes_people: int
    strangers: int
    strangers_people: int


class GallerySize(NamedTuple):
    enrolled: int
    fpir: float


@dataclasses.dataclass(frozen=True)
class SearchAudit(SearchRates):
    """Everyone's rates and each group's, at the threshold for the target FPIR.

    Attributes:
        not_enrolled: the people whose every enrolled image gave no face. They count in no rate.
        growth: the FPIR of smaller galleries, at the same threshold.
    """

    threshold: Estimate
    target_fpir: float
    fpir_supported: bool
    enrolled: int
    enrolled_digest: str
    not_enrolled: list[str]
    groups: dict[str, SearchRates]
    growth: list[GallerySize]


def measure_identification(
    dataset: AuditSet, fpir: float, replicates: int, seed: int
) -> SearchAudit | None:
    if dataset.enrolled is None or dataset.templates is None:
        return None
    enrolled, present, ids = dataset.enrolled, dataset.present, dataset.ids
    if not enrolled[present].any():
        raise LfaceError("`enrolled`: no enrolled image has an embedding.")
    # Someone who could not be enrolled is no stranger, so their other images are no probes.
    failed = np.setdiff1d(ids[enrolled & dataset.asked], ids[enrolled & present])
    search = Search(
        templates=dataset.templates,
        people=ids[present],
        num_people=dataset.num_people,
        enrolled=enrolled[present],
        probes=(~enrolled & ~np.isin(ids, failed))[present],
        groups={name: mask[present] for name, mask in dataset.image_groups.items()},
    )
    found = identify(search, fpir, replicates, seed)
    everyone = _estimated(found.everyone)
    everyone["fpir"].interval = None  # The choice of the threshold fixes it.
    return SearchAudit(
        **everyone,
        threshold=Estimate.of_thresholds(found.thresholds, everyone["fpir"].reason),
        target_fpir=fpir,
        fpir_supported=supports(found.everyone.strangers, fpir),
        enrolled=len(search.gallery),
        enrolled_digest=digest_of(np.sort(search.people[search.enrolled]).tolist()),
        not_enrolled=[dataset.names[person] for person in failed],
        groups={name: SearchRates(**_estimated(own)) for name, own in found.groups.items()},
        growth=[GallerySize(size, rate) for size, rate in found.growth.items()],
    )


def _estimated(rates: ProbeRates) -> dict[str, Any]:
    size = f"it has {rates.probes:,} probes of enrolled people and {rates.strangers:,} of strangers"
    fields = rates._asdict()
    return fields | {key: Estimate.of_draws(fields[key], size) for key in ("rank1", "fpir", "fnir")}
