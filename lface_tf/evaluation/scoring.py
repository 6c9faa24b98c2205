"""Replaced by reporting.evaluation.evaluate_run."""

from typing import Any


class Scorer:
    def __init__(self, config: Any) -> None:
        pass

    def all_pairs(self, gallery: Any) -> Any:
        return gallery.embed(gallery.paths)
