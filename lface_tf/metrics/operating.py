"""The thresholds on offer, and how each group stands at each of them."""

import dataclasses
import math
from collections.abc import Mapping

from lface_tf.metrics.catalogue import RATES, Rate
from lface_tf.metrics.result import (
    MIN_GENUINE,
    MIN_PEOPLE,
    GroupAtThreshold,
    GroupRates,
    OperatingPoint,
    Role,
    Standing,
)
from lface_tf.metrics.safe import MIN_ERRORS, supports
from lface_tf.metrics.tallies import Tally

# The FMRs whose thresholds a reader can step through: 1, 2 and 5 in each decade.
LADDER = (0.1, *(float(f"{step}e-{power}") for power in range(2, 7) for step in (5, 2, 1)))


@dataclasses.dataclass(frozen=True)
class Offer:
    """The thresholds that have a role, and that of each FMR of `LADDER`."""

    roles: dict[Role, float]
    ladder: dict[float, float]

    @property
    def thresholds(self) -> list[float]:
        """In the order in which their errors are tallied."""
        return [*self.roles.values(), *self.ladder.values()]


def operating_points(
    offer: Offer, everyone: Tally, groups: Mapping[str, Tally], rates: Mapping[str, GroupRates]
) -> list[OperatingPoint]:
    """From the most lenient to the strictest. `rates` are the groups' at the shared threshold."""
    ladder = {own: fmr for fmr, own in offer.ladder.items() if supports(everyone.impostor, fmr)}
    points = []
    for threshold in sorted({*offer.roles.values(), *ladder}):
        place = offer.thresholds.index(threshold)
        roles = [role for role, own in offer.roles.items() if own == threshold]
        at = {name: GroupAtThreshold(name, *own.rates_at(place)) for name, own in groups.items()}
        standings = {rate: _standings(rate, place, everyone, groups, rates) for rate in RATES}
        worst_fmr, worst_fnmr = (
            next((at[own.group] for own in standings[rate] if own.enough_data), None)
            for rate in RATES
        )
        fmr, fnmr = everyone.rates_at(place)
        points.append(
            OperatingPoint(
                threshold=threshold,
                fmr=fmr,
                fnmr=fnmr,
                roles=roles,
                for_fmr=ladder.get(threshold),
                worst_fmr=worst_fmr,
                worst_fnmr=worst_fnmr,
                standings=standings,
                groups=at if roles else None,
            )
        )
    return points


def _standings(
    rate: Rate,
    place: int,
    everyone: Tally,
    groups: Mapping[str, Tally],
    rates: Mapping[str, GroupRates],
) -> list[Standing]:
    overall, standings = everyone.errors(rate).rates[place], []
    for name, tally in groups.items():
        errors = tally.errors(rate)
        if not errors.pairs:
            continue
        resampled_ratio = rates[name].ratio(rate).low
        if place == 0 and not math.isnan(resampled_ratio):
            worse = resampled_ratio > 1
        elif place < len(tally.per_person_at):
            worse = tally.errors(rate, place).evidence().interval()[0] > overall
        else:
            worse = False
        if rate == "fnmr":
            enough = tally.genuine >= MIN_GENUINE
        else:
            # No false match says much, where everyone's rate would have given many.
            enough = max(errors.counts[place], round(overall * errors.pairs)) >= MIN_ERRORS
        enough_people = tally.people >= MIN_PEOPLE
        worse = bool(worse and enough_people and (enough or errors.counts[place] >= MIN_ERRORS))
        enough = bool(worse or (enough and enough_people))
        standings.append(Standing(name, float(errors.rates[place]), enough, worse))
    return sorted(standings, key=lambda standing: -standing.rate)
