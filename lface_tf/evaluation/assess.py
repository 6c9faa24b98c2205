"""From scored pairs to every figure of an evaluation."""

import dataclasses
import functools
import itertools

from lface_tf.config.evaluate import Criteria
from lface_tf.evaluation.lookalikes import Neighbourhoods, draw_neighbourhoods
from lface_tf.evaluation.protocol import Protocol, ScoredPhotos
from lface_tf.evaluation.provenance import Provenance
from lface_tf.evaluation.result import Metrics
from lface_tf.evaluation.roster import digest_of
from lface_tf.evaluation.sections.calibration import CalibrationUsed, Scored, Uncalibrated
from lface_tf.evaluation.sections.duplicates import Duplicates
from lface_tf.evaluation.sections.identification import Identification
from lface_tf.evaluation.sections.lookalikes import Lookalikes
from lface_tf.evaluation.sections.people import Individuals, PerPerson
from lface_tf.evaluation.sections.requirement import Requirement
from lface_tf.evaluation.sections.training import Training
from lface_tf.evaluation.subject import Subject
from lface_tf.evaluation.verdict import Limits
from lface_tf.metrics import audit as auditing
from lface_tf.metrics.neighbourhoods import Population
from lface_tf.metrics.result import Audit, Role
from lface_tf.metrics.trials import Trials


def limits_of(criteria: Criteria) -> Limits:
    return Limits(*(getattr(criteria, name) for name in Limits._fields))


def assess(
    protocol: Protocol, subject: Subject, criteria: Criteria, provenance: Provenance
) -> Metrics:
    audited = functools.partial(
        auditing.audit,
        groups=protocol.groups,
        fmr=criteria.fmr,
        replicates=criteria.bootstrap,
        seed=criteria.seed,
        named=bool(protocol.people),
    )
    deployed = _deployed(subject, criteria, bool(protocol.coverage.distances))
    audit = audited(
        protocol.trials,
        clusters=protocol.clusters,
        folds=protocol.folds,
        deployed=deployed,
        lost=protocol.lost,
    )
    scored = _with_people(protocol.trials, audit, protocol.people)
    drawn = _neighbourhoods(protocol, criteria.seed)

    requirement = calibration = uncalibrated = duplicates = identification = None
    if any(limits := limits_of(criteria)):
        # At the threshold that would be deployed: the user's, the subject's, or the target's.
        role, threshold = next(iter(deployed.items()), ("target", float(audit.threshold)))
        of_people = protocol.coverage.resampled == "people"
        first, *others = protocol.samples
        if not first.judged:
            first = dataclasses.replace(first, lookalikes=drawn)
        requirement = Requirement.measure(
            [first, *others], limits, threshold, role, audit, of_people
        )
    if photos := protocol.photos:
        duplicates = _duplicates(protocol, photos)
        if photos.calibration:
            by_face = [*itertools.compress(protocol.people, photos.recurring.in_cohort)]
            calibration = CalibrationUsed.measure(
                photos.calibration, photos.embedded, protocol.people, by_face
            )
    if raw := protocol.uncalibrated:
        uncalibrated = Uncalibrated.measure(
            _with_people(raw, audited(raw), protocol.people), scored
        )
    if protocol.search:
        identification = Identification.measure(
            protocol.search, protocol.not_enrolled, criteria.fpir, criteria.bootstrap, criteria.seed
        )

    suffix = "+calibration" if calibration else ""
    sizes = [(name, group.genuine, group.impostor) for name, group in audit.groups.items()]
    return Metrics(
        **vars(audit),
        name=criteria.name or subject.name + suffix,
        # Two files may share a stem by chance, so only a given name or a recipe makes seeds.
        method=criteria.name or (subject.method + suffix if subject.method else None),
        model=subject.fingerprint or None,
        verdict=requirement.verdict if requirement else None,
        requirement=requirement,
        lookalikes=_lookalikes(protocol, drawn, audit),
        calibration=calibration,
        uncalibrated=uncalibrated,
        coverage=protocol.coverage,
        duplicates=duplicates,
        identification=identification,
        per_person=scored.per_person,
        individuals=scored.individuals,
        training=Training.measure(subject.run, protocol.people) if subject.run else None,
        groups_digest=digest_of(sorted(sizes)),
        provenance=provenance,
        roster=protocol.roster,
        person_names=protocol.people,
        show_names=criteria.show_names,
    )


def _deployed(subject: Subject, criteria: Criteria, distances: bool) -> dict[Role, float]:
    """The thresholds that are in use, the user's first."""
    deployed: dict[Role, float] = {}
    if criteria.threshold is not None:
        deployed["given"] = -criteria.threshold if distances else criteria.threshold
    if subject.threshold is not None:
        deployed["stored"] = subject.threshold
    return deployed


def _with_people(trials: Trials, audit: Audit, names: list[str]) -> Scored:
    return Scored(audit, Individuals.measure(trials, audit), PerPerson.measure(names, audit))


def _neighbourhoods(protocol: Protocol, seed: int) -> Neighbourhoods | str:
    """Over all pairs of the photos, even where a protocol lists only some."""
    if (photos := protocol.photos) is None:
        return "scores do not say what anyone looks like"
    if protocol.coverage.resampled != "people":
        return "these pairs do not say who is who"
    population, embedded = Population(photos.templates, photos.people), photos.embedded
    copies = photos.copies.of_own | photos.copies.of_others
    return draw_neighbourhoods(population, embedded.vectors, embedded.features, copies, seed)


def _lookalikes(protocol: Protocol, drawn: Neighbourhoods | str, audit: Audit) -> Lookalikes:
    if isinstance(drawn, str) or protocol.photos is None:
        return Lookalikes.unknown(str(drawn))
    photos = protocol.photos
    # The rows of an array have no paths, and go by their numbers.
    numbers = [str(row) for row in range(len(photos.people))]
    paths = photos.embedded.paths if len(protocol.roster.images) else numbers
    return Lookalikes.measure(drawn, audit, protocol.trials.genuine, paths, photos.groups)


def _duplicates(protocol: Protocol, photos: ScoredPhotos) -> Duplicates:
    # Where the paths do not say who is who, a person is expected to recur.
    sets = photos.recurring.sets() if protocol.coverage.resampled == "people" else []
    copied = photos.copies.of_own | photos.copies.of_others
    has_paths = len(protocol.roster.images)
    return Duplicates(
        copies=int(copied.sum()),
        copies_of_others=int(photos.copies.of_others.sum()),
        copy_paths=[*itertools.compress(photos.embedded.paths, copied)] if has_paths else [],
        same_people=[[protocol.people[person] for person in own] for own in sets],
    )
