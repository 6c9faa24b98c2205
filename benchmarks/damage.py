"""Spoils a 250 px LFW photo, and makes pictures of no face, to try the quality gate on.

None of this is the gate's own code, which ruins aligned crops of other people.
"""

import io
from importlib import resources

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

generator = np.random.default_rng(0)
# An aligned crop spans about this many of a photo's pixels.
CROP = 133


def image(pixels):
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))


def noisy(photo, deviation):
    return image(generator.normal(np.asarray(photo, float), deviation))


def coarse(photo, across_the_crop, enlarging):
    side = round(photo.width * across_the_crop / CROP)
    return photo.resize((side, side), Image.Resampling.BILINEAR).resize(photo.size, enlarging)


def jpeg(photo, quality):
    photo.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def masked(photo, marks):
    photo, apart, (x, y) = photo.copy(), np.linalg.norm(marks[1] - marks[0]), marks[2]
    outline = np.array([(-1, -0.1), (0, -0.3), (1, -0.1), (0.85, 0.85), (0, 1.3), (-0.85, 0.85)])
    ImageDraw.Draw(photo).polygon((outline * apart + (x, y)).ravel().tolist(), (160, 200, 230))
    return photo


def in_sunglasses(photo, marks):
    photo, apart = photo.copy(), np.linalg.norm(marks[1] - marks[0])
    pen, radii = ImageDraw.Draw(photo), apart * np.array([0.45, 0.32])
    pen.line(marks[:2].ravel().tolist(), "black", 3)
    for eye in marks[:2]:
        pen.ellipse([*(eye - radii), *(eye + radii)], (12, 12, 12))
    return photo


def drawing(photo, marks):
    """An oval with three dots, where the face was."""
    picture = Image.new("RGB", photo.size, tuple(generator.integers(256, size=3).tolist()))
    pen, apart = ImageDraw.Draw(picture), np.linalg.norm(marks[1] - marks[0])
    centre, radii = marks[:3].mean(0), apart * generator.uniform((1.1, 1.5), (1.4, 1.8))
    skin = np.array([235, 190, 160]) * generator.uniform(0.6, 1.05)
    pen.ellipse([*(centre - radii), *(centre + radii)], tuple(skin.astype(int).tolist()))
    dot = generator.uniform(4, 9)
    for point in (*marks[:2], marks[3:].mean(0)):
        pen.ellipse([*(point - dot), *(point + dot)], (40, 20, 20))
    return picture


def speckled(photo):
    specks = generator.random((*photo.size, 1))
    return image(np.where(specks < 0.15, 255 * (specks < 0.075), photo))


def rippled(photo):
    rows = enumerate(np.asarray(photo))
    return image([np.roll(row, round(5 * np.sin(y / 2.5)), axis=0) for y, row in rows])


# Each takes a photo and its five landmarks.
DAMAGE = {
    "none": lambda photo, _: photo,
    "blur with noise": lambda photo, _: noisy(photo.filter(ImageFilter.GaussianBlur(5)), 12),
    "blocks": lambda photo, _: coarse(photo, 16, Image.Resampling.NEAREST),
    "heavy JPEG": lambda photo, _: jpeg(photo, 3),
    "darkness": lambda photo, _: noisy(image(np.asarray(photo) * 0.15), 7),
    "drawings": drawing,
    "16 px": lambda photo, _: coarse(photo, 16, Image.Resampling.BILINEAR),
    "masks": masked,
    "sunglasses": in_sunglasses,
    "specks": lambda photo, _: speckled(photo),
    "ripples": lambda photo, _: rippled(photo),
}


def things(count):
    """Random squares of a cat, food, plants, buildings and textures. It needs scikit-image."""
    names = ("chelsea.png", "coffee.png", "brick.png", "grass.png", "ihc.png", "rocket.jpg")
    files = [resources.files("skimage") / "data" / name for name in names]
    files += [resources.files("sklearn.datasets.images") / n for n in ("china.jpg", "flower.jpg")]
    pictures = [Image.open(file).convert("RGB") for file in files]
    for number in range(count):
        picture = pictures[number % len(pictures)]
        side = generator.uniform(0.3, 1) * min(picture.size)
        x, y = generator.uniform(0, np.array(picture.size) - side)
        yield picture.resize((250, 250), box=(x, y, x + side, y + side))
