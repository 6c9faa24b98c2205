"""An evaluation folder."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.evaluation.figures import Figures, finite, person_rates
from lface_tf.evaluation.roster import Roster
from lface_tf.formats.table import csv_text
from lface_tf.metrics.audit import Audit
from lface_tf.metrics.catalogue import Key
from lface_tf.storage import (
    open_arrays,
    read_stamped,
    replacing_files,
    settle,
    stamp,
    write_arrays,
    write_text,
)

METRICS, REPORT, _REPLICATES = "metrics.json", "report.html", "replicates.npz"
_NEEDED = {"name", "method", "eer", "groups", "target_fmr", "bootstrap", "pairs_digest"}


@dataclasses.dataclass(frozen=True)
class Record:
    """What `compare` needs of an evaluation. Those of version 0.1 have no roster."""

    figures: Figures
    replicates: dict[Key, np.ndarray]
    roster: Roster | None
    folder: Path | None = None

    @property
    def label(self) -> str:
        return str(self.folder or self.figures["name"])


def write_evaluation(
    folder: Path, record: Record, audit: Audit, people: list[str], page: str
) -> None:
    counts, rates = vars(audit.per_person), person_rates(audit)
    rows = [
        (name, *(finite(v[i]) for v in rates.values()), *(int(v[i]) for v in counts.values()))
        for i, name in enumerate(people)
    ]
    keys = [json.dumps(key) for key in record.replicates]
    arrays = {"keys": keys, "values": list(record.replicates.values()), **vars(record.roster)}
    with replacing_files(folder, "evaluation") as draft:
        write_text(draft / "people.csv", csv_text([("person", *rates, *counts), *rows]))
        write_arrays(draft / _REPLICATES, arrays)
        write_text(draft / REPORT, page)
        write_text(draft / METRICS, stamp("evaluation", record.figures))


def read_evaluation(folder: Path) -> Record:
    settle(folder)
    if not (folder / METRICS).is_file():
        raise LfaceError(f"{folder} is not an evaluation folder: it has no {METRICS}.")
    figures, roster = read_stamped("evaluation", folder / METRICS), None
    if lacking := sorted(_NEEDED - figures.keys()):
        raise LfaceError(f"{folder / METRICS} is damaged: it has no '{lacking[0]}'.")
    with open_arrays(folder / _REPLICATES) as arrays:
        keys = [tuple(json.loads(key)) for key in arrays["keys"]]
        replicates = dict(zip(keys, arrays["values"], strict=True))
        if "digest" in arrays.names:
            lists = (arrays[name] for name in ("images", "people", "pairs", "groups"))
            roster = Roster(str(arrays["digest"]), str(arrays["source"]), *lists)
    if len(replicates.get(("eer",), ())) != figures["bootstrap"]["replicates"]:
        raise LfaceError(f"{folder}: {_REPLICATES} and {METRICS} are not of one evaluation.")
    return Record(figures, replicates, roster, folder)
