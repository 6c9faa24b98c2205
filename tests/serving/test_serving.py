"""Exports, and the commands that run a model."""

import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from PIL import Image
from samples import (
    ROOT,
    encoded,
    pattern,
    python,
    read_metrics,
    serving_library,
    write,
    write_people,
)
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

import lface_tf as lf
from lface_tf import Calibration, load_model
from lface_tf.cli import main
from lface_tf.data.pipeline import Batches
from lface_tf.data.prepare import open_data
from lface_tf.faces.crops import Cropper, SourceImage
from lface_tf.models import model as loading
from lface_tf.models import record
from lface_tf.models.embed import face_set
from lface_tf.models.embedder import TensorFlowEngine
from lface_tf.models.model import LoadedModel
from lface_tf.models.record import ModelInfo
from lface_tf.onnx_session import Session
from lface_tf.serving import export as probes
from lface_tf.serving.signatures import serving_module


@pytest.fixture(scope="module")
def export(trained, photos, tmp_path_factory):
    """A calibrated export, made from the run's own export."""
    folder = tmp_path_factory.mktemp("serving")
    calibrate = [
        f"--model={trained}",
        f"--images={photos}",
        "--fmr=.05",
        "--method=isolation",
        "--threshold_for=everyone",
        f"--output={folder}/c.npz",
    ]
    assert main(["calibrate", *calibrate]) == 0
    publish = [
        f"--model={trained}/export",
        f"--calibration={folder}/c.npz",
        f"--output={folder}/lface",
    ]
    assert main(["export", *publish]) == 0
    return folder / "lface/1"


@pytest.fixture(scope="module")
def served(export):
    loaded = tf.saved_model.load(str(export))

    def call(signature, **inputs):
        outputs = loaded.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}

    return call


@pytest.fixture
def mixed(tmp_path):
    files = {
        "a/1.jpg": ("JPEG", (32, 32)),
        "a/2.png": ("PNG", (90, 61)),
        "b/1.jpg": ("JPEG", (20, 150)),
    }
    return [
        write(tmp_path / "in" / name, encoded(pattern(seed, size), kind))
        for seed, (name, (kind, size)) in enumerate(files.items())
    ]


@pytest.mark.slow
def test_training_evaluation_and_serving_feed_the_same_tensor(tmp_path):
    image = Image.new("RGB", (70, 50), "red")
    image.paste("blue", (35, 0, 70, 50))
    for person in "ab":
        file = write(tmp_path / f"in/{person}/1.jpg", encoded(image))
    data = open_data(str(tmp_path / "in"), tmp_path / "records", 32)
    training = next(iter(Batches(data, np.arange(2), 32, 2).epoch(0)))[0].numpy()[:1]
    assert training[0, 16, 2].argmax() == 0 and training[0, 16, 29].argmax() == 2

    echo = tf.Module()
    echo.embed = tf.function(lambda pixels: tf.reshape(tf.cast(pixels, tf.float32), (-1, 3072)))
    model = LoadedModel(ModelInfo("echo", 32, 3072), TensorFlowEngine(echo))
    model, training = model.with_settings(quality_gate=False), training.reshape(1, 3072)
    np.testing.assert_array_equal(
        face_set(model, Path(), [SourceImage(str(file), "", Path())], "auto")
        .embed([str(file)])
        .vectors,
        training,
    )
    serving = serving_module(model)[1]["serving_default"](tf.constant([file.read_bytes()]))
    np.testing.assert_array_equal(serving["embedding"], training)


