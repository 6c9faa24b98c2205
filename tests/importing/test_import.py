"""`lface import`, the hub, and what an imported model can do."""

import dataclasses
import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub
import numpy as np
import onnx
import pytest
from graphs import Graph, embedder, write_detector, write_embedder
from samples import python, write

import lface_tf as lf
from lface_tf import hub
from lface_tf.errors import LfaceError
from lface_tf.formats import onnx_file
from lface_tf.importing import scaling
from lface_tf.importing.onnx_input import SCALINGS, taking_pixels
from lface_tf.recognition.onnx_embedder import OnnxEmbedder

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


def test_our_own_mirrored_export_comes_back_as_layers(trained_copy, tmp_path, lface):
    record = json.loads((trained_copy / "run.json").read_text())
    record["spec"]["mirror"] = True
    write(trained_copy / "run.json", json.dumps(record))
    file = lf.export(model=trained_copy, format="onnx", output=tmp_path / "own.onnx")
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
    said = lface("import", tmp_path / "vit.onnx", "--scaling=raw", f"--output={tmp_path}/m")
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
    graph = OnnxEmbedder(taking_pixels(model, name, "rgb").SerializeToString())
    found = graph.describe(np.broadcast_to(colour, (1, 32, 32, 3)))[0][0]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-4)


def test_a_scaling_is_chosen_only_when_it_is_good_and_clear(refused, tmp_path):
    assert scaling.choose({"raw": 0.1, "unit": 2.4, "centered": 4.5}) == "centered"
    with pytest.raises(LfaceError, match="unclear, as centered and unit"):
        scaling.choose({"raw": 0.1, "unit": 4.2, "centered": 4.5})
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
        (custom_operator, "com.example.Sub"),
        (weights_elsewhere, "outside its folder"),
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
    again = lf.import_model(file, scaling="raw", output=folder, overwrite=True)
    assert again.info.fingerprint == lf.load_model(imported).info.fingerprint
    assert again.detector is None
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
            self.send_header("X-Repo-Commit", "0" * 40)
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

    made = {"sface": write_embedder(tmp_path / "e"), "yunet": write_detector(tmp_path / "d")}
    for name, named in (hub.EMBEDDERS | hub.DETECTORS).items():
        stand_in[f"/{named.repository}/resolve/main/{named.file}"] = made[name].read_bytes()
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    assert f"its SHA-256 should be {sface.sha256}" in refused(*command)

    for names, name in ((hub.EMBEDDERS, "sface"), (hub.DETECTORS, "yunet")):
        pinned = dataclasses.replace(names[name], sha256=hub.digest_of(made[name]))
        monkeypatch.setitem(names, name, pinned)
    said = lface(*command)
    assert said.count("Apache 2.0") == said.count("WIDER FACE") == 1
    assert lf.load_model(tmp_path / "m").detector

    stand_in["/owner/repo/resolve/main/onnx/face.onnx"] = made["sface"].read_bytes()
    found = hub.locate("hf://owner/repo/onnx/face.onnx", hub.EMBEDDERS)
    assert found.read_bytes() == made["sface"].read_bytes()
    assert "hf://OWNER/REPO/FILE" in refused("import", "hf://owner", f"--output={tmp_path}/n")


def test_the_pinned_hashes_are_those_of_the_real_files(reference):
    for named in (hub.EMBEDDERS | hub.DETECTORS).values():
        assert hub.digest_of(reference / "models" / named.file) == named.sha256
