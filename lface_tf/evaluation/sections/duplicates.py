"""Photos that are there twice, and people who are there under two names."""

import dataclasses
from collections.abc import Iterator

from lface_tf.evaluation.section import Section
from lface_tf.evaluation.words import counted, naming
from lface_tf.metrics.result import Audit


@dataclasses.dataclass(frozen=True)
class Duplicates(Section):
    """
    Attributes:
        copies: how many photos copy another, or nearly do. Of each set, one is not counted.
        copies_of_others: how many of those copy only a photo of another person.
        copy_paths: their paths, where photos have paths.
        same_people: the sets of names that are one person, by their faces.
    """

    copies: int
    copies_of_others: int
    copy_paths: list[str]
    same_people: list[list[str]]

    def cautions(self, audit: Audit, show_names: bool) -> Iterator[str]:
        if self.copies:
            text = counted(
                self.copies,
                "photo is a copy or a near copy of another",
                "photos are copies or near copies of others",
            )
            if self.copies_of_others:
                text += f", {self.copies_of_others:,} of them under another name"
            text += naming(self.copy_paths, show_names) if self.copy_paths else "."
            yield f"{text} The figures include copies, but no limit is met on the strength of one."
        if self.same_people:
            count = counted(len(self.same_people), "person seems", "people seem")
            names = ["” = “".join(names) for names in self.same_people]
            yield (
                f"{count} to be here under more than one name, so that their own pairs count as "
                f"false matches{naming(names, show_names)}"
            )
