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
    if spec.alignment == "none":
        faces = "It has no detector, so it takes only images that are framed as it was trained."
    elif model.detector:
        faces = "Faces are found by YuNet."
    else:
        faces = "Faces are found by MTCNN (--detector=yunet is faster, and can be served)."
    sizes = f"{spec.image_size} px faces to {spec.embedding_size} dimensions"
    print(f"Wrote {config.output}: {sizes}. {faces}")
    print(f"Next: lface evaluate --model={config.output} --images=PHOTOS")
