"""What a study is asked to do: its settings, its recipe and its methods, and the checks of them.

Everything is checked before the first run, so that a mistake does not show only after hours.
"""

import dataclasses
import functools
import tempfile
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from lface_tf.audit.benchmarks import (
    Benchmark,
    benchmark_paths,
)
from lface_tf.audit.settings import EvaluateConfig
from lface_tf.calibration.methods import METHODS
from lface_tf.data.prepare import DEMO
from lface_tf.data.prepared import PreparedData, is_prepared, own_name
from lface_tf.data.sources import read_source
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.orl import unpack_demo
from lface_tf.flags import Setting, read_flagfile, read_settings
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folders import list_folder, people_of, person_of
from lface_tf.formats.image_lists import select_subset
from lface_tf.formats.protocols import read_pairs
from lface_tf.heads.registry import DECLARABLE, HEADS
from lface_tf.options import Options, PathLike, option, reads, writes
from lface_tf.runtime import start_tensorflow
from lface_tf.training.run import RunFolder
from lface_tf.training.settings import PLUGINS, TrainConfig

# ruff: noqa: RUF009

_EVALUATE = {field.name: field for field in dataclasses.fields(EvaluateConfig)}
_TRAIN = {field.name for field in dataclasses.fields(TrainConfig)}
# A recipe may have these, so that `lface train` takes it too. The study sets them for each run.
_SET_FOR_EACH_RUN = ("head", "run_dir", "stop_at_step")
_SAME_FOR_ALL_METHODS = (
    *_SET_FOR_EACH_RUN,
    "data",
    "seed",
    "plugins",
    "head_options",
    "benchmarks",
)
_PHOTOS, _AUDIT = "Test photos", "The audit"


def _as_in_evaluate(name: str, group: str) -> Any:
    field = _EVALUATE[name]
    return dataclasses.field(default=field.default, metadata={**field.metadata, "group": group})


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(Options):
    """Train several methods by one recipe, test each, and write the paper's table."""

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
    benchmarks: str = option(
        "", "Add columns for these: .bin files, and RFW's and IJB's folders, with commas between."
    )
    images: PathLike = reads("Test photos to audit each run on, as <person>/<photo>.")
    jobs: int = option(
        1, "Runs side by side. They share out the cores and the GPUs.", at_least=1, at_most=256
    )
    plugins: str = option("", PLUGINS)
    output: PathLike = writes(
        "The folder for the runs and the table. An existing study resumes.",
        default="runs/study",
        kind="study",
    )

    subset: PathLike = _as_in_evaluate("subset", _PHOTOS)
    pairs: PathLike = _as_in_evaluate("pairs", _PHOTOS)
    skip_missing: bool = _as_in_evaluate("skip_missing", _PHOTOS)
    align: str = _as_in_evaluate("align", _PHOTOS)
    landmarks: PathLike = _as_in_evaluate("landmarks", _PHOTOS)
    detector: PathLike = _as_in_evaluate("detector", _PHOTOS)
    person_depth: int = _as_in_evaluate("person_depth", _PHOTOS)

    attributes: PathLike = _as_in_evaluate("attributes", _AUDIT)
    groups: str = _as_in_evaluate("groups", _AUDIT)
    fmr: float = option(
        1e-3, "The overall FMR that sets each threshold.", above=0, below=1, group=_AUDIT
    )
    bootstrap: int = _as_in_evaluate("bootstrap", _AUDIT)
    cohort: PathLike = reads(
        "Also give each row calibrated, on other people: a folder, or a list of `images`.",
        group=_AUDIT,
    )
    calibration_method: str = option("auto", "How to calibrate.", choices=METHODS, group=_AUDIT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.has_audit or benchmark_paths(self.benchmarks)):
            raise LfaceError(
                "Give `benchmarks` or `images` to test on, or `pairs` that hold their own images."
            )
        if self.groups and not (self.attributes or self.pairs):
            raise LfaceError("`groups` has no effect without `attributes`.")
        self._only_with("cohort", "calibration_method")
        if self.has_audit:
            EvaluateConfig(model=self.output, **self.photos(), **self.protocol())
        else:
            self._only_with("images", *self.photos(), "attributes", "person_depth", "cohort")

    @property
    def has_audit(self) -> bool:
        """Whether there are test photos. Without them, the runs are tested on benchmarks alone."""
        return bool(self.images or self.pairs)

    def photos(self) -> dict[str, Any]:
        """The arguments of `lf.embed` and `lf.evaluate` that say which crops are tested."""
        names = ("images", "subset", "align", "landmarks", "detector")
        return {name: getattr(self, name) for name in names}

    def protocol(self) -> dict[str, Any]:
        """The arguments of `lf.evaluate` that say how they are tested."""
        pairs = ("pairs", "skip_missing", "person_depth")
        figures = ("attributes", "groups", "fmr", "bootstrap")
        return {name: getattr(self, name) for name in (*pairs, *figures)}


