"""The settings of `study`."""
# ruff: noqa: RUF009

import dataclasses
from typing import Any

from lface_tf.audit.settings import EvaluateConfig
from lface_tf.config.calibrate import METHODS
from lface_tf.config.options import Options, PathLike, option, reads, writes
from lface_tf.config.train import PLUGINS
from lface_tf.errors import LfaceError

_EVALUATE = {field.name: field for field in dataclasses.fields(EvaluateConfig)}


def _as_in_evaluate(name: str) -> Any:
    return dataclasses.field(default=_EVALUATE[name].default, metadata=_EVALUATE[name].metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(Options):
    """Train several methods by one recipe, audit each, and write the paper's table."""

    recipe: PathLike = reads("The flagfile of `lface train` that all methods share.", required=True)
    data: PathLike = reads("The training set. Default: the recipe's.", names=("demo",))
    methods: str = option(
        "arcface,labellessface",
        "Heads, with commas between, each with any of train's settings after colons, as in "
        "labellessface:gamma=3:h=0. The first is the baseline.",
    )
    seeds: int = option(
        3, "Runs of each method. One may have its own, as in cifp:seeds=1.", at_least=1, at_most=100
    )
    plugins: str = option("", PLUGINS)
    jobs: int = option(1, "Runs side by side. They share the cores.", at_least=1, at_most=256)

    images: PathLike = reads("The test photos, as <person>/<photo>.")
    subset: PathLike = _as_in_evaluate("subset")
    pairs: PathLike = _as_in_evaluate("pairs")
    skip_missing: bool = _as_in_evaluate("skip_missing")
    align: str = _as_in_evaluate("align")
    landmarks: PathLike = _as_in_evaluate("landmarks")
    detector: PathLike = _as_in_evaluate("detector")
    person_depth: int = _as_in_evaluate("person_depth")
    attributes: PathLike = _as_in_evaluate("attributes")
    groups: str = _as_in_evaluate("groups")
    fmr: float = option(1e-3, "The overall FMR that sets each threshold.", above=0, below=1)
    bootstrap: int = _as_in_evaluate("bootstrap")

    cohort: PathLike = reads(
        "Also give each row calibrated, on other people: a folder, or a list of `images`."
    )
    calibration_method: str = option("auto", "How to calibrate.", choices=METHODS)
    output: PathLike = writes(
        "The folder for the runs and the table. An existing study resumes.",
        default="runs/study",
        kind="study",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.images and not self.pairs:
            raise LfaceError("Give `images` to test on, or `pairs` that hold their own.")
        if self.groups and not (self.attributes or self.pairs):
            raise LfaceError("`groups` has no effect without `attributes`.")
        self._only_with("cohort", "calibration_method")
        EvaluateConfig(model=self.output, **self.photos(), **self.protocol())

    def photos(self) -> dict[str, Any]:
        """The arguments of `lf.embed` and `lf.evaluate` that say which crops are tested."""
        names = ("images", "subset", "align", "landmarks", "detector")
        return {name: getattr(self, name) for name in names}

    def protocol(self) -> dict[str, Any]:
        """The arguments of `lf.evaluate` that say how they are tested."""
        pairs = ("pairs", "skip_missing", "person_depth")
        figures = ("attributes", "groups", "fmr", "bootstrap")
        return {name: getattr(self, name) for name in (*pairs, *figures)}
