"""Degrades faces, to show the quality gate what a model cannot recognise.

Each `Degradation` spoils one aligned crop, or replaces it by a picture of no face. It draws its
strength at random, from where models begin to fail to where nothing of the face is left. A
function's name seeds those draws, so renaming one changes every model's gate.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter
from PIL.Image import Resampling

from lface_tf.faces.align import TEMPLATE

Degradation = Callable[[Image.Image, Generator], Image.Image]
_SIDE = 112
_SIZE = (_SIDE, _SIDE)
_MASK_COLOURS = ((235, 235, 235), (150, 190, 225), (30, 30, 30), (100, 150, 200), (170, 205, 200))


def blurred(crop: Image.Image, random: Generator) -> Image.Image:
    """Blurs the crop, and adds noise."""
    soft = crop.filter(ImageFilter.GaussianBlur(random.uniform(2.5, 8)))
    return _with_noise(soft, random.uniform(0, 24), random)


def shaken(crop: Image.Image, random: Generator) -> Image.Image:
    """Smears the crop along a line, as a moving camera does."""
    angle, length = random.normal(0, 0.7), random.uniform(14, 32)
    path = np.linspace(-0.5, 0.5, 15)[:, None] * length * [np.cos(angle), np.sin(angle)]
    padded = np.pad(np.asarray(crop), ((16, 16), (16, 16), (0, 0)), "edge")
    views = [padded[y : y + _SIDE, x : x + _SIDE] for x, y in (16 + path).astype(int)]
    return _image(np.mean(views, axis=0))


def shrunk(crop: Image.Image, random: Generator) -> Image.Image:
    filter_ = random.choice([Resampling.BILINEAR, Resampling.BICUBIC])
    return _shrink_and_enlarge(crop, int(random.integers(8, 19)), filter_)


def blocky(crop: Image.Image, random: Generator) -> Image.Image:
    """Pixelates the crop."""
    side = int(random.integers(9, 28))
    return _off_the_grid(
        crop, lambda image: _shrink_and_enlarge(image, side, Resampling.NEAREST), random
    )


def compressed(crop: Image.Image, random: Generator) -> Image.Image:
    def saved(image: Image.Image) -> Image.Image:
        file, side = io.BytesIO(), int(random.integers(64, 144))
        image.resize((side, side)).save(file, "JPEG", quality=int(random.integers(1, 6)))
        return Image.open(file).resize(image.size)

    return _off_the_grid(crop, saved, random)


def dark(crop: Image.Image, random: Generator) -> Image.Image:
    dim = _image(np.asarray(crop) * random.uniform(0.05, 0.2))
    return _with_noise(dim, random.uniform(3, 12), random)


def noisy(crop: Image.Image, random: Generator) -> Image.Image:
    return _with_noise(crop, random.uniform(35, 90), random)


def washed_out(crop: Image.Image, random: Generator) -> Image.Image:
    """Overexposes the crop, or leaves it only two levels."""
    pixels = np.asarray(crop, float)
    levels = pixels / np.median(pixels[30:100, 30:82])
    if random.random() < 0.5:
        return _image(levels * random.uniform(330, 600))
    return _image((levels > random.uniform(0.7, 1.1)) * random.uniform(128, 255))


def inverted(crop: Image.Image, _: Generator) -> Image.Image:
    return _image(255 - np.asarray(crop))


def drawing(_: Image.Image, random: Generator) -> Image.Image:
    """Draws an oval with eyes and a mouth, in place of the crop."""
    ground = _colour(random, 0, 256)
    picture, ink = Image.new("RGB", _SIZE, ground), _colour(random, 0, 90)
    pen, eye = ImageDraw.Draw(picture), random.uniform(2, 9)
    head = _around((56, 58), random.uniform(36, 56), random.uniform(46, 64))
    pen.ellipse(head, _colour(random, 130, 256), ink, int(random.integers(3)))
    for centre in TEMPLATE[:2]:
        pen.ellipse(_around(centre, eye, eye * random.uniform(0.7, 1.3)), ink)
    if random.random() < 0.5:
        pen.ellipse(_around(TEMPLATE[2], 3, 3), ink)
    if random.random() < 0.5:
        pen.ellipse(_around((56, 92), random.uniform(4, 18), random.uniform(1, 7)), ink)
    else:
        pen.arc(_around((56, 82), 20, 14), 20, 160, ink, int(random.integers(2, 6)))
    return picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.5)))


def clutter(_: Image.Image, random: Generator) -> Image.Image:
    """Draws overlapping discs of all sizes, which have the statistics of a natural scene."""
    tone = np.sort(random.integers(40, 200, 3))[::-1] if random.random() < 0.5 else 128
    picture = Image.new("RGB", _SIZE, _colour(random, 0, 256))
    pen, colourful = ImageDraw.Draw(picture), random.uniform(0, 40)
    for radius in np.sort(random.uniform(1, 3) / random.uniform(0.04, 1, 200))[::-1]:
        colour = np.clip(tone + random.normal(0, 50) + random.normal(0, colourful, 3), 0, 255)
        box = _around(random.uniform(0, _SIDE, 2), radius, radius * random.uniform(0.4, 1))
        pen.ellipse(box, tuple(colour.astype(int).tolist()))
    return picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 2)))


def masked(crop: Image.Image, random: Generator) -> Image.Image:
    covered, top, half = crop.copy(), random.uniform(60, 70), random.uniform(32, 42)
    colour, peak = _MASK_COLOURS[random.integers(len(_MASK_COLOURS))], random.uniform(0, 8)
    right = [(0, top - peak / 2), (half, top + peak / 2), (half - 4, 100), (12, 114)]
    outline = [(56 + x, y) for x, y in right] + [(56 - x, y) for x, y in right[::-1]]
    ImageDraw.Draw(covered).polygon(outline, colour)
    return covered


def in_sunglasses(crop: Image.Image, random: Generator) -> Image.Image:
    covered, tint = crop.copy(), _colour(random, 0, 30)
    pen, width, height = ImageDraw.Draw(covered), random.uniform(13, 18), random.uniform(8, 13)
    corners = random.uniform(2, 12)
    for centre in TEMPLATE[:2]:
        pen.rounded_rectangle(_around(centre, width, height), min(corners, height - 1), tint)
    pen.line((20, 49, 92, 49), tint, 3)
    return covered


def from_a_poor_camera(crop: Image.Image, _: Generator) -> Image.Image:
    return _shrink_and_enlarge(crop, 16, Resampling.BILINEAR)


def in_poor_light(crop: Image.Image, random: Generator) -> Image.Image:
    pixels = np.asarray(crop, float)
    return _with_noise(_image(pixels * 12 / np.quantile(pixels.mean(axis=2), 0.975)), 2, random)


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.clip(pixels, 0, 255).round().astype(np.uint8))


def _with_noise(crop: Image.Image, deviation: float, random: Generator) -> Image.Image:
    """Adds noise, in colour or grey, as fine as the pixels or as coarse as an enlarged photo's."""
    side, channels = int(random.choice([_SIDE, _SIDE, 96, 72])), random.choice([3, 3, 1])
    planes = random.normal(0, deviation, (channels, side, side)).astype(np.float32)
    noise = np.dstack([np.asarray(Image.fromarray(plane).resize(_SIZE)) for plane in planes])
    return _image(np.asarray(crop) + noise)


