"""The `lface` command. This package alone defines flags and prints."""

import dataclasses
import importlib
import io
import keyword
import logging
import sys
from collections.abc import Sequence

from lface_tf import __version__
from lface_tf.cli.flags import as_flags, help_text, parse
from lface_tf.cli.terminal import printable
from lface_tf.config.options import Options
from lface_tf.errors import LfaceError
from lface_tf.progress import on_command_line

# In the order of the help. Each has a module here with SETTINGS, run and, if it takes arguments
# beside its flags, TAKES. None of them may import a framework before it runs.
_NAMES = (
    "import", "prepare", "train", "evaluate", "compare", "calibrate", "export", "embed", "verify",
    "enroll", "identify", "unenroll", "doctor",
)  # fmt: skip
_MODULES = {
    name: importlib.import_module(f"{__name__}.{name}{'_' * keyword.iskeyword(name)}")
    for name in _NAMES
}
COMMANDS: dict[str, tuple[type[Options], str]] = {
    name: (module.SETTINGS, getattr(module, "TAKES", "")) for name, module in _MODULES.items()
}
FLAGS = {field.name for kind, _ in COMMANDS.values() for field in dataclasses.fields(kind)}
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("lface_tf"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    token = on_command_line.set(True)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except LfaceError as error:
        print(f"Error: {_shown(str(error))}", file=sys.stderr)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(_shown(f"Error: {where}{error.strerror or error}."), file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        on_command_line.reset(token)
        log.handlers, log.propagate = [], True
    return 1


def _dispatch(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"lface {__version__}")
        return 0
    if not argv or argv[0] in _HELP:
        print("Usage: lface COMMAND [--flag=value ...] [--flagfile=FILE] [--help]\n")
        for name, (settings, _) in COMMANDS.items():
            print(f"  {name:<10} {as_flags(str(settings.__doc__), FLAGS)}")
        return 0 if argv else 1
    name, *rest = argv
    if name not in COMMANDS:
        raise LfaceError(f"Unknown command {name!r}. The commands are {', '.join(COMMANDS)}.")
    settings, takes = COMMANDS[name]
    if _HELP.intersection(rest):
        print(as_flags(help_text(f"lface {name} [flags] {takes}", settings), FLAGS))
        return 0
    config, arguments = parse(settings, rest, takes_arguments=bool(takes))
    return _MODULES[name].run(config, *arguments) or 0


def _shown(message: str) -> str:
    """Any message may quote a file's or a person's name, which must not steer the terminal."""
    return "\n".join(map(printable, as_flags(message, FLAGS).split("\n")))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + _shown(record.getMessage())
