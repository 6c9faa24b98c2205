"""`lface unenroll`."""

import json

from lface_tf.config.gallery import UnenrollConfig
from lface_tf.errors import LfaceError
from lface_tf.gallery.gallery import Gallery
from lface_tf.text import counted

SETTINGS = UnenrollConfig
TAKES = "NAME ..."


def run(config: UnenrollConfig, *names: str) -> None:
    if not names:
        raise LfaceError("Give the names of the people to erase.")
    with Gallery(config.gallery) as gallery:
        gallery.unenroll(*names)
        left = len(gallery)
    if config.json:
        print(json.dumps({"erased": names, "left": left}))
    else:
        people = counted(left, "person", "people")
        print(f"Erased {len(set(names)):,} from {config.gallery}, which has {people} left.")
