"""The end of an epoch, in NumPy: it applies a head's rules, and reports whom the model neglects."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

# A d_c this close to 0 or 2 hardly responds to f_c any more.
_SATURATED_WITHIN = 0.25
# A confidence below this share of the mean has next to no room to fall.
_NO_CONFIDENCE = 0.1
# A network has memorised its photos once this share of the classes is above this confidence.
_NEARLY_ALL, _CERTAIN = 0.9, 0.9
_LOGITS_AT_ONCE = 2**24


@dataclasses.dataclass
class Epoch:
    """What a head's rule sees, over all classes and replicas. `epoch[name]` is a float64 array.

    Attributes:
        values: each sum over the epoch, and each state as it was during it.
        settings: the keywords of `end_epoch`.
    """

    values: dict[str, np.ndarray]
    settings: Mapping[str, Any]
    read: Callable[[str], np.ndarray] = dataclasses.field(repr=False)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    @functools.cached_property
    def class_weights(self) -> np.ndarray:
        return self.read("class_weights")


class Favoritism(NamedTuple):
    """One update of LabellessFace's margins, as arrays with a value for each class.

    A class that the epoch did not see has a confidence of NaN.
    """

    images: np.ndarray
    confidence: np.ndarray
    f_c: np.ndarray
    d_c: np.ndarray

    @classmethod
    def among(cls, values: Mapping[str, np.ndarray]) -> "Favoritism | None":
        """Reads it from a head's sums and states, if they include those of `FairClassMargin`."""
        if not {"confidence_sum", "images_seen", "f_c", "d_c"} <= values.keys():
            return None
        summed, images = values["confidence_sum"], values["images_seen"]
        confidence = np.divide(summed, images, out=np.full(len(images), np.nan), where=images > 0)
        return cls(images.astype(np.int64), confidence, values["f_c"], values["d_c"])

    @property
    def saturated(self) -> float:
        """The share of the classes whose d_c is near 0 or 2, or as wide as it can get.

        f_c cannot fall below minus the mean confidence, so d_c can stick well short of 2.
        """
        seen = self.confidence[self.images > 0]
        floor = _NO_CONFIDENCE * seen.sum() / max(len(seen), 1)
        stuck = (self.d_c > 1 + _SATURATED_WITHIN) & (self.confidence < floor)
        return float(np.mean(stuck | (np.abs(self.d_c - 1) > 1 - _SATURATED_WITHIN)))

    @property
    def memorised(self) -> bool:
        """Whether nearly every class is nearly certain, so that f_c has nothing to go on."""
        seen = self.confidence[self.images > 0]
        return bool(len(seen) and np.mean(seen > _CERTAIN) >= _NEARLY_ALL)

    def cautions(self, *, published_rule: bool = True) -> dict[str, str]:
        """A sentence for each cause by which the margins no longer follow the neglect."""
        found = {}
        if published_rule and self.saturated > 0.5:
            found["saturated"] = (
                f"{self.saturated:.0%} of the d_c have saturated at their limits, and hardly adapt "
                "any more. A lower gamma, or the confidence 'base' or 'plain', keeps them in range."
            )
        if self.memorised:
            found["memorised"] = (
                f"The training confidence, {np.nanmean(self.confidence):.2f} on average, no longer "
                "tells the classes apart: the network has memorised its photos, and people with "
                "few of them can count as favoured. Stop sooner, or hold out photos to see who is "
                "really neglected."
            )
        return found


@dataclasses.dataclass(frozen=True)
class EpochSummary:
    """What `end_epoch` did.

    Attributes:
        sums: what the epoch gathered for each class.
        state: each class's values for the next epoch.
        favoritism: the same as a `Favoritism`, for a head that has one.
    """

    sums: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    favoritism: Favoritism | None

    @property
    def figures(self) -> dict[str, float]:
        """For the logs: each state's mean and standard deviation, such as `d_c_mean`."""
        figures = {}
        for name, values in self.state.items():
            figures[f"{name}_mean"] = float(values.mean())
            figures[f"{name}_std"] = float(values.std())
        if self.favoritism:
            figures["d_c_saturated"] = self.favoritism.saturated
        return figures


class Classes(Protocol):
    """Holds the values of all of a head's classes: the layer, its shards, or a list of arrays."""

    def class_values(self, name: str) -> np.ndarray: ...

    def set_class_values(self, name: str, values: np.ndarray) -> None: ...

    def reset_sums(self) -> None: ...


def apply_rules(head: Any, classes: Classes, settings: Mapping[str, Any]) -> EpochSummary:
    """Sets the next state of `classes` by the rules of the head and of its penalties.

    It then empties the sums. If a rule fails, nothing changes.
    """
    sums = {name: classes.class_values(name).astype(np.float64) for name in head.sum_names}
    state = {name: classes.class_values(name).astype(np.float64) for name in head.state_names}
    changed = {}
    for owner in (head, *head.penalties) if head.trainable else ():
        copies = {name: values.copy() for name, values in (sums | state).items()}
        for name, values in owner.next_state(Epoch(copies, settings, classes.class_values)).items():
            if name not in state:
                raise ValueError(f"next_state gave '{name}', which is not from add_class_state.")
            changed[name] = checked_values(f"the next {name}", values, state[name].shape)
    for name, values in changed.items():
        classes.set_class_values(name, values)
    classes.reset_sums()
    state |= changed
    return EpochSummary(sums, state, Favoritism.among(sums | state))


