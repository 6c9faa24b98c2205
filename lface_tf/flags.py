"""Turns a command line and its flagfiles into a command's settings.

absl parses the values. The flagfiles have a reader of our own, because absl's silently loses a flag
after a BOM or an indented comment, and keeps quotes and trailing comments in a value.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import importlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from absl import flags

from lface_tf.errors import LfaceError
from lface_tf.formats.lines import content_lines, line_error
from lface_tf.options import Options, check_option, kind_of
from lface_tf.runtime import start_tensorflow

MAX_INCLUDES = 100
# A run folder may come from someone else, so its flagfile must not make us import code.
STORED_FLAGS = "resolved.flags"
_FLAG = re.compile(r"--?(?P<name>\w[\w-]*)(?:\s*=\s*(?P<value>.*)|\s+(?P<spaced>.+))?")
Settings = TypeVar("Settings", bound=Options)
_KINDS = {
    bool: (flags.DEFINE_boolean, "true or false"),
    int: (flags.DEFINE_integer, "a whole number"),
    float: (flags.DEFINE_float, "a number such as 0.5"),
    str: (flags.DEFINE_string, "a value"),
}


class Setting(NamedTuple):
    """A flag, its text (None for a bare `--name`), and where it was given."""

    name: str
    value: str | None
    path: Path | None = None
    line: int = 0


def parse(
    settings: type[Settings], argv: list[str], *, takes_arguments: bool = False
) -> tuple[Settings, list[str]]:
    """The settings and the other arguments. The command line overrides every flagfile."""
    given, arguments = _split(_Flags(settings), argv)
    if arguments and not takes_arguments:
        raise LfaceError(
            f"Unexpected argument {arguments[0]!r}. Write each flag as --name=value, and quote "
            "a value that has spaces."
        )
    files = [Path(s.value or "") for s in given if s.name == "flagfile"]
    from_files = [setting for path in files for setting in read_flagfile(path)]
    values = read_settings(settings, from_files + [s for s in given if s.name != "flagfile"])
    return settings(**values), arguments


def read_settings(settings: type[Options], given: list[Setting]) -> dict[str, Any]:
    """The checked value of each setting that is given, where the last of a name counts."""
    known = _Flags(settings)
    if "plugins" in known.fields:
        _import_plugins(given)
    values: dict[str, Any] = {}
    lines: dict[tuple[Path, str], int] = {}
    for name, value, path, line in given:
        try:
            name, value = known.canonical(name, value)
            known.set(name, value)
            values[name] = known.values[name].value
            if path and lines.setdefault((path, name), line) != line:
                raise LfaceError(f"--{name} is also on line {lines[path, name]}; keep one.")
        except LfaceError as error:
            raise (line_error(path, line, str(error)) if path else error) from None
    return values


def _split(known: _Flags, argv: list[str]) -> tuple[list[Setting], list[str]]:
    given, arguments, rest = list[Setting](), list[str](), argv[::-1]
    while rest:
        word = rest.pop()
        if word == "--":
            return given, arguments + rest[::-1]
        if not word.startswith("-"):
            arguments.append(word)
            continue
        name, equals, text = word.lstrip("-").partition("=")
        name, value = known.canonical(name, text if equals else None)
        if value is None and rest and not rest[-1].startswith("--"):
            value = rest.pop()
        given.append(Setting(name, value))
    return given, arguments


class _Flags:
    """One command's flags, in a registry of their own."""

    def __init__(self, settings: type[Options]) -> None:
        self.fields = {field.name: field for field in dataclasses.fields(settings)}
        self.values = flags.FlagValues()
        for name, field in self.fields.items():
            define: Any = _KINDS[kind_of(field)][0]
            define(name, field.default, field.metadata["help"], flag_values=self.values)

    def is_switch(self, name: str) -> bool:
        return name in self.fields and kind_of(self.fields[name]) is bool

    def canonical(self, name: str, value: str | None) -> tuple[str, str | None]:
        """Rewrites `--nomirror` as `--mirror=false`, and `--run-dir` as `--run_dir`."""
        name = name.replace("-", "_")
        if value is None and self.is_switch(name):
            return name, "true"
        if value is None and name.startswith("no") and self.is_switch(name[2:]):
            return name[2:], "false"
        return name, value

    def set(self, name: str, value: str | None) -> None:
        if name not in self.fields:
            close = difflib.get_close_matches(name.lower(), self.fields, 1)
            hint = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
            raise LfaceError(f"Unknown flag --{name}. {hint}")
        field = self.fields[name]
        wanted = f"--{name} needs {_KINDS[kind_of(field)][1]}"
        if value is None:
            raise LfaceError(f"{wanted}, as in --{name}=...")
        if field.metadata["choices"]:
            value = value.lower()
        elif value.startswith("~/"):  # No shell expands it after "=" or in a flagfile.
            value = str(Path(value).expanduser())
        try:
            self.values[name].parse(value)
        except flags.IllegalFlagValueError:
            raise LfaceError(f"{wanted}; got {value!r}.") from None
        check_option(field, self.values[name].value)


