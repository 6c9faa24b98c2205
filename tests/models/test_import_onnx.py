"""`lface import`, the hub, and what an imported model can do."""

import dataclasses
import hashlib
import http.server
import json
import re
import shutil
import threading

import huggingface_hub
import numpy as np
import onnx
import pytest
from graphs import Graph, embedder, write_detector, write_embedder
from samples import python, write

import lface_tf as lf
from lface_tf.errors import LfaceError
from lface_tf.formats import networks as onnx_file
from lface_tf.models import hub, scaling
from lface_tf.models.import_model import ImportConfig
from lface_tf.models.import_onnx import Input, check_translation, taking_pixels
from lface_tf.models.scaling import SCALINGS
from lface_tf.onnx_session import OnnxEmbedder

COMMIT = "0" * 40
PIXELS = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)


def test_both_engines_give_the_same_embeddings_and_features(imported):
    model = lf.load_model(imported)
    for ours, theirs in zip(
        model.graph.describe(PIXELS), model.embed_with_features(PIXELS), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert model.backbone.get_layer("trunk").output.shape == (None, 4, 4, 16)


def test_an_imported_model_embeds_crops_with_no_framework(imported):
    program = f"""
import sys, numpy as np, lface_tf as lf
lf.load_model({str(imported)!r}).embed(np.zeros((1, 32, 32, 3), np.uint8))
print("loaded:", list({{"tensorflow", "keras"}} & set(sys.modules)))
"""
    assert "loaded: []" in python("-c", program)


@pytest.mark.parametrize("kind", ["onnx", "litert"])
def test_it_exports_to_the_portable_formats(imported, tmp_path, kind):
    """Each export checks itself against the offline model, in its own runtime."""
    assert lf.export(model=imported, format=kind, output=tmp_path / "m").stat().st_size > 60_000


@pytest.mark.slow
def test_our_own_mirrored_export_comes_back_as_layers(trained_copy, tmp_path, lface):
    record = json.loads((trained_copy / "run.json").read_text())
    record["spec"]["mirror"] = True
    write(trained_copy / "run.json", json.dumps(record))
    file = lf.export(model=trained_copy, format="onnx", output=tmp_path / "own.onnx")
    assert b"ReverseSequence" not in file.read_bytes()  # OpenCV has no such operator.
    assert "Warning" not in lface("import", file, f"--output={tmp_path}/m")
    ours, back = lf.load_model(trained_copy), lf.load_model(tmp_path / "m")
    assert back.info.spec == dataclasses.replace(ours.info.spec, backbone="onnx")
    (found, features), (expected, own) = (m.embed_with_features(PIXELS) for m in (back, ours))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    # The graph is cut after the neck's BatchNorm, which a calibration standardises away.
    norm = ours.backbone.get_layer("neck").get_layer("features_norm")
    np.testing.assert_allclose(features, norm(own[:, None, None])[:, 0, 0], atol=1e-4)


def test_a_graph_with_no_translation_does_all_but_train_and_export(
    photos, prepared, lface, refused, tmp_path
):
    g = Graph([1, 3, 32, 32])
    x = g.dense(g.Softmax(g.Reshape(g.Mul("x", 0.01), [1, 3072])), 3072)
    onnx.save(g.model((x, [1, 16]), (g.ReduceL2(x, axes=[1]), [1, 1])), tmp_path / "vit.onnx")
    flags = ("--scaling=raw", "--detector=none", f"--output={tmp_path}/m")
    said = lface("import", tmp_path / "vit.onnx", *flags)
    assert "ONNX Runtime alone" in said and "assumed to be in RGB" in said
    model = f"--model={tmp_path}/m"
    found = lf.embed(model=tmp_path / "m", images=photos, align="none", output=tmp_path / "e.npz")
    assert found.vectors.shape == (96, 16) and found.features is None
    assert "Softmax" in refused("export", model, f"--output={tmp_path}/export")
    start = (f"--init_from={tmp_path}/m", f"--data={prepared}", f"--run_dir={tmp_path}/run")
    assert "Softmax" in refused("train", *start)


@pytest.mark.parametrize("name", SCALINGS)
def test_each_scaling_is_what_its_name_says(name):
    g = Graph(["n", 3, 32, 32])
    model = g.model((g.Flatten(g.GlobalAveragePool("x")), ["n", 3]))
    colour, unit = np.array([200, 100, 30]), np.array([200, 100, 30]) / 255
    expected = {
        "raw": colour,
        "unit": unit,
        "centered": 2 * unit - 1,
        "imagenet": (unit - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    }[name]
    taking = taking_pixels(model, Input(32, 32, True), SCALINGS[name], "rgb")
    graph = OnnxEmbedder(taking.SerializeToString())
    found = graph.describe(np.broadcast_to(colour, (1, 32, 32, 3)))[0][0]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"mean": "127.5"}, ([127.5], [1])),
        ({"mean": 0.5, "std": 1}, ([127.5], [255])),
        ({"mean": "[0.2, 0.4, 0.6]", "std": "(0.2)"}, ([51, 102, 153], [51])),
        ({"mean": np.array([104, 117, 123]), "channels": "bgr"}, ([123, 117, 104], [1])),
        ({"std": "255"}, ([0], [255])),
        ({"mean": "127,5"}, "one number or three"),
        ({"mean": "nan"}, "one number or three"),
        ({"mean": 0.5, "std": 128}, "different units"),
        ({"mean": 128, "std": 0.5}, "different units"),
        ({"std": 0}, "above 0"),
        ({"mean": 128, "scaling": "raw"}, "not both"),
    ],
)
def test_a_mean_and_a_deviation_are_read_as_they_are_pasted(given, expected):
    if isinstance(expected, str):
        with pytest.raises(LfaceError, match=expected):
            ImportConfig("m.onnx", output="m", **given)
    else:
        assert ImportConfig("m.onnx", output="m", **given).mean_and_std() == expected


