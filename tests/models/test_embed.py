"""`embed`, for other people's systems: templates, and going on after a kill."""

import os
import shutil

import numpy as np
import pytest
from samples import encoded, pattern, write

import lface_tf as lf
from lface_tf.faces.crops import Cropper
from lface_tf.formats.images import read_photo
from lface_tf.models.model import PhotoEmbedder


def test_with_a_calibration_it_writes_the_templates(imported, photos, tmp_path):
    settings = {"model": imported, "images": photos, "align": "none"}
    plain = lf.embed(**settings, output=tmp_path / "plain.npz")
    assert plain.templates is None and "offsets" not in np.load(tmp_path / "plain.npz")
    fitted = {"fmr": 0.05, "method": "local", "output": tmp_path / "c.npz"}
    lf.calibrate(embeddings=tmp_path / "plain.npz", **fitted)
    lf.embed(**settings, calibration=tmp_path / "c.npz", output=tmp_path / "e.npz")
    stored = np.load(tmp_path / "e.npz")
    np.testing.assert_array_equal(stored["embeddings"], plain.vectors)
    model = lf.load_model(imported).with_settings(tmp_path / "c.npz", quality_gate=False)
    found = model.verify(*(photos / path for path in stored["paths"][[3, 40]]), align="none")
    score = stored["vectors"][3] @ stored["vectors"][40] - stored["offsets"][[3, 40]].mean()
    assert score == pytest.approx(found.score, abs=1e-5) and stored["offsets"].any()
    assert stored["fingerprint"] == model.template_fingerprint != model.info.fingerprint


def test_the_template_of_a_photo_with_several_faces_matches_nothing(
    imported, photos, tmp_path, monkeypatch
):
    settings = {"model": imported, "images": photos, "align": "none"}
    lf.calibrate(**settings, fmr=0.05, method="local", output=tmp_path / "c.npz")
    crop, crowded = Cropper.crop, (photos / "p000/p000_0002.jpg").read_bytes()

    def marked(self, photo, *landmarks):
        return crop(self, photo, *landmarks)._replace(several_faces=read_photo(photo) == crowded)

    monkeypatch.setattr(Cropper, "crop", marked)
    found = lf.embed(**settings, calibration=tmp_path / "c.npz", output=tmp_path / "e.npz")
    scores = found.templates.against(found.templates)
    assert np.flatnonzero(scores.max(axis=1) < -9).tolist() == [1] and found.vectors[1].any()


def test_it_goes_on_where_it_stopped_and_does_again_what_changed(
    imported, photos, tmp_path, monkeypatch
):
    folder = shutil.copytree(photos, tmp_path / "in")
    files = sorted(folder.glob("*/*"))
    for file in files[:10]:  # A whole part with no embedding.
        write(file, b"junk")
    monkeypatch.setattr("lface_tf.models.embed.PART", 10)
    embed_part, done, stop_at = PhotoEmbedder.embed_part, [], [5]

    def counted(self, results):
        if len(done) in stop_at:
            raise KeyboardInterrupt
        done.append(embed_part(self, results))
        return done[-1]

    monkeypatch.setattr(PhotoEmbedder, "embed_part", counted)
    settings = {"model": imported, "images": folder, "align": "none"}
    with pytest.raises(KeyboardInterrupt):
        lf.embed(**settings, output=tmp_path / "out/e.npz")
    assert not (tmp_path / "out/e.npz").exists()
    write(files[25], encoded(pattern(99)))
    os.utime(files[25], (1, 1))
    stop_at.clear()
    lf.embed(**settings, output=tmp_path / "out/e.npz")
    assert len(done) == 10 + 1
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["e.npz"]

    monkeypatch.setattr("lface_tf.models.embed.PART", 1000)
    lf.embed(**settings, output=tmp_path / "whole.npz")
    resumed, whole = np.load(tmp_path / "out/e.npz"), np.load(tmp_path / "whole.npz")
    assert list(resumed) == list(whole) and len(whole["failed_paths"]) == 10
    for name, expected in whole.items():
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(resumed[name], expected, atol=1e-6)
        else:
            np.testing.assert_array_equal(resumed[name], expected)
