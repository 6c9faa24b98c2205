"""The description of an embedder that runs, imported models and exports all store."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class EmbedderSpec:
    """All that is needed to rebuild an embedder and to feed it as it was trained."""

    backbone: str
    image_size: int
    embedding_size: int
    mirror: bool = False
    alignment: str = "none"
