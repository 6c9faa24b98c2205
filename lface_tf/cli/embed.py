"""`lface embed`."""

from pathlib import Path

from lface_tf.config.embed import EmbedConfig
from lface_tf.errors import LfaceError
from lface_tf.formats.embeddings import write_embeddings
from lface_tf.recognition.image_sets import embed_subset, open_photos

SETTINGS = EmbedConfig


def run(config: EmbedConfig) -> None:
    if Path(config.output).is_dir():
        raise LfaceError(f"--output: {config.output} is a folder; give the name of an .npz file.")
    embedded = embed_subset(open_photos(config), config.subset)
    write_embeddings(Path(config.output), embedded)
    print(f"Wrote {len(embedded.paths):,} embeddings to {config.output}.")
