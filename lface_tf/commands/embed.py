"""`lf.embed`."""

import dataclasses
from pathlib import Path

from lface_tf.commands.running import command
from lface_tf.config.embed import EmbedConfig
from lface_tf.formats.embeddings import Embeddings, write_embeddings
from lface_tf.formats.status import NO_MATCH
from lface_tf.recognition.image_sets import embed_subset, photo_set
from lface_tf.recognition.journal import Journal
from lface_tf.recognition.loading import load_model


@command(EmbedConfig)
def embed(config: EmbedConfig) -> Embeddings:
    """Writes all that `calibrate` and `evaluate` need of a folder of photos, and returns it.

    It takes `lface embed`'s flags. With a calibration, the result has `templates` too.

    >>> found = lf.embed(model="run", images="photos", output="embeddings.npz")
    >>> found.paths[0], found.vectors.shape
    ('p000/p000_0001.jpg', (96, 16))
    """
    model = load_model(config.model).with_settings(**config.decisions())
    journal = Journal(Path(config.output), model)
    embedded = embed_subset(photo_set(model, Path(config.images), config, journal), config.subset)
    if model.calibration:
        templates = model.templates(embedded.vectors, embedded.features)
        # As in `embed_photos`, a photo whose largest face was passed over matches nothing.
        crowded = [path in embedded.several_faces for path in embedded.paths]
        templates.vectors[crowded], templates.offsets[crowded] = 0, NO_MATCH
        embedded = dataclasses.replace(embedded, templates=templates)
    write_embeddings(Path(config.output), embedded)
    journal.discard()
    return embedded
