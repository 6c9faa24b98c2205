"""Each private API works where it is, and costs a warning where it is gone."""

import re

import keras
import tensorflow as tf
from samples import ROOT
from tensorflow.python.data.ops import multi_device_iterator_ops

from lface_tf.data.pipeline import untuned
from lface_tf.runtime import changed_device_datasets, nested_layers


def test_layers_are_found_at_any_depth_with_or_without_the_private_walk(monkeypatch, caplog):
    inner, hidden = keras.layers.Dense(2), keras.layers.Dense(2)
    wrapper = keras.layers.TimeDistributed(hidden)
    model = keras.Sequential([keras.Sequential([inner]), wrapper])
    assert {model, inner, wrapper, hidden} < set(nested_layers(model))
    assert not caplog.text
    monkeypatch.delattr(keras.Layer, "_flatten_layers")
    monkeypatch.setattr(keras.Sequential, "layers", property(lambda self: self._layers))
    assert set(nested_layers(model)) == {model, model.layers[0], inner, wrapper}
    assert "inside custom layers are not found" in caplog.text


def test_device_iterators_are_made_without_the_autotuner(monkeypatch, caplog):
    tuned, iterate = [], tf.data.Dataset.__iter__

    def spy(dataset):
        tuned.append(dataset.options().autotune.enabled)
        return iterate(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", spy)
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    dataset = strategy.distribute_datasets_from_function(
        lambda _: tf.data.Dataset.range(2).batch(1)
    )
    with changed_device_datasets(untuned):
        iter(dataset)
    iter(dataset)
    assert tuned == [False, None]

    monkeypatch.delattr(multi_device_iterator_ops, "_create_device_dataset")
    with changed_device_datasets(untuned):
        assert "an epoch can take a minute to end" in caplog.text


def test_no_other_module_imports_a_private_package():
    private = re.compile(r"tensorflow\.python|keras\.src|__internal__")
    modules = (ROOT / "lface_tf").rglob("*.py")
    assert [p.name for p in modules if private.search(p.read_text("utf-8"))] == ["runtime.py"]
