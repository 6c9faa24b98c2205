"""The step that moves embeddings towards the people who were trained on."""

import math

import keras
import naive
import numpy as np
import pytest
from samples import TINY, last_checkpoint, read_metrics

import lface_tf as lf
from lface_tf.layers.known_people import KnownPeople


def pulled(x, w, scale, pull):
    rows = []
    for row in np.asarray(x, float):
        shares = [math.exp(scale * naive.cosine(row, centre)) for centre in w]
        moved = row / np.linalg.norm(row)
        for share, centre in zip(shares, w, strict=True):
            moved += pull * share / sum(shares) * centre / np.linalg.norm(centre)
        rows.append(moved / np.linalg.norm(moved))
    return rows


@pytest.mark.parametrize("pull", [0, 1.5])
def test_it_matches_naive_loops_and_reloads(pull, tmp_path):
    x, w = np.random.default_rng(0).normal(size=(2, 9, 5))
    head = lf.CosFace(9, scale=6)
    head.build((None, 5))
    head.class_weights.assign(w)
    model = keras.Sequential([keras.Input((5,)), head.known_people(pull)])
    head.class_weights.assign(-w)
    assert not model.trainable_weights
    model.save(tmp_path / "m.keras")
    found = keras.saving.load_model(tmp_path / "m.keras")(x)
    np.testing.assert_allclose(found, pulled(x, w, 6, pull), atol=1e-5)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="not been trained"):
        lf.ArcFace(3).known_people()
    with pytest.raises(ValueError, match="pull=-1"):
        KnownPeople(3, pull=-1)


def test_a_resumed_run_and_its_export_apply_it(prepared, tmp_path, lface):
    run, pixels = tmp_path / "run", np.random.default_rng(0).integers(256, size=(4, 32, 32, 3))
    command = ("train", f"--data={prepared}", f"--run_dir={run}", *TINY, "--epochs=1", "--pull=2")
    lface(*command, "--stop_at_step=2")
    lface(*command)
    model = lf.load_model(run)
    plain = model.backbone(np.float32(pixels))
    expected = pulled(plain, last_checkpoint(run)["head/class_weights"], 16, 2)
    for loaded in (model, lf.load_model(run / "export")):
        np.testing.assert_allclose(loaded.embed(np.uint8(pixels)), expected, atol=1e-4)
    # The stored threshold is that of the embeddings that are served.
    assert model.info.threshold == pytest.approx(
        read_metrics(run / "validation")["threshold"]["value"], abs=1e-4
    )
