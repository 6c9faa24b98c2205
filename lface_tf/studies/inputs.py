"""Reads a study's test files at its start, so that a mistake does not show after hours."""

from pathlib import Path

from lface_tf.config.study import StudyConfig
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folder import list_folder
from lface_tf.formats.pairs import read_pairs
from lface_tf.formats.people import people_of
from lface_tf.formats.subset import select_subset


def check_test_files(config: StudyConfig) -> None:
    if config.pairs and not str(config.pairs).lower().endswith(".bin"):
        read_pairs(Path(config.pairs))
    cohort_is_list = Path(config.cohort).is_file()
    if not config.images:
        if cohort_is_list:
            raise LfaceError("`cohort` is a list, so it needs `images`. Or give a folder.")
        return
    paths = list_folder(Path(config.images)).paths
    tested = select_subset(Path(config.subset), paths) if config.subset else range(len(paths))
    cohort = select_subset(Path(config.cohort), paths) if cohort_is_list else []
    # A list of pairs says who is who by itself, so its folders need not.
    people = [] if config.pairs else people_of(paths, config.person_depth, config.images)
    if config.attributes:
        groups = [name.strip() for name in config.groups.split(",") if name.strip()]
        read_attributes(Path(config.attributes), paths, groups, people)
    if people and (both := {people[row] for row in tested} & {people[row] for row in cohort}):
        raise LfaceError(
            f"`cohort` has people who are tested: {some_of(sorted(both))}. Give a `subset` "
            "without them."
        )
