"""The rates among look-alikes, and the groups that stand out. It needs no attributes."""
# ruff: noqa: E501

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from lface_tf.evaluation.lookalikes import Neighbourhoods
from lface_tf.evaluation.section import Section
from lface_tf.evaluation.words import counted, people, quoted
from lface_tf.formats.table import csv_text
from lface_tf.metrics import catalogue
from lface_tf.metrics.bounds import Evidence
from lface_tf.metrics.catalogue import Figure
from lface_tf.metrics.curve import allowed_errors
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.found_groups import STANDS_OUT, Found, find_groups
from lface_tf.metrics.neighbourhoods import (
    PERCENTILE,
    LookalikeEvidence,
    Refusals,
    Tail,
    high_percentile,
)
from lface_tf.metrics.result import UNSTORED, Audit
from lface_tf.metrics.safe import supports
from lface_tf.metrics.trials import Pairs

# fmt: off
FMR = Figure("lookalikes.fmr", "Look-alikes' FMR", f"The {PERCENTILE}th percentile of the neighbourhoods' FMRs, at the shared threshold")
OVER_TARGET = Figure("lookalikes.over_target", "Look-alikes over target", "That FMR, over the target", "ratio")
DEPLOYED = Figure("lookalikes.deployed_over_target", "Look-alikes over target, as deployed", "The same at the threshold that was given, or the model's or calibration's own", "ratio")
THRESHOLD = Figure("lookalikes.threshold", "Look-alike threshold", f"It holds everyone, and {PERCENTILE}% of the neighbourhoods, to the target", "plain", "")
FNMR = Figure("lookalikes.fnmr", "FNMR at the look-alike threshold", "What that threshold costs everyone")
HIGH_FNMR = Figure("lookalikes.high_fnmr", "Look-alikes' FNMR", f"The {PERCENTILE}th percentile of the neighbourhoods' FNMRs, at the shared threshold")
# fmt: on
# A label overlaps a group if this share of the group's photos have it. It covers the group if its
# own FMR is this share of the group's too, so that an audit by labels would have shown the fault.
_OVERLAPS, _SHOWS = 0.25, 0.25
_SHEET_FACES = 24


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """Its rates at the shared threshold, and the found group that holds most of it, if one does."""

    fmr: float
    fnmr: float
    group: int | None


@dataclasses.dataclass(frozen=True)
class Overlap:
    """The share of a found group's photos that have a label, and the share of everyone's."""

    label: str
    share: float
    overall_share: float
    covers: bool


