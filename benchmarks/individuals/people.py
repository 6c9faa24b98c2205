"""The photos of each setting. Settings are chosen on one set of people and reported on another."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from lface_tf.errors import LfaceError
from lface_tf.faces.align import align
from lface_tf.storage import write_arrays

STAGES = ("choose", "report")
TEST_PHOTOS, FEW, MOST_FOR_Y1 = 6, 3, 10
# The mean landmarks of CelebA's aligned photos, in their central 108 px scaled to 64.
LANDMARKS = np.array([(20.2, 33.1), (42.8, 33.1), (31.3, 47.2), (21.2, 57.4), (41.6, 57.4)])


@dataclasses.dataclass(frozen=True)
class Photos:
    """`inputs` are pixels or features, and `labels` count from 0."""

    inputs: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Split:
    """`known` has other photos of `train`'s people. `deprived` marks those with few or poor."""

    train: Photos
    known: Photos
    new: Photos
    deprived: np.ndarray


def load(setting: str, stage: str, celeba: Path, y1: Path, people: int, cache: Path) -> Split:
    if not cache.exists():
        write_arrays(cache, _make(setting, stage, celeba, y1, people))
    with np.load(cache) as stored:
        parts = (Photos(stored[n], stored[f"{n}_labels"]) for n in ("train", "known", "new"))
        return Split(*parts, stored["deprived"])


def _make(setting: str, stage: str, celeba: Path, y1: Path, people: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    everyone = [sorted(folder.iterdir()) for folder in sorted(celeba.iterdir())]
    everyone = [generator.permutation(everyone[i]) for i in generator.permutation(len(everyone))]
    known, new = (
        [photos for photos in everyone if len(photos) in counts][STAGES.index(stage) :: 2][:people]
        for counts in (range(14, 1000), range(TEST_PHOTOS, 14))
    )
    if (enough := min(len(known), len(new))) < people:
        raise LfaceError(f"{celeba} has enough photos for --people={enough}, not {people}.")
    deprived = np.arange(people) % (3 if setting == "small" else 5) == 0
    kept = np.where(deprived, FEW, 1000) if setting == "small" else [MOST_FOR_Y1] * people
    parts = {
        "train": [photos[TEST_PHOTOS:][:count] for photos, count in zip(known, kept, strict=True)],
        "known": [photos[:TEST_PHOTOS] for photos in known],
        "new": [photos[:TEST_PHOTOS] for photos in new],
    }
    arrays = {"deprived": deprived}
    for name, part in parts.items():
        labels = np.repeat(np.arange(people), [len(photos) for photos in part])
        images = [Image.open(path).convert("RGB") for path in np.concatenate(part)]
        if setting == "small":
            inputs = np.stack([x.resize((32, 32), Image.Resampling.BILINEAR) for x in images])
        else:
            pairs = zip(images, deprived[labels], strict=True)
            inputs = _features(y1, [_poor(x, generator) if poor else x for x, poor in pairs])
        arrays |= {name: inputs, f"{name}_labels": labels}
    return arrays


def _poor(image: Image.Image, generator: np.random.Generator) -> Image.Image:
    """As a distant camera would see it: 16 to 24 px, and compressed."""
    side, file = int(generator.integers(16, 25)), io.BytesIO()
    image.resize((side, side), Image.Resampling.BILINEAR).save(file, "JPEG", quality=75)
    return Image.open(file).resize(image.size, Image.Resampling.BICUBIC)


def _features(y1: Path, images: list[Image.Image]) -> np.ndarray:
    """What reaches y1's last dense layer."""
    model = onnx.load(y1)
    name = model.graph.node[-2].input[0]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    crops = (np.float32(align(image, LANDMARKS, 112)).transpose(2, 0, 1) for image in images)
    return np.concatenate([session.run([name], {"data": crop[None]})[0] for crop in crops])


def last_layers(y1: Path) -> list[np.ndarray]:
    """y1's dense kernel and bias, and its last BatchNorm's four weights."""
    graph = onnx.load(y1).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return [values[name].T for node in graph.node[-2:] for name in node.input[1:]]