def test_served_and_offline_results_agree(served, export, trained, mixed, lface, tmp_path, capfd):
    lface("embed", f"--model={trained}", f"--images={tmp_path}/in", f"--output={tmp_path}/e.npz")
    offline, files = np.load(tmp_path / "e.npz"), [path.read_bytes() for path in mixed]
    assert offline["paths"].tolist() == ["a/1.jpg", "a/2.png", "b/1.jpg"]
    embeddings = served("serving_default", image_bytes=files)["embedding"]
    assert embeddings.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(embeddings, offline["embeddings"], atol=1e-5)

    # With one impostor pair, the threshold that `evaluate` sets is that pair's score.
    pairs = write(tmp_path / "pairs.csv", "path_a,path_b\na/1.jpg,a/2.png\na/2.png,b/1.jpg\n")
    lface(
        "evaluate",
        f"--model={export}",
        f"--images={tmp_path}/in",
        f"--pairs={pairs}",
        "--fmr=0.001",
        f"--output={tmp_path}/out",
    )
    verdict = served("verify", image_a=files[1:2] * 2, image_b=files[:0:-1])
    threshold = read_metrics(tmp_path / "out")["threshold"]
    assert verdict["score"][0] == pytest.approx(threshold, abs=1e-4)
    assert verdict["match"].tolist() == [False, True]
    template = served("template", image_bytes=files[1:])
    stored = template["vector"][0] @ template["vector"][1] - template["offset"].mean()
    assert stored == pytest.approx(verdict["score"][0], abs=1e-5)
    assert main(["verify", f"--model={export.parent}", *map(str, mixed[1:])]) == 3
    said = capfd.readouterr().out
    assert float(said.split()[1]) == pytest.approx(verdict["score"][0], abs=2e-4)
    assert f"{verdict['threshold'][0]:.4f}" in said and "different people" in said


def test_bad_requests_fail_and_never_match(served):
    good = encoded(pattern(0))
    for a, b in (([b"junk"], [b"junk"]), ([good, good[:-99]], [good, good]), ([good] * 3, [good])):
        with pytest.raises(tf.errors.InvalidArgumentError):
            served("verify", image_a=a, image_b=b)


def test_with_no_detector_blank_images_match_nothing(served):
    black, white = (encoded(Image.new("RGB", (50, 40), colour)) for colour in ("black", "white"))
    found = served("verify", image_a=[black, black], image_b=[black, white])
    assert not found["match"].any() and set(found["status_b"]) == {b"low_quality"}


def test_a_model_of_aligned_faces_with_no_detector_refuses_photos(imported):
    model = dataclasses.replace(load_model(imported), detector=None)
    template = serving_module(model)[1]["template"]
    assert template(tf.constant([encoded(pattern(0))]))["status"].numpy().tolist() == [b"ok"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="--detector=yunet"):
        template(tf.constant([encoded(pattern(0, (64, 64)))]))


@pytest.mark.slow
def test_another_model_or_calibration_is_published_only_on_request(
    export, trained, imported, lface, refused, tmp_path
):
    base, cohort = shutil.copytree(export.parent, tmp_path / "served"), export.parents[1] / "c.npz"
    dataclasses.replace(Calibration.load(cohort), threshold=0.123).save(tmp_path / "other.npz")
    publish = ("export", f"--output={base}", f"--model={trained}")
    assert "another model" in refused(*publish[:2], f"--model={imported}")
    assert "this export lacks" in refused(*publish)
    assert "another calibration" in refused(*publish, f"--calibration={tmp_path}/other.npz")
    assert [path.name for path in base.iterdir()] == ["1"]
    lface(*publish, f"--calibration={cohort}")
    lface(*publish, "--replace")
    assert "has no calibration" in refused(*publish, f"--calibration={cohort}")
    assert sorted(path.name for path in base.iterdir()) == ["1", "2", "3"]


@pytest.mark.parametrize("flag", ["threshold", "detector"])
def test_a_forgotten_flag_does_not_reach_the_server(trained, refused, tmp_path, flag):
    version = shutil.copytree(trained / "export/1", tmp_path / "served/1")
    if flag == "threshold":
        record.write_info(version, load_model(trained).with_settings(threshold=0.9).info)
    else:
        (version / record.DETECTOR).write_bytes(b"a detector")
    message = refused("export", f"--model={trained}", f"--output={version.parent}")
    assert flag in message.partition("which this export lacks")[0].rpartition("and it")[2]
    assert record.versions(version.parent) == [version]