def checked_values(what: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `values` as float64. They must have this shape, and be finite as float32."""
    array = np.array(values, np.float64)
    if array.shape != shape:
        raise ValueError(
            f"Expected {what} to have a value for each class, shape {shape}. "
            f"Received shape {array.shape}: {values}"
        )
    unusable = np.argwhere(~(np.abs(array) <= np.finfo(np.float32).max))
    if len(unusable):
        first = tuple(unusable[0])
        raise ValueError(
            f"Expected {what} to be finite. Received {array[first]} for class {first[0]}."
        )
    return array


@dataclasses.dataclass(frozen=True)
class ClassTable:
    """How well a model knows each class, by held-out photos, beside what favoritism says.

    Each array has one entry for each class, and NaN where there is nothing to measure.

    Attributes:
        photos: the training photos that the last epoch saw.
        confidence: their mean probability of the true class, as the layer reads it.
        held_out_photos: the photos that were not trained on.
        held_out_confidence: their mean probability of the true class, with no margin, so that
            `d_c` cannot make it agree with `f_c`.
        held_out_accuracy: the share of them whose nearest class is their own.
        f_c: the favoritism.
        d_c: the margin coefficient.
    """

    photos: np.ndarray
    confidence: np.ndarray
    held_out_photos: np.ndarray
    held_out_confidence: np.ndarray
    held_out_accuracy: np.ndarray
    f_c: np.ndarray
    d_c: np.ndarray

    @property
    def agreement(self) -> float:
        """Spearman's correlation of `f_c` with the held-out confidence, or NaN.

        Near 1, favoritism finds the neglected classes. At 0 or below, it does not.
        """
        both = np.stack([self.f_c, self.held_out_confidence])
        both = both[:, np.isfinite(both).all(axis=0)]
        if both.shape[1] < 3 or not np.ptp(both, axis=1).all():
            return math.nan
        return float(np.corrcoef(_ranks(both[0]), _ranks(both[1]))[0, 1])

    def neglected(self, count: int = 10) -> np.ndarray:
        """The classes with the lowest held-out confidence, the lowest first."""
        measured = np.flatnonzero(self.held_out_photos)
        return measured[np.argsort(self.held_out_confidence[measured], kind="stable")[:count]]

    def rows(self, names: Sequence[str] | None = None) -> list[tuple[Any, ...]]:
        """The rows of a CSV file: a header, and then each class, with "" for NaN."""
        header = [field.name for field in dataclasses.fields(self)]
        columns = [
            ["" if math.isnan(value) else float(f"{value:.6g}") for value in column]
            if column.dtype.kind == "f"
            else column.tolist()
            for column in (getattr(self, name) for name in header)
        ]
        labels = range(len(self.photos)) if names is None else names
        return [("class_name", *header), *zip(labels, *columns, strict=True)]


def class_table(
    embeddings: np.ndarray,
    labels: np.ndarray,
    class_weights: np.ndarray,
    scale: float,
    favoritism: Favoritism | None = None,
) -> ClassTable:
    """Scores held-out photos of the training classes. Without `favoritism`, its columns are NaN."""
    count, labels = len(class_weights), np.ravel(labels)
    if len(labels) != len(embeddings) or not np.isin(labels, np.arange(count)).all():
        raise ValueError(
            f"Expected one label from 0 to {count - 1} for each held-out photo. They are other "
            "photos of the training classes, not photos of other people."
        )
    finite = np.isfinite(embeddings).all(axis=1)
    embeddings, labels = unit_rows(embeddings[finite]), labels[finite].astype(np.int64)
    weights = unit_rows(class_weights)
    confidence, right = np.zeros((2, len(labels)))
    step = max(1, _LOGITS_AT_ONCE // count)
    for start in range(0, len(labels), step):
        rows = slice(start, start + step)
        logits = scale * embeddings[rows] @ weights.T
        target = np.take_along_axis(logits, labels[rows, None], axis=1)[:, 0].astype("f8")
        np.put_along_axis(logits, labels[rows, None], -np.inf, axis=1)
        best = logits.max(axis=1)
        others = best + np.log(np.exp(logits - best[:, None]).sum(axis=1))
        confidence[rows] = np.exp(target - np.logaddexp(target, others))
        right[rows] = target > best
    photos, nothing = np.bincount(labels, minlength=count), np.full(count, np.nan)
    confidence, right = (
        np.divide(np.bincount(labels, values, count), photos, out=nothing.copy(), where=photos > 0)
        for values in (confidence, right)
    )
    seen = favoritism or Favoritism(nothing, nothing, nothing, nothing)
    return ClassTable(seen.images, seen.confidence, photos, confidence, right, seen.f_c, seen.d_c)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scales each row to length 1, and returns float32."""
    rows = np.asarray(rows, np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows / np.maximum(lengths, 1e-30)).astype(np.float32)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]
