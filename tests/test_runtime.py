"""A back end that the user chose for Keras is kept, or they are told."""

import os
import sys
from unittest.mock import Mock

import keras
import pytest

import lface_tf as lf
from lface_tf.runtime import start_tensorflow


@pytest.mark.parametrize("keras_is_loaded", [True, False])
def test_starting_tensorflow_keeps_the_back_end_or_warns(keras_is_loaded, monkeypatch, caplog):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    hidden = {"tensorflow"} if keras_is_loaded else {"tensorflow", "keras"}
    modules = sys.modules.keys() - hidden
    monkeypatch.setattr("lface_tf.runtime.sys", Mock(modules=modules, stderr=sys.stderr))
    start_tensorflow()
    assert os.environ["KERAS_BACKEND"] == ("jax" if keras_is_loaded else "tensorflow")
    assert ("KERAS_BACKEND is jax" in caplog.text) != keras_is_loaded


def test_training_under_another_back_end_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(lf.LfaceError, match="running on jax"):
        lf.train(data="demo", run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
