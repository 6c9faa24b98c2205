"""What every function of the Python interface does around its own work."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from lface_tf.config.options import Options, PathLike
from lface_tf.errors import LfaceError
from lface_tf.storage import check_replaceable, settle
from lface_tf.storage.overlap import check_apart

Arguments = ParamSpec("Arguments")
Settings = TypeVar("Settings", bound=Options)
Made = TypeVar("Made")


@contextlib.contextmanager
def in_python_terms() -> Iterator[None]:
    """A program gets an `LfaceError` for all that it can put right."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise LfaceError(f"{where}{error.strerror or error}.") from error
    except MemoryError as error:
        raise LfaceError(f"Out of memory. {error}".strip()) from error


@contextlib.contextmanager
def running(settings: type[Settings], *arguments: Any, **keywords: Any) -> Iterator[Settings]:
    """The checked settings, for the length of a command's work."""
    with in_python_terms():
        _check_names(settings, keywords)
        config = settings(*arguments, **keywords)
        _check_outputs(config)
        yield config


def check_inputs(config: Options, inputs: Iterable[PathLike], name: str) -> None:
    """Refuses an output that is, holds or lies in one of `inputs`, which messages call `name`.

    `running` does this for the settings. A command does it for its other arguments.
    """
    for source in map(Path, inputs):
        if not source.is_file():
            settle(source)
        for field, output in _paths(config, "writes"):
            check_apart(output, f"`{field.name}`", source, name, field.metadata["kind"])


def _paths(config: Options, role: str) -> Iterator[tuple[dataclasses.Field[Any], Path]]:
    for field in dataclasses.fields(config):
        value, rules = getattr(config, field.name), field.metadata
        if rules.get("role") == role and value and value not in rules.get("names", ()):
            yield field, Path(value)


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
