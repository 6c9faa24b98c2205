"""`lface doctor`."""

import logging

from lface_tf.cli.flags import as_flags
from lface_tf.commands.doctor import examine
from lface_tf.config.doctor import DoctorConfig

SETTINGS = DoctorConfig


def run(config: DoctorConfig) -> int:
    logging.getLogger("lface_tf").setLevel(logging.ERROR)
    failed = False
    for name, found, remedy in examine(config):
        print(f"{'FAILED' if remedy else 'ok':<7} {name:<11} {found}", flush=True)
        if remedy:
            print(f"{'':<7} {'Remedy':<11} {as_flags(remedy, vars(config))}")
            failed = True
    return int(failed)
