"""The `lface` command. This package alone defines flags and prints."""

import importlib
import io
import keyword
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType

from lface_tf import __version__
from lface_tf.cli.flags import as_flags, every_setting, help_text
from lface_tf.commands.flags import parse
from lface_tf.config.options import Options
from lface_tf.errors import LfaceError
from lface_tf.progress import on_command_line
from lface_tf.text import printable

# In the order of the help. Each has a module here with SETTINGS, run and, if it takes arguments
# beside its flags, TAKES. None of them may import a framework before it runs.
_NAMES = (
    "import", "prepare", "train", "evaluate", "compare", "study", "calibrate", "monitor", "export",
    "embed", "verify", "enroll", "identify", "unenroll", "doctor",
)  # fmt: skip
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}


def _module_of(name: str) -> ModuleType:
    if name not in _NAMES:
        raise KeyError(name)
    return importlib.import_module(f"{__name__}.{name}{'_' * keyword.iskeyword(name)}")


class _Commands(Mapping[str, tuple[type[Options], str]]):
    """Each command's SETTINGS and TAKES. One is imported only when it is asked for."""

    def __getitem__(self, name: str) -> tuple[type[Options], str]:
        module = _module_of(name)
        return module.SETTINGS, getattr(module, "TAKES", "")

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


COMMANDS = _Commands()
FLAGS = every_setting()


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
        print(f"Error: {_shown(str(error))}", file=sys.stderr)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(_shown(f"Error: {where}{error.strerror or error}."), file=sys.stderr)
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
    return _module_of(name).run(config, *arguments) or 0


def _shown(message: str) -> str:
    """Any message may quote a file's or a person's name, which must not steer the terminal."""
    return "\n".join(map(printable, as_flags(message, FLAGS).split("\n")))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + _shown(record.getMessage())
