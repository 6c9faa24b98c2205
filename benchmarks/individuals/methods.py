"""What can be varied. A method is written as its changes from ArcFace: `gamma=10,h=0`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Method:
    """
    Attributes:
        head: `arcface` is `FairClassMargin`, which is LabellessFace once `gamma` is above 0.
        signal: the photos that f_c comes from. `held_out` keeps a fifth of them out of training.
        lever: what d_c multiplies: the `margin`, the loss's `weight`, the chance to `sample` a
            photo, or how much to `augment` it. `narrow` gives the neglected the narrower margin.
        balance: each class's loss is weighted by its number of photos to minus this power.
        control: give every class the mean d_c that the method had in that epoch, with that seed.
        offset: the weight of a score offset for each known person, by how alike their photos are.
        pull: how far each embedding is moved towards the known people whom it resembles.
        means: pull towards the mean of each person's training photos, not their class weights.
    """

    scale: float
    rate: float
    epochs: int
    batch: int
    margin: float = 0.3
    augment: float = 1.0
    head: str = "arcface"
    gamma: float = 0.0
    h: float = 1.0
    confidence: str = "margin"
    signal: str = "train"
    lever: str = "margin"
    balance: float = 0.0
    lookalike: float = 0.0
    control: int = 0
    offset: float = 0.0
    pull: float = 0.0
    means: int = 0

    def changed(self, text: str) -> "Method":
        changes = dict(entry.split("=") for entry in text.split(",") if entry != "arcface")
        return dataclasses.replace(
            self, **{k: type(getattr(self, k))(v) for k, v in changes.items()}
        )

    @property
    def name(self) -> str:
        return "_".join(str(value) for value in dataclasses.astuple(self))


RECIPES = {"small": Method(16.0, 0.006, 12, 128), "y1": Method(16.0, 0.003, 10, 64, augment=3.0)}

_LEVERS = ("weight", "sample", "augment")
_HELD_OUT = "gamma=10,signal=held_out"
_AFTER_TRAINING = {
    "An offset for each person": ["offset=0.5", "offset=1", "offset=1.5"],
    "Pulled towards known people": ["pull=0.5", "pull=1", "pull=1.5"],
    "Pulled towards their mean photos": [f"pull={pull},means=1" for pull in (0.5, 1, 1.5)],
}
# Each family's candidates. The one with the lowest worst tenth on the first people is reported.
FAMILIES = {
    "small": {
        "ArcFace": ["arcface"],
        "LabellessFace": ["gamma=10"],
        "LabellessFace, tuned": [
            "gamma=3", "gamma=10", "gamma=30",
            *(f"gamma=10,{other}" for other in ("h=0", "confidence=plain", "confidence=base")),
        ],
        "Class-balanced loss": ["balance=1"],
        **_AFTER_TRAINING,
    },
    "y1": {
        "ArcFace": ["arcface"],
        "ArcFace, tuned": ["margin=0.5", "scale=8", "rate=0.01", "margin=0.5,rate=0.01"],
        "Not fine-tuned": ["epochs=0"],
        "LabellessFace": ["gamma=10"],
        "LabellessFace, tuned": [
            f"gamma={gamma},h={h},confidence={confidence}"
            for gamma in (3, 10, 30)
            for h in (0, 1)
            for confidence in ("margin", "plain", "base")
        ],
        "f_c from held-out photos": [f"{_HELD_OUT},lever={x}" for x in ("margin", *_LEVERS)],
        "d_c on another lever": [
            f"gamma={gamma},lever={lever}" for gamma in (3, 10) for lever in (*_LEVERS, "narrow")
        ],
        **_AFTER_TRAINING,
    },
}  # fmt: skip
CONTROLLED = ("LabellessFace", "LabellessFace, tuned")
# The heads that are built on CosFace, at the scale of the study of groups.
HEADS = {
    "ArcFace": "scale=32",
    **{
        title: f"head={head},margin=0.35,scale=32"
        for title, head in {
            "CosFace": "cosface",
            "CIFP": "cifp",
            "CIFP, no gradient through its further margin": "fixed_cifp",
            "MixFairFace": "mixfairface",
            "MixFairFace, no gradient through ε": "fixed_bias",
        }.items()
    },
}
