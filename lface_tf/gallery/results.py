"""What a gallery answers."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Identification:
    """
    Attributes:
        name: the nearest person if they score above the threshold. None for a stranger, and for a
            photo whose `status` is not ok.
        score: the nearest person's, whether or not it is enough.
        runner_up: the second nearest person.
    """

    name: str | None
    status: str
    threshold: float
    score: float | None = None
    runner_up: str | None = None
    runner_up_score: float | None = None


@dataclasses.dataclass(frozen=True)
class Enrolment:
    """One person's. Photos go by their place among those that were given.

    Attributes:
        added: how many templates are new. A photo that is already enrolled adds none.
        left_out: why each unused photo was: it has no face, or is unlike the person's others.
        warnings: those reasons in full, and any other person whom this one matches.
        matches: that other person, who may be the same one under another name.
    """

    name: str
    added: int
    left_out: dict[int, str]
    warnings: list[str]
    matches: str | None = None