@dataclasses.dataclass(frozen=True)
class FoundGroup:
    """The FMR is that of the `tested_people`, whom the group was not chosen on.

    Attributes:
        labels: those that it overlaps, the most telling first. None without attributes.
        sample: the paths of a random few of its people's photos, one each.
        sheet: those faces, as a JPEG, if they were asked for.
    """

    people: int
    photos: int
    tested_people: int
    fmr: Estimate
    over_target: Estimate
    fnmr: Estimate
    fmr_interval: tuple[float, float]
    fnmr_interval: tuple[float, float]
    labels: list[Overlap] | None
    paths: list[str] = dataclasses.field(metadata=UNSTORED, repr=False)
    sample: list[str] = dataclasses.field(metadata=UNSTORED, repr=False)
    sheet: bytes = dataclasses.field(default=b"", metadata=UNSTORED, repr=False)

    @property
    def labels_text(self) -> str:
        if self.labels is None:
            return ""
        shares = [
            f"{own.share:.0%} are “{own.label}” ({own.overall_share:.0%} of all)"
            for own in self.labels[:3]
        ]
        overlap = f"Of its photos, {', '.join(shares)}." if shares else ""
        if covering := [own.label for own in self.labels if own.covers]:
            return f"{overlap} The rates of {quoted(covering[:3])} show it too."
        return f"No label covers it: an audit by these attributes misses it. {overlap}".strip()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookalikes(Section):
    """
    Attributes:
        median_over_target: the median neighbourhood's FMR, which is what look-alikes usually cost.
        groups: those that were found, the worst first.
        photos: how many were measured. It is 0 where there are no neighbourhoods.
        impostor: the pairs in the median neighbourhood.
        overlaps: the share of its faces that each neighbourhood has in common with each other.
    """

    template = "lookalikes.html"
    figures = FMR, OVER_TARGET, DEPLOYED, THRESHOLD, FNMR, HIGH_FNMR

    fmr: Estimate
    over_target: Estimate
    deployed_over_target: Estimate | None = None
    threshold: Estimate
    fnmr: Estimate
    high_fnmr: Estimate
    median_over_target: float = math.nan
    photos: int = 0
    impostor: int = 0
    groups: list[FoundGroup] = dataclasses.field(default_factory=list)
    neighbourhoods: list[Neighbourhood] = dataclasses.field(default_factory=list, repr=False)
    overlaps: np.ndarray | None = dataclasses.field(default=None, metadata=UNSTORED, repr=False, compare=False)  # fmt: skip

    @classmethod
    def unknown(cls, reason: str) -> "Lookalikes":
        def missing(figure: Figure) -> Estimate:
            return Estimate(figure, math.nan, reason=reason)

        return cls(
            fmr=missing(FMR),
            over_target=missing(OVER_TARGET),
            threshold=missing(THRESHOLD),
            fnmr=missing(FNMR),
            high_fnmr=missing(HIGH_FNMR),
        )

    @classmethod
    def measure(
        cls,
        drawn: Neighbourhoods,
        audit: Audit,
        genuine: Pairs,
        paths: Sequence[str],
        labels: Mapping[str, np.ndarray],
    ) -> "Lookalikes":
        """`genuine` has the audit's pairs. `paths` and `labels` have a row for each of its photos."""
        if audit.scores_all_equal or not audit.threshold.known:
            return cls.unknown("these scores set no threshold")
        shared, target = float(audit.threshold), audit.target_fmr
        deployed = audit.given_threshold or audit.stored_threshold
        tails = drawn.tails(min(shared, deployed.threshold) if deployed else shared, target)
        evidence = LookalikeEvidence.of(tails, shared)
        as_deployed = None
        if deployed:
            there = LookalikeEvidence.of(tails, deployed.threshold)
            as_deployed = _estimate(DEPLOYED, there, target)
        fmrs = [own.rate for own in evidence.each]
        refusals = Refusals.of(drawn.population, drawn.measured, shared)
        of_fnmrs = LookalikeEvidence([refusals.evidence(mask) for mask in drawn.masks])
        threshold, fnmr = _threshold_and_cost(tails, genuine, audit)

        found = find_groups(
            drawn.population, drawn.looks, drawn.measured, shared, audit.bootstrap.seed
        )
        own_labels = {name: mask[drawn.rows] for name, mask in labels.items()}
        own_paths = np.array(paths)[drawn.rows]
        members = drawn.masks.astype(np.float32)
        return cls(
            fmr=_estimate(FMR, evidence),
            over_target=_estimate(OVER_TARGET, evidence, target),
            deployed_over_target=as_deployed,
            threshold=threshold,
            fnmr=fnmr,
            high_fnmr=_estimate(HIGH_FNMR, of_fnmrs),
            median_over_target=float(np.nanmedian(fmrs)) / target,
            photos=int(drawn.measured.sum()),
            impostor=int(np.median([tail.impostors for tail in tails])),
            groups=[_describe(own, refusals, own_paths, own_labels, audit) for own in found],
            neighbourhoods=[
                Neighbourhood(fmr, own.rate, _group_of(mask, found, drawn.measured))
                for fmr, own, mask in zip(fmrs, of_fnmrs.each, drawn.masks, strict=True)
            ],
            overlaps=members @ members.T / members.sum(axis=1),
        )

    def with_sheets(self, draw_sheet: Callable[[list[str]], bytes]) -> "Lookalikes":
        groups = [dataclasses.replace(own, sheet=draw_sheet(own.sample)) for own in self.groups]
        return dataclasses.replace(self, groups=groups)

    def findings(self, audit: Audit) -> Iterator[str]:
        if not self.fmr.known:
            yield f"Whether any group of look-alikes is ill served is unknown: {self.fmr.reason}."
            return
        usual = OVER_TARGET.format(self.median_over_target)
        yield (
            f"Look-alikes are falsely matched at {self.over_target.full_text} the target, and the "
            f"median neighbourhood at {usual}. Look-alikes always match more than strangers do: "
            "about 10× is ordinary for a good model."
        )
        if self.deployed_over_target is not None:
            there = self.deployed_over_target.full_text
            yield f"At the threshold that is in use, look-alikes are at {there} the target."
        for number, group in enumerate(self.groups, 1):
            yield (
                f"Found group {number}, with {counted(group.photos, 'photo')} of "
                f"{people(group.people)}, is falsely matched at {group.over_target.full_text} the "
                f"target. {group.labels_text}"
            ).strip()
        if not self.groups:
            floor = OVER_TARGET.format(STANDS_OUT * max(self.median_over_target, 1))
            yield (
                "No group stands out, which is no proof of fairness. The search misses a group "
                f"below about {floor} the target, a small one unless it is far worse than that, "
                "and one whose faces do not look alike to the network."
            )
        if self.fnmr.known:
            yield (
                f"A threshold of {self.threshold.text} holds these look-alikes to the target, and "
                f"refuses {self.fnmr.text} of genuine users. To set one for other people, run "
                "`lface calibrate --threshold_for=lookalikes` on a cohort."
            )

    def cautions(self, audit: Audit, show_names: bool) -> Iterator[str]:
        if self.threshold.known and not supports(self.impostor, audit.target_fmr):
            yield (
                f"A neighbourhood has only {self.impostor:,} impostor pairs, so the look-alike "
                "threshold is rough. Add people, or raise `fmr`."
            )

    def files(self) -> dict[str, str]:
        rows = [(path, n) for n, group in enumerate(self.groups, 1) for path in group.paths]
        return {"found_groups.csv": csv_text([("path", "group"), *rows])} if self.photos else {}


