"""The settings of a training run. Reading them loads no framework."""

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
PLUGINS = (
    "Modules or .py files to import first, with commas between. They register your heads, and the "
    "custom layers of your network."
)
BACKBONE = (
    f"The network: one of {', '.join(BACKBONES)}, or a .keras file to train from scratch. "
    "Default: small, or that of `init_from`."
)
# A run records this as its `backbone` when a program gave it a Keras model.
MODEL_IN_MEMORY = "keras"
# These are no part of a recipe, so they may change when a run resumes. The data is compared by
# its content, and not by its path.
_OPERATIONAL = frozenset({
    "data", "validation_data", "benchmarks", "run_dir", "strategy", "cpu_replicas", "threads",
    "checkpoint_steps", "stop_at_step", "deterministic", "xla", "plugins",
})  # fmt: skip
# A recipe leaves out a setting that has this value. A run from before the setting existed then
# has the same recipe as one that does not use it.
IMPLIED: dict[str, Any] = {
    "lookalike": 0.0, "head_options": "",
    "validation_photos": 0, "shard_classes": False, "class_weights": "random",
    "freeze_batch_norm": False, "freeze_trunk": 0.0, "relative_rate": False, "rebalance": 0.0,
    "clip_norm": 0.0, "accumulate_steps": 1, "dropout": 0.0,
}  # fmt: skip