@pytest.mark.slow
def test_a_float16_model_with_two_squeezed_outputs_becomes_layers(tmp_path):
    g = Graph([1, 3, 32, 32])
    kernel = g.weights(6, 3, 4, 4).astype("f2")
    half = g.Cast("x", to=onnx.TensorProto.FLOAT16)
    pooled = g.GlobalAveragePool(g.Relu(g.Conv(half, kernel, strides=[4, 4])))
    pooled = g.Cast(pooled, to=onnx.TensorProto.FLOAT)
    other, wanted = g.Squeeze(g.Neg(pooled)), g.Reshape(pooled, [-1])
    onnx.save(g.model((other, [6]), (wanted, [6])), tmp_path / "m.onnx")
    settings = {"source": tmp_path / "m.onnx", "mean": 100, "std": 50, "output": tmp_path / "m"}
    with pytest.raises(LfaceError, match="several vectors"):
        lf.import_model(**settings)
    with pytest.raises(LfaceError, match=f"output_name.*{other}, {wanted}"):
        lf.import_model(output_name="fc1", **settings)
    model = lf.import_model(output_name=wanted, detector="none", **settings)
    patches = ((PIXELS - 100.0) / 50).reshape(5, 8, 4, 8, 4, 3)
    expected = np.einsum("nrycxd,fdyx->nrcf", patches, kernel).clip(0).mean((1, 2))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for found in (model.embed(PIXELS), model.graph.embed(PIXELS)):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_scaling_is_chosen_only_when_it_is_good_and_clear(refused, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(scaling._log, "warning", lambda text, *parts: warnings.append(text % parts))

    def choose(separations):
        return scaling.choose(lambda candidate: separations.get(candidate.name, 0.1)).name

    assert choose({"unit": 2.4, "centered": 4.5}) == "centered" and not warnings
    assert choose({"centered": 4.0, "mean=127.5 std=255": 4.5}) == "centered"
    assert "`std=255`" in warnings[0]
    with pytest.raises(LfaceError, match="unclear, as centered and unit"):
        choose({"unit": 4.2, "centered": 4.5})
    said = refused("import", write_embedder(tmp_path / "m.onnx"), f"--output={tmp_path}/m")
    assert "No scaling tells" in said and "imagenet" in said
    assert not (tmp_path / "m").exists()


def custom_operator(path):
    model = embedder()
    model.graph.node[0].domain = "com.example"
    onnx.save(model, path)


def weights_elsewhere(path):
    onnx.save(embedder(), path, save_as_external_data=True, location="w.bin")
    assert onnx_file.read_onnx(path).ByteSize() > 60_000
    model = onnx.load(path, load_external_data=False)
    shutil.move(path.parent / "w.bin", path.parents[1])
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../w.bin" if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def weights_cut_short(path):
    onnx.save(embedder(), path, save_as_external_data=True, location="w.bin")
    write(path.parent / "w.bin", (path.parent / "w.bin").read_bytes()[:-4])


def too_large(path):
    with path.open("wb") as file:
        file.truncate(onnx_file.MAX_BYTES + 1)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (embedder().SerializeToString()[:30_000], "cut short"),
        (b"", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\nl\xfc\x9c", "PyTorch checkpoint"),
        (b"\xef\xbb\xbf\r\n\n <!DOCTYPE html>", "a web page"),
        (b"\x89HDF\r\n", "save it as .keras"),
        (custom_operator, "com.example.Sub"),
        (weights_elsewhere, "outside its folder"),
        (weights_cut_short, "'w.bin' is cut short"),
        (too_large, "1,536 MiB"),
        (write_detector, "goes in --detector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(make, said, refused, tmp_path):
    path = write(tmp_path / "in/m.onnx", make if isinstance(make, bytes) else b"")
    if callable(make):
        make(path)
    assert said in refused("import", path, f"--output={tmp_path}/m")
    assert not (tmp_path / "m").exists()


def test_a_folder_is_kept_checked_and_replaced_only_on_request(imported, refused, tmp_path):
    folder, file = shutil.copytree(imported, tmp_path / "m"), write_embedder(tmp_path / "m.onnx")
    assert "--overwrite" in refused("import", file, "--scaling=raw", f"--output={folder}")
    assert "is not a YuNet" in refused(
        "import", file, f"--detector={file}", f"--output={tmp_path}/n"
    )
    again = lf.import_model(file, scaling="raw", detector="mtcnn", output=folder, overwrite=True)
    assert again.info.fingerprint == lf.load_model(imported).info.fingerprint
    assert again.detector is None and again.info.spec.alignment == "detect"
    write_embedder(folder / "embedder.onnx", seed=1)
    with pytest.raises(LfaceError, match="damaged"):
        lf.load_model(folder)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A hub on this machine. It serves the files of the dictionary that it gives, by path."""
    files = {}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path, b"")
            self.send_response(200 if content else 404)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header(
                "X-Repo-Commit", next(iter(re.findall("/(\\w{40})/", self.path)), COMMIT)
            )
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    download = huggingface_hub.hf_hub_download
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        place = {
            "endpoint": f"http://127.0.0.1:{server.server_port}",
            "cache_dir": tmp_path / "hub",
        }
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda *a, **k: download(*a, **k, **place, token=False),
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield files
        server.shutdown()


def test_named_models_are_downloaded_and_pinned(stand_in, lface, refused, tmp_path, monkeypatch):
    command = ("import", "sface", f"--output={tmp_path}/m")
    sface = hub.EMBEDDERS["sface"]
    said = refused(*command)
    assert sface.file in said and sface.repository in said and "put it in this folder" in said
    own = ("import", write_embedder(tmp_path / "e"), "--scaling=raw", f"--output={tmp_path}/own")
    said = refused(*own)
    assert hub.DETECTORS["yunet"].file in said and "--detector=none" in said

    made = {"sface": write_embedder(tmp_path / "e"), "yunet": write_detector(tmp_path / "d")}
    for name, named in (hub.EMBEDDERS | hub.DETECTORS).items():
        revision = named.revision if name == "sface" else "main"  # As a mirror might have it.
        stand_in[f"/{named.repository}/resolve/{revision}/{named.file}"] = made[name].read_bytes()
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    assert f"its SHA-256 should be {sface.sha256}" in refused(*command)

    for names, name in ((hub.EMBEDDERS, "sface"), (hub.DETECTORS, "yunet")):
        pinned = dataclasses.replace(names[name], sha256=hub.file_sha256(made[name]))
        monkeypatch.setitem(names, name, pinned)
    said = lface(*command)
    assert said.count("Apache 2.0") == said.count("WIDER FACE") == 1
    lface(*own)
    assert lf.load_model(tmp_path / "m").detector and lf.load_model(tmp_path / "own").detector


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("owner/repo/onnx/face.onnx", "main"),
        ("owner/repo@v1.0/onnx/face.onnx", "v1.0"),
        ("owner/repo/onnx/face.onnx@v1.0", "v1.0"),
        ("owner/repo@refs/pr/2/onnx/face.onnx", "refs%2Fpr%2F2"),
    ],
)
def test_a_hub_file_comes_with_the_weights_of_its_own_commit(address, revision, stand_in, tmp_path):
    onnx.save(embedder(), tmp_path / "m", save_as_external_data=True, location="w.bin")
    stand_in[f"/owner/repo/resolve/{revision}/onnx/face.onnx"] = (tmp_path / "m").read_bytes()
    stand_in[f"/owner/repo/resolve/{COMMIT}/onnx/w.bin"] = (tmp_path / "w.bin").read_bytes()
    path = hub.locate(f"hf://{address}", {})
    found = onnx_file.read_onnx(path, hub.beside(f"hf://{address}", path))
    for ours, theirs in zip(found.graph.initializer, embedder().graph.initializer, strict=True):
        assert ours.raw_data == theirs.raw_data
    with pytest.raises(LfaceError, match="hf://OWNER/REPO/FILE"):
        hub.locate("hf://owner", {})


@pytest.mark.slow
def test_a_detector_is_taken_only_if_it_translates(tmp_path):
    model = onnx.load(write_detector(tmp_path / "d.onnx"))
    for node in model.graph.node:
        node.op_type = "Softsign" if node.op_type == "Sigmoid" else node.op_type
    with pytest.raises(LfaceError, match="Softsign"):
        check_translation(model.SerializeToString())


def test_the_pinned_hashes_are_those_of_the_real_files(reference):
    for named in (hub.EMBEDDERS | hub.DETECTORS).values():
        assert hub.file_sha256(reference / "models" / named.file) == named.sha256
