"""`lface identify`."""

import dataclasses
import json

from lface_tf.cli.terminal import printable
from lface_tf.commands.gallery import identify
from lface_tf.config.gallery import IdentifyConfig
from lface_tf.errors import LfaceError
from lface_tf.gallery.gallery import Gallery
from lface_tf.gallery.results import Identification

SETTINGS = IdentifyConfig
TAKES = "PHOTO ..."


def run(config: IdentifyConfig, *photos: str) -> None:
    if config.list:
        if photos:
            raise LfaceError("`list` identifies nothing, so it takes no photos.")
        for name in Gallery(config.gallery).names:
            print(json.dumps({"name": name}) if config.json else printable(name))
        return
    for photo, found in identify(*photos, **vars(config)):
        if config.json:
            print(json.dumps({"photo": photo, **dataclasses.asdict(found)}))
        else:
            where = _place(found.box) if config.all and found.box else ""
            print(printable(f"{photo}{where}: {_answer(found)}"))


def _place(box: tuple[float, ...]) -> str:
    x, y, width, height = map(round, box)
    return f" at {x},{y} ({width}x{height})"


def _answer(found: Identification) -> str:
    if found.score is None:
        return "stranger (nobody is enrolled)" if found.status == "ok" else found.status
    details = f"score {found.score:.3f}, threshold {found.threshold:.3f}"
    if found.runner_up is not None:
        details += f'; runner-up "{found.runner_up}", {found.runner_up_score:.3f}'
    return f"stranger ({details})" if found.name is None else f'"{found.name}" ({details})'
