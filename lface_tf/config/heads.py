"""The registry of heads, and the settings that choose one. Reading it loads no framework."""

import dataclasses
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from lface_tf.config.options import Options, option
from lface_tf.errors import LfaceError

if TYPE_CHECKING:
    from lface_tf.layers.margin_head import MarginHead

CONFIDENCES = ("margin", "plain", "base")
# `MarginHead` itself takes these. A head takes any other setting only if it declares it.
_SHARED = ("scale", "sample_rate", "lookalike")
_FOR_THE_CALLBACK = ("gamma", "h")
_DECLARABLE = ("margin", "confidence", *_FOR_THE_CALLBACK)
# Settings newer than the first release, at the values that its runs have without saying so.
IMPLIED = {"lookalike": 0.0, "head_options": ""}


@dataclasses.dataclass(frozen=True)
class Head:
    """One choice of `head`. See `register_head`."""

    layer: "str | Callable[..., MarginHead]"
    options: tuple[str, ...]
    shardable: bool

    def load(self) -> "Callable[..., MarginHead]":
        return pkgutil.resolve_name(self.layer) if isinstance(self.layer, str) else self.layer

    @property
    def is_ours(self) -> bool:
        return str(self.layer).startswith(_OWN)

    def is_outside_with_favoritism(self) -> bool:
        return not self.is_ours and hasattr(self.load(), "update_favoritism")


HEADS: dict[str, Head] = {}


def register_head(
    name: str,
    layer: "str | Callable[..., MarginHead]",
    options: Iterable[str] = ("margin",),
    shardable: bool = False,
) -> None:
    """Makes a subclass of `MarginHead` a choice of `lf.train(head=...)` in this process.

    Registering a name again replaces it, as rerunning a notebook's cell does, but the package's
    own heads cannot be replaced. A trained run embeds and exports without its head.

    Args:
        name: the value of `head`: lower-case letters, digits and underscores.
        layer: the class, or `"module:Class"`. It is called with the number of classes and keywords.
        options: the keywords that it takes beyond `scale`, `sample_rate` and `lookalike`. `margin`,
            `confidence`, `gamma` and `h` are `train`'s own settings. Any other is a number, given
            as `head_options="name=value,..."`.
        shardable: whether `shard_classes` may split it: it reads neither the batch's `cosines`
            nor its `weights`.

    >>> class Squared(lf.MarginHead):
    ...     def target_entries(self, batch):
    ...         return batch.target - self.margin * batch.target**2
    >>> lf.register_head("squared", Squared, options=["margin"])
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise LfaceError(f"A head's name is lower-case letters, digits and _; got {name!r}.")
    if name in HEADS and HEADS[name].is_ours:
        raise LfaceError(f"{name} is one of the package's own heads. Choose another name.")
    HEADS[name] = Head(layer, (options,) if isinstance(options, str) else tuple(options), shardable)


_OWN = "lface_tf.layers."
_FAIR = f"{_OWN}fair_class_margin:FairClassMargin"
register_head("labellessface", _FAIR, _DECLARABLE, shardable=True)
# LabellessFace with γ = 0, so that it logs the same favoritism.
register_head("arcface", _FAIR, ("margin", "confidence"), shardable=True)
register_head("cosface", f"{_OWN}cosface:CosFace", shardable=True)
register_head("magface", f"{_OWN}magface:MagFace", (), shardable=True)
register_head("adaface", f"{_OWN}adaface:AdaFace", shardable=True)
register_head("cifp", f"{_OWN}cifp:CIFP")
register_head("mixfairface", f"{_OWN}mixfairface:MixFairFace")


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
    gamma: float = option(10.0, "γ: how strongly favoritism moves a margin.", at_least=0)
    h: float = option(1.0, "How much of γ applies to favoured classes.", at_least=0)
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
            if name in (*_SHARED, *_DECLARABLE):
                raise LfaceError(f"`head_options`: give {name} as `{name}`.")
            if name in values or not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
                raise LfaceError(f"`head_options` takes NAME=NUMBER, once a name; got {entry!r}.")
            values[name] = int(value) if value.lstrip("+-").isdecimal() else float(value)
        return values

    def takes(self, setting: str) -> bool:
        return setting in HEADS[self.head].options

    def head_warnings(self) -> list[str]:
        """A sentence for each setting that this head does not take, where that may surprise."""
        changed = [n for n in _DECLARABLE if getattr(self, n) != getattr(HeadOptions, n)]
        given = {n: f"`{n}`" for n in changed} | {n: n for n in self._own_options()}
        warnings = {
            name: f"{shown} has no effect with `head={self.head}`."
            for name, shown in given.items()
            if not self.takes(name)
        }
        if not self.gamma:
            warnings.pop("gamma", None)
        elif not self.takes("gamma") and HEADS[self.head].is_outside_with_favoritism():
            warnings["gamma"] = (
                f"`head={self.head}` trains with γ = 0, so its margins do not move. For it to take "
                '`gamma`, add "gamma" and "h" to the options that it is registered with.'
            )
        return list(warnings.values())

    def new_head(self, num_classes: int) -> "MarginHead":
        """The layer, named `head`. This is what loads the framework."""
        head = HEADS[self.head]
        given = {name: getattr(self, name) for name in _DECLARABLE} | self._own_options()
        settings: dict[str, Any] = {
            name: given[name]
            for name in head.options
            if given.get(name) is not None and name not in _FOR_THE_CALLBACK
        }
        if self.lookalike:
            settings["lookalike"] = self.lookalike
        return head.load()(
            num_classes, scale=self.scale, sample_rate=self.sample_rate, name="head", **settings
        )

    def response(self) -> tuple[float, float]:
        """γ and h for `FavoritismCallback`. γ is 0 for a head that does not take it."""
        return self.gamma if self.takes("gamma") else 0.0, self.h if self.takes("h") else 1.0
