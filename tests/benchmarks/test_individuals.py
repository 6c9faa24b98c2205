"""The experiment on individuals, on synthetic people."""

import importlib
import math

import naive
import numpy as np
import pytest
from samples import ROOT, write_people

from lface_tf.metrics.templates import Templates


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


@pytest.mark.slow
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


def test_the_rates_against_strangers_match_naive_loops(module, monkeypatch):
    measures, people = module("measures"), module("people")
    monkeypatch.setattr(measures, "STRICT_FMR", 0.004)
    generator, labels = np.random.default_rng(0), np.repeat(np.arange(20), 4)
    own, other = generator.normal(size=(2, 20, 8))
    train, known, new = (
        Templates.of(centres[labels] + generator.normal(0, 0.5, (80, 8)))
        for centres in (own, own, other)
    )
    split = people.Split(*[people.Photos(None, labels)] * 3, np.arange(20) < 5)
    found = measures.against_strangers(train, known, new, split, 3)
    for name, first in (("enrolled", 0), ("enrolled_others", 5)):
        means = {p: train.vectors[labels == p].mean(axis=0) for p in range(first, 20)}
        rows = np.flatnonzero(labels >= first)
        impostors = sorted(naive.cosine(m, new.vectors[i]) for m in means.values() for i in rows)
        threshold = impostors[-1 - int(0.004 * len(impostors))]
        refused = [naive.cosine(means[labels[i]], known.vectors[i]) <= threshold for i in rows]
        assert 0 < np.mean(refused) == pytest.approx(found[name][0]) and len(found[name]) == 4
