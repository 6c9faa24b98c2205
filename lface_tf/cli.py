"""The `lface` command: it finds a command, parses its flags, and turns errors into messages.

Each command's settings, work and printing stand with its subject. A command's module is imported
only when the command is used, and loads no framework until it runs.
"""

import dataclasses
import functools
import io
import logging
import pkgutil
import re
import sys
import textwrap
import typing
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lface_tf import __version__
from lface_tf.errors import SETTING, LfaceError, describe_os_error
from lface_tf.flags import parse
from lface_tf.options import Options
from lface_tf.progress import on_command_line
from lface_tf.text import printable


class Command(NamedTuple):
    """The function that runs a command, and the arguments that it takes beside its flags."""

    function: str
    takes: str = ""

    @property
    def run(self) -> Callable[..., int | None]:
        return pkgutil.resolve_name(f"lface_tf.{self.function}")

    @property
    def settings(self) -> type[Options]:
        """The class of the function's first argument."""
        return next(iter(typing.get_type_hints(self.run).values()))


COMMANDS = {
    "import": Command("models.import_model:import_command", "SOURCE"),
    "prepare": Command("data.prepare:prepare_command"),
    "train": Command("training.command:train_command"),
    "evaluate": Command("audit.evaluate:evaluate_command"),
    "compare": Command("audit.compare:compare_command", "FOLDER FOLDER [NAME=FOLDER,FOLDER ...]"),
    "study": Command("training.study:study_command"),
    "calibrate": Command("calibration.calibrate:calibrate_command"),
    "monitor": Command("calibration.monitor:monitor_command"),
    "export": Command("serving.export:export_command"),
    "embed": Command("models.embed:embed_command"),
    "verify": Command("models.verify:verify_command", "PHOTO PHOTO"),
    "enroll": Command("gallery.commands:enroll_command", "[PHOTO ...]"),
    "identify": Command("gallery.commands:identify_command", "PHOTO ..."),
    "unenroll": Command("gallery.commands:unenroll_command", "NAME ..."),
    "doctor": Command("doctor:doctor_command"),
}
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("lface_tf"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    handlers, propagate, level = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    token = on_command_line.set(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # A photo's faults are in its status.
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except LfaceError as error:
        print(f"Error: {_for_terminal(str(error))}", file=sys.stderr)
    except OSError as error:
        print(f"Error: {_for_terminal(describe_os_error(error))}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        on_command_line.reset(token)
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)
    return 1


def _dispatch(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"lface {__version__}")
        return 0
    if not argv or argv[0] in _HELP:
        print("Usage: lface COMMAND [--flag=value ...] [--flagfile=FILE] [--help]\n")
        for name, command in COMMANDS.items():
            print(f"  {name:<10} {as_flags(str(command.settings.__doc__))}")
        return 0 if argv else 1
    name, *rest = argv
    if name not in COMMANDS:
        raise LfaceError(f"Unknown command {name!r}. The commands are {', '.join(COMMANDS)}.")
    command = COMMANDS[name]
    if _HELP.intersection(rest):
        print(help_text(f"lface {name} [flags] {command.takes}", command.settings))
        return 0
    settings, arguments = parse(command.settings, rest, takes_arguments=bool(command.takes))
    return command.run(settings, *arguments) or 0


def help_text(usage: str, settings: type[Options]) -> str:
    """The common flags come first, and then the others in their named groups."""
    groups = {
        name: [_help_entry(field.name, describe(field)) for field in fields]
        for name, fields in grouped(settings).items()
    }
    groups[""].append(_help_entry("flagfile", "Read flags from this file, one on each line."))
    lines = [f"Usage: {usage}".rstrip(), "", as_flags(str(settings.__doc__))]
    for name, entries in groups.items():
        lines += ["", f"{name or 'Common flags'}:", *entries]
    return "\n".join(lines)


def grouped(settings: type[Options]) -> dict[str, list[dataclasses.Field[Any]]]:
    """A command's flags by the name of their group, which is "" for the common ones."""
    groups: dict[str, list[dataclasses.Field[Any]]] = {"": []}
    for field in dataclasses.fields(settings):
        if field.metadata:
            groups.setdefault(field.metadata["group"], []).append(field)
    return groups


def _help_entry(name: str, text: str) -> str:
    flag = f"  --{name} ".ljust(23)
    return textwrap.fill(as_flags(text), 100, initial_indent=flag, subsequent_indent=" " * 23)


def describe(field: dataclasses.Field[Any]) -> str:
    """A flag's help, with its choices and its default."""
    text = field.metadata["help"]
    if field.metadata["choices"]:
        text += f" One of {', '.join(field.metadata['choices'])}."
    if field.metadata["required"]:
        return f"{text} Required."
    if field.default is None or field.default == "":
        return text
    return f"{text} Default: {str(field.default).lower()}."


def as_flags(text: str) -> str:
    """Messages name a setting as `fmr`, which suits Python. The command line shows --fmr."""

    def spell(found: re.Match[str]) -> str:
        name, value = found.groups("")
        return f"--{name}{value}" if name in _setting_names() else found[0]

    return SETTING.sub(spell, text)


@functools.cache
def _setting_names() -> set[str]:
    every = (dataclasses.fields(command.settings) for command in COMMANDS.values())
    return {field.name for fields in every for field in fields}


def _for_terminal(message: str) -> str:
    """A message may quote a file's or a person's name, which must not steer the terminal."""
    return "\n".join(map(printable, as_flags(message).split("\n")))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + _for_terminal(record.getMessage())
