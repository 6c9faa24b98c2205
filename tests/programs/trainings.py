"""Runs a JSON list of `lface train` command lines in one process, until one fails.

An entry {"rewind": [RUN, COPY]} copies a run without its last checkpoint.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

from lface_tf.cli import main
from lface_tf.runtime import start_tensorflow

start_tensorflow()
sys.path.insert(0, str(Path(__file__).parents[1]))
from training import tiny  # noqa: E402

from lface_tf.heads.registry import register_head  # noqa: E402
from lface_tf.models.record import BACKBONES  # noqa: E402

BACKBONES["tiny"] = tiny.ENTRY
runpy.run_path(str(Path(__file__).parents[2] / "examples/own_head.py"))
register_head("noisy", tiny.Noisy, shardable=True)
for entry in json.loads(sys.argv[1]):
    if isinstance(entry, dict):
        max(Path(shutil.copytree(*entry["rewind"])).glob("checkpoints/step-*")).unlink()
    elif status := main(entry):
        sys.exit(status)