def test_a_loose_threshold_of_an_older_run_decides_nothing(trained_copy, export, monkeypatch):
    file, progress = trained_copy / "export/1/assets.extra/lface.json", loading.read_progress
    for fmr, people, threshold in ((0.1, 500, None), (0.001, 60, None), (0.001, 500, 0.25)):
        held = {"threshold": 0.25, "fmr": fmr, "threshold_people": people}
        write(file, json.dumps(json.loads(file.read_text()) | held))
        stored = progress(max((trained_copy / "checkpoints").glob("step-*")))
        stored.history[-1].update(val_threshold=0.25, val_fmr=fmr, val_people=people)
        monkeypatch.setattr(loading, "read_progress", lambda _, stored=stored: stored)
        for source in (trained_copy, trained_copy / "export"):
            assert load_model(source).info.threshold == threshold
    calibrated = load_model(export)
    assert (calibrated.info.fmr, calibrated.info.threshold) == (
        0.05,
        calibrated.calibration.threshold,
    )


def test_an_export_holds_the_embedder_once_and_nothing_of_the_classes(trained):
    version = trained / "export/1"
    stored = sum(path.stat().st_size for path in (version / "variables").iterdir())
    (graph,) = saved_model_pb2.SavedModel.FromString(
        (version / "saved_model.pb").read_bytes()
    ).meta_graphs
    for function in graph.graph_def.library.function:
        constants = [node for node in function.node_def if node.op == "Const"]
        stored += sum(len(node.attr["value"].tensor.tensor_content) for node in constants)
    assert stored == pytest.approx(4 * load_model(trained).backbone.count_params(), rel=0.05)
    for path in (version / "saved_model.pb", version / "assets.extra/lface.json"):
        assert b"p001" not in path.read_bytes() and b"class_weights" not in path.read_bytes()


def test_the_servers_optimiser_is_kept_out_of_decoding_and_in_the_network(export):
    saved = saved_model_pb2.SavedModel.FromString((export / "saved_model.pb").read_bytes())
    spared = {"DecodeJpeg": set(), "Conv2D": set()}
    for function in saved.meta_graphs[0].graph_def.library.function:
        for operation in spared.keys() & {node.op for node in function.node_def}:
            spared[operation].add("_tf_data_function" in function.attr)
    assert spared == {"DecodeJpeg": {True}, "Conv2D": {False}}


def test_metadata_and_warm_up_requests(export, served):
    metadata = json.loads((export / "assets.extra/lface.json").read_text())
    assert (metadata["image_size"], metadata["alignment"], metadata["fmr"]) == (32, "none", 0.05)
    assert metadata["threshold"] == metadata["calibration"]["threshold"]
    assert metadata["calibration"]["threshold_for"] == "everyone"
    signatures = []
    for logged in tf.data.TFRecordDataset(str(export / "assets.extra/tf_serving_warmup_requests")):
        request = prediction_log_pb2.PredictionLog.FromString(logged.numpy()).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        assert served(request.model_spec.signature_name, **inputs)
        signatures.append(request.model_spec.signature_name)
    assert signatures == ["serving_default", "embed_pixels", "template", "verify"]


@pytest.mark.slow
def test_a_version_appears_only_when_it_agrees(trained, lface, refused, tmp_path, monkeypatch):
    (tmp_path / "9").mkdir()
    with monkeypatch.context() as patched:
        patched.setattr(probes.images, "resize", lambda image, size: image.resize((size, size), 0))
        assert "not published" in refused("export", f"--model={trained}", f"--output={tmp_path}")
    lface("export", f"--model={trained}", f"--output={tmp_path}", "--threshold=.5")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "9"]
    assert load_model(tmp_path).info.threshold == 0.5


