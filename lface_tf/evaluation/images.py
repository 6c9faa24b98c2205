"""What is to be evaluated, before anything is scored: images, their labels, and listed pairs."""

import dataclasses

import numpy as np

from lface_tf.formats.attributes import Attributes

Masks = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Images:
    """The images to evaluate, sorted by path, each with its person.

    Attributes:
        columns: each attribute's values, as `formats.attributes` gives them.
        left_out: images that are known to be of no use, with the reasons.
        without_attributes: how many have no row of attributes, if attributes were given.
        missing_values: how many have no value, by column.
        named: False for the rows of an array, whose paths are just their people, in any order.
    """

    paths: list[str]
    people: list[str]
    groups: Masks = dataclasses.field(default_factory=dict)
    columns: dict[str, Masks] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    without_attributes: int | None = None
    missing_values: dict[str, int] | None = None
    named: bool = True

    def labelled(self, attributes: Attributes, rows: np.ndarray | list[int]) -> "Images":
        """With groups. `rows` has each image's place in the masks of `attributes`."""
        missing = {column: int(mask[rows].sum()) for column, mask in attributes.missing.items()}
        return dataclasses.replace(
            self,
            groups={name: mask[rows] for name, mask in attributes.groups.items()},
            columns=columns_of(attributes.columns, rows),
            without_attributes=int((~attributes.described[rows]).sum()),
            missing_values={column: count for column, count in missing.items() if count},
        )


@dataclasses.dataclass(frozen=True)
class Listed:
    """The pairs of a list.

    Attributes:
        rows: their places in the file that they came from.
        ends: the places of their two images, (2, pairs).
        groups: the list's own, as masks over the pairs.
    """

    rows: np.ndarray
    ends: np.ndarray
    same: np.ndarray
    folds: np.ndarray
    groups: Masks

    def both(self, mask: np.ndarray) -> np.ndarray:
        """The pairs whose two images are in `mask`."""
        return np.asarray(mask[self.ends].all(axis=0))

    def all_groups(self, images: Images) -> Masks:
        return self.groups | {name: self.both(mask) for name, mask in images.groups.items()}

    def all_columns(self, images: Images) -> dict[str, Masks]:
        """The list's own groups are the values of one column."""
        columns = {"group": self.groups} if self.groups else {}
        for column, values in images.columns.items():
            columns[column] = {name: self.both(mask) for name, mask in values.items()}
        return columns


def columns_of(columns: dict[str, Masks], rows: np.ndarray | list[int]) -> dict[str, Masks]:
    """The same columns, for some of their rows."""
    return {
        column: {name: mask[rows] for name, mask in values.items()}
        for column, values in columns.items()
    }


def judged_values(groups: Masks, columns: dict[str, Masks]) -> Masks:
    """The groups, and the noes of each yes-or-no column, unless those are nobody or a group."""
    judged = dict(groups)
    seen = {np.packbits(mask).tobytes() for mask in groups.values()}
    for values in columns.values():
        for name, mask in values.items():
            if mask.any() and (members := np.packbits(mask).tobytes()) not in seen:
                judged[name] = mask
                seen.add(members)
    return judged
