"""A back end that the user chose for Keras is kept, or they are told."""

import os
import sys
from unittest.mock import Mock

import keras
import pytest
import tensorflow as tf

import lface_tf as lf
from lface_tf.runtime import exact_float32, start_tensorflow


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


def test_tf32_stays_off_until_the_last_of_overlapping_embeddings_ends():
    is_on = tf.config.experimental.tensor_float_32_execution_enabled
    first, second = exact_float32(), exact_float32()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert not is_on()
    second.__exit__(None, None, None)
    assert is_on()
