"""From JPEG files to embeddings, in turns with OpenCV's own YuNet and SFace.

pip install opencv-python-headless
python benchmarks/photo_speed.py photo  MODEL SFACE.onnx PHOTOS [EXPORT]
python benchmarks/photo_speed.py folder MODEL SFACE.onnx PHOTOS [COUNT] [PARTS]
python benchmarks/photo_speed.py start  MODEL OTHER_CHECKOUT PHOTOS [ROUNDS]

MODEL is SFace, imported with YuNet. `start` times `lface verify` beside another checkout's.
"""

import functools
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from timing import interleaved, report

import lface_tf as lf
from lface_tf.formats.networks import read_onnx
from lface_tf.runtime import start_tensorflow


@functools.cache
def opencv(model, sface, threads=-1):
    """It searches a large photo at 320 px, and tries no turns."""
    import cv2

    cv2.setNumThreads(threads)
    detector = cv2.FaceDetectorYN.create(f"{model}/detector.onnx", "", (320, 320), 0.6)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as cleaned:  # It refuses unused inputs.
        Path(cleaned.name).write_bytes(read_onnx(Path(sface)).SerializeToString())
        recogniser = cv2.FaceRecognizerSF.create(cleaned.name, "")

    def embed(file):
        image = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
        scale = min(1, 320 / max(image.shape))
        small = cv2.resize(image, None, fx=scale, fy=scale)
        detector.setInputSize(small.shape[1::-1])
        face = detector.detect(small)[1][0] / scale
        return recogniser.feature(recogniser.alignCrop(image, face))

    return embed


def enlarged(path, margin=0):
    """12 megapixels with grain. The face is 1,600 px high, or less with a `margin` around it."""
    part = Image.open(path).crop((-4 * margin, 31 - 3 * margin, 250 + 4 * margin, 219 + 3 * margin))
    grain = np.random.default_rng(0).integers(8, size=(3000, 4000, 3), dtype=np.uint8)
    pixels = np.minimum(part.resize((4000, 3000)), 247) + grain
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def photo(model, sface, photos, export=""):
    ours, paths = lf.load_model(model), sorted(Path(photos).glob("*/*.jpg"))
    ways = {"embed_photos": ours.embed_photos, "OpenCV": opencv(model, sface)}
    if export:
        start_tensorflow()
        import tensorflow as tf

        loaded = tf.saved_model.load(export)
        ways["the export"] = lambda file: loaded.signatures["embed_photos"](tf.constant([file]))
    for title, files in (
        ("250 px", [path.read_bytes() for path in paths[:: len(paths) // 12]]),
        ("12 megapixels", [enlarged(path) for path in paths[:2]]),
        ("12 megapixels, a face of 300 px", [enlarged(paths[0], 150)]),
    ):
        assert ours.embed_photos(files).ok.all()
        calls = {
            name: lambda way=way, files=files: [*map(way, files)] for name, way in ways.items()
        }
        seconds = interleaved(calls, 5)
        for name in seconds.keys() - {"OpenCV"}:
            report(title, {name: seconds[name], "OpenCV": seconds["OpenCV"]}, len(files))


def on_one_core(model, sface, path):
    return opencv(model, sface, 1)(path.read_bytes())


def folder(model, sface, photos, count=2000, parts=4):
    """They take turns at the folder's parts. Neither's start is counted."""
    paths = sorted(Path(photos).glob("*/*.jpg"))[: int(count)]
    work, ours = functools.partial(on_one_core, model, sface), lf.load_model(model)
    with multiprocessing.get_context("spawn").Pool() as pool:
        ways = {"embed_photos": ours.embed_photos, "OpenCV": lambda part: pool.map(work, part, 4)}
        seconds = {name: [] for name in ways}
        for way in ways.values():
            way(paths[: 16 * os.cpu_count()])
        for number, part in enumerate(np.array_split(paths, int(parts))):
            for name in list(ways)[:: -1 if number % 2 else 1]:
                began = time.perf_counter()
                ways[name](list(part))
                seconds[name].append(time.perf_counter() - began)
    report(f"A folder of {len(paths):,}", seconds, len(paths) / int(parts))


def start(model, other, photos, rounds=2):
    pair = sorted(Path(photos).glob("*/*.jpg"))[:2]
    command = [sys.executable, "-P", "-m", "lface_tf", "verify", f"--model={model}", *pair]
    checkouts = {"this": Path(lf.__file__).parents[1], "the other": other}
    seconds = {name: [] for name in checkouts}
    for name, checkout in [*checkouts.items()] * int(rounds):
        began, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout)}
        ran = subprocess.run(command, env=environment, check=False, capture_output=True)
        assert ran.returncode in (0, 3, 4), ran.stderr  # The status is the decision.
        seconds[name].append(round(time.perf_counter() - began, 2))
    ours, theirs = map(np.median, seconds.values())
    print(f"Seconds: {seconds}. The other takes {theirs / ours:.1f} times as long.")


if __name__ == "__main__":
    {"photo": photo, "folder": folder, "start": start}[sys.argv[1]](*sys.argv[2:])
