"""How the command line spells settings, in its messages and its help."""

import dataclasses
import importlib
import pkgutil
import re
import textwrap
from collections.abc import Container
from typing import Any

import lface_tf.config
from lface_tf.config.options import Options
from lface_tf.errors import SETTING


def every_setting() -> set[str]:
    """The names of all commands' settings, read without importing the commands."""
    names = {"tolerance", "fmr_tolerance"}  # Those of `compare`, whose module is slow to load.
    for found in pkgutil.iter_modules(lface_tf.config.__path__, "lface_tf.config."):
        for kind in vars(importlib.import_module(found.name)).values():
            if dataclasses.is_dataclass(kind) and Options in getattr(kind, "__mro__", ()):
                names.update(field.name for field in dataclasses.fields(kind))
    return names


def as_flags(text: str, settings: Container[str]) -> str:
    """Spells each of `settings` that a message names as its flag."""

    def spell(found: re.Match[str]) -> str:
        name, value = found.groups("")
        return f"--{name}{value}" if name in settings else found[0]

    return SETTING.sub(spell, text)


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


def help_text(usage: str, settings: type[Options]) -> str:
    entries = [(field.name, describe(field)) for field in dataclasses.fields(settings)]
    entries.append(("flagfile", "Read flags from this file, one on each line."))
    lines = [f"Usage: {usage}".rstrip(), "", str(settings.__doc__), ""]
    for name, text in entries:
        first = f"  --{name}".ljust(23)
        lines.append(textwrap.fill(text, 100, initial_indent=first, subsequent_indent=" " * 23))
    return "\n".join(lines)
