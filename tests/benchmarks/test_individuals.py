"""The experiment on individuals, on synthetic people."""

import importlib
import math

import numpy as np
import pytest
from samples import ROOT, write_people


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/individuals")
    return importlib.import_module


@pytest.fixture
def experiment(module, tmp_path):
    write_people(tmp_path / "faces", people=20, images=14)
    write_people(tmp_path / "faces", people=20, images=6, first=20)
    shared = tmp_path / "faces", None, 10, tmp_path / "runs"
    return lambda stage: module("experiment").Experiment("small", stage, 1, *shared)


def test_no_photo_is_in_two_parts(experiment):
    splits = [experiment(stage).split for stage in ("choose", "report")]
    photos = np.concatenate([x.inputs for s in splits for x in (s.train, s.known, s.new)])
    assert len(np.unique(photos, axis=0)) == len(photos)
    assert np.bincount(splits[0].train.labels).tolist() == [3, 8, 8] * 3 + [3]


def test_a_run_does_not_depend_on_those_before_it_and_a_control_follows_the_mean(
    experiment, module
):
    report = experiment("report")
    text = "gamma=30,epochs=3,batch=16"
    method = module("methods").RECIPES["small"].changed(text)
    run, control = report.run(method, 0), report.run(method.changed("control=1"), 0)
    assert abs(run["mean_d_c"][-1] - 1) > 0.01
    np.testing.assert_allclose(control["mean_d_c"], run["mean_d_c"])
    assert not np.allclose(control["known"], run["known"], atol=1e-3)
    (report.folder / f"{method.name}-0.npz").unlink()
    np.testing.assert_allclose(report.run(method, 0)["known"], run["known"], atol=1e-4)
    figures = report.figures(f"{text},pull=1")["new_worst_tenth"]
    assert math.isfinite(figures.values[0]) and figures.replicates.shape == (1, 200)
