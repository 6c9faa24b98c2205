"""Images that once were misread, or had no limit."""

import numpy as np
import pytest
from PIL import Image
from samples import encoded, pattern

from lface_tf.formats import images


@pytest.mark.parametrize("kind", [np.float32, np.int32])
def test_samples_whose_white_is_unknown_are_refused(kind):
    with pytest.raises(images.BadImage, match="float, signed or 32-bit"):
        images.decode(encoded(Image.fromarray(np.ones((8, 8), kind)), "TIFF"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_unless_they_would_come_out_black(kind):
    grey = np.asarray(pattern(0).convert("L")).astype(np.uint16)
    found = images.decode(encoded(Image.fromarray(grey * 257), kind)).image
    np.testing.assert_array_equal(np.asarray(found)[..., 0], grey)
    with pytest.raises(images.BadImage, match="12 bits or fewer"):
        images.decode(encoded(Image.fromarray(grey), kind))


@pytest.mark.parametrize("end", [b"", b"\xff\xc4\xff\xd9", b"\xff\xda\xff\xd9"])
def test_a_jpeg_with_a_damaged_end_is_never_stored_as_it_is(end):
    read = 0
    for seed in range(60):
        assert images.decode(encoded(pattern(seed), progressive=seed % 2 == 1)).plain_jpeg
        try:
            assert not images.decode(encoded(pattern(seed))[:-2] + end).plain_jpeg
            read += 1
        except images.BadImage as error:
            assert "truncated" in str(error)
    assert read


def test_a_thin_image_is_refused_by_its_header():
    file = encoded(Image.new("1", (1, images.MAX_SIDE + 1)), "PNG")
    with pytest.raises(images.TooLarge, match="on a side"):
        images.decode(file[:60])


def test_heic_is_read_upright_or_names_its_extra(monkeypatch, tmp_path):
    heif = pytest.importorskip("pillow_heif")
    upright, exif = pattern(3, (64, 96)), Image.Exif()
    exif[0x0112] = 6
    turned = upright.rotate(90, expand=True)
    file = heif.from_bytes("RGB", turned.size, turned.tobytes())
    file.save(tmp_path / "a.heic", quality=95, exif=exif.tobytes())
    data = (tmp_path / "a.heic").read_bytes()
    assert np.abs(np.asarray(images.decode(data).image, float) - np.asarray(upright)).mean() < 4
    with pytest.raises(images.BadImage, match="truncated or damaged"):
        images.decode(data[: len(data) // 2])
    monkeypatch.setattr(images.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(images.BadImage, match="'heic' extra"):
        images.decode(data)