@pytest.mark.skipif(sys.platform != "linux", reason="the library's name is Linux's")
@pytest.mark.slow
def test_tf_servings_own_loader_runs_the_export(export, served, mixed, tmp_path):
    saved = saved_model_pb2.SavedModel.FromString((export / "saved_model.pb").read_bytes())
    library = serving_library()
    for name, output in (("serving_default", "embedding"), ("verify", "score")):
        signature = saved.meta_graphs[0].signature_def[name]
        given = dict(zip(sorted(signature.inputs), (mixed, mixed[::-1]), strict=False))
        inputs = {signature.inputs[key].name: list(map(str, files)) for key, files in given.items()}
        request = json.dumps({"inputs": inputs, "outputs": [signature.outputs[output].name]})
        loader = ROOT / "tests/programs/session_loader.py"
        printed = python("-I", "-S", loader, library, export, write(tmp_path / "r.json", request))
        found = json.loads(printed.split("output ")[-1])
        expected = served(
            name, **{k: [f.read_bytes() for f in files] for k, files in given.items()}
        )
        np.testing.assert_allclose(found, expected[output].ravel(), atol=1e-5)


def test_the_real_server(export, served, mixed):
    server = os.environ.get("LFACE_MODEL_SERVER") or shutil.which("tensorflow_model_server")
    if not server:
        pytest.skip("tensorflow_model_server is not on PATH, and LFACE_MODEL_SERVER is not set")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        grpc, rest = a.getsockname()[1], b.getsockname()[1]
    process = subprocess.Popen([
        server, f"--port={grpc}", f"--rest_api_port={rest}", "--model_name=lface",
        f"--model_base_path={export.parent}", "--grpc_max_threads=64",
    ])  # fmt: skip
    try:
        for _ in range(120):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{rest}/v1/models/lface")
                break
            except OSError:
                time.sleep(0.5)
        a, b = ([path.read_bytes()] for path in mixed[:2])
        expected = served("verify", image_a=a, image_b=b)["score"][0]
        for client, port in (("rest", rest), ("grpc", grpc)):
            script = ROOT / f"examples/{client}_client.py"
            printed = python(script, f"--server=127.0.0.1:{port}", *mixed[:2])
            assert json.loads(printed.splitlines()[-1])["score"] == pytest.approx(
                expected, abs=1e-4
            )
    finally:
        process.kill()
        process.wait()


def run_onnx(path, pixels):
    names = [output.name for output in onnx.load(path).graph.output]
    return dict(zip(names, Session(path.read_bytes()).run(pixels), strict=True))


def run_litert(path, pixels):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(str(path)).get_signature_runner()(pixels=pixels)


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("kind", "run"), [("onnx", run_onnx), ("litert", run_litert)])
def test_portable_exports_agree_in_their_own_runtime(
    kind, run, calibrated, trained, export, photos, lface, tmp_path
):
    source = export if calibrated else trained
    said = lface("export", f"--model={source}", f"--format={kind}", f"--output={tmp_path}/m")
    pixels = np.stack([Cropper(32).crop(p).pixels for p in photos.glob("p001/*")])
    pixels[0], pixels[1] = 0, np.random.default_rng(0).integers(256, size=pixels[1].shape)
    model, found = load_model(source), run(tmp_path / "m", pixels.astype("f4"))
    expected = {"embedding": load_model(trained).embed(pixels)}
    if calibrated:
        expected["vector"], expected["offset"] = model.embed_photos(list(pixels)).templates
        assert (expected["offset"] == 100).tolist() == [True, True, False, False, False, False]
        assert expected["offset"][2:].any() and f"{model.info.threshold:.6f}" in said
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-4)


def test_litert_refuses_a_calibration_that_it_would_lose(export, tmp_path):
    model = load_model(export)
    second = dataclasses.replace(model, info=dataclasses.replace(model.info, image_size=16))
    config = probes.ExportConfig(model=export, format="litert", output=tmp_path / "m")
    with pytest.raises(lf.LfaceError, match="LiteRT cannot hold"):
        probes._export_file(dataclasses.replace(model, appearance=second), config)


