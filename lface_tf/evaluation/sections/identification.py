"""Identification (1:N), where some of the images are enrolled."""
# ruff: noqa: E501

import dataclasses
from collections.abc import Iterator

import numpy as np

from lface_tf.evaluation.roster import digest_of
from lface_tf.evaluation.section import Section
from lface_tf.evaluation.words import counted, naming, people
from lface_tf.metrics.catalogue import Figure, round_percent
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.identification import ProbeRates, Search, identify
from lface_tf.metrics.result import Audit
from lface_tf.metrics.safe import MIN_ERRORS, supports

# fmt: off
RANK1 = Figure("identification.rank1", "Rank-1", "The share of enrolled people's probes whose best candidate is right", "rate", "higher", "rank1")
THRESHOLD = Figure("identification.threshold", "1:N threshold", "The lowest whose FPIR is within its target", "plain", "")
FPIR = Figure("identification.fpir", "FPIR", "False positive identification rate: the share of strangers' probes that are taken for someone")
FNIR = Figure("identification.fnir", "FNIR", "False negative identification rate: the share of enrolled people's probes whose candidate is wrong or not above the threshold", compared_as="fnir")
# fmt: on


@dataclasses.dataclass(frozen=True)
class SearchRates:
    """`probes` are the enrolled people's other images, and `strangers` everyone else's."""

    rank1: Estimate
    fpir: Estimate
    fnir: Estimate
    probes: int
    probes_people: int
    strangers: int
    strangers_people: int


@dataclasses.dataclass(frozen=True)
class GallerySize:
    enrolled: int
    fpir: float


@dataclasses.dataclass(frozen=True)
class Identification(SearchRates, Section):
    """
    Attributes:
        not_enrolled: those whose every enrolled image gave no face. They count in no rate.
        growth: the FPIR of smaller galleries, at the same threshold.
    """

    template = "identification.html"
    figures = RANK1, THRESHOLD, FPIR, FNIR

    threshold: Estimate
    target_fpir: float
    fpir_supported: bool
    enrolled: int
    enrolled_digest: str
    not_enrolled: list[str]
    groups: dict[str, SearchRates]
    growth: list[GallerySize]

    @classmethod
    def measure(
        cls, search: Search, not_enrolled: list[str], fpir: float, replicates: int, seed: int
    ) -> "Identification":
        found = identify(search, fpir, replicates, seed)
        everyone = _estimated(found.everyone)
        # The choice of the threshold fixes the overall FPIR.
        everyone = dataclasses.replace(everyone, fpir=everyone.fpir.with_interval(None))
        return cls(
            **vars(everyone),
            threshold=Estimate.of_draws(THRESHOLD, found.thresholds, _size(found.everyone)),
            target_fpir=fpir,
            fpir_supported=supports(everyone.strangers, fpir),
            enrolled=len(search.gallery),
            enrolled_digest=digest_of(np.sort(search.people[search.enrolled]).tolist()),
            not_enrolled=not_enrolled,
            groups={name: _estimated(own) for name, own in found.groups.items()},
            growth=[GallerySize(size, rate) for size, rate in found.growth.items()],
        )

    def findings(self, audit: Audit) -> Iterator[str]:
        text = f"Identification, with {people(self.enrolled)} enrolled: "
        if self.rank1.known:
            text += f"the best candidate is right for {self.rank1.full_text} of their other images."
        else:
            text += "none of them has another image to search with."
        if not self.fpir.known:
            yield f"{text} There are no strangers to set a threshold on."
            return
        text += f" At a threshold of {self.threshold.text}, {self.fpir.text} of strangers' images"
        text += " are taken for someone"
        if self.fnir.known:
            text += f", and {self.fnir.full_text} of the enrolled people's are missed or misnamed"
        yield f"{text}."

    def cautions(self, audit: Audit, show_names: bool) -> Iterator[str]:
        if self.strangers and not self.fpir_supported:
            yield (
                f"{counted(self.strangers, 'image')} of strangers cannot support an FPIR of "
                f"{round_percent(self.target_fpir)}, which needs "
                f"{MIN_ERRORS / self.target_fpir:,.0f}. Raise `fpir`, or add strangers."
            )
        if names := self.not_enrolled:
            yield (
                f"{people(len(names))} could not be enrolled, and count in no rate of "
                f"identification{naming(names, show_names)}"
            )


def _estimated(rates: ProbeRates) -> SearchRates:
    return SearchRates(
        rank1=Estimate.of_draws(RANK1, rates.rank1, _size(rates)),
        fpir=Estimate.of_draws(FPIR, rates.fpir, _size(rates)),
        fnir=Estimate.of_draws(FNIR, rates.fnir, _size(rates)),
        probes=rates.probes,
        probes_people=rates.probes_people,
        strangers=rates.strangers,
        strangers_people=rates.strangers_people,
    )


def _size(rates: ProbeRates) -> str:
    return f"it has {rates.probes:,} probes of enrolled people and {rates.strangers:,} of strangers"
