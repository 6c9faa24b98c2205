"""The registry of heads. Reading it loads no framework."""

import dataclasses
import pkgutil
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from lface_tf.errors import LfaceError

if TYPE_CHECKING:
    from lface_tf.heads.base import MarginHead

GAMMA, H = 10.0, 1.0
CONFIDENCES = ("margin", "plain", "base")
# `MarginHead` itself takes these. A head takes any other setting only if it declares it.
SHARED = ("scale", "sample_rate", "lookalike")
FOR_THE_CALLBACK = ("gamma", "h")
DECLARABLE = ("margin", "confidence", *FOR_THE_CALLBACK)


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

    def takes(self, setting: str) -> bool:
        """A user's subclass of `FairClassMargin` takes γ and h, whether it lists them or not."""
        if setting in self.options:
            return True
        inherited = setting in FOR_THE_CALLBACK and not self.is_ours
        return inherited and hasattr(self.load(), "update_favoritism")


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
            as `head_options="name=value,..."`. A subclass of `FairClassMargin` always takes
            `gamma` and `h`.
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


_OWN = "lface_tf.heads."
_FAIR = f"{_OWN}labellessface:FairClassMargin"
register_head("labellessface", _FAIR, (*DECLARABLE, "straight_through"), shardable=True)
# LabellessFace with γ = 0, so that it logs the same favoritism.
register_head("arcface", _FAIR, ("margin", "confidence", "straight_through"), shardable=True)
register_head("cosface", f"{_OWN}baselines:CosFace", shardable=True)
register_head("magface", f"{_OWN}baselines:MagFace", (), shardable=True)
register_head("adaface", f"{_OWN}baselines:AdaFace", shardable=True)
register_head("cifp", f"{_OWN}baselines:CIFP")
register_head("mixfairface", f"{_OWN}baselines:MixFairFace")