# The recipe and the methods


@dataclasses.dataclass(frozen=True)
class Method:
    """A head with its settings, which is one row of the table.

    Attributes:
        name: the row's name, as the user spelled the method.
        folder: the name of its runs' folder, which is the same however the method is spelled.
        settings: the arguments of `lf.train`, apart from `run_dir` and `seed`.
    """

    name: str
    folder: str
    seeds: range
    settings: dict[str, Any]


def read_recipe(config: StudyConfig) -> dict[str, Any]:
    """The arguments of `lf.train` that the methods share."""
    given = read_flagfile(Path(config.recipe))
    for name in ("data", "plugins"):
        if value := getattr(config, name):
            given.append(Setting(name, str(value)))
    recipe = read_settings(TrainConfig, given)
    if not recipe.get("data"):
        raise LfaceError(f"{config.recipe} names no training set. Give `data`.")
    if config.benchmarks:  # The study scores its own at the end, in place of the recipe's.
        recipe.pop("benchmarks", None)
    return {name: value for name, value in recipe.items() if name not in _SET_FOR_EACH_RUN}


def read_methods(config: StudyConfig, recipe: dict[str, Any]) -> list[Method]:
    """Parses the `methods` setting. A method's own settings take the place of the recipe's."""
    methods: dict[str, Method] = {}
    for entry in filter(None, map(str.strip, config.methods.split(","))):
        try:
            method = _method(entry, recipe, config.seeds)
        except LfaceError as error:
            raise LfaceError(f"`methods`: in {entry!r}: {error}") from None
        if methods.setdefault(method.folder, method) is not method:
            raise LfaceError(f"`methods`: {entry!r} repeats {methods[method.folder].name!r}.")
    if not methods:
        raise LfaceError("`methods` names no method. Try arcface,labellessface.")
    return list(methods.values())


def _method(entry: str, recipe: dict[str, Any], seeds: int) -> Method:
    head, given = _split(entry)
    count = given.pop("seeds", str(seeds))
    seeds = read_settings(StudyConfig, [Setting("seeds", count)])["seeds"]
    takes = HEADS[head].options
    for name in given:
        if name in _SAME_FOR_ALL_METHODS:
            raise LfaceError(f"a method cannot have its own `{name}`.")
        if name in DECLARABLE and name not in takes:
            raise LfaceError(f"{head} does not take `{name}`.")

    heads_own = {name: given[name] for name in given if name in takes and name not in _TRAIN}
    flags = [Setting(name, value) for name, value in given.items() if name not in heads_own]
    values = read_settings(TrainConfig, flags)
    # A recipe gives each declarable setting only to the heads that take it.
    shared = {name: recipe[name] for name in recipe if name in takes or name not in DECLARABLE}
    head_options = _head_options(recipe.get("head_options", ""), heads_own, takes)
    settings: dict[str, Any] = {**shared, **values, "head": head, "head_options": head_options}
    first_seed = settings.pop("seed", 0)
    TrainConfig(**settings, run_dir="unused")  # This refuses a wrong setting before any run.

    label = ":".join([head, *(f"{name}={value}" for name, value in given.items())])
    folder = _folder(head, values | heads_own)
    return Method(label, folder, range(first_seed, first_seed + seeds), settings)


