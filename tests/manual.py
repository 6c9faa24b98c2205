"""Makes docs/flags.md from the help texts: python tests/manual.py."""

import dataclasses
from pathlib import Path

from lface_tf.cli import COMMANDS, FLAGS
from lface_tf.cli.flags import as_flags, describe

PAGE = Path(__file__).parents[1] / "docs/flags.md"


def flags_page():
    """The page's own introduction, then a table for each command."""
    lines = [PAGE.read_text(encoding="utf-8").partition("\n## lface ")[0]]
    for command, (settings, takes) in COMMANDS.items():
        usage = f" Arguments: `{takes}`." * bool(takes)
        lines += [f"## lface {command}\n", f"{settings.__doc__}{usage}\n"]
        lines += ["| Flag | Meaning |", "| --- | --- |"]
        for field in dataclasses.fields(settings):
            lines.append(f"| `--{field.name}` | {describe(field).replace('<', '&lt;')} |")
        lines.append("")
    return as_flags("\n".join(lines), FLAGS)


if __name__ == "__main__":
    PAGE.write_text(flags_page(), encoding="utf-8")
