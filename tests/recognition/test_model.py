"""The loaded model over any engine, and the codes of its photos."""

import dataclasses

import numpy as np
import pytest
from samples import encoded, pattern

import lface_tf as lf
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.runs.spec import EmbedderSpec


class Corners:
    """An engine from outside the package."""

    def describe(self, pixels):
        rows = pixels[:, ::7, ::7].reshape(len(pixels), -1) + np.float32(1)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True), None


@pytest.fixture
def model():
    return lf.LoadedModel(ModelInfo(EmbedderSpec("corners", 8, 12), "f", "m"), Corners())


def test_a_model_needs_only_an_engine_and_never_changes(model):
    photo = encoded(pattern(0))
    strict = model.with_settings(threshold=0.9, quality_gate=False)
    assert strict.verify(photo, photo).match and model.verify(photo, photo).match is None
    assert model.info.quality_gate and not strict.info.quality_gate
    assert strict.embedder is model.embedder and not hasattr(model, "__dict__")
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.info = strict.info


def test_the_codes_of_a_file_that_stored_only_reasons(tmp_path):
    reasons = {
        "no face found": "no_face",
        "no face good enough: blurred": "low_quality",
        "more than 80,000,000 pixels": "too_large",
        "empty file": "unreadable",
    }
    stored = {"failed_paths": list("bcde"), "failed_reasons": list(reasons)}
    np.savez(tmp_path / "e.npz", paths=["a"], embeddings=[[1.0]], **stored)
    failures = read_embeddings(tmp_path / "e.npz").failures.values()
    assert {failure.reason: failure.status for failure in failures} == reasons
