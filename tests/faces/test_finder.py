"""Finding, turning and aligning a face offline and in the graph."""

import contextlib
import io
import tarfile

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFilter
from samples import encoded, pattern
from scipy import ndimage

from lface_tf.faces import numpy_backend, pixel_checks
from lface_tf.faces.align import TEMPLATE, ReducedPhoto, align, template_frame, view
from lface_tf.faces.detect import (
    OUTPUTS,
    STRIDES,
    Cells,
    FaceFinder,
    check_detector,
    distinct_faces,
    join_outputs,
)
from lface_tf.faces.numpy_backend import IMAGE_OPS, find_every_face, finder_for, with_black_border
from lface_tf.faces.served import GraphOps
from lface_tf.formats.image_lists import read_landmarks
from lface_tf.formats.images import NoFace
from lface_tf.serving.export import probe_face

POINTS = TEMPLATE @ [1, 1j]
SHAPE = (POINTS - POINTS[0]) / (POINTS[1] - POINTS[0])


def naive_faces(image, side):
    """A score, five points and a size for each face: a red left eye, and the green one nearest."""
    eyes = []
    for channel in (0, 1):
        blobs, count = ndimage.label(image[..., channel] > 30)
        centres = ndimage.center_of_mass(image[..., channel], blobs, range(1, count + 1))
        eyes.append([x + 0.5 + 1j * (y + 0.5) for y, x in centres])
    for left in eyes[0] if eyes[1] else []:
        apart = min((right - left for right in eyes[1]), key=abs)
        if 3 < abs(apart) < side / 2:
            yield 0.8 + 0.15 * np.cos(np.angle(apart)), left + apart * SHAPE, abs(apart)


