"""From a JPEG's bytes to its embedding, beside MTCNN and OpenCV's own YuNet and SFace.

pip install opencv-python-headless
python benchmarks/photo_speed.py MODEL EXPORT YUNET.onnx SFACE.onnx PHOTOS
"""

import dataclasses
import io
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from timing import interleaved, report

import lface_tf as lf
from lface_tf.formats.onnx_file import read_onnx
from lface_tf.runtime import start_tensorflow

start_tensorflow()
import tensorflow as tf  # noqa: E402

model, export = lf.load_model(sys.argv[1]), tf.saved_model.load(sys.argv[2])
with_mtcnn = dataclasses.replace(model, detector=None)
detector = cv2.FaceDetectorYN.create(sys.argv[3], "", (320, 320), 0.6)
with tempfile.NamedTemporaryFile(suffix=".onnx") as cleaned:  # OpenCV 5 refuses its unused inputs.
    Path(cleaned.name).write_bytes(read_onnx(Path(sys.argv[4])).SerializeToString())
    recogniser = cv2.FaceRecognizerSF.create(cleaned.name, "")


def opencv(file):
    """It searches a large photo at 320 px, and tries no turns."""
    image = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
    scale = min(1, 320 / max(image.shape))
    small = cv2.resize(image, None, fx=scale, fy=scale)
    detector.setInputSize(small.shape[1::-1])
    return recogniser.feature(recogniser.alignCrop(image, detector.detect(small)[1][0] / scale))


def enlarged(path):
    grain = np.random.default_rng(0).integers(8, size=(3000, 4000, 3), dtype=np.uint8)
    pixels = np.asarray(Image.open(path).crop((0, 31, 250, 219)).resize((4000, 3000)))
    Image.fromarray(np.minimum(pixels, 247) + grain).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def measure(title, files, rounds):
    assert set(model.embed_photos(files).status) == {"ok"}
    ways = {
        "embed_photos": model.embed_photos,
        "with MTCNN": with_mtcnn.embed_photos,
        "OpenCV": opencv,
        "the export": lambda file: export.signatures["embed_photos"](tf.constant([file])),
    }
    contenders = {name: lambda way=way: [*map(way, files)] for name, way in ways.items()}
    report(title, interleaved(contenders, rounds), len(files))


paths = sorted(Path(sys.argv[5]).glob("*/*.jpg"))
measure("250 px", [path.read_bytes() for path in paths[:10]], 6)
measure("12 megapixels", [enlarged(path) for path in paths[:2]], 4)
