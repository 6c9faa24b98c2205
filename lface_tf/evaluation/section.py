"""What a section of an audit gives to metrics.json, the terminal and the page."""

from collections.abc import Iterable
from typing import ClassVar

from lface_tf.metrics.catalogue import Figure
from lface_tf.metrics.result import Audit


class Section:
    """The base of a frozen dataclass that is a field of `Metrics`.

    Its fields are its part of metrics.json. Each `Estimate` among them takes its interval, its
    reason and its replicates along.

    Attributes:
        template: its file in `reporting/templates/sections`, which gets it as `section`.
        figures: those that the manual lists, and that `compare` may judge.
    """

    template: ClassVar[str] = ""
    figures: ClassVar[tuple[Figure, ...]] = ()

    def findings(self, audit: Audit) -> Iterable[str]:
        """What it found, a sentence or two at a time."""
        return ()

    def cautions(self, audit: Audit, show_names: bool) -> Iterable[str]:
        """What a reader must know before trusting the figures."""
        return ()

    def files(self) -> dict[str, str]:
        """The names and texts of its own files. `storage.ownership` must know each."""
        return {}