# Flagfiles


def read_flagfile(path: Path) -> list[Setting]:
    """The file's settings, after those of any flagfile that it names relative to itself."""
    return _read(path, (), itertools.count())


def _read(path: Path, including: tuple[Path, ...], reads: Iterator[int]) -> list[Setting]:
    if any(path.samefile(outer) for outer in including):
        raise LfaceError(f"{path} includes itself through --flagfile.")
    if next(reads) > MAX_INCLUDES:
        raise LfaceError(f"{including[0]} includes flagfiles more than {MAX_INCLUDES} times.")
    included, settings = [], []
    for number, line in content_lines(path):
        if line.startswith("//"):
            continue
        match = _FLAG.fullmatch(line)
        if not match:
            raise line_error(path, number, f"expected --name=value or a # comment; got {line!r}.")
        value = match["spaced"] or match["value"]
        if value and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        elif value and re.search(r"(^|\s)(#|//\s|--\w)|^['\"“‘]", value):  # noqa: RUF001
            raise line_error(
                path,
                number,
                "put each flag and each comment on a line of its own, or the whole value in "
                f"straight quotes; got {line!r}.",
            )
        if match["name"] == "flagfile":
            included += _read(_included(path, number, value), (*including, path), reads)
        else:
            settings.append(Setting(match["name"], value, path, number))
    return included + settings


def _included(path: Path, number: int, name: str | None) -> Path:
    if not os.path.isfile(included := path.parent / (name or "")):  # noqa: PTH113
        raise line_error(path, number, f"{included} is not a file.")
    return included


def flagfile_text(values: Mapping[str, object]) -> str:
    """A flagfile that `read_flagfile` reads back. Unset values are left out."""
    lines = []
    for name, value in values.items():
        if value is not None and value != "":
            text = str(value).lower() if isinstance(value, bool) else str(value)
            quote = '"' if re.search(r"[\s#'\"“‘]|^--", text) else ""  # noqa: RUF001
            if re.search(r"[\r\n\ud800-\udfff]", text):
                lines.append(f"# A flagfile cannot hold --{name}={text!a}\n")
            else:
                lines.append(f"--{name}={quote}{text}{quote}\n")
    return "".join(lines)


# Plugins


def import_plugins(plugins: str) -> None:
    """Imports a user's modules, so that the heads which they register can be named.

    Each is a module's name or a `.py` file. An error in its code keeps its traceback.
    """
    for plugin in filter(None, map(str.strip, plugins.split(","))):
        is_file = plugin.endswith(".py")
        folder, module = (Path(plugin).parent, Path(plugin).stem) if is_file else (Path(), plugin)
        missing = LfaceError(
            f"`plugins`: there is no {plugin!r}. Give a .py file, or the name of a module that is "
            "installed or in the working folder."
        )
        if not (Path(plugin).is_file() if is_file else all(module.split("."))):
            raise missing
        start_tensorflow()  # Its settings would come too late once the plugin has imported Keras.
        try:
            with _searching(folder):
                found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                raise missing from None
            raise
        if is_file and Path(getattr(found, "__file__", "")).resolve() != Path(plugin).resolve():
            raise LfaceError(f"`plugins`: another module is called {module}. Rename {plugin}.")


def _import_plugins(given: list[Setting]) -> None:
    """Imports the plugins before any flag is checked, since an earlier flag may name their head."""
    named = [setting for setting in given if setting.name == "plugins"]
    if not named:
        return
    _, plugins, path, line = named[-1]
    if path and path.name == STORED_FLAGS:
        raise line_error(path, line, "a stored run cannot name `plugins`. Give them yourself.")
    import_plugins(plugins or "")


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(entry)
