"""Raw photos, offline and served."""

import ctypes
import io
import json
import math
import runpy
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from samples import ROOT, encoded, pattern, python, serving_library, write, write_people
from tensorflow.core.protobuf import saved_model_pb2

import lface_tf as lf
from lface_tf.cli import main
from lface_tf.faces import detect as finder
from lface_tf.serving.signatures import MAX_IMAGES, serving_module


def face(seed, size=96):
    grain = np.random.default_rng(seed).normal(0, 20, (size, size, 3))
    return Image.fromarray(
        (np.asarray(pattern(seed, (size, size))) + grain).clip(0, 255).astype("u1")
    )


def declaring(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    png = encoded(face(0), "PNG")
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def sideways(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image.rotate(90), "PNG", exif=exif)


PHOTOS = [
    (encoded(face(0)), "ok"),
    (encoded(face(0))[:900], "unreadable"),
    (encoded(face(0))[:30], "unreadable"),
    (encoded(face(1), "PNG"), "ok"),
    (encoded(face(1), "PNG")[:2000], "unreadable"),
    (encoded(face(1), "PNG")[:18], "unreadable"),
    (b"", "unreadable"),
    (encoded(Image.new("RGB", (80, 60))), "no_face"),
    (declaring(30_000, 30_000), "too_large"),
    (declaring(1, 20_000_000), "too_large"),
    (encoded(face(2, 8), "PNG"), "low_quality"),
    (encoded(Image.new("RGBA", (96, 96)), "PNG"), "low_quality"),  # It is shown as plain white.
    (encoded(face(3).resize((2001, 1100), Image.Resampling.NEAREST)), "ok"),
    (sideways(face(1)), "ok"),
]
FILES, STATUSES = map(list, zip(*PHOTOS, strict=True))


@pytest.fixture(scope="module")
def export(imported, trained, tmp_path_factory):
    """Calibrated on a second network's features, with a threshold that all that is ok passes."""
    folder = tmp_path_factory.mktemp("photos_export")
    photos = write_people(folder / "cohort", people=40)
    cohort = {"images": photos, "align": "none", "fmr": 0.05, "method": "appearance"}
    lf.calibrate(model=imported, appearance_from=trained, output=folder / "c.npz", **cohort)
    return lf.export(
        model=imported, calibration=folder / "c.npz", threshold=-9, output=folder / "m"
    )


@pytest.fixture(scope="module")
def served(export):
    loaded = tf.saved_model.load(str(export))

    def call(signature, **inputs):
        kind = tf.uint8 if signature == "embed_pixels" else tf.string
        given = {name: tf.constant(values, kind) for name, values in inputs.items()}
        return {name: out.numpy() for name, out in loaded.signatures[signature](**given).items()}

    return call


def test_each_photo_gets_its_status_and_served_equals_offline(served, export):
    found, offline = (
        served("embed_photos", image_bytes=FILES),
        lf.load_model(export).embed_photos(FILES),
    )
    assert [status.decode() for status in found["status"]] == offline.status == STATUSES
    expected = (offline.embeddings, *offline.templates, offline.boxes)
    for name, values in zip(("embedding", "vector", "offset", "box"), expected, strict=True):
        np.testing.assert_allclose(found[name], values, atol=5e-3)
    assert found["several_faces"].tolist() == offline.several_faces.tolist()
    np.testing.assert_allclose(np.linalg.norm(found["embedding"], axis=1), offline.ok, atol=1e-5)
    np.testing.assert_allclose(found["embedding"][-1], found["embedding"][3], atol=1e-6)
    assert 0 < np.abs(found["offset"][offline.ok]).max() < 5


def test_a_photo_that_is_not_ok_never_matches(served, export):
    found, model = served("verify_photos", image_a=FILES, image_b=FILES), lf.load_model(export)
    assert found["match"].tolist() == [status == "ok" for status in STATUSES]
    assert found["status_a"].tolist() == found["status_b"].tolist() == [*map(str.encode, STATUSES)]
    for row in (0, 1, 7):
        offline = model.verify(FILES[row], FILES[row])
        assert (offline.match, bool(offline)) == (found["match"][row],) * 2
        assert offline.score == pytest.approx(found["score"][row], abs=5e-3)
    templates = model.embed_photos(FILES[:2]).templates
    assert templates.against(templates)[1].max() < -9


def test_every_signature_that_takes_files_treats_photos_alike(served, export):
    photos = served("embed_photos", image_bytes=FILES)
    for signature in ("serving_default", "template"):
        for name, values in served(signature, image_bytes=FILES).items():
            if values.dtype == object:
                assert values.tolist() == photos[name].tolist()
            else:
                np.testing.assert_allclose(values, photos[name], atol=1e-5)
    pairs = {"image_a": FILES, "image_b": FILES[3:] + FILES[:3]}
    np.testing.assert_equal(served("verify", **pairs), served("verify_photos", **pairs))
    offline = lf.load_model(export).embed_photos(FILES[0]).templates.fingerprint
    assert "+" in offline and set(photos["fingerprint"]) == {offline.encode()}


def test_a_crop_keeps_its_embedding_unless_it_shows_nothing(served, export):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    crops = np.array([face(0, 32), np.zeros_like(noise), np.full_like(noise, 255), noise])
    files, model = [encoded(Image.fromarray(crop), "PNG") for crop in crops], lf.load_model(export)
    expected = model.embed(crops) * np.array([[1], [0], [0], [0]])
    found = served("serving_default", image_bytes=files)
    assert found.keys() == {"embedding"}  # A second output would change the form of REST's answer.
    np.testing.assert_allclose(found["embedding"], expected, atol=1e-5)
    np.testing.assert_allclose(
        served("embed_pixels", pixels=crops)["embedding"], expected, atol=1e-5
    )
    np.testing.assert_allclose(model.embed_photos(files, "none").embeddings, expected, atol=1e-5)
    assert served("verify", image_a=files, image_b=files)["match"].tolist() == [1, 0, 0, 0]


@pytest.mark.slow
def test_a_photo_with_a_larger_face_at_the_side_matches_nothing(
    imported, tmp_path, monkeypatch, capsys
):
    main_face = finder.FaceFinder.main_face

    def crowded_if_wide(self, photo):
        return main_face(self, photo)._replace(several_faces=self.extent(photo)[1] > 100)

    monkeypatch.setattr(finder.FaceFinder, "main_face", crowded_if_wide)
    model = lf.load_model(imported).with_settings(threshold=-9)
    alone, crowded = encoded(face(0)), encoded(face(0, 120))
    found = model.verify(alone, crowded)
    assert (found.match, found.status_a, found.status_b) == (False, "ok", "several_faces")
    assert not model.embed_photos(crowded).templates.vectors.any()
    signatures = serving_module(model)[1]
    for name in ("verify", "verify_photos"):
        found = signatures[name](tf.constant([alone] * 2), tf.constant([alone, crowded]))
        assert found["match"].numpy().tolist() == [True, False]
        assert found["status_b"].numpy().tolist() == [b"ok", b"several_faces"]
    files = [str(write(tmp_path / name, file)) for name, file in (("a", alone), ("b", crowded))]
    assert main(["verify", f"--model={imported}", "--threshold=-9", *files]) == 4
    assert "several faces" in capsys.readouterr().out


def test_the_status_of_verify_is_its_decision(imported, tmp_path):
    a, b, blank, junk = (str(write(tmp_path / str(row), FILES[row])) for row in (0, 3, 7, 1))

    def status(*arguments):
        return main(["verify", f"--model={imported}", *arguments])

    assert [status("--threshold=.99", a, other) for other in (a, b, blank, junk)] == [0, 3, 4, 1]
    assert status(a, a) == 4


def test_an_export_holds_nothing_of_the_cohorts_names_or_of_this_machine(export, trained):
    original = lf.Calibration.load(export.parents[1] / "c.npz")
    held = lf.load_model(export).calibration
    assert all(original.people) and not any(held.people) and not held.other_names
    assert held.fingerprint == original.fingerprint
    content = b"".join(path.read_bytes() for path in export.rglob("*") if path.is_file())
    assert not any(text.encode() in content for text in (*original.people, str(trained)))


def test_requests_of_any_size_up_to_the_limit(served):
    files = [encoded(pattern(seed)) for seed in range(70)]
    together = served("template", image_bytes=files)["vector"]
    np.testing.assert_allclose(
        together[60:], served("template", image_bytes=files[60:])["vector"], atol=1e-5
    )
    assert served("embed_photos", image_bytes=[])["embedding"].shape == (0, 64)
    for signature in ("serving_default", "embed_photos"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="images at most"):
            served(signature, image_bytes=files[:1] * (MAX_IMAGES + 1))


@pytest.mark.skipif(sys.platform != "linux", reason="the library's name is Linux's")
@pytest.mark.slow
def test_bad_photos_fail_nothing_in_tf_servings_own_loader(export, served, tmp_path):
    saved = saved_model_pb2.SavedModel.FromString((export / "saved_model.pb").read_bytes())
    signature = saved.meta_graphs[0].signature_def["embed_photos"]
    paths = [str(write(tmp_path / str(place), file)) for place, file in enumerate(FILES)]
    request = {
        "inputs": {signature.inputs["image_bytes"].name: paths},
        "outputs": [signature.outputs["embedding"].name],
    }
    printed = python(
        *("-I", "-S", ROOT / "tests/programs/session_loader.py"),
        *(serving_library(), export),
        write(tmp_path / "r.json", json.dumps(request)),
        TF_ENABLE_ONEDNN_OPTS="0",
    )
    expected = served("embed_photos", image_bytes=FILES)["embedding"].ravel()
    np.testing.assert_allclose(json.loads(printed.split("output ")[-1]), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the library's name is Linux's")
def test_in_the_servers_loader_every_signature_checks_its_shape_and_answers_nothing(export):
    """Python's loader would check the shapes itself."""
    loader = runpy.run_path(str(ROOT / "tests/programs/session_loader.py"))["Session"]
    library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
    session = loader(library, str(export))
    saved = saved_model_pb2.SavedModel.FromString((export / "saved_model.pb").read_bytes())

    def ask(name, shape):
        signature, count = saved.meta_graphs[0].signature_def[name], math.prod(shape)
        content = bytes(count) if name == "embed_pixels" else FILES[:1] * count
        feeds = {port.name: session.tensor(content, shape) for port in signature.inputs.values()}
        return session.run(feeds, [port.name for port in signature.outputs.values()])

    for name in ("serving_default", "template", "verify", "embed_photos", "verify_photos"):
        assert not any(ask(name, [0]))
        for shape in ([], [2, 1]):
            with pytest.raises(SystemExit, match=r"must be a list of files"):
                ask(name, shape)
    assert ask("embed_pixels", [0]) == ask("embed_pixels", [0, 32, 32, 3]) == [b""]
    assert len(ask("embed_pixels", [1, 32, 32, 3])[0]) == 4 * 64
    for shape in ([1, 35, 35, 3], [4, 16, 16, 3], [32, 32, 3], [1, 32, 32, 3, 1], [2, 0, 32, 3]):
        with pytest.raises(SystemExit, match=f"32 px.*{' '.join(map(str, shape))}"):
            ask("embed_pixels", shape)


@pytest.mark.parametrize("count", [1, 2])
def test_the_clients_ask_for_the_photo_signatures(served, photos, count):
    rest, rpc = (runpy.run_path(str(ROOT / f"examples/{k}_client.py")) for k in ("rest", "grpc"))
    paths = sorted(photos.glob("p000/*"))[:count]
    message = rpc["request_for"](paths, find=True)
    name = rest["request_for"](paths, find=True)["signature_name"]
    assert name == message.model_spec.signature_name and name.endswith("_photos")
    found = served(name, **{key: tf.make_ndarray(value) for key, value in message.inputs.items()})
    assert {len(rows) for rows in found.values()} == {1}  # As REST's rows need.


def test_paths_bytes_images_and_arrays_are_the_same_photo(imported, tmp_path):
    model, image, path = lf.load_model(imported), face(1), write(tmp_path / "a.png", FILES[3])
    turned = Image.open(io.BytesIO(FILES[-1]))
    kinds = [path, str(path), FILES[3], image, turned, np.asarray(image.convert("RGBA"))]
    found = model.embed_photos(iter([*kinds, np.asarray(image, float)]))
    np.testing.assert_allclose(
        found.embeddings, [model.embed_photos(path).embeddings[0]] * 7, atol=1e-6
    )
    bad = model.embed_photos([None, np.asarray(image) / 255, np.zeros((0, 4, 3)), tmp_path, "no"])
    assert set(bad.status) == {"unreadable"} and "0 to 255" in bad.reasons[1]
    assert model.verify(path, image).match is None
    assert model.with_settings(quality_gate=False).embed_photos(FILES[-4]).status == ["ok"]
    assert model.embed_photos([]).embeddings.shape == (0, 64)


def test_crops_that_would_be_misread_are_refused(imported):
    model = lf.load_model(imported)
    for pixels, said in (
        (np.full((1, 32, 32, 3), 0.5), "0 to 255"),
        (np.ones((32, 32, 3)), "crops"),
    ):
        with pytest.raises(lf.LfaceError, match=said):
            model.embed(pixels)
