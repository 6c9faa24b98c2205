"""Runs and figures of one setting on one set of people, each kept on disk once it is made."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import measures
import numpy as np
import people
from methods import RECIPES, Method
from network import Network, train

from lface_tf.heads.epoch import Favoritism, class_table
from lface_tf.metrics.intervals import Runs
from lface_tf.storage import write_arrays, write_text

_REPLICATES = 200


@dataclasses.dataclass(frozen=True)
class Experiment:
    setting: str
    stage: str
    seeds: int
    celeba: Path
    y1: Path
    people: int
    output: Path

    @property
    def folder(self) -> Path:
        return self.output / self.setting / self.stage

    @functools.cached_property
    def split(self) -> people.Split:
        cache = self.folder / "photos.npz"
        return people.load(self.setting, self.stage, self.celeba, self.y1, self.people, cache)

    def run(self, method: Method, seed: int) -> Any:
        method = dataclasses.replace(method, offset=0.0, pull=0.0, means=0)
        path = self.folder / f"{method.name}-{seed}.npz"
        if not path.exists():
            followed = dataclasses.replace(method, control=0)
            mean_d_c = self.run(followed, seed)["mean_d_c"] if method.control else None
            network = Network(self.y1 if self.setting == "y1" else None)
            write_arrays(path, train(network, self.split, method, seed, mean_d_c))
        with np.load(path) as stored:
            return dict(stored)

    def figures(self, text: str) -> dict[str, Runs]:
        method = RECIPES[self.setting].changed(text)
        seeds = [self._figures(method, seed) for seed in range(self.seeds)]
        arrays = {name: np.array([found[name] for found in seeds]) for name in seeds[0]}
        return {name: Runs(values[:, 0], values[:, 1:]) for name, values in arrays.items()}

    def _figures(self, method: Method, seed: int) -> dict[str, list[float]]:
        path = self.folder / f"{method.name}-{seed}.json"
        if not path.exists():
            run, split = self.run(method, seed), self.split
            trained, known, new = measures.templates(run, split, method)
            replicates = _REPLICATES if self.stage == "report" else 0
            figures = measures.measure(known, split.known.labels, split.deprived, replicates)
            if replicates:
                others = measures.measure(new, split.new.labels, split.deprived, replicates)
                figures |= {f"new_{n}": others[n] for n in ("eer", "spread", "worst_tenth")}
                figures |= measures.against_strangers(trained, known, new, split, replicates)
                figures |= self._favoritism(run, method)
            write_text(path, json.dumps(figures))
        return json.loads(path.read_text())

    def _favoritism(self, run: Any, method: Method) -> dict[str, list[float]]:
        """Whether f_c points at the people whose test photos are recognised worst."""
        f_c = run["f_c"]
        update = Favoritism(f_c, f_c, f_c, f_c)
        labels = self.split.known.labels
        table = class_table(run["known"], labels, run["class_weights"], method.scale, update)
        return {"agreement": [table.agreement], "saturated": [run["saturated"][-1:].sum()]}