def _estimate(figure: Figure, evidence: Evidence | LookalikeEvidence, over: float = 1) -> Estimate:
    low, high = evidence.interval()
    interval = low / over, high / over
    return Estimate(figure, evidence.rate / over, interval=interval, reason="there is no such pair")


def _threshold_and_cost(
    tails: list[Tail], genuine: Pairs, audit: Audit
) -> tuple[Estimate, Estimate]:
    target = audit.target_fmr
    if not allowed_errors(target, np.median([tail.impostors for tail in tails])):
        reason = "a neighbourhood has too few impostor pairs for the target"
        return Estimate(THRESHOLD, math.nan, reason=reason), Estimate(FNMR, math.nan, reason=reason)
    copies = np.array(list(audit.bootstrap.draws()), np.float32).T
    each = np.array([tail.resampled_thresholds(target, copies) for tail in tails])
    # A replicate draws the neighbourhoods anew, as well as the people.
    picks = np.random.default_rng(audit.bootstrap.seed).integers(len(tails), size=each.shape)
    picks[:, 0] = np.arange(len(tails))
    thresholds = high_percentile(np.take_along_axis(each, picks, axis=0))
    if len(thresholds) > 1:
        # Resampling adds noise to every neighbourhood, which would lift a high percentile.
        thresholds[1:] += thresholds[0] - np.median(thresholds[1:])
    thresholds = np.maximum(thresholds, audit.threshold)
    fnmrs = []
    for threshold, own_copies in zip(thresholds, copies.T, strict=True):
        weights = own_copies[genuine.a]
        fnmrs.append(
            weights[genuine.scores <= threshold].sum(dtype="f8")
            / (weights.sum(dtype="f8") or math.nan)
        )
    return Estimate.of_draws(THRESHOLD, thresholds), Estimate.of_draws(
        FNMR, fnmrs, "there is no genuine pair"
    )


def _describe(
    found: Found,
    refusals: Refusals,
    paths: np.ndarray,
    labels: Mapping[str, np.ndarray],
    audit: Audit,
) -> FoundGroup:
    members, refused = found.members, refusals.evidence(found.members)
    overlaps = []
    for name, mask in labels.items():
        if (share := float(mask[members].mean())) >= _OVERLAPS:
            shows = audit.groups[name].fmr >= _SHOWS * found.evidence.rate
            overlaps.append(Overlap(name, share, float(mask.mean()), shows))
    overlaps.sort(key=lambda own: own.overall_share - own.share)
    # The people are in a random order already.
    firsts = np.sort(np.unique(refusals.people[members], return_index=True)[1])
    return FoundGroup(
        people=len(firsts),
        photos=int(members.sum()),
        tested_people=found.evidence.people,
        fmr=_estimate(catalogue.FMR, found.evidence),
        over_target=_estimate(OVER_TARGET, found.evidence, audit.target_fmr),
        fnmr=_estimate(catalogue.FNMR, refused),
        fmr_interval=found.evidence.interval(),
        fnmr_interval=refused.interval(),
        labels=overlaps if labels else None,
        paths=sorted(paths[members].tolist()),
        sample=paths[members][firsts[:_SHEET_FACES]].tolist(),
    )


def _group_of(mask: np.ndarray, found: list[Found], measured: np.ndarray) -> int | None:
    """Counted from 1. Half of the smaller of the two must be in the other."""
    for number, group in enumerate(found, 1):
        smaller = min(mask.sum(), np.count_nonzero(group.members & measured))
        if 2 * np.count_nonzero(mask & group.members) >= smaller:
            return number
    return None
