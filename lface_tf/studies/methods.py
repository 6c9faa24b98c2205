"""A study's recipe, and its methods: each a head, with settings of its own."""

import dataclasses
import urllib.parse
from pathlib import Path
from typing import Any

from lface_tf.commands.flags import read_settings
from lface_tf.config.study import StudyConfig
from lface_tf.config.train import TrainConfig
from lface_tf.errors import LfaceError
from lface_tf.formats.flagfile import Setting, read_flagfile
from lface_tf.heads.registry import HEADS

_TRAIN = {field.name for field in dataclasses.fields(TrainConfig)}
# A recipe may have these, so that `lface train` takes it too. The study sets them for each run.
_EACH_RUNS = ("head", "run_dir", "stop_at_step")
_NOT_A_METHODS = (*_EACH_RUNS, "data", "seed", "plugins", "head_options")
# Of the recipe, each head gets those that it takes.
_SOME_HEADS = ("margin", "confidence", "gamma", "h")


@dataclasses.dataclass(frozen=True)
class Method:
    """
    Attributes:
        name: its row in the table.
        folder: the same however its settings are spelled or ordered.
        settings: the arguments of `lf.train`, but for `run_dir` and `seed`.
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
    return {name: value for name, value in recipe.items() if name not in _EACH_RUNS}


def read_methods(config: StudyConfig, recipe: dict[str, Any]) -> list[Method]:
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
    head, own = _split(entry)
    count = own.pop("seeds", str(seeds))
    seeds = read_settings(StudyConfig, [Setting("seeds", count)])["seeds"]
    takes = HEADS[head].options
    for name in own:
        if name in _NOT_A_METHODS:
            raise LfaceError(f"a method cannot have its own `{name}`.")
        if name in _SOME_HEADS and name not in takes:
            raise LfaceError(f"{head} does not take `{name}`.")

    heads_own = {name: own[name] for name in own if name in takes and name not in _TRAIN}
    flags = [Setting(name, value) for name, value in own.items() if name not in heads_own]
    values = read_settings(TrainConfig, flags)
    shared = {name: recipe[name] for name in recipe if name in takes or name not in _SOME_HEADS}
    head_options = _head_options(recipe.get("head_options", ""), heads_own, takes)
    settings: dict[str, Any] = {**shared, **values, "head": head, "head_options": head_options}
    first_seed = settings.pop("seed", 0)
    TrainConfig(**settings, run_dir="unused")  # Refuses now what would fail after other runs.

    label = ":".join([head, *(f"{name}={value}" for name, value in own.items())])
    folder = _folder(head, values | heads_own)
    return Method(label, folder, range(first_seed, first_seed + seeds), settings)


def _split(entry: str) -> tuple[str, dict[str, str]]:
    """The head, and the text of each of its settings."""
    first, *parts = map(str.strip, entry.split(":"))
    if (head := first.lower()) not in HEADS:
        raise LfaceError(
            f"a method begins with a head: {', '.join(HEADS)}. One of your own needs `plugins`."
        )
    own: dict[str, str] = {}
    for part in parts:
        name, _, value = map(str.strip, part.partition("="))
        name = name.replace("-", "_")
        if not name or not value or name in own:
            raise LfaceError(f"write each setting once, as name=value; got {part!r}.")
        own[name] = value
    return head, own


def _head_options(shared: str, own: dict[str, str], takes: tuple[str, ...]) -> str:
    """Those of the recipe's `head_options` that the head takes, under the method's own."""
    options = {}
    for entry in shared.split(","):
        name, _, value = entry.partition("=")
        if name.strip() in takes:
            options[name.strip()] = value.strip()
    options |= own
    return ",".join(f"{name}={value}" for name, value in sorted(options.items()))


def _folder(head: str, settings: dict[str, Any]) -> str:
    parts = [head]
    for name, value in sorted(settings.items()):
        text = str(value).removesuffix(".0")
        parts.append(f"{name}-{urllib.parse.quote(text, safe='')}")
    return "+".join(parts)
