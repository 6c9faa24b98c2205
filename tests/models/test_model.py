"""The loaded model over any engine, and the codes of its photos."""

import dataclasses
import io
import types
import warnings

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from graphs import Graph, embedder
from samples import ROOT, encoded, pattern, python, write

import lface_tf as lf
from lface_tf.faces.crops import Cropper
from lface_tf.formats import images
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.formats.images import read_photo
from lface_tf.models.embedder import TensorFlowEngine, fingerprint, named_variables, new_backbone
from lface_tf.models.record import ModelInfo
from lface_tf.onnx_session import OnnxEmbedder, Session, without_prelu


class Corners:
    """An engine from outside the package."""

    def describe(self, pixels):
        rows = pixels[:, ::7, ::7].reshape(len(pixels), -1) + np.float32(1)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True), None


@pytest.fixture
def model():
    return lf.LoadedModel(ModelInfo("corners", 8, 12, fingerprint="f"), Corners())


def test_a_model_needs_only_an_engine_and_never_changes(model):
    photo = encoded(pattern(0))
    strict = model.with_settings(threshold=0.9, quality_gate=False)
    assert strict.verify(photo, photo).match and model.verify(photo, photo).match is None
    assert model.info.quality_gate and not strict.info.quality_gate
    assert strict.embedder is model.embedder and not hasattr(model, "__dict__")
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.info = strict.info


@pytest.mark.parametrize("method", ["", "isolation"])
def test_the_zeros_of_a_refused_photo_become_a_template_that_matches_nothing(model, method):
    faces = np.random.default_rng(0).normal(size=(60, 12))
    if method:
        model = model.with_settings(lf.Calibration.fit(faces, range(60), fmr=0.1, method=method))
    embeddings = model.embed_photos([b"", b"", encoded(pattern(0))]).embeddings
    for maker in filter(None, (model, model.calibration)):
        templates = maker.templates(embeddings)
        scores = templates.against(templates)
        assert scores[:2].max() < -9 < scores[2, 2]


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


def test_open_files_are_photos_and_the_rest_get_their_codes(model, tmp_path):
    image, written = pattern(0), io.BytesIO()
    image.save(written, "PNG")
    path = write(tmp_path / "a.png", written.getvalue())
    with path.open("rb") as file, path.open() as text, (tmp_path / "huge").open("wb") as huge:
        huge.truncate(images.MAX_BYTES + 1)
        assert model.embed_photos(file).status == ["ok"]
        found = model.embed_photos([image, written, file, text, "a\0b", tmp_path / "huge"])
    assert found.status == ["ok"] * 3 + ["unreadable"] * 2 + ["too_large"]
    assert (found.embeddings[:3] == found.embeddings[0]).all()
    assert model.embed_photos(file).status == model.embed_photos(None).status == ["unreadable"]
    assert "channels last" in model.embed_photos(np.asarray(image).transpose(2, 0, 1)).reasons[0]


def test_threads_keep_the_order_and_the_filter_of_warnings(model, monkeypatch):
    photos = [pattern(seed) for seed in range(70)]
    expected = [model.embed_photos(photo).embeddings[0] for photo in photos]

    def camera():
        frame = np.zeros_like(photos[0])
        for photo in photos:
            frame[:] = photo
            yield frame

    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "4")
    filters = list(warnings.filters)
    for given in (camera(), [encoded(photo, "PNG") for photo in photos]):
        np.testing.assert_array_equal(model.embed_photos(given).embeddings, expected)
    assert warnings.filters == filters


def test_every_face_has_its_box_status_and_template(imported):
    model, grain = lf.load_model(imported), np.random.default_rng(0).integers(99, 255, (96, 96, 3))
    (face,), main = model.find_faces(grain), model.embed_photos(grain)
    assert face.status == "ok" and face.template.against(main.templates).shape == (1, 1)
    assert face.box[0] + face.box[2] / 2 == pytest.approx(48, abs=4)
    (poor,) = model.find_faces(np.full((96, 96, 3), 200))
    assert poor.status == "low_quality" and poor.template.against(face.template) < -9
    assert model.find_faces(np.zeros((96, 96, 3), np.uint8)) == []
    with pytest.raises(lf.LfaceError) as raised:
        model.find_faces(b"not a photo")
    assert raised.value.status == "unreadable"


