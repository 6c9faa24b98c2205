"""Turns flags and flagfiles into settings, through absl flags."""

import dataclasses
import difflib
from pathlib import Path
from typing import Any, TypeVar

from absl import flags

from lface_tf.commands.plugins import import_plugins
from lface_tf.config.options import Options, check_option, kind_of
from lface_tf.errors import LfaceError
from lface_tf.formats.flagfile import Setting, read_flagfile
from lface_tf.formats.text import line_error
from lface_tf.runs.folder import RunFolder

Settings = TypeVar("Settings", bound=Options)
_KINDS = {
    bool: (flags.DEFINE_boolean, "true or false"),
    int: (flags.DEFINE_integer, "a whole number"),
    float: (flags.DEFINE_float, "a number such as 0.5"),
    str: (flags.DEFINE_string, "a value"),
}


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
        """`--nomirror` as `--mirror=false`, and `--run-dir` as `--run_dir`."""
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


def _import_plugins(given: list[Setting]) -> None:
    """Before any flag is read, since a line above `plugins` may name one of their heads."""
    named = [setting for setting in given if setting.name == "plugins"]
    if not named:
        return
    _, plugins, path, line = named[-1]
    if path and path.name == RunFolder(path.parent).flags.name:
        raise line_error(path, line, "a stored run cannot name `plugins`. Give them yourself.")
    import_plugins(plugins or "")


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
