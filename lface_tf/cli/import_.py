"""`lface import`."""

import dataclasses

from lface_tf.commands.import_model import import_model
from lface_tf.config.import_model import ImportConfig
from lface_tf.errors import LfaceError

SETTINGS = ImportConfig
TAKES = "SOURCE"


def run(config: ImportConfig, *sources: str) -> None:
    if len(sources) + bool(config.source) > 1:
        raise LfaceError("Give one model to import. Write each flag as --name=value.")
    config = dataclasses.replace(config, source="".join(sources) or config.source)
    model = import_model(**vars(config))
    spec = model.info.spec
    finder = "YuNet" if model.detector else "MTCNN (--detector=yunet is faster, and can be served)"
    print(
        f"Wrote {config.output}: {spec.image_size} px faces to {spec.embedding_size} dimensions."
        + f" Faces are found by {finder}." * (spec.alignment != "none")
        + f"\nNext: lface evaluate --model={config.output} --images=PHOTOS"
    )
