"""Which photos and pairs were scored, which were not, and why."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from lface_tf.errors import some_of
from lface_tf.evaluation.images import Images
from lface_tf.evaluation.section import Section
from lface_tf.evaluation.words import counted, naming
from lface_tf.formats.status import LOW_QUALITY, NO_FACE, TOO_LARGE, Failure
from lface_tf.metrics.result import Audit

# A user would be turned away for these, so their genuine pairs count as refused.
REFUSED = (NO_FACE, LOW_QUALITY, TOO_LARGE)


@dataclasses.dataclass(frozen=True)
class PhotoCounts:
    """Some `images`, of which `no_face` gave no face. The other two are among those."""

    images: int
    no_face: int
    low_quality: int
    too_large: int

    @classmethod
    def of(cls, statuses: np.ndarray) -> "PhotoCounts":
        refused = np.isin(statuses, REFUSED)
        poor, large = statuses == LOW_QUALITY, statuses == TOO_LARGE
        return cls(len(statuses), int(refused.sum()), int(poor.sum()), int(large.sum()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coverage(Section):
    """The counts of photos are None for scores that come with no paths.

    Attributes:
        resampled: what the intervals are over.
        images: those that have a score. A group's `images` are all of its own.
        statuses_left_out: the code of each image that gave no embedding.
        several_faces: the images whose largest face is not the one that was scored.
        distances: for given scores, whether they were distances.
        unscored_lines: the first lines of a scores file that hold a failure to acquire.
    """

    template = "coverage.html"

    resampled: Literal["people", "linked images", "pairs"] = "people"
    pairs_digest: str = ""
    images: int | None = None
    images_left_out: dict[str, str] | None = None
    statuses_left_out: dict[str, str] | None = None
    no_face: int | None = None
    low_quality: int | None = None
    too_large: int | None = None
    several_faces: int | None = None
    groups: dict[str, PhotoCounts] = dataclasses.field(default_factory=dict)
    images_without_attributes: int | None = None
    missing_values: dict[str, int] | None = None
    pairs_left_out: int | None = None
    distances: bool | None = None
    unscored_lines: list[int] | None = None

    @classmethod
    def measure(cls, images: Images, failures: Mapping[str, Failure]) -> "Coverage":
        statuses = statuses_of(images, failures)
        reasons = images.left_out | {path: own.reason for path, own in failures.items()}
        everyone = PhotoCounts.of(statuses)
        return cls(
            images=sum(path not in reasons for path in images.paths),
            images_left_out=dict(sorted(reasons.items())),
            statuses_left_out={path: failures[path].status for path in sorted(failures)},
            no_face=everyone.no_face,
            low_quality=everyone.low_quality,
            too_large=everyone.too_large,
            groups={name: PhotoCounts.of(statuses[mask]) for name, mask in images.groups.items()},
            images_without_attributes=images.without_attributes,
            missing_values=images.missing_values,
        )

    def by_miss_rate(self) -> dict[str, PhotoCounts]:
        """The groups, from the one in which a face is missed most often."""
        groups = [(name, own) for name, own in self.groups.items() if own.images]
        return dict(sorted(groups, key=lambda group: -group[1].no_face / group[1].images))

    def cautions(self, audit: Audit, show_names: bool) -> Iterator[str]:
        yield from self._left_out(show_names)
        if self.several_faces:
            several = counted(self.several_faces, "photo holds", "photos hold")
            yield f"{several} a larger face than the one that was scored."
        if without := self.images_without_attributes:
            yield f"{counted(without, 'image has', 'images have')} no attributes, and so no group."
        if missing := self.missing_values:
            columns = some_of([f"“{column}” {images:,}" for column, images in missing.items()], 8)
            yield f"Images whose value is missing are in no group of that column: {columns}."
        if self.resampled != "people":
            yield (
                "The paths do not say who is who, so intervals resample "
                f"{self.resampled}, not people. They are too narrow if people recur."
            )

    def _left_out(self, show_names: bool) -> Iterator[str]:
        if failed := self.images_left_out:
            text = f"{counted(len(failed), 'image was', 'images were')} left out"
            if self.pairs_left_out:
                text += f", and with them {counted(self.pairs_left_out, 'pair')}"
            if show_names:
                yield f"{text}: {some_of([f'{path} ({why})' for path, why in failed.items()], 3)}."
            else:
                kinds = Counter((self.statuses_left_out or {}).get(p, failed[p]) for p in failed)
                text += f": {some_of([f'{n:,} {kind}' for kind, n in kinds.most_common()])}"
                yield text.replace("_", " ") + naming(failed, show_names)
        if self.unscored_lines:
            yield (
                f"{counted(self.pairs_left_out or 0, 'pair has', 'pairs have')} no score, as after "
                "a failure to acquire, and no part in the rates. The first is on line "
                f"{self.unscored_lines[0]}."
            )
        missed = [
            f"“{name}” {own.no_face:,} of {own.images:,}"
            for name, own in self.by_miss_rate().items()
            if own.no_face
        ]
        if missed:
            yield f"Finding no face is a bias of its own. By group: {some_of(missed, 8)}."


def statuses_of(images: Images, failures: Mapping[str, Failure]) -> np.ndarray:
    """Each image's code, or "" where it did not fail."""
    return np.array([failures[path].status if path in failures else "" for path in images.paths])