_NETWORK, _TUNING, _LOSS, _OPTIMISER = "Network", "Fine-tuning", "Loss", "Optimiser"
_DATA, _DEVICES, _PAUSING = "Data and validation", "Devices and speed", "Checkpoints"


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadOptions(Options):
    """The loss of a training run."""

    head: str = option(
        "labellessface",
        "The loss.",
        choices=cast(Sequence[str], HEADS),  # The registry itself, so that later heads count.
        group=_LOSS,
    )
    scale: float = option(64.0, "s, the scale of the logits.", above=0, at_most=1000, group=_LOSS)
    margin: float | None = option(
        None,
        "m. Default: 0.3 for labellessface and arcface, else the head's published value.",
        at_least=0,
        at_most=1,
        group=_LOSS,
    )
    gamma: float = option(
        GAMMA, "γ: how strongly favoritism moves a margin.", at_least=0, group=_LOSS
    )
    h: float = option(H, "How much of γ applies to favoured classes.", at_least=0, group=_LOSS)
    confidence: str = option(
        "margin",
        "Take the confidence after the class's own margin, before any, or after the base margin.",
        choices=CONFIDENCES,
        group=_LOSS,
    )
    lookalike: float = option(
        0.0,
        "The weight of a penalty that narrows the false-match gap at some cost in accuracy. "
        "Try 0.2 where scores cannot be calibrated.",
        at_least=0,
        at_most=1,
        group=_LOSS,
    )
    sample_rate: float = option(
        1.0,
        "The share of the classes in each step's softmax (Partial FC).",
        above=0,
        at_most=1,
        group=_LOSS,
    )
    head_options: str = option(
        "",
        "The head's own settings, as NAME=NUMBER,... arcface and labellessface take "
        "straight_through=1, which applies the margin as arcface_torch does.",
        group=_LOSS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head not in HEADS:
            raise LfaceError(f"`head` must be one of {', '.join(HEADS)}; got {self.head!r}.")
        if self.head == "magface" and self.margin is not None:
            raise LfaceError("`head=magface` takes its margin from each embedding; drop `margin`.")
        self._parse_head_options()

    def takes(self, setting: str) -> bool:
        return HEADS[self.head].takes(setting)

    def new_head(self, num_classes: int) -> "MarginHead":
        """Makes the layer, and names it `head`. This is the only method that loads a framework."""
        head = HEADS[self.head]
        given = {name: getattr(self, name) for name in DECLARABLE} | self._parse_head_options()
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

    def gamma_and_h(self) -> tuple[float, float]:
        """γ and h for `FavoritismCallback`. γ is 0 for a head that does not take it."""
        return self.gamma if self.takes("gamma") else 0.0, self.h if self.takes("h") else H

    def head_warnings(self) -> list[str]:
        """A sentence for each setting that was changed, and that this head does not take."""
        changed = [n for n in DECLARABLE if getattr(self, n) != getattr(HeadOptions, n)]
        given = {n: f"`{n}`" for n in changed} | {n: n for n in self._parse_head_options()}
        warnings = {
            name: f"{shown} has no effect with `head={self.head}`."
            for name, shown in given.items()
            if not self.takes(name)
        }
        if not self.gamma:
            warnings.pop("gamma", None)
        return list(warnings.values())

    def _parse_head_options(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for entry in filter(str.strip, self.head_options.split(",")):
            name, _, value = (part.strip() for part in entry.partition("="))
            if name in (*SHARED, *DECLARABLE):
                raise LfaceError(f"`head_options`: give {name} as `{name}`.")
            if name in values or not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
                raise LfaceError(f"`head_options` takes NAME=NUMBER, once a name; got {entry!r}.")
            values[name] = int(value) if value.lstrip("+-").isdecimal() else float(value)
        return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(HeadOptions):
    """Train an embedder, verify it on held-out people and export it."""

    data: PathLike = reads(
        "A prepared folder, a folder of aligned faces, or demo.", required=True, names=("demo",)
    )
    run_dir: PathLike = writes("The folder for this run. An existing run resumes.", required=True)
    init_from: PathLike = reads(
        "Fine-tune: start from this imported model, .keras embedder or earlier run."
    )
    backbone: str | None = option(None, BACKBONE)
    epochs: int = option(20, "Passes over the data.", at_least=1, at_most=100_000)
    batch_size: int = option(128, "Images a step, over all replicas.", at_least=2)
    learning_rate: float | None = option(
        None,
        "The peak rate. Default: 0.004 for adamw and 0.1 for sgd; when fine-tuning an imported or "
        ".keras model, 0.0005 and 0.0001.",
        above=0,
    )

    image_size: int | None = option(
        None,
        "The side of the network's input. Default: that of your own network or of the prepared "
        "data, else 64 for small and 112 for the others.",
        at_least=16,
        at_most=512,
        group=_NETWORK,
    )
    embedding_size: int | None = option(
        None,
        "Default: 128 for small and mobilefacenet, else 512.",
        at_least=2,
        at_most=4096,
        group=_NETWORK,
    )
    dropout: float = option(
        0.0,
        "The share of the features that a built-in network drops before its last dense layer.",
        at_least=0,
        below=1,
        group=_NETWORK,
    )
    mirror: bool = option(
        False,
        "Embed a face as the mean of it and its mirror image: more accurate, half as fast.",
        group=_NETWORK,
    )
    plugins: str = option("", PLUGINS, group=_NETWORK)

    class_weights: str | None = option(
        None,
        "Where the class weights start. Default: means, each person's mean embedding, from an "
        "imported or .keras model; else random. People who are in the run of `init_from` keep "
        "theirs.",
        choices=("random", "means"),
        group=_TUNING,
    )
    freeze_batch_norm: bool | None = option(
        None,
        "Keep the BatchNorm statistics of `init_from`. Default: true from an imported or .keras "
        "model.",
        group=_TUNING,
    )
    freeze_trunk: float = option(
        0.0,
        "The share of the convolutions, from the input on, that keep the weights of `init_from`.",
        at_least=0,
        at_most=1,
        group=_TUNING,
    )
    relative_rate: bool | None = option(
        None,
        "With adamw, scale each layer's steps by the size of its weights, so that one rate suits "
        "any network. Default: true from an imported or .keras model.",
        group=_TUNING,
    )

    optimizer: str = option(
        "adamw", "sgd has momentum and L2 decay.", choices=("adamw", "sgd"), group=_OPTIMISER
    )
    weight_decay: float | None = option(
        None, "Default: 0.05 for adamw, 0.0005 for sgd.", at_least=0, at_most=1, group=_OPTIMISER
    )
    momentum: float = option(
        0.9, "Momentum of sgd, or β1 of adamw.", at_least=0, below=1, group=_OPTIMISER
    )
    schedule: str = option(
        "cosine",
        "The decay after warm-up. linear is arcface_torch's polynomial, and polynomial has the "
        "power 2. step divides by 10 at 50%, 75% and 90% of the run.",
        choices=("cosine", "linear", "polynomial", "step", "constant"),
        group=_OPTIMISER,
    )
    warmup_epochs: float = option(
        1.0, "Linear warm-up, cut to half the run at most.", at_least=0, group=_OPTIMISER
    )
    clip_norm: float = option(
        0.0,
        "Clip the backbone's gradient, summed over the replicas, to this global norm. 0 does not "
        "clip.",
        at_least=0,
        group=_OPTIMISER,
    )
    accumulate_steps: int = option(
        1,
        "Make one update from the mean gradient of this many batches.",
        at_least=1,
        group=_OPTIMISER,
    )

    augment: str = option(
        "light",
        "light is flip, with small shifts and changes of brightness and contrast. strong adds "
        "colour, grey, low resolution, cropping and erasing.",
        choices=("none", "flip", "light", "strong"),
        group=_DATA,
    )
    rebalance: float = option(
        0.0,
        "Draw the people of small groups more often, found with no label. Try 0.8.",
        at_least=0,
        at_most=3,
        group=_DATA,
    )
    seed: int = option(
        0, "Fixes the first weights and the data order.", at_least=0, below=2**31, group=_DATA
    )
    benchmarks: str = option(
        "",
        "Score these after each epoch, with commas between: .bin files and RFW's folder. An IJB "
        "folder is scored only at the end.",
        group=_DATA,
    )
    validation_people: int | None = option(
        None,
        "People held out of training and verified on each epoch. Default: a tenth, up to 200.",
        at_least=0,
        group=_DATA,
    )
    validation_data: PathLike = reads(
        "Verify on this prepared folder of other people, and hold nobody out.", group=_DATA
    )
    validation_photos: int = option(
        0,
        "Photos held out of each training person, and at most half of theirs, to show whom the "
        "model neglects. 4 or more allow every figure on known people.",
        at_least=0,
        group=_DATA,
    )

    precision: str = option(
        "float32", "The backbone's Keras policy.", choices=PRECISIONS, group=_DEVICES
    )
    strategy: str = option(
        "auto",
        "auto is multi_worker where TF_CONFIG names several workers, else mirrored.",
        choices=("auto", "mirrored", "multi_worker"),
        group=_DEVICES,
    )
    shard_classes: bool = option(
        False,
        "Give each replica a slice of the classes, where all of them would not fit on one.",
        group=_DEVICES,
    )
    sync_batch_norm: bool = option(
        False, "Take BatchNorm's statistics over all replicas.", group=_DEVICES
    )
    cpu_replicas: int = option(
        1,
        "With no GPU, split the CPU into this many replicas.",
        at_least=1,
        at_most=64,
        group=_DEVICES,
    )
    threads: int = option(
        0, "CPU threads; 0 uses every core.", at_least=0, at_most=4096, group=_DEVICES
    )
    xla: bool = option(
        True, "Use the fast kernels: XLA's, and on a CPU faster convolutions.", group=_DEVICES
    )

    checkpoint_steps: int = option(
        2000,
        "Also save every this many steps; 0 saves at epoch ends only.",
        at_least=0,
        group=_PAUSING,
    )
    stop_at_step: int = option(
        0, "Save and pause at this step; 0 runs to the end.", at_least=0, group=_PAUSING
    )
    deterministic: bool = option(
        False, "Make a repeated or resumed run identical, bit for bit.", group=_PAUSING
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone and self.backbone.lower() in BACKBONES:
            object.__setattr__(self, "backbone", self.backbone.lower())
        elif self.backbone and not self.has_own_backbone:
            raise LfaceError(
                f"`backbone` must be one of {', '.join(BACKBONES)}, or a .keras file; got "
                f"{self.backbone!r}. A trained model goes in `init_from`."
            )
        if self.has_own_backbone and self.init_from:
            raise LfaceError("Give your network as `backbone` or as `init_from`, not both.")
        if str(self.validation_data).lower().endswith(".bin"):
            raise LfaceError(
                "`validation_data` takes a prepared folder of people. A .bin file of pairs goes in "
                f"`benchmarks={self.validation_data}`."
            )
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

    @property
    def has_own_backbone(self) -> bool:
        """Whether `backbone` is the user's own network, in a file or in memory."""
        return self.backbone == MODEL_IN_MEMORY or str(self.backbone).lower().endswith(".keras")

    def rebalances_after(self, epochs_done: int) -> bool:
        """Whether `rebalance` computes its sampling weights after this many epochs.

        It does so twice, one epoch apart. It reads the class weights, so if those start at random
        it waits until halfway through the run.
        """
        if not self.rebalance or epochs_done == self.epochs:
            return False
        first = 0 if self.class_weights == "means" else math.ceil(self.epochs / 2)
        return epochs_done in (first, first + 1)

    def flags(self) -> dict[str, Any]:
        """The value of each flag, by its name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(TrainConfig)}

    def recipe(self) -> dict[str, Any]:
        """The settings that decide what is learnt."""
        return {
            name: value
            for name, value in self.flags().items()
            if name not in _OPERATIONAL and (name, value) not in IMPLIED.items()
        }


def recipe_changes(stored: dict[str, Any], recipe: dict[str, Any]) -> dict[str, str]:
    """A sentence for each setting of a stored recipe that `recipe` changes, by its name."""
    implied = IMPLIED | {"rule": "the published one"}
    before, now = implied | stored, implied | recipe

    def shown(value: object) -> object:
        return "not given" if value in (None, "") else value

    return {
        name: f"`{name}` was {shown(was)} and is now {shown(now.get(name))}"
        for name, was in before.items()
        if now.get(name) != was
    }
