"""Images as users have them, and their alignment."""

import struct
import tarfile
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin
from samples import encoded, pattern

from lface_tf.faces.align import TEMPLATE, align
from lface_tf.faces.mtcnn import find_face, find_faces, main_face
from lface_tf.faces.orl import unpack_demo
from lface_tf.faces.served import decode_image, resize
from lface_tf.formats import images
from lface_tf.formats.image_lists import read_landmarks

RGB = pattern(0, (40, 56))
GREY = RGB.convert("L")
SIXTEEN = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
CLEAR = RGB.copy()
CLEAR.putalpha(pattern(1, RGB.size).convert("L"))


def turned(orientation, endian=">"):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "maker", orientation
    return exif


def with_imagemagicks_orientation():
    exif, text = turned(6).tobytes(), PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif):8}\n{exif.hex()}\n", zip=True)
    return encoded(RGB, "PNG", pnginfo=text)


def huge_png(width, height):
    data = bytearray(encoded(RGB, "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (GREY, "JPEG", GREY),
        (SIXTEEN, "PNG", GREY),
        (SIXTEEN, "TIFF", GREY),
        (RGB.quantize(), "PNG", RGB),
        (RGB.convert("CMYK"), "JPEG", RGB),
        (RGB.convert("RGBA"), "PNG", RGB),
        (RGB, "WEBP", RGB),
        (RGB, "AVIF", RGB),
        (CLEAR, "PNG", Image.composite(RGB, Image.new("RGB", RGB.size, "white"), CLEAR)),
        (RGB, "BMP", RGB),
        (RGB, "GIF", RGB),
    ],
)
def test_every_kind_becomes_rgb(image, kind, expected):
    found = np.asarray(images.decode(encoded(image, kind)).image, float)
    assert np.abs(found - np.asarray(expected.convert("RGB"))).mean() < 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_exif_orientation_6_equals_its_upright_twin(kind):
    sideways = RGB.transpose(Image.Transpose.ROTATE_90)
    quality = {} if kind == "TIFF" else {"quality": 98}
    decoded = images.decode(encoded(sideways, kind, exif=turned(6), **quality))
    assert np.abs(np.asarray(decoded.image, float) - np.asarray(RGB)).mean() < 5
    assert not decoded.plain_jpeg and images.upright_rgb(decoded.image) is decoded.image


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"text", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(RGB)[:-200], "truncated"),
        (encoded(RGB, "PNG")[:-200], "truncated"),
        (huge_png(9000, 9000), "more than 80,000,000 pixels"),
        (huge_png(90_000, 90_000), "more than 80,000,000 pixels"),
    ],
    ids=range(7),
)
def test_bad_images_give_their_reason(data, reason):
    with pytest.raises(images.BadImage, match=reason):
        images.decode(data)


@pytest.mark.parametrize("seed", range(12))
def test_the_graph_resizes_exactly_as_pillow_does(seed):
    generator = np.random.default_rng(seed)
    pixels = generator.integers(256, size=(*generator.integers(1, 300, 2), 3), dtype=np.uint8)
    size = int(generator.choice([32, 64, 112, pixels.shape[0]]))
    expected = images.resize(Image.fromarray(pixels), size)
    np.testing.assert_array_equal(resize(tf.constant(pixels), size), expected)


@pytest.mark.parametrize(
    "data",
    [
        *(
            encoded(RGB, kind, exif=turned(orientation, endian))
            for orientation in range(1, 9)
            for kind, endian in (("JPEG", ">"), ("JPEG", "<"), ("PNG", "<"))
        ),
        encoded(GREY),
        encoded(RGB, progressive=True),
        encoded(RGB, comment=b"Exif\0\0 in a comment"),
        encoded(SIXTEEN, "PNG"),
        encoded(RGB.quantize(), "PNG"),
        encoded(RGB.convert("RGBA"), "PNG"),
        encoded(RGB.convert("CMYK")),
        encoded(CLEAR, "PNG"),
        encoded(CLEAR.convert("LA"), "PNG"),
        encoded(CLEAR.quantize(), "PNG"),
        encoded(GREY, "PNG", transparency=GREY.getpixel((9, 9))),
        encoded(RGB, "PNG", transparency=RGB.getpixel((9, 9))),
        encoded(SIXTEEN, "PNG", transparency=SIXTEEN.getpixel((9, 9))),
        with_imagemagicks_orientation(),
        encoded(RGB, xmp=b'<rdf:Description tiff:Orientation="6"/>'),
    ],
    ids=range(39),
)
def test_the_graph_decodes_exactly_as_the_offline_path_does(data):
    expected = images.resize(images.decode(data).image, 32)
    np.testing.assert_array_equal(decode_image(tf.constant(data), 32), expected)


