"""`lface enroll`."""

import dataclasses
import json
from pathlib import Path

from lface_tf.cli.terminal import printable
from lface_tf.commands.gallery import enroll
from lface_tf.config.gallery import EnrollConfig
from lface_tf.errors import some_of
from lface_tf.text import counted

SETTINGS = EnrollConfig
TAKES = "[PHOTO ...]"


def run(config: EnrollConfig, *photos: str) -> None:
    enrolments = enroll(*photos, **vars(config))
    if config.json:
        print(*(json.dumps(dataclasses.asdict(one)) for one in enrolments), sep="\n")
        return
    added = [one.added for one in enrolments if one.added]
    print(
        f"Enrolled {counted(sum(added), 'new photo')} of {counted(len(added), 'person', 'people')} "
        f"in {Path(config.gallery)}. It holds names and templates: treat it as biometric data."
    )
    if refused := [repr(one.name) for one in enrolments if one.left_out and not one.added]:
        print(printable(f"No photo was added for {some_of(refused)}."))
    if config.from_gallery:
        print(f"{Path(config.from_gallery)} still holds them all. Delete it once you have moved.")