@pytest.mark.slow
def test_a_channels_first_file_is_what_insightface_and_opencv_feed(
    trained, export, refused, tmp_path
):
    """Both give raw RGB, channels first. InsightFace does so only if it finds these two names."""
    file = lf.export(model=trained, format="onnx", channels_first=True, output=tmp_path / "m.onnx")
    graph, pixels = onnx.load(file).graph, np.array([pattern(seed) for seed in range(3)])
    assert {"Sub", "Mul"} <= {node.name[:3] for node in graph.node[:8]}
    (found,) = run_onnx(file, pixels.transpose(0, 3, 1, 2).astype("f4")).values()
    np.testing.assert_allclose(found, load_model(trained).embed(pixels), atol=1e-4)
    publish = ("export", "--channels_first", f"--model={export}", f"--output={tmp_path}/other")
    assert "format=onnx" in refused(*publish)
    assert "without its calibration" in refused(*publish, "--format=onnx")


def test_a_transformers_attention_and_gelu_reach_onnx(tmp_path):
    pixels, layers = keras.Input((16, 16, 3)), keras.layers
    x = layers.Reshape((4, 8))(layers.Conv2D(8, 8, 8)(layers.Rescaling(1 / 255)(pixels)))
    x = layers.Dense(8, "gelu")(layers.MultiHeadAttention(2, 4)(x, x) + x)
    network = keras.Model(pixels, layers.Flatten()(layers.Dense(2, "gelu")(x)))
    lf.import_model(network, output=tmp_path / "model")
    file = lf.export(model=tmp_path / "model", format="onnx", output=tmp_path / "m.onnx")
    crops = np.array([pattern(0, (16, 16))], "f4")
    expected = keras.ops.normalize(network(crops))
    np.testing.assert_allclose(run_onnx(file, crops)["embedding"], expected, atol=1e-4)


def test_mistakes_with_a_model(trained, trained_copy, export, mixed, refused, tmp_path):
    assert "neither a run folder nor" in refused("verify", f"--model={tmp_path}", *mixed[:2])
    assert "two photos" in refused("verify", f"--model={trained}", mixed[0])
    bad = write(tmp_path / "bad.jpg", b"junk")
    assert "bad.jpg: not an image" in refused("verify", f"--model={trained}", mixed[0], bad)
    max((trained_copy / "checkpoints").iterdir()).unlink()
    stale = (f"--model={trained_copy}", f"--calibration={export.parents[1]}/c.npz")
    assert "made for another model" in refused("verify", *stale, *mixed[:2])


def test_photos_with_no_face_are_counted_by_group(trained, lface, tmp_path):
    folder = write_people(tmp_path / "in", people=4, images=3, size=112, first=20)
    points = " 38 52 74 52 56 72 42 92 71 92"
    lines = [f"{path.relative_to(folder)}{points}" for path in sorted(folder.glob("*/*"))[1:]]
    attributes = write(tmp_path / "a.csv", "person,g\np020,x\np021,x\np022,z\n")
    said = lface(
        "evaluate", f"--model={trained}", f"--images={folder}", f"--output={tmp_path}/out",
        f"--landmarks={write(tmp_path / 'l.txt', chr(10).join(lines))}",
        f"--attributes={attributes}",
    )  # fmt: skip
    groups = read_metrics(tmp_path / "out")["groups"]
    assert [(groups[name]["no_face"], groups[name]["images"]) for name in "xz"] == [(1, 6), (0, 3)]
    assert "trained with alignment 'none'" in said


def test_the_real_bin_evaluates(trained, reference, lface, tmp_path):
    lface(
        "evaluate",
        f"--model={trained}",
        f"--pairs={reference}/formats/small_lfw.bin",
        f"--output={tmp_path}",
    )
    result = read_metrics(tmp_path)
    assert (result["genuine"], result["impostor"], result["eer"]) == (10, 0, None)