@pytest.mark.parametrize(
    "data",
    [b"", b"text", encoded(RGB)[:-200], encoded(RGB, "PNG")[:-200], huge_png(5000, 5000)],
    ids=range(5),
)
def test_the_graph_refuses_what_it_cannot_decode(data):
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(decode_image)(tf.constant(data), 32)


@pytest.mark.parametrize(("scale", "angle", "size"), [(1, 0, 112), (4, 0.5, 112), (2, -2.5, 64)])
def test_alignment_puts_the_landmarks_on_the_template(scale, angle, size):
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    points = (TEMPLATE - 56) @ rotation * scale + (300, 340)
    grid = np.stack(np.meshgrid(np.arange(640), np.arange(700)), -1)
    for point, wanted in zip(points, TEMPLATE, strict=True):
        blob = 255 * np.exp(-((grid - point) ** 2).sum(-1) / (18 * scale**2))
        crop = np.asarray(align(Image.fromarray(blob.astype("u1")), points, size), float)
        centre = (crop[..., None] * grid[:size, :size]).sum((0, 1)) / crop.sum()
        np.testing.assert_allclose(centre, (wanted + 0.5) * size / 112 - 0.5, atol=0.1)


@pytest.mark.parametrize(
    ("points", "reason"),
    [
        (TEMPLATE / 112, "two pixels"),
        (TEMPLATE + 500, "outside"),
        (TEMPLATE.T.reshape(5, 2), "order"),
        (TEMPLATE * np.nan, "no landmarks"),
    ],
)
def test_landmarks_that_are_no_face_are_refused(points, reason):
    with pytest.raises(images.BadImage, match=reason):
        align(pattern(0, (112, 112)), points, 112)


@pytest.mark.slow
def test_detection_finds_large_and_small_faces_and_no_face(tmp_path):
    face = Image.open(unpack_demo(tmp_path) / "s01/01.png").convert("RGB")
    found = []
    for side in (200, 900):
        photo = Image.new("RGB", (side, side), "grey")
        photo.paste(face, (side - 150, 40))
        found.append(find_face(photo)[0].landmarks - (side - 150, 40))
    np.testing.assert_allclose(found[0], found[1], atol=5)
    np.testing.assert_allclose(found[0][:2], [(28, 51), (62, 51)], atol=6)
    photo.paste(face.resize((184, 224)), (20, 600))
    assert [round(one.box[0], -2) for one in find_faces(photo)] == [0, 800]
    for blank in (Image.new("RGB", (200, 200)), Image.new("RGB", (5, 5))):
        with pytest.raises(images.BadImage, match="no face"):
            find_face(blank)


def test_of_several_faces_the_large_central_one_wins():
    assert (
        main_face(np.array([[0, 0, 110, 110], [80, 80, 90, 90], [120, 120, 9, 9]]), (250, 250)) == 1
    )


def test_detection_agrees_with_lfws_landmarks(reference):
    with tarfile.open(reference / "lfw/lfw_photos_sample.tar.gz") as archive:
        members = [member for member in archive if member.isfile()][::10]
        files = {m.name.split("/", 1)[1]: archive.extractfile(m).read() for m in members}
    truth = read_landmarks(reference / "lfw/lfw_landmark.txt", list(files))
    found = np.array([find_face(images.decode(data).image)[0].landmarks for data in files.values()])
    eyes = np.linalg.norm(truth[:, 0] - truth[:, 1], axis=1)
    errors = np.linalg.norm(found - truth, axis=2).mean(1) / eyes
    assert np.median(errors) < 0.1 and errors.max() < 0.5
