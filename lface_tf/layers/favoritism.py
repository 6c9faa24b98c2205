"""How to read an update of LabellessFace's margins, and when it has stopped working."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# A d_c this close to 0 or 2 hardly responds to f_c any more.
_SATURATED_WITHIN = 0.25
# A confidence below this share of the mean has next to no room to fall.
_NO_CONFIDENCE = 0.1
_CERTAIN, _NEARLY_ALL = 0.9, 0.9


class Favoritism(NamedTuple):
    """One update, as (num_classes,) arrays. An unseen class has a NaN confidence."""

    images: np.ndarray
    confidence: np.ndarray
    f_c: np.ndarray
    d_c: np.ndarray

    @classmethod
    def among(cls, values: Mapping[str, np.ndarray]) -> "Favoritism | None":
        """From a head's sums and states, if it keeps `FairClassMargin`'s."""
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