def test_a_tensorflow_engine_embeds_without_tf32_and_restores_it():
    enabled, seen = tf.config.experimental.tensor_float_32_execution_enabled, []

    def describe(pixels):
        seen.append(enabled())
        return tf.ones((len(pixels), 2))

    TensorFlowEngine(types.SimpleNamespace(describe=describe)).describe(np.ones((2, 8, 8, 3)))
    assert seen == [False] and enabled()


def test_raw_embeddings_keep_their_length(imported):
    model = lf.load_model(imported)
    pixels = np.array([pattern(seed) for seed in range(3)])
    expected = model.backbone(pixels.astype("f4")).numpy()
    assert np.abs(np.linalg.norm(expected, axis=1) - 1).min() > 0.1
    for engine in (model, TensorFlowEngine(model.graph)):
        np.testing.assert_allclose(engine.embed_raw(pixels), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(lf.LfaceError, match="older release"):
        TensorFlowEngine(tf.Module()).embed_raw(pixels)


def test_dropout_changes_training_and_neither_the_weights_nor_the_fingerprint():
    info, pixels = (
        ModelInfo("small", 16, 4),
        np.array([pattern(s, (16, 16)) for s in range(4)], "f4"),
    )
    plain, dropping, another = (new_backbone(info, dropout=share) for share in (0, 0.5, 0.5))
    dropping.set_weights(plain.get_weights())
    assert fingerprint(dropping, info) == fingerprint(plain, info)
    names = [set(named_variables("", network)) for network in (plain, dropping, another)]
    assert names[0] < names[1] == names[2]
    np.testing.assert_array_equal(dropping(pixels), plain(pixels))
    assert not np.allclose(dropping(pixels, training=True), plain(pixels, training=True))


def test_onnx_runtimes_telemetry_is_off_before_it_is_imported():
    program = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def stop_at_onnxruntime(event, details):
    if event == "import" and details[0] == "onnxruntime":
        print("disabled:", os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(stop_at_onnxruntime)
import lface_tf.onnx_session
"""
    assert "disabled: 1" in python("-c", program)


def test_prelu_is_rewritten_to_the_same_function():
    g = Graph(["n", 3, 8, 8])
    x = g.PRelu(g.conv("x", 3, 16), g.random.uniform(-2, 2, (16, 1, 1)))
    x = g.PRelu(g.PRelu(x, g.random.uniform(-2, 2, (1, 16, 1, 1))), g.random.uniform(size=8))
    graph = g.model(y=x).SerializeToString()
    rewritten, given = without_prelu(graph), g.random.normal(size=(2, 3, 8, 8)).astype("f4")
    assert rewritten.count(b"PRelu") == 1
    np.testing.assert_allclose(Session(rewritten).run(given), Session(graph).run(given), atol=1e-5)


def test_a_gpus_provider_is_asked_for_where_it_is_installed(monkeypatch):
    asked, start = [], onnxruntime.InferenceSession

    def on_the_cpu(graph, options, providers):
        asked.extend(providers)
        return start(graph, options, providers[-1:])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: asked.append("libraries"))
    OnnxEmbedder(embedder().SerializeToString()).describe(np.ones((1, 3, 32, 32)))
    assert asked == [
        "libraries",
        ("CUDAExecutionProvider", {"use_tf32": "0"}),
        ("CPUExecutionProvider", {}),
    ]


@pytest.mark.slow
def test_an_imported_model_needs_no_tensorflow_and_outlives_a_fork(imported, photos, tmp_path):
    program = ROOT / "tests/programs/without_tensorflow.py"
    assert "done" in python(program, imported, photos, tmp_path, TF_NUM_INTRAOP_THREADS="2")


@pytest.mark.slow
def test_prepare_and_embed_count_the_photos_with_a_larger_face(
    imported, photos, tmp_path, monkeypatch, lface
):
    crowded, crop = (photos / "p001/p001_0002.jpg").read_bytes(), Cropper.crop
    monkeypatch.setattr(
        Cropper,
        "crop",
        lambda *given: crop(*given)._replace(several_faces=read_photo(given[1]) == crowded),
    )
    detector = f"--detector={imported}/detector.onnx"
    said = lface("prepare", f"--source={photos}", f"--output={tmp_path}/data", detector)
    assert "'p001/p001_0002.jpg'" in said
    lf.embed(model=imported, images=photos, quality_gate=False, output=tmp_path / "e.npz")
    assert read_embeddings(tmp_path / "e.npz").several_faces == {"p001/p001_0002.jpg"}
