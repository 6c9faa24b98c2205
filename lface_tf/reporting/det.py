"""DET curves, a small plot for each group, so that no colour is needed to tell them apart."""

import dataclasses

import numpy as np

from lface_tf.metrics.result import Audit, Counts, Group
from lface_tf.reporting.tables import LogScale


@dataclasses.dataclass(frozen=True)
class DetPlots:
    """The scales that all the plots share. A plot is 100 by 100, with its origin at the top."""

    fmr: LogScale
    fnmr: LogScale

    @classmethod
    def of(cls, audit: Audit) -> "DetPlots":
        parts: list[Audit | Group] = [audit, *audit.groups.values()]
        fmrs = [1, audit.target_fmr / 2, *(part.fmr for part in parts)]
        fnmrs = [1, 0.01, *(rate for part in parts for rate in (part.fnmr, part.eer))]
        return cls(LogScale.covering(fmrs), LogScale.covering(fnmrs))

    def point(self, fmr: float, fnmr: float) -> tuple[float, float]:
        return self.fmr.place(fmr), round(100 - self.fnmr.place(fnmr), 1)

    def line(self, part: Counts) -> str:
        """The `points` of a polyline. Below the scale of FMRs only the last point is kept."""
        start = max(0, int(np.searchsorted(part.det[0], 10.0**self.fmr.first, "right")) - 1)
        points = (self.point(fmr, fnmr) for fmr, fnmr in part.det.T[start:])
        return " ".join(dict.fromkeys(f"{x:g},{y:g}" for x, y in points))
