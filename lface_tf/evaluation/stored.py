"""An evaluation folder."""

import json
import math
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.evaluation.as_json import as_json, estimates_in
from lface_tf.evaluation.record import Record, read_record
from lface_tf.evaluation.result import Metrics
from lface_tf.evaluation.roster import Roster
from lface_tf.formats.table import csv_text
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


def write_evaluation(folder: Path, metrics: Metrics, page: str) -> None:
    replicates = _replicates(metrics)
    arrays = {"keys": [*map(json.dumps, replicates)], "values": [*replicates.values()]}
    with replacing_files(folder, "evaluation") as draft:
        write_text(draft / "people.csv", _people_table(metrics))
        for section in metrics.sections:
            for name, text in section.files().items():
                write_text(draft / name, text)
        write_arrays(draft / _REPLICATES, arrays | vars(metrics.roster))
        write_text(draft / REPORT, page)
        write_text(draft / METRICS, stamp("evaluation", metrics.to_dict()))


def read_evaluation(folder: Path) -> Record:
    settle(folder)
    if not (folder / METRICS).is_file():
        raise LfaceError(f"{folder} is not an evaluation folder: it has no {METRICS}.")
    content, roster = read_stamped("evaluation", folder / METRICS), None
    with open_arrays(folder / _REPLICATES) as arrays:
        keys = [tuple(json.loads(key)) for key in arrays["keys"]]
        replicates = dict(zip(keys, arrays["values"], strict=True))
        if "digest" in arrays.names:
            lists = (arrays[name] for name in ("images", "people", "pairs", "groups"))
            roster = Roster(str(arrays["digest"]), str(arrays["source"]), *lists)
    try:
        record = read_record(content, replicates, roster, folder)
    except KeyError as error:
        raise LfaceError(f"{folder / METRICS} is damaged: it has no {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise LfaceError(f"{folder / METRICS} is damaged ({error}).") from None
    if ("eer",) not in replicates or len(replicates["eer",]) != record.replicates:
        raise LfaceError(f"{folder}: {_REPLICATES} and {METRICS} are not of one evaluation.")
    return record


def record_of(metrics: Metrics) -> Record:
    """What `read_evaluation` would give if it were saved, so that the two compare alike."""
    return read_record(metrics.to_dict(), _replicates(metrics), metrics.roster)


def _replicates(metrics: Metrics) -> dict[Key, np.ndarray]:
    return {
        key: estimate.replicates
        for key, estimate in estimates_in(metrics).items()
        if len(estimate.replicates) == metrics.bootstrap.replicates and key[0] != "uncalibrated"
    }


def _people_table(metrics: Metrics) -> str:
    own = metrics.person_errors
    with np.errstate(invalid="ignore"):
        fmrs, fnmrs = own.false_matches / own.impostor, own.false_non_matches / own.genuine
    if not metrics.threshold.known:
        fnmrs[:] = math.nan
    columns = {"fmr": fmrs, "fnmr": fnmrs, **vars(own)}
    cells = [as_json(column.tolist()) for column in columns.values()]
    return csv_text([("person", *columns), *zip(metrics.person_names, *cells, strict=False)])
