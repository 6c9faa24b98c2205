"""Finding, turning and aligning a face in the graph."""

import io
import tarfile

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFilter
from samples import pattern

from lface_tf.faces import quality
from lface_tf.faces.alignment import TEMPLATE, align
from lface_tf.faces.detector_file import STRIDES, check_detector
from lface_tf.faces.finder import Cells, Finder, _main_face, finder_for
from lface_tf.faces.warping import template_frame, view
from lface_tf.formats.landmarks import read_landmarks
from lface_tf.serving.probes import probe_face

POINTS = TEMPLATE @ [1, 1j]
SHAPE = (POINTS - POINTS[0]) / (POINTS[1] - POINTS[0])


def naive_outputs(images):
    """YuNet's outputs for a face whose left eye is red and whose right eye is green."""
    side, outputs = images.shape[1], []
    places = (np.arange(side) + 0.5) + 1j * (np.arange(side) + 0.5)[:, None]
    with np.errstate(invalid="ignore"):
        left, right = (
            (images[..., c] * places).sum((1, 2)) / images[..., c].sum((1, 2)) for c in (2, 1)
        )
    apart = np.nan_to_num(right - left)
    marks = np.nan_to_num(left)[:, None] + apart[:, None] * SHAPE
    score = (np.abs(apart) > 3) * (0.8 + 0.15 * np.cos(np.angle(apart)))
    for stride in STRIDES:
        cells = np.array([x + 1j * y for y in range(side // stride) for x in range(side // stride)])
        offsets = marks[:, None] / stride - cells[:, None]
        pairs = np.stack([offsets.real, offsets.imag], -1).reshape(-1, len(cells), 10)
        scores = np.broadcast_to(score[:, None, None], (len(images), len(cells), 1))
        sides = np.log(np.abs(apart)[:, None, None] * [2, 3] / stride + 1e-9) + 0 * scores
        outputs += [scores, scores, np.concatenate([pairs[..., 4:6], sides], -1), pairs]
    return [output.astype("f4") for output in outputs]


@pytest.fixture(scope="module")
def finder():
    def network(images):
        found = tf.numpy_function(naive_outputs, [images], [tf.float32] * 12)
        depths = {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}
        names = [(f"{name}_{s}", depth) for s in STRIDES for name, depth in depths.items()]
        return {
            n: tf.ensure_shape(x, (None, None, d)) for (n, d), x in zip(names, found, strict=True)
        }

    return Finder(network, 56)


@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize(("size", "apart"), [((301, 200), 60), ((700, 1500), 16)])
def test_a_face_of_any_size_comes_out_upright(finder, turn, size, apart):
    image, left = Image.new("RGB", size), 130 + 70j
    for centre, colour in ((left, (255, 0, 0)), (left + apart, (0, 255, 0))):
        ImageDraw.Draw(image).circle((centre.real, centre.imag), apart // 4, colour)
    face = finder.find(np.rot90(image, turn))
    assert face["found"]
    crop = face["crop"].numpy().astype(int)
    for channel, (x, y) in enumerate(TEMPLATE[:2] / 2):
        rows, columns = np.nonzero(crop[..., channel] > 128)
        np.testing.assert_allclose((columns.mean(), rows.mean()), (x, y), atol=1)
    sides = np.roll([2 * apart, 3 * apart], turn)
    np.testing.assert_allclose(face["box"][2:], sides, rtol=0.05)
    np.testing.assert_allclose(face["box"][:2] + sides / 2, face["landmarks"][2], atol=2)


def test_the_main_face_is_large_and_central_and_is_not_two_heads_taken_for_one():
    main, neighbour, both, faint = (0.9, 0, 100), (0.95, 80, 80), (0.7, 45, 170), (0.5, 0, 300)
    scores, centres, sides = np.array([[faint, both, neighbour, main]], "f4").transpose(2, 0, 1)
    cells = Cells(scores, centres.astype("c8"), (sides * (1 + 1j)).astype("c8"), None)
    assert [part.numpy() for part in _main_face(cells, np.complex64(0))] == [True, 0, 100]


def test_a_blank_photo_has_no_face(finder):
    for shape in ((1, 1, 3), (300, 2, 3)):
        assert not finder.find(np.zeros(shape, np.uint8))["found"]


@pytest.mark.parametrize("step", [0.6 + 0.1j, 2.1 - 0.9j])
def test_the_graph_aligns_as_pillow_does(step):
    image, jitter = pattern(0, (500, 460)), np.random.default_rng(0).normal(size=(5, 2)) @ [1, 1j]
    points = 250 + 230j + step * (POINTS - POINTS.mean() + jitter)
    crop = view(np.asarray(image), *template_frame((points + 0.5 + 0.5j).astype("c8")), 112)
    expected = align(image, np.stack([points.real, points.imag], 1), 112)
    assert np.abs(crop.numpy() - expected).max() <= 1.5


def test_each_fault_of_quality_is_told_from_the_others_and_dark_skin_is_none():
    face = Image.open(io.BytesIO(probe_face())).crop((36, 47, 164, 175))

    def faults(image, step=1.0):
        return quality.shortfalls(quality.measure(np.asarray(image, "f4"), step).numpy()).tolist()

    darker = np.where(np.asarray(face).max(2, keepdims=True) < 220, np.asarray(face) / 5, face)
    assert faults(face) == faults(darker) == [False, False, False]
    assert faults(face, step=0.1) == [True, False, False]
    assert faults(face.filter(ImageFilter.GaussianBlur(12))) == [False, True, False]
    assert faults(np.asarray(face) / 40) == [False, False, True]


def test_yunet_finds_lfws_faces_however_they_are_turned(reference):
    real = finder_for(check_detector(reference / "models/face_detection_yunet_2023mar.onnx"), 112)
    with tarfile.open(reference / "lfw/lfw_photos_sample.tar.gz") as archive:
        members = [member for member in archive if member.name.endswith(".jpg")][::15]
        photos = [np.asarray(Image.open(archive.extractfile(member))) for member in members]
    names = ["/".join(member.name.split("/")[-2:]) for member in members]
    published = read_landmarks(reference / "lfw/lfw_landmark.txt", names)
    for turn, (photo, points) in enumerate(zip(photos, published, strict=True)):
        found = real.find(np.rot90(photo, turn))["landmarks"].numpy() @ [1, 1j] - (124.5 + 124.5j)
        error = found * 1j**turn - (points - 124.5) @ [1, 1j]
        assert np.abs(error).mean() < 0.3 * np.linalg.norm(points[0] - points[1])
