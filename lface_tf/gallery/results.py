"""What a gallery answers."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Identification:
    """It is true only when it names someone.

    Attributes:
        name: the nearest person if they score above the threshold. None for a stranger, and for a
            photo whose `status` is not ok.
        status: as `embed_photos` gives it.
        score: the nearest person's, whether or not it is enough.
        runner_up: the second nearest person.
        box: the face's x, y, width and height in the upright photo.
    """

    name: str | None
    status: str
    threshold: float
    score: float | None = None
    runner_up: str | None = None
    runner_up_score: float | None = None
    box: tuple[float, ...] | None = None

    def __bool__(self) -> bool:
        return self.name is not None


@dataclasses.dataclass(frozen=True)
class Enrolment:
    """One person's. Photos go by their place among those that were given.

    Attributes:
        added: how many templates are new. A photo that is already enrolled adds none.
        left_out: why each unused photo was: it has no good face, is unlike the person's others, or
            shows someone who is there under another name.
        warnings: those reasons in full, and any other person whom this one matches.
        matches: that other person, who may be the same one under another name.
    """

    name: str
    added: int
    left_out: dict[int, str]
    warnings: list[str]
    matches: str | None = None