def _shrink_and_enlarge(crop: Image.Image, side: int, enlarging: Resampling) -> Image.Image:
    """Shrinks the crop to `side` pixels, and enlarges it again."""
    return crop.resize((side, side), Resampling.BILINEAR).resize(crop.size, enlarging)


def _off_the_grid(
    crop: Image.Image, damage: Callable[[Image.Image], Image.Image], random: Generator
) -> Image.Image:
    """Damages the crop while it is shifted and turned, as a photo is before it is aligned."""
    left, top = random.integers(4, 13, 2).tolist()
    margins = ((top, 16 - top), (left, 16 - left), (0, 0))
    padded, slant = Image.fromarray(np.pad(np.asarray(crop), margins, "edge")), random.normal(0, 3)
    damaged = damage(padded.rotate(slant, Resampling.BILINEAR)).rotate(-slant, Resampling.BILINEAR)
    return damaged.crop((left, top, left + _SIDE, top + _SIDE))


def _colour(random: Generator, least: int, most: int) -> tuple[int, ...]:
    return tuple(random.integers(least, most, 3).tolist())


def _around(centre: np.ndarray | tuple[float, float], x: float, y: float) -> tuple[float, ...]:
    """Returns the box that reaches `x` and `y` to each side of the centre."""
    return (centre[0] - x, centre[1] - y, centre[0] + x, centre[1] + y)
