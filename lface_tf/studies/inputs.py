"""Checks a study's files and methods at its start, so that a mistake does not show after hours."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from lface_tf.config.study import StudyConfig
from lface_tf.config.train import TrainConfig
from lface_tf.data.cache import DEMO, unpack_demo
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.data.sources import read_source
from lface_tf.data.split import own_name
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folder import list_folder
from lface_tf.formats.pairs import read_pairs
from lface_tf.formats.paths import person_of
from lface_tf.formats.people import people_of
from lface_tf.formats.subset import select_subset
from lface_tf.runs.folder import RunFolder
from lface_tf.runtime import start_tensorflow
from lface_tf.studies.methods import Method


def check_test_files(config: StudyConfig, data: str) -> None:
    """`data` is the training set."""
    if config.pairs and not str(config.pairs).lower().endswith(".bin"):
        pairs = read_pairs(Path(config.pairs))
        _check_untrained("pairs", map(person_of, {*pairs.first, *pairs.second}), data)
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
    if people:
        _check_untrained("images", (people[row] for row in tested), data)
    if config.attributes:
        groups = [name.strip() for name in config.groups.split(",") if name.strip()]
        read_attributes(Path(config.attributes), paths, groups, people)
    if people and (both := {people[row] for row in tested} & {people[row] for row in cohort}):
        raise LfaceError(
            f"`cohort` has people who are tested: {some_of(sorted(both))}. Give a `subset` "
            "without them."
        )


def _check_untrained(setting: str, tested: Iterable[str], data: str) -> None:
    if both := set(map(own_name, tested)) & set(map(own_name, _training_people(data))):
        raise LfaceError(
            f"`{setting}` has people who are in the training set, which would flatter every "
            f"method: {some_of(sorted(both))}. Test on other people. If these only share a name "
            "or a number with those, rename their folders."
        )


def _training_people(data: str) -> list[str]:
    if data == DEMO:
        with tempfile.TemporaryDirectory() as scratch:
            return read_source(unpack_demo(Path(scratch))).people
    if not Path(data).exists():
        raise LfaceError(f"`data`: {data} does not exist.")
    if is_prepared(Path(data)):
        return PreparedData(Path(data)).manifest.classes
    return read_source(Path(data)).people


def check_methods(methods: Sequence[Method]) -> None:
    """Plans a run of each method, as training would. A plain folder is packed for that."""
    if not methods:
        return
    start_tensorflow(methods[0].settings.get("threads", 0))
    from lface_tf.training.plan import make_plan

    with tempfile.TemporaryDirectory() as scratch:
        for method in methods:
            try:
                config = TrainConfig(**method.settings, run_dir=scratch)
                plan = make_plan(config, RunFolder(Path(scratch)))
                plan.config.new_head(len(plan.training.names))
            except ValueError as error:  # Ours is one too, and a head raises it for an option.
                raise LfaceError(f"`methods`: in {method.name!r}: {error}") from None
