"""`lface embed`."""

from lface_tf.commands.embed import embed
from lface_tf.config.embed import EmbedConfig

SETTINGS = EmbedConfig


def run(config: EmbedConfig) -> None:
    print(f"Wrote {len(embed(**vars(config)).paths):,} embeddings to {config.output}.")
