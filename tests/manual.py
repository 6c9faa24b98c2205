"""Makes docs/flags.md from the help texts: python tests/manual.py."""

from collections import Counter
from pathlib import Path

from lface_tf.cli import COMMANDS, as_flags, describe, grouped

PAGE = Path(__file__).parents[1] / "docs/flags.md"


def rows(settings):
    """Each flag's row of a table, by its name, in the order of the help."""
    return {
        field.name: f"| `--{field.name}` | {describe(field).replace('<', '&lt;')} |"
        for fields in grouped(settings).values()
        for field in fields
    }


def table(rows):
    return ["| Flag | Meaning |", "| --- | --- |", *rows, ""]


def flags_page():
    """The page's own introduction, a table for each command, and then the flags that they share."""
    uses = Counter(row for command in COMMANDS.values() for row in rows(command.settings).items())
    shared = {}
    for (name, row), commands in uses.most_common():
        if commands > 1:
            shared.setdefault(name, row)

    lines = [PAGE.read_text(encoding="utf-8").partition("\n## lface ")[0]]
    for command, entry in COMMANDS.items():
        settings, takes = entry.settings, entry.takes
        usage = f" Arguments: `{takes}`." * bool(takes)
        lines += [f"## lface {command}\n", f"{settings.__doc__}{usage}\n"]
        flags = rows(settings)
        common = [name for name, row in flags.items() if shared.get(name) == row]
        if own := [row for name, row in flags.items() if name not in common]:
            lines += table(own)
        if common:
            listed = ", ".join(f"`--{name}`" for name in common)
            lines.append(f"[Shared](#shared-flags): {listed}.\n")
    lines += ["## Shared flags\n", *table(shared[name] for name in sorted(shared))]
    return as_flags("\n".join(lines))


if __name__ == "__main__":
    PAGE.write_text(flags_page(), encoding="utf-8")
