"""The study command, on synthetic people."""

import json
import shutil

import pytest
from samples import (
    ROOT,
    TINY,
    finish,
    read_rows,
    save_embeddings,
    start,
    synthetic_faces,
    write,
    write_people,
)


@pytest.fixture
def study(prepared, tmp_path):
    images = write_people(tmp_path / "images", people=60, first=100)
    paths = sorted(f"{path.parent.name}/{path.name}" for path in images.glob("*/*"))
    rows = [f"{path},{n < 10:d},{n >= 10:d},{n % 4 < 2:d}" for n, path in enumerate(paths[:20])]
    flags = {
        "data": prepared,
        "recipe": write(tmp_path / "recipe.flags", "\n".join([*TINY, "--epochs=1"])),
        "images": images,
        "test": write(tmp_path / "test.txt", "\n".join(paths[:20])),
        "cohort": write(tmp_path / "cohort.txt", "\n".join(paths[20:])),
        "attributes": write(tmp_path / "attributes.csv", "\n".join(["path,a,b,c", *rows])),
        "bootstrap": 20,
        "methods": "arcface:1,plain:1",
        "output": tmp_path / "study",
    }

    def run(*more, status=0):
        given = [f"--{name}={value}" for name, value in flags.items()]
        return finish(start(ROOT / "benchmarks/study.py", *given, *more), status)

    return run


def test_a_study_runs_resumes_and_keeps_its_settings(study, tmp_path):
    output, images = tmp_path / "study", tmp_path / "images"
    # The baseline has been trained and embedded already.
    paths = [path.relative_to(images).as_posix() for path in sorted(images.glob("*/*"))]
    (output / "runs/arcface-0").mkdir(parents=True)
    save_embeddings(output / "runs/arcface-0/embeddings.npz", paths, synthetic_faces(60, 2)[1])
    study("--jobs=2")
    assert [path.parent.name for path in output.glob("runs/*/run.json")] == ["plain-0"]
    methods = [row["Method"] for row in read_rows(output / "attributes/comparison.csv")]
    assert methods == ["arcface", "plain", "arcface+calibration", "plain+calibration"]
    assert "<svg" in (output / "attributes/comparison.svg").read_text()
    assert "--confidence=plain" in (output / "runs/plain-0/resolved.flags").read_text()
    lost = output / "runs/plain-0/attributes+calibration/metrics.json"
    before = json.loads(lost.read_text())
    assert not before["calibration"]["people_in_cohort"] and before["images"] == 20

    shutil.rmtree(lost.parent)
    untouched = (output / "runs/arcface-0.log").read_text()
    study()
    assert json.loads(lost.read_text()) == before
    assert (output / "runs/arcface-0.log").read_text() == untouched
    assert "another --fmr" in study("--fmr=0.1", status=1)


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--methods=arcface", "METHOD:SEEDS"),
        ("--methods=arcface:1,softmax:1", "'softmax:1'"),
        ("--methods=arcface:1,arcface:2", "once"),
        ("--cohort=absent.txt", "absent.txt does not exist"),
        ("--groups=a,z", "'z'"),
        ("--cohort={}/test.txt", "must not share people"),
    ],
)
def test_a_mistake_is_refused_before_any_training(study, tmp_path, flag, said):
    assert said in study(flag.format(tmp_path), status=1)
    assert not (tmp_path / "study").exists()
