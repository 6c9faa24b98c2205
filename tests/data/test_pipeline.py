"""From prepared records to augmented batches."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance
from samples import pattern

from lface_tf.data.pipeline import DRAWS_SHAPE, Batches, augment, draw
from lface_tf.data.prepared import PreparedData
from lface_tf.errors import LfaceError

FACE = np.asarray(pattern(0, (80, 80))) // 2 + 40


def test_damaged_shards_are_named(prepared, tmp_path):
    [shard] = shutil.copytree(prepared, tmp_path / "copy").glob("*.tfrecord")
    content = shard.read_bytes()
    shard.write_bytes(content[:500] + bytes(8) + content[508:])
    batches = Batches(PreparedData(shard.parent), np.arange(96), 32, 16)
    with pytest.raises(LfaceError, match=f"{shard.name} is damaged"), batches.reporting_damage():
        list(batches.epoch(0))
    shard.write_bytes(content[:-1])
    with pytest.raises(LfaceError, match=f"{shard.name} is missing or truncated"):
        PreparedData(shard.parent)


def test_batches_depend_on_seed_and_epoch_alone(prepared):
    def pixels(seed=1, epoch=2, step=0, context=None):
        batches = Batches(PreparedData(prepared), np.arange(96), 32, 16, seed, "strong")
        return np.stack([x for x, _ in batches.epoch(epoch, step, context)])

    whole = pixels()
    np.testing.assert_array_equal(pixels(step=4), whole[4:])
    workers = [pixels(context=tf.distribute.InputContext(2, rank, 4)) for rank in (0, 1)]
    joined = np.concatenate([part.reshape(6, 8, 32, 32, 3) for part in workers], axis=1)
    np.testing.assert_array_equal(joined, whole)
    assert not np.array_equal(pixels(seed=2), whole)
    assert not np.array_equal(pixels(epoch=3), whole)


def test_light_and_flip_use_their_random_numbers_as_they_always_have():
    """A run that an earlier release began resumes with the batches that it would have had."""
    numbers = np.random.default_rng(0).uniform(-1, 1, (16, 5)).astype(np.float32)
    faces, draws = tf.constant([FACE] * 16), draw(np.random.default_rng(0), 16)
    flipped, light = (augment(faces, draws, kind).numpy() for kind in ("flip", "light"))
    assert (augment(faces, draws, "none").numpy() == FACE).all()
    for row, (flip, down, across, contrast, brightness) in enumerate(numbers):
        face = FACE[:, ::-1] if flip < 0 else FACE
        np.testing.assert_array_equal(flipped[row], face)
        y, x = (3 + round(shift * 2.5) for shift in (down, across))
        face = np.pad(face, ((3, 3), (3, 3), (0, 0)), "edge")[y : y + 80, x : x + 80]
        expected = (face - 127.5) * (1 + 0.2 * contrast) + 127.5 + 20 * brightness
        np.testing.assert_allclose(light[row], expected.clip(0, 255), atol=1e-3)


def test_each_strong_change_is_what_pillow_would_make():
    def changed(row, *numbers):
        draws = np.zeros((1, *DRAWS_SHAPE), np.float32)
        draws[0, row, : 1 + len(numbers)] = -1, *numbers
        return augment(tf.constant(FACE[None]), draws, "strong").numpy()[0]

    image = Image.fromarray(FACE)
    coloured = ImageEnhance.Contrast(ImageEnhance.Color(image).enhance(1.25)).enhance(0.75)
    coloured = ImageEnhance.Brightness(coloured).enhance(0.5)
    np.testing.assert_allclose(changed(1, 0.5, -0.5, -1), coloured, atol=2)
    np.testing.assert_allclose(changed(2), image.convert("L").convert("RGB"), atol=1)
    coarse = image.reduce(5).resize((80, 80), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(changed(3, -1), coarse, atol=2)
    cropped, erased = np.zeros_like(FACE), FACE.copy()
    cropped[:36], erased[40:, :12] = FACE[:36], 0
    np.testing.assert_array_equal(changed(4, -1, 1, -1, -1), cropped)
    np.testing.assert_array_equal(changed(5, 1, -1, 1, -1), erased)


def test_strong_leaves_two_faces_in_five_as_light_does():
    faces, draws = tf.constant([FACE[:32, :32]] * 400), draw(np.random.default_rng(0), 400)
    light, strong = (augment(faces, draws, kind).numpy() for kind in ("light", "strong"))
    assert (light == strong).all((1, 2, 3)).mean() == pytest.approx(0.8**3 * 0.9**2, abs=0.07)
    assert strong.min() >= 0 and strong.max() <= 255