def _split(entry: str) -> tuple[str, dict[str, str]]:
    """Splits `head:name=value:...` into the head and the text of each setting."""
    first, *parts = map(str.strip, entry.split(":"))
    if (head := first.lower()) not in HEADS:
        raise LfaceError(
            f"a method begins with a head: {', '.join(HEADS)}. One of your own needs `plugins`."
        )
    given: dict[str, str] = {}
    for part in parts:
        name, _, value = map(str.strip, part.partition("="))
        name = name.replace("-", "_")
        if not name or not value or name in given:
            raise LfaceError(f"write each setting once, as name=value; got {part!r}.")
        given[name] = value
    return head, given


def _head_options(shared: str, given: dict[str, str], takes: tuple[str, ...]) -> str:
    """The recipe's `head_options` that this head takes, updated with the method's own."""
    options = {}
    for entry in shared.split(","):
        name, _, value = entry.partition("=")
        if name.strip() in takes:
            options[name.strip()] = value.strip()
    options |= given
    return ",".join(f"{name}={value}" for name, value in sorted(options.items()))


def _folder(head: str, settings: dict[str, Any]) -> str:
    parts = [head]
    for name, value in sorted(settings.items()):
        text = str(value).removesuffix(".0")
        parts.append(f"{name}-{urllib.parse.quote(text, safe='')}")
    return "+".join(parts)


# Checks


def check_test_files(config: StudyConfig, benchmarks: Sequence[Benchmark], data: str) -> None:
    """Refuses files that cannot be read, and test people who are in `data` or in the cohort."""
    trained = functools.cache(lambda: set(map(own_name, _training_people(data))))
    for benchmark in benchmarks:
        benchmark.check_images()
        if named := {person_of(image.name) for image in benchmark.images} - {""}:
            _check_untrained("benchmarks", named, trained)
    if config.pairs and not str(config.pairs).lower().endswith(".bin"):
        pairs = read_pairs(Path(config.pairs))
        _check_untrained("pairs", map(person_of, {*pairs.first, *pairs.second}), trained)
    cohort_is_list = Path(config.cohort).is_file()
    if not config.images:
        if cohort_is_list:
            raise LfaceError("`cohort` is a list, so it needs `images`. Or give a folder.")
        return
    paths = list_folder(Path(config.images)).paths
    tested = select_subset(Path(config.subset), paths) if config.subset else range(len(paths))
    cohort = select_subset(Path(config.cohort), paths) if cohort_is_list else []
    # A list of pairs says who is who by itself, so its folders need not.
    people = [] if config.pairs else people_of(paths, config.person_depth, config.images)
    if people:
        _check_untrained("images", (people[row] for row in tested), trained)
    if config.attributes:
        groups = [name.strip() for name in config.groups.split(",") if name.strip()]
        read_attributes(Path(config.attributes), paths, groups, people)
    if people and (both := {people[row] for row in tested} & {people[row] for row in cohort}):
        raise LfaceError(
            f"`cohort` has people who are tested: {some_of(sorted(both))}. Give a `subset` "
            "without them."
        )


def _check_untrained(setting: str, tested: Iterable[str], trained: Callable[[], set[str]]) -> None:
    if both := set(map(own_name, tested)) & trained():
        raise LfaceError(
            f"`{setting}` has people who are in the training set, which would flatter every "
            f"method: {some_of(sorted(both))}. Test on other people. If these only share a name "
            "or a number with those, rename their folders."
        )


def _training_people(data: str) -> list[str]:
    if data == DEMO:
        with tempfile.TemporaryDirectory() as scratch:
            return read_source(unpack_demo(Path(scratch))).people
    if not Path(data).exists():
        raise LfaceError(f"`data`: {data} does not exist.")
    if is_prepared(Path(data)):
        return PreparedData(Path(data)).manifest.classes
    return read_source(Path(data)).people


def check_methods(methods: Sequence[Method]) -> None:
    """Plans a run of each method, as training would. A plain folder is packed for that."""
    if not methods:
        return
    start_tensorflow(methods[0].settings.get("threads", 0))
    from lface_tf.training.plan import make_plan

    with tempfile.TemporaryDirectory() as scratch:
        for method in methods:
            try:
                config = TrainConfig(**method.settings, run_dir=scratch)
                plan = make_plan(config, RunFolder(Path(scratch)))
                plan.config.new_head(len(plan.training.names))
            except ValueError as error:  # A head raises this for a wrong option.
                raise LfaceError(f"`methods`: in {method.name!r}: {error}") from None
