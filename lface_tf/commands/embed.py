"""`lf.embed`."""

from pathlib import Path

from lface_tf.commands.running import command
from lface_tf.config.embed import EmbedConfig
from lface_tf.formats.embeddings import Embeddings, write_embeddings
from lface_tf.recognition.image_sets import embed_subset, open_photos


@command(EmbedConfig)
def embed(config: EmbedConfig) -> Embeddings:
    """Writes all that `calibrate` and `evaluate` need of a folder of photos, and returns it.

    It takes `lface embed`'s flags.

    >>> found = lf.embed(model="run", images="photos", output="embeddings.npz")
    >>> found.paths[0], found.vectors.shape
    ('p000/p000_0001.jpg', (96, 16))
    """
    embedded = embed_subset(open_photos(config), config.subset)
    write_embeddings(Path(config.output), embedded)
    return embedded
