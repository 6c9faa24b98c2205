"""`lface enroll`."""

import dataclasses
import json
from pathlib import Path

from lface_tf.commands.gallery import enroll
from lface_tf.config.gallery import EnrollConfig

SETTINGS = EnrollConfig
TAKES = "[PHOTO ...]"


def run(config: EnrollConfig, *photos: str) -> None:
    enrolments = enroll(*photos, **vars(config))
    if config.json:
        print(*(json.dumps(dataclasses.asdict(one)) for one in enrolments), sep="\n")
        return
    added = [one.added for one in enrolments if one.added]
    print(
        f"Enrolled {sum(added):,} new photos of {len(added):,} people in {Path(config.gallery)}. "
        "It holds their names and templates: treat it as biometric data."
    )
