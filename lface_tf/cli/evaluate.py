"""`lface evaluate`."""

import sys
from pathlib import Path
from typing import Any

from lface_tf.cli.terminal import headline, paragraphs, table
from lface_tf.commands.evaluate import evaluate
from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.evaluation.stored import METRICS, REPORT
from lface_tf.reporting.plots import by_fmr
from lface_tf.reporting.wording import cautions, figure, finding, number

_GROUPS_SHOWN = 12

SETTINGS = EvaluateConfig


def run(config: EvaluateConfig) -> None:
    result = evaluate(config)
    print(paragraphs(finding(result)), headline(result), sep="\n\n")
    if result["groups"]:
        print("", _groups(result), "", _gaps(result), sep="\n")
    if stored := result.get("stored_threshold"):
        rates = (f"{rate.upper()} {number(rate, stored[rate])}" for rate in ("fmr", "fnmr"))
        print(f"\nThe stored threshold, {stored['threshold']:.4f}, gives {' and '.join(rates)}.")
    print(f"\nReport:  {Path(config.output, REPORT)}\nFigures: {Path(config.output, METRICS)}")
    if said := cautions(result):
        print(paragraphs(said, "Warning: "), file=sys.stderr)


def _groups(result: dict[str, Any]) -> str:
    names = by_fmr(result, "groups")
    rows = [["Group", "FMR", "FNMR", "EER", ""]]
    for name in names:
        group = result["groups"][name]
        rates = (number(rate, group[rate]) for rate in ("fmr", "fnmr", "eer"))
        rows.append([name, *rates, ", ".join(group["marks"])])
    if len(names) > _GROUPS_SHOWN:
        hidden = len(names) - _GROUPS_SHOWN + 1
        rows[_GROUPS_SHOWN - 2 : -2] = [[f"({hidden} more)", "", "", "", ""]]
    return table(rows)


def _gaps(result: dict[str, Any]) -> str:
    rows = [["Over groups", "Mean", "Worst", "Gini", "Max/min (SER)", "STD"]]
    for rate, keys in (
        ("eer", ("gini", "ser")),
        ("fmr", ("fmr_gini", "fmr_max_min")),
        ("fnmr", ("fnmr_gini", "fnmr_max_min")),
    ):
        levels = (number(rate, result["fairness"][f"{rate}_{key}"]) for key in ("mean", "worst"))
        spread = number("std", result["fairness"]["std"]) if rate == "eer" else ""
        rows.append([rate.upper(), *levels, *(figure(result, "fairness", k) for k in keys), spread])
    return table(rows)
