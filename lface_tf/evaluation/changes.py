"""Which groups gain by a change of model or of calibration, and which pay for it."""

import dataclasses
from collections.abc import Sequence

from lface_tf.errors import some_of
from lface_tf.evaluation.words import VERBS
from lface_tf.metrics.catalogue import RATES, Rate, percent


@dataclasses.dataclass(frozen=True)
class GroupChange:
    """`verdict` is `metrics.difference.direction`'s."""

    group: str
    rate: Rate
    before: float
    after: float
    verdict: str

    @property
    def may_be_worse(self) -> bool:
        """Too large a rise to pass over, though the group is too small to be sure of it."""
        return self.verdict != "worse" and self.after > 0 and self.after >= 2 * self.before


def who_pays_and_gains(changes: Sequence[GroupChange]) -> list[str]:
    """Every group that pays is named."""
    pays = _by_rate([own for own in changes if own.verdict == "worse"], "more", len(changes))
    perhaps = _by_rate([own for own in changes if own.may_be_worse], "more", 6)
    gains = _by_rate([own for own in changes if own.verdict == "better"], "less", 6)
    said = [f"Who pays? {pays or 'No group, beyond chance.'}"]
    if perhaps:
        said.append(f"Who may pay, though it could be chance? {perhaps}")
    return [*said, f"Who gains? {gains or 'No group, beyond chance.'}"]


def _by_rate(changes: list[GroupChange], how: str, limit: int) -> str:
    said = []
    for rate in RATES:
        own = [change for change in changes if change.rate == rate]
        own.sort(key=lambda change: -abs(change.after - change.before))
        names = [f"“{c.group}” (from {percent(c.before)} to {percent(c.after)})" for c in own]
        if names:
            said.append(f"{VERBS[rate].capitalize()} {how} often: {some_of(names, limit)}.")
    return " ".join(said)
