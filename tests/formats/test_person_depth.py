"""Every command that reads people refuses to guess them, and follows --person_depth."""

import dataclasses

import pytest
from samples import read_metrics, write_people

import lface_tf as lf
from lface_tf.cli import COMMANDS
from lface_tf.data.prepared import PreparedData


def enrolled(path):
    with lf.Gallery(path) as gallery:
        return len(gallery)


# Each command's flags, and the number of people in what it wrote.
FACES = ["--model={model}", "--images={photos}", "--align=none"]
JOBS = {
    "prepare": (
        ["--source={photos}", "--output={out}"],
        lambda out: PreparedData(out).manifest.num_classes,
    ),
    "evaluate": (
        [*FACES, "--bootstrap=0", "--output={out}"],
        lambda out: read_metrics(out)["people"],
    ),
    "calibrate": (
        [*FACES, "--fmr=.1", "--output={out}"],
        lambda out: len(lf.Calibration.load(out).people),
    ),
    "enroll": ([*FACES, "--gallery={out}", "--uncalibrated"], enrolled),
}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, settings in ((name, command.settings) for name, command in COMMANDS.items())
        if name not in ("train", "study")  # Their flags go to prepare and to evaluate.
        and "person_depth" in {f.name for f in dataclasses.fields(settings)}
    ],
)
def test_a_folder_for_each_pose_is_one_person(name, imported, lface, refused, tmp_path):
    for number, photo in enumerate(sorted(write_people(tmp_path / "in", 12).glob("*/*"))):
        (pose := photo.with_name(("frontal", "profile")[number % 2])).mkdir()
        photo.rename(pose / photo.name)
    flags, count = JOBS[name]
    flags = [f.format(model=imported, photos=tmp_path / "in", out=tmp_path / "out") for f in flags]
    assert "--person_depth=1 reads 12 folders" in refused(name, *flags)
    lface(name, *flags, "--person_depth=1")
    assert count(tmp_path / "out") == 12
