"""The settings of a training run."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from lface_tf.errors import LfaceError
from lface_tf.heads.registry import (
    CONFIDENCES,
    DECLARABLE,
    FOR_THE_CALLBACK,
    GAMMA,
    HEADS,
    SHARED,
    H,
)
from lface_tf.models.record import BACKBONES
from lface_tf.options import Options, PathLike, option, reads, writes

if TYPE_CHECKING:
    from lface_tf.heads.base import MarginHead


PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
PLUGINS = "Modules or .py files to import first, with commas between, which register your heads."
# These may change when a run resumes. The data is compared by content, not by path.
_OPERATIONAL = frozenset({
    "data", "validation_data", "run_dir", "strategy", "cpu_replicas", "threads",
    "checkpoint_steps", "stop_at_step", "deterministic", "xla", "plugins",
})  # fmt: skip
# A recipe without one of these has this value, so that runs of every release describe it alike.
IMPLIED: dict[str, Any] = {
    "lookalike": 0.0, "head_options": "",
    "validation_photos": 0, "shard_classes": False, "class_weights": "random",
    "freeze_batch_norm": False, "freeze_trunk": 0.0, "relative_rate": False, "rebalance": 0.0,
    "clip_norm": 0.0, "accumulate_steps": 1,
}  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadOptions(Options):
    """The loss of a training run."""

    # The choices are the registry itself, so that they include heads registered later.
    head: str = option("labellessface", "The loss.", choices=cast(Sequence[str], HEADS))
    scale: float = option(64.0, "s, the scale of the logits.", above=0, at_most=1000)
    margin: float | None = option(
        None,
        "m. Default: 0.3 for labellessface and arcface, else the head's published value.",
        at_least=0,
        at_most=1,
    )
    gamma: float = option(GAMMA, "γ: how strongly favoritism moves a margin.", at_least=0)
    h: float = option(H, "How much of γ applies to favoured classes.", at_least=0)
    confidence: str = option(
        "margin",
        "Take the confidence after the class's own margin, before any, or after the base margin.",
        choices=CONFIDENCES,
    )
    lookalike: float = option(
        0.0,
        "The weight of a penalty that narrows the false-match gap at some cost in accuracy. "
        "Try 0.2 where scores cannot be calibrated.",
        at_least=0,
        at_most=1,
    )
    sample_rate: float = option(
        1.0, "The share of the classes in each step's softmax (Partial FC).", above=0, at_most=1
    )
    head_options: str = option("", "For a head that you registered: its own NAME=NUMBER,...")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head not in HEADS:
            raise LfaceError(f"`head` must be one of {', '.join(HEADS)}; got {self.head!r}.")
        if self.head == "magface" and self.margin is not None:
            raise LfaceError("`head=magface` takes its margin from each embedding; drop `margin`.")
        self._own_options()

    def _own_options(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for entry in filter(str.strip, self.head_options.split(",")):
            name, _, value = (part.strip() for part in entry.partition("="))
            if name in (*SHARED, *DECLARABLE):
                raise LfaceError(f"`head_options`: give {name} as `{name}`.")
            if name in values or not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
                raise LfaceError(f"`head_options` takes NAME=NUMBER, once a name; got {entry!r}.")
            values[name] = int(value) if value.lstrip("+-").isdecimal() else float(value)
        return values

    def takes(self, setting: str) -> bool:
        return HEADS[self.head].takes(setting)

    def head_warnings(self) -> list[str]:
        """A sentence for each setting that this head does not take, where that may surprise."""
        changed = [n for n in DECLARABLE if getattr(self, n) != getattr(HeadOptions, n)]
        given = {n: f"`{n}`" for n in changed} | {n: n for n in self._own_options()}
        warnings = {
            name: f"{shown} has no effect with `head={self.head}`."
            for name, shown in given.items()
            if not self.takes(name)
        }
        if not self.gamma:
            warnings.pop("gamma", None)
        return list(warnings.values())

    def new_head(self, num_classes: int) -> "MarginHead":
        """Makes the layer, and names it `head`. Only this loads the framework."""
        head = HEADS[self.head]
        given = {name: getattr(self, name) for name in DECLARABLE} | self._own_options()
        settings: dict[str, Any] = {
            name: given[name]
            for name in head.options
            if given.get(name) is not None and name not in FOR_THE_CALLBACK
        }
        if self.lookalike:
            settings["lookalike"] = self.lookalike
        return head.load()(
            num_classes, scale=self.scale, sample_rate=self.sample_rate, name="head", **settings
        )

    def response(self) -> tuple[float, float]:
        """γ and h for `FavoritismCallback`. γ is 0 for a head that does not take it."""
        return self.gamma if self.takes("gamma") else 0.0, self.h if self.takes("h") else H


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Start(Options):
    """The data and the network. A class of its own, so that the help lists them first."""

    data: PathLike = reads(
        "A prepared folder, a folder of aligned faces, or demo.", required=True, names=("demo",)
    )
    run_dir: PathLike = writes("The folder for this run. An existing run resumes.", required=True)
    init_from: PathLike = reads(
        "Fine-tune: start from this imported model, .keras embedder or earlier run."
    )
    class_weights: str | None = option(
        None,
        "Where the class weights start. Default: means, each person's mean embedding, from an "
        "imported or .keras model; else random. People who are in the run of `init_from` keep "
        "theirs.",
        choices=("random", "means"),
    )
    freeze_batch_norm: bool | None = option(
        None,
        "Keep the BatchNorm statistics of `init_from`. Default: true from an imported or .keras "
        "model.",
    )
    freeze_trunk: float = option(
        0.0,
        "The share of the convolutions, from the input on, that keep the weights of `init_from`.",
        at_least=0,
        at_most=1,
    )

    backbone: str | None = option(
        None,
        "The network. Default: small, or that of `init_from`.",
        choices=BACKBONES,
    )
    image_size: int | None = option(
        None,
        "The side of the network's input. Default: that of `init_from` or of the prepared data, "
        "else 64 for small and 112 for the others.",
        at_least=16,
        at_most=512,
    )
    embedding_size: int | None = option(
        None, "Default: 128 for small and mobilefacenet, else 512.", at_least=2, at_most=4096
    )
    mirror: bool = option(
        False, "Embed a face as the mean of it and its mirror image: more accurate, half as fast."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(HeadOptions, _Start):
    """Train an embedder, verify it on held-out people and export it."""

    plugins: str = option("", PLUGINS)
    shard_classes: bool = option(
        False, "Give each replica a slice of the classes, where all of them would not fit on one."
    )
    rebalance: float = option(
        0.0,
        "Draw the people of small groups more often, found with no label. Try 0.8.",
        at_least=0,
        at_most=3,
    )

    epochs: int = option(20, "Passes over the data.", at_least=1, at_most=100_000)
    batch_size: int = option(128, "Images a step, over all replicas.", at_least=2)
    optimizer: str = option("adamw", "sgd has momentum and L2 decay.", choices=("adamw", "sgd"))
    learning_rate: float | None = option(
        None,
        "The peak rate. Default: 0.004 for adamw and 0.1 for sgd; from an imported or .keras "
        "model, 0.0005 and 0.0001.",
        above=0,
    )
    relative_rate: bool | None = option(
        None,
        "With adamw, scale each layer's steps by the size of its weights, so that one rate suits "
        "any network. Default: true from an imported or .keras model.",
    )
    weight_decay: float | None = option(
        None, "Default: 0.05 for adamw, 0.0005 for sgd.", at_least=0, at_most=1
    )
    clip_norm: float = option(0.0, "Clip the backbone's gradient to this global norm.", at_least=0)
    accumulate_steps: int = option(1, "Make one update from this many batches.", at_least=1)
    momentum: float = option(0.9, "Momentum of sgd, or β1 of adamw.", at_least=0, below=1)
    schedule: str = option(
        "cosine",
        "The decay after warm-up. step divides by 10 at 50%, 75% and 90% of the run.",
        choices=("cosine", "linear", "polynomial", "step", "constant"),
    )
    warmup_epochs: float = option(1.0, "Linear warm-up, cut to half the run at most.", at_least=0)
    augment: str = option(
        "light",
        "light is flip, with small shifts and changes of brightness and contrast. strong adds "
        "colour, grey, low resolution, cropping and erasing.",
        choices=("none", "flip", "light", "strong"),
    )
    seed: int = option(0, "Fixes the first weights and the data order.", at_least=0, below=2**31)

    validation_people: int | None = option(
        None,
        "People held out of training and verified on each epoch. Default: a tenth, up to 200.",
        at_least=0,
    )
    validation_data: PathLike = reads(
        "Verify on this prepared folder of other people, and hold nobody out."
    )
    validation_photos: int = option(
        0,
        "Photos held out of each training person, and at most half of theirs, to show whom the "
        "model neglects. 4 or more allow every figure on known people.",
        at_least=0,
    )

    strategy: str = option(
        "auto",
        "auto is multi_worker where TF_CONFIG names several workers, else mirrored.",
        choices=("auto", "mirrored", "multi_worker"),
    )
    cpu_replicas: int = option(
        1, "With no GPU, split the CPU into this many replicas.", at_least=1, at_most=64
    )
    threads: int = option(0, "CPU threads; 0 uses every core.", at_least=0, at_most=4096)
    precision: str = option("float32", "The backbone's policy.", choices=PRECISIONS)
    sync_batch_norm: bool = option(False, "Take BatchNorm's statistics over all replicas.")
    xla: bool = option(True, "Use the fast kernels: XLA's, and on a CPU faster convolutions.")
    deterministic: bool = option(False, "Make a repeated or resumed run identical, bit for bit.")
    checkpoint_steps: int = option(
        2000, "Also save every this many steps; 0 saves at epoch ends only.", at_least=0
    )
    stop_at_step: int = option(0, "Save and pause at this step; 0 runs to the end.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validation_people == 1:
            raise LfaceError("`validation_people` must be 0, or at least 2 to form a pair.")
        if self.validation_people and self.validation_data:
            raise LfaceError("Give `validation_people` or `validation_data`, not both.")
        if not self.init_from and (self.freeze_batch_norm or self.freeze_trunk):
            raise LfaceError("`freeze_batch_norm` and `freeze_trunk` need `init_from`.")
        if self.relative_rate and self.optimizer != "adamw":
            raise LfaceError("`relative_rate` needs `optimizer=adamw`.")
        if self.shard_classes and self.validation_photos:
            raise LfaceError(
                "`validation_photos` needs every class in one place, so not `shard_classes`."
            )
        if self.shard_classes and (self.lookalike or not HEADS[self.head].shardable):
            what = "`lookalike`" if self.lookalike else f"`head={self.head}`"
            raise LfaceError(
                f"{what} cannot be used with `shard_classes`: it needs every class in one place."
            )

    def rebalances_after(self, epochs_done: int) -> bool:
        """Whether `rebalance` reads the class weights then. Random ones must first learn."""
        if not self.rebalance or epochs_done == self.epochs:
            return False
        first = 0 if self.class_weights == "means" else math.ceil(self.epochs / 2)
        return epochs_done in (first, first + 1)

    def recipe(self) -> dict[str, Any]:
        """The settings that decide what is learnt."""
        return {
            name: value
            for name, value in dataclasses.asdict(self).items()
            if name not in _OPERATIONAL and (name, value) not in IMPLIED.items()
        }
