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
        offset: the weight of a score offset for each known person. It needs no training.
    """

    scale: float
    rate: float
    epochs: int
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

    def changed(self, text: str) -> "Method":
        changes = dict(entry.split("=") for entry in text.split(",") if entry != "arcface")
        return dataclasses.replace(self, **{k: type(getattr(self, k))(v) for k, v in changes.items()})

    @property
    def name(self) -> str:
        return "_".join(str(value) for value in dataclasses.astuple(self))


RECIPES = {"small": Method(32.0, 0.004, 15), "y1": Method(32.0, 0.001, 10)}
