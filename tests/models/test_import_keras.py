"""A user's Keras model, from a file or from memory, as a model of ours."""

import json
import zipfile

import keras
import numpy as np
import pytest
from keras import layers
from samples import write

import lface_tf as lf
from lface_tf.metrics.templates import unit
from lface_tf.models import scaling
from lface_tf.models.import_keras import convert_keras, open_embedder, scales_itself
from lface_tf.models.scaling import Convention
from lface_tf.training.init_from import open_init_from

PIXELS = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)


def small(*first, last=(), side=32):
    body = [layers.Conv2D(5, 4, 4), layers.GlobalAveragePooling2D(), layers.Dense(8)]
    return keras.Sequential([keras.Input((side, side, 3)), *first, *body, *last])


def saved(model, tmp_path):
    model.save(tmp_path / "m.keras")
    return tmp_path / "m.keras"


@pytest.fixture(scope="module")
def transferred():
    """As in transfer learning: a nested backbone of any size, which pools its own map."""
    keras.utils.set_random_seed(0)
    inner = keras.Input((None, None, 3))
    maps = layers.BatchNormalization()(layers.Conv2D(6, 4, 4, activation="relu")(inner))
    backbone = keras.Model(inner, layers.GlobalAveragePooling2D()(maps))
    pixels = keras.Input((32, 32, 3))
    embeddings = layers.Dense(8)(backbone(pixels / 127.5 - 1, training=False))
    return keras.Model(pixels, embeddings), backbone


@pytest.mark.slow
def test_a_file_becomes_a_folder_that_gives_its_embeddings_and_features(
    transferred, lface, tmp_path
):
    embedder, backbone = transferred
    said = lface("import", saved(embedder, tmp_path), "--detector=none", f"--output={tmp_path}/m")
    assert "Warning" not in said
    model = lf.load_model(tmp_path / "m")
    embeddings, features = model.embed_with_features(PIXELS)
    np.testing.assert_allclose(embeddings, unit(embedder(PIXELS)), atol=1e-5)
    np.testing.assert_allclose(features, backbone(PIXELS / 127.5 - 1), atol=1e-5)
    assert model.info.spec.alignment == "none"
    assert open_init_from(tmp_path / "m").spec == model.info.spec

    again = lf.import_model(embedder, output=tmp_path / "m", overwrite=True)
    assert again.info.fingerprint == model.info.fingerprint


def test_a_file_gets_yunet_unless_the_user_says_otherwise(refused, tmp_path):
    file = saved(small(layers.Rescaling(1 / 255)), tmp_path)
    assert "Cannot download yunet" in refused("import", file, f"--output={tmp_path}/m")
    assert not (tmp_path / "m").exists()


class OwnHead(lf.ArcFace):
    """Not registered, as a researcher's is not in `lface import`."""


@pytest.mark.parametrize("kind", ["two inputs", "FaceModel"])
def test_the_head_is_dropped_without_its_class(kind, tmp_path):
    embedder, labels = small(), keras.Input((), dtype="int32")
    if kind == "FaceModel":
        model = lf.FaceModel(embedder, OwnHead(4))
    else:
        pixels = keras.Input((32, 32, 3))
        model = keras.Model([labels, pixels], OwnHead(4)(embedder(pixels), labels))
    found = open_embedder(saved(model, tmp_path))
    np.testing.assert_array_equal(found(PIXELS), embedder(PIXELS))
    assert found.count_params() == embedder.count_params()


@pytest.mark.slow
def test_what_the_user_says_of_a_network_is_stored_with_it(tmp_path):
    pixels = keras.Input((None, None, 3))
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(5, 4, 4, dtype="mixed_float16")(pixels))
    heads = {"other": layers.Dense(8)(pooled), "wanted": layers.Dense(6)(pooled)}
    network = keras.Model(pixels, heads)
    said = {"mean": (104, 117, 123), "std": 58, "channels": "bgr", "image_size": 32}
    model = lf.import_model(network, output_name="wanted", output=tmp_path / "m", **said)
    expected = network((PIXELS[..., ::-1] - np.array([104, 117, 123])) / 58)["wanted"]
    np.testing.assert_allclose(model.embed(PIXELS), unit(expected), atol=5e-3)
    assert network.layers[1].compute_dtype == "float16"  # The user's own is left as it was.


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (layers.Rescaling(1 / 255), True),
        (layers.Normalization(mean=120.0, variance=1.0), True),
        (layers.Rescaling(2, -1), False),
        (layers.Normalization(mean=0.45, variance=0.05), False),
        (layers.RandomFlip(), False),
    ],
)
def test_a_model_that_scales_its_own_pixels_is_told_from_one_that_does_not(first, expected):
    assert scales_itself(keras.Sequential([keras.Input((32, 32, 3)), small(first)]), 32) == expected


@pytest.mark.slow
def test_scaling_that_was_done_outside_is_found_or_warned_of(tmp_path, monkeypatch, caplog):
    model = small()
    model.set_weights(
        [
            weights + np.random.default_rng(0).normal(0, 0.01, weights.shape)
            for weights in model.get_weights()
        ]
    )
    file = saved(model, tmp_path)  # An untrained network would not be tried on faces.
    with pytest.raises(lf.LfaceError, match="No scaling tells"):
        convert_keras(file, Convention())
    assert open_init_from(file).spec.embedding_size == 8
    assert "--scaling" in caplog.text

    separations = iter([0.1, 0.3, 4.0, 1.0, 0.1, 0.2])
    monkeypatch.setattr(scaling, "separation", lambda embeddings: next(separations))
    origin = open_init_from(file)
    stored = keras.saving.load_model(origin.network)
    expected = keras.saving.load_model(file)(PIXELS / 127.5 - 1)
    np.testing.assert_allclose(stored(PIXELS), expected, atol=1e-5)


class Unregistered(layers.Identity):
    pass


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: small(layers.Lambda(keras.ops.abs)), "Lambda.*keras.ops"),
        (lambda: small(Unregistered()), "Unregistered.*register_keras_serializable"),
        (lambda: small(last=[layers.Softmax()]), "probabilities"),
        (lambda: keras.Sequential([keras.Input((32, 32, 3)), layers.Conv2D(2, 1)]), "a vector"),
        (lambda: keras.Sequential([keras.Input((32, 32, 1)), layers.Flatten()]), "colour"),
        (lambda: keras.Sequential([layers.Dense(2)]), "no weights yet"),
    ],
)
def test_a_model_that_cannot_be_taken_is_refused_with_the_cure(make, said, tmp_path):
    with pytest.raises(lf.LfaceError, match=said):
        lf.import_model(make(), scaling="raw", output=tmp_path / "m")
    assert not (tmp_path / "m").exists()


def test_no_code_is_run_even_where_safe_mode_is_switched_off(tmp_path, refused, monkeypatch):
    file = saved(small(layers.Lambda(lambda x: x + 1)), tmp_path)
    monkeypatch.setattr(keras.saving, "load_model", lambda *_, **__: pytest.fail("It was loaded."))
    assert "Lambda" in refused("import", file, f"--output={tmp_path}/m")
    assert "cut short" in refused(
        "import", write(file, file.read_bytes()[:900]), f"--output={tmp_path}/m"
    )
    with zipfile.ZipFile(tmp_path / "renamed.zip", "w") as archive:
        archive.writestr("config.json", json.dumps({"class_name": "TFSMLayer"}))
    assert "TFSMLayer" in refused("import", tmp_path / "renamed.zip", f"--output={tmp_path}/m")