def naive_network(views):
    """YuNet's outputs, from the cells near each face's nose."""
    side, outputs = views.shape[1], {}
    faces = [list(naive_faces(image, side)) for image in views]
    for stride in STRIDES:
        line = np.arange(side // stride)
        cells = (line + 1j * line[:, None]).ravel()
        rows = np.zeros((len(views), len(cells), 16), "f4")
        for own, seen in zip(rows, faces, strict=True):
            for score, marks, apart in seen:
                near = np.abs(marks[2] / stride - cells) < 2
                offsets = (marks / stride - cells[near, None]).astype("c8").view("f4")
                own[near, :2], own[near, 2:4], own[near, 6:] = score, offsets[:, 4:6], offsets
                own[near, 4:6] = np.log(apart * np.array([2, 3]) / stride)
        parts = np.split(rows, [1, 2, 6], 2)
        outputs |= {f"{name}_{stride}": part for name, part in zip(OUTPUTS, parts, strict=True)}
    return join_outputs(IMAGE_OPS, outputs, len(views))


FINDER = FaceFinder(IMAGE_OPS, naive_network, 56)


def drawn(size, *faces):
    """Each face is its left eye, and the distance to its right one."""
    image = Image.new("RGB", size)
    for left, apart in faces:
        for centre, colour in ((left, (255, 0, 0)), (left + apart, (0, 255, 0))):
            ImageDraw.Draw(image).circle((centre.real, centre.imag), apart // 4, colour)
    return image


def eyes_of(crop):
    return [np.mean(np.nonzero(crop[..., channel] > 128), 1)[::-1] for channel in (0, 1)]


@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize(("size", "apart"), [((301, 200), 60), ((700, 1500), 16)])
def test_a_face_of_any_size_comes_out_upright(turn, size, apart):
    image = drawn(size, (130 + 70j, apart)).rotate(90 * turn, expand=True)
    face, aligned = numpy_backend.find_main_face(FINDER, image)
    np.testing.assert_allclose(eyes_of(aligned.crop), TEMPLATE[:2] / 2, atol=1)
    sides = np.roll([2 * apart, 3 * apart], turn)
    np.testing.assert_allclose(face.box[2:], sides, rtol=0.05)
    np.testing.assert_allclose(face.box[:2] + sides / 2, aligned.landmarks[2], atol=2)
    assert not face.several_faces


def test_only_a_view_in_doubt_is_turned_and_only_a_face_is_refined():
    def views_of(image):
        seen = []
        finder = FaceFinder(
            IMAGE_OPS, lambda views: seen.append(len(views)) or naive_network(views), 56
        )
        with contextlib.suppress(NoFace):
            numpy_backend.find_main_face(finder, image)
        return seen

    image = drawn((256, 256), (100 + 100j, 48))
    assert views_of(image) == [1, 2] and views_of(image.rotate(180)) == [1, 3, 2]
    assert views_of(drawn((1, 1))) == views_of(drawn((300, 2))) == [1, 3] * 3


@pytest.mark.parametrize(("apart", "widths"), [(150, [1001]), (40, [1001, 2001])])
def test_a_large_jpeg_is_decoded_only_as_finely_as_its_face_needs(monkeypatch, apart, widths):
    asked, frame = [], numpy_backend.with_black_border
    monkeypatch.setattr(
        numpy_backend, "with_black_border", lambda image: asked.append(image.width) or frame(image)
    )
    file = encoded(drawn((2001, 900), (700 + 300j, apart)), quality=100, subsampling=0)
    aligned = numpy_backend.find_main_face(FaceFinder(IMAGE_OPS, naive_network, 112), file)[1]
    assert asked == widths
    np.testing.assert_allclose(aligned.landmarks[:2], [(700, 300), (700 + apart, 300)], atol=1.5)


def test_a_larger_face_that_is_passed_over_is_reported():
    member = 300 + 200j, 24
    for stranger, several in (((30 + 60j, 60), True), ((30 + 60j, 20), False)):
        face = numpy_backend.find_main_face(FINDER, drawn((640, 480), member, stranger))[0]
        assert face.several_faces == several and face.box[2] == pytest.approx(48, abs=3)


def test_every_face_is_found_once_and_the_largest_first():
    faces = [(200 + 300j, 120), (700 + 150j, 40), (900 + 600j, 12), (60 + 700j, 5)]
    found = find_every_face(FINDER, drawn((1100, 800), *faces))
    eyes = [face.landmarks[0] for face, _ in found]
    np.testing.assert_allclose(eyes, [left + 0.5 + 0.5j for left, _ in faces], atol=1.5)


def test_two_heads_are_not_taken_for_one():
    main, neighbour, both, faint = (0.9, 0, 100), (0.95, 80, 80), (0.7, 45, 170), (0.5, 0, 300)
    scores, centres, sides = np.array([[faint, both, neighbour, main]], "f4").transpose(2, 0, 1)
    cells = Cells(scores, centres.astype("c8"), (sides * (1 + 1j)).astype("c8"), None)
    assert distinct_faces(IMAGE_OPS, cells, 9)[2].tolist() == [80, 100]


@pytest.mark.slow
def test_the_graph_finds_what_numpy_does():
    def network(views):
        return tf.ensure_shape(
            tf.numpy_function(naive_network, [views], tf.float32), (None, None, 16)
        )

    finder = FaceFinder(GraphOps(), network, 56)

    @tf.function(input_signature=[tf.TensorSpec((None, None, 3), tf.uint8)], autograph=False)
    def find(pixels):
        photo = ReducedPhoto(pixels, tf.constant(1.0))
        face = finder.main_face(photo)
        return face, finder.aligned(photo, face, lambda _: pixels)

    image = drawn((640, 480), (300 + 200j, 24), (30 + 60j, 60))
    for photo in (image, image.rotate(90, expand=True), drawn((99, 70), (9 + 9j, 41))):
        served, local = find(np.asarray(photo)), numpy_backend.find_main_face(FINDER, photo)
        for one, other in zip(*map(tf.nest.flatten, (served, local)), strict=True):
            assert np.abs(np.float32(np.abs(one)) - np.abs(other)).mean() < 0.02


@pytest.mark.parametrize("step", [0.6 + 0.1j, 2.1 - 0.9j])
def test_a_view_aligns_as_given_landmarks_do(step):
    image, jitter = pattern(0, (500, 460)), np.random.default_rng(0).normal(size=(5, 2)) @ [1, 1j]
    points = 250 + 230j + step * (POINTS - POINTS.mean() + jitter)
    frame = template_frame(IMAGE_OPS, points + 0.5 + 0.5j)
    crop = view(IMAGE_OPS, ReducedPhoto(with_black_border(image), 1.0), *frame, 112)
    expected = align(image, np.stack([points.real, points.imag], 1), 112)
    assert np.abs(crop.astype(int) - expected).max() <= 1


def test_each_fault_of_quality_is_told_from_the_others_and_dark_skin_is_none():
    face = Image.open(io.BytesIO(probe_face())).crop((36, 47, 164, 175)).resize((112, 112))

    def faults(image, step=1.0):
        return pixel_checks.defects(
            pixel_checks.measure(IMAGE_OPS, np.asarray(image), step)
        ).tolist()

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
        found = numpy_backend.find_main_face(real, Image.fromarray(np.rot90(photo, turn)))[
            1
        ].landmarks
        found = found @ [1, 1j] - (124.5 + 124.5j)
        error = found * 1j**turn - (points - 124.5) @ [1, 1j]
        assert np.abs(error).mean() < 0.3 * np.linalg.norm(points[0] - points[1])
