"""A command's settings: how one is declared, and what is checked before the command runs.

A setting is declared once, as a field of a dataclass. The flag, its help, the argument of the
Python function and the checks of its value all come from that declaration:

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class EmbedConfig(Options):
        images: PathLike = reads("A folder of photos.", required=True)
        output: PathLike = writes("The file to write.", kind="embeddings")
        batch_size: int = option(32, "Photos at a time.", at_least=1, group="Speed")
"""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import operator
import os
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from lface_tf.errors import LfaceError, describe_os_error
from lface_tf.storage import check_apart, check_replaceable, recover_interrupted_write

# A setting of this type holds a string once its settings are made.
PathLike = str | Path
_ACCEPTED: dict[type, tuple[Any, str]] = {
    bool: (bool | np.bool_, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str | os.PathLike, "a string or a path"),
}
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


# Declaring settings


def option(
    default: Any,
    text: str,
    *,
    choices: Collection[str] = (),
    required: bool = False,
    group: str = "",
    **bounds: float,
) -> Any:
    """Declares a setting. `bounds` are any of at_least, above, at_most and below.

    `--help` lists the settings that have no `group` first, and the others under their group's name.
    """
    metadata = {"help": text, "choices": choices, "required": required, "bounds": bounds}
    return dataclasses.field(default=default, metadata={**metadata, "group": group})


def reads(text: str, *, required: bool = False, names: Sequence[str] = (), group: str = "") -> Any:
    """Declares an input file or folder. `names` are values, such as "demo", that are not paths."""
    return _path("", text, required, group=group, role="reads", names=names)


def writes(
    text: str, *, required: bool = False, default: str = "", kind: str = "", group: str = ""
) -> Any:
    """Declares an output. It may replace only an earlier output of its `kind` (see `storage`)."""
    return _path(default, text, required, group=group, role="writes", kind=kind)


def _path(default: str, text: str, required: bool, **more: object) -> Any:
    metadata = option(default, text, required=required).metadata
    return dataclasses.field(default=default, metadata={**metadata, **more})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The base of the settings classes. It checks every field when an instance is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not field.metadata:  # An object that only a program can give.
                continue
            object.__setattr__(self, field.name, _plain(field, getattr(self, field.name)))
            check_option(field, getattr(self, field.name))

    def _exactly_one(self, *names: str) -> None:
        if sum(bool(getattr(self, name)) for name in names) != 1:
            raise LfaceError(f"Give exactly one of {', '.join(f'`{n}`' for n in names)}.")

    def _only_with(self, needed: str, *names: str) -> None:
        """Refuses settings that would be ignored because `needed` is not given."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for name in names:
            if getattr(self, name) != defaults[name] and not getattr(self, needed):
                raise LfaceError(f"`{name}` has no effect without `{needed}`.")


def kind_of(field: dataclasses.Field[Any]) -> type:
    """The setting's type: bool, int, float or str."""
    return typing.cast(type, next(iter(typing.get_args(field.type)), field.type))


def check_option(field: dataclasses.Field[Any], value: Any) -> None:
    """Refuses a value that the field's declaration rules out."""
    rules = field.metadata
    if value is None or value == "":
        if rules["required"]:
            raise LfaceError(f"`{field.name}` is required. {rules['help']}")
        if value == "" and field.default not in ("", None):
            raise LfaceError(f"`{field.name}` is empty. Leave it out for {field.default}.")
        return
    if isinstance(value, str) and "\0" in value:
        raise LfaceError(f"`{field.name}` holds a null character.")
    if rules["choices"] and value not in rules["choices"]:
        hint = " A head of your own needs `plugins`." if field.name == "head" else ""
        raise LfaceError(
            f"`{field.name}` must be one of {', '.join(rules['choices'])}; got {value!r}.{hint}"
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise LfaceError(f"`{field.name}` must be a finite number; got {value}.")
    if not all(_BOUNDS[kind](value, bound) for kind, bound in rules["bounds"].items()):
        wanted = " and ".join(f"{k.replace('_', ' ')} {b:,}" for k, b in rules["bounds"].items())
        raise LfaceError(f"`{field.name}` must be {wanted}; got {value}.")


def _plain(field: dataclasses.Field[Any], value: Any) -> Any:
    """Converts a path or a NumPy number to the field's own type, and None to its default."""
    if value is None:
        return field.default
    kind = kind_of(field)
    accepted, wanted = _ACCEPTED[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise LfaceError(f"`{field.name}` must be {wanted}; got {value!r:.80}.")
    return os.fspath(value) if kind is str else kind(value)


# Running a command


Arguments = ParamSpec("Arguments")
Settings = TypeVar("Settings", bound=Options)
Made = TypeVar("Made")


def command(
    settings: Callable[Arguments, Settings],
) -> Callable[[Callable[[Settings], Made]], Callable[Arguments, Made]]:
    """Turns a function of a settings object into one that takes its fields as arguments."""

    def decorate(work: Callable[[Settings], Made]) -> Callable[Arguments, Made]:
        @functools.wraps(work)
        def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Made:
            with running(cast(type[Settings], settings), *arguments, **keywords) as config:
                return work(config)

        made = inspect.signature(work).return_annotation
        vars(run)["__signature__"] = inspect.signature(settings).replace(return_annotation=made)
        return run

    return decorate


@contextlib.contextmanager
def running(settings: type[Settings], *arguments: Any, **keywords: Any) -> Iterator[Settings]:
    """Builds and checks a command's settings, and checks that its outputs would harm nothing."""
    with in_python_terms():
        _check_names(settings, keywords)
        config = settings(*arguments, **keywords)
        _check_outputs(config)
        yield config


@contextlib.contextmanager
def in_python_terms() -> Iterator[None]:
    """Turns a failure of the disk or of memory into an `LfaceError`, which callers expect."""
    try:
        yield
    except OSError as error:
        raise LfaceError(describe_os_error(error)) from error
    except MemoryError as error:
        raise LfaceError(f"Out of memory. {error}".strip()) from error


def check_inputs(config: Options, inputs: Iterable[PathLike], name: str) -> None:
    """Refuses an output that is, holds or lies in one of `inputs`, which messages call `name`.

    `running` does this for the settings. A command does it for its other arguments.
    """
    for source in map(Path, inputs):
        if not source.is_file():
            recover_interrupted_write(source)
        for field, output in _paths(config, "writes"):
            check_apart(output, f"`{field.name}`", source, name, field.metadata["kind"])


def _check_outputs(config: Options) -> None:
    for field, source in _paths(config, "reads"):
        check_inputs(config, [source], f"`{field.name}`")
    for field, output in _paths(config, "writes"):
        check_replaceable(output, field.metadata["kind"])


def _check_names(settings: type[Options], keywords: Mapping[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(settings)]
    for name in sorted(keywords.keys() - set(known)):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The arguments are {', '.join(known)}."
        raise LfaceError(f"Unknown argument {name}. {hint}")


def _paths(config: Options, role: str) -> Iterator[tuple[dataclasses.Field[Any], Path]]:
    for field in dataclasses.fields(config):
        value, rules = getattr(config, field.name), field.metadata
        if rules.get("role") == role and value and value not in rules.get("names", ()):
            yield field, Path(value)
