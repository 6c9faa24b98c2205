"""How the commands grow with their input, and how fast records are read.

    data_speed.py [prepare] [calibrate] [evaluate] [rec] [pipeline]
    data_speed.py stored MODEL PHOTOS

Growth is in CPU time, less that of a tiny input, so that starting up flatters nothing. The images
are hard links to the ORL faces, and the embeddings are random.

`pipeline` reads crops that `prepare` has aligned, as the paper's recipe does. `stored` aligns real
photos with the model's detector, and compares storing them as JPEG and as PNG.
"""

import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from child import run_child
from PIL import Image
from timing import peak_gb

import lface_tf as lf
from lface_tf.data.prepared import PreparedData
from lface_tf.faces.align import TEMPLATE
from lface_tf.faces.orl import bundled_faces, unpack_demo
from lface_tf.formats.folders import list_folder
from lface_tf.runtime import start_tensorflow

IMAGES_EACH = 46  # As in BUPT-Balancedface.
RACES = ("African", "Asian", "Caucasian", "Indian")


def make_folder(root: Path, images: int) -> Path:
    """Each person has one file of their own, so that no duplicate is filed under two."""
    faces = [Image.open(path).resize((112, 112)) for path in unpack_demo(root).glob("*/*")]
    for number in range(images):
        person, index = divmod(number, IMAGES_EACH)
        path = root / f"faces/race_per_7000/{RACES[person % 4]}/m.{person:07x}/{index}-FaceId-0.jpg"
        if index:
            path.hardlink_to(path.with_name("0-FaceId-0.jpg"))
        else:
            path.parent.mkdir(parents=True)
            faces[person % len(faces)].convert("RGB").save(path, quality=90, comment=str(person))
    return root / "faces"


def make_embeddings(root: Path, images: int, each: int) -> Path:
    generator, person = np.random.default_rng(0), np.arange(images) // each
    vectors = generator.normal(size=(images, 128))[person] + generator.normal(size=(images, 128))
    paths = [f"p{own}/{row}.jpg" for row, own in enumerate(person)]
    np.savez(root / "faces.npz", paths=paths, embeddings=vectors.astype(np.float32))
    return root / "faces.npz"


def growth(
    root: Path, command: str, usual: int, flag: Callable[[Path, int], str], job: int
) -> None:
    """`job` is 1 where the work is to visit every image, and 2 where it is every pair."""
    seconds = []
    for size in (200, usual, 10 * usual):
        (folder := root / str(size)).mkdir()
        ran = run_child("-m", "lface_tf", command, flag(folder, size), f"--output={folder}/out")
        assert ran.status == 0, ran.output
        seconds.append(ran.cpu_seconds)
        print(f"{command}, {size:,}: {ran.cpu_seconds:.1f} s of CPU, peak {ran.peak_gb:.2f} GB")
    ratio = (seconds[2] - seconds[0]) / (seconds[1] - seconds[0])
    print(f"{command}: {ratio:.1f} times the time for {10**job} times the job", flush=True)


def prepare(root: Path) -> None:
    growth(root, "prepare", 13_000, lambda *at: f"--source={make_folder(*at)}", 1)


def calibrate(root: Path) -> None:
    growth(root, "calibrate", 5_000, lambda *at: f"--embeddings={make_embeddings(*at, 2)}", 2)


def evaluate(root: Path) -> None:
    growth(root, "evaluate", 3_000, lambda *at: f"--embeddings={make_embeddings(*at, 5)}", 2)


def rec(root: Path) -> None:
    """The whole process's peak, so nothing that the listing allocates is missed."""
    program = (
        "import sys, pathlib, lface_tf.data.sources as s; s.read_source(pathlib.Path(sys.argv[1]))"
    )
    runs, images = [], 2_000_000
    for count in (1, images):
        with (root / "a.rec").open("wb") as file:
            for row in range(count):
                label = row // IMAGES_EACH
                file.write(struct.pack("<IIIfQQ4s", 0xCED7230A, 28, 0, label, row, 0, b"jpeg"))
        runs.append(run_child("-c", program, root / "a.rec"))
        assert runs[-1].status == 0, runs[-1].output
    each = (runs[1].peak_gb - runs[0].peak_gb) * 1e9 / images
    print(f"listing {images:,}: {runs[1].cpu_seconds:.1f} s of CPU, {each:.0f} bytes an image")


def pipeline(root: Path) -> None:
    faces, lines = bundled_faces().reshape(-1, 112, 112, 3), []
    for number in range(2_560):
        name = f"p{number % len(faces)}/{number}.jpg"
        (root / "faces" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(faces[number % len(faces)]).save(root / "faces" / name, quality=95)
        lines.append(" ".join([name, *map(str, TEMPLATE.ravel())]))
    (root / "landmarks.txt").write_text("\n".join(lines))
    lf.prepare(source=root / "faces", landmarks=root / "landmarks.txt", output=root / "records")
    time_epochs(PreparedData(root / "records"))


def stored(root: Path, model_folder: str, photos: str) -> None:
    """Takes the first 1,280 photos."""
    (root / "subset.txt").write_text("\n".join(list_folder(Path(photos)).paths[:1_280]))
    given = {"subset": root / "subset.txt", "detector": f"{model_folder}/detector.onnx"}
    start_tensorflow()
    from lface_tf.data.pipeline import read_pixels

    model, embeddings = lf.load_model(model_folder), []
    for kind in ("JPEG", "PNG"):
        lf.prepare(source=photos, output=root / kind, lossless=kind == "PNG", **given)
        data = PreparedData(root / kind)
        print(f"{kind}: {data.index['length'].mean() / 1000:.1f} kB an image")
        time_epochs(data)
        embeddings.append(model.embed(read_pixels(data, np.arange(256), 112)))
    cosines = np.sum(embeddings[0] * embeddings[1], axis=1)
    print(f"Cosine of the two embeddings: mean {cosines.mean():.4f}, least {cosines.min():.4f}")


def time_epochs(data: PreparedData) -> None:
    """The rows are repeated to about 7,000, so that starting an epoch counts for little."""
    start_tensorflow()
    from lface_tf.data.pipeline import Batches

    rows = np.resize(np.arange(len(data.index)), 28 * 256)
    for augment in ("flip", "light", "strong"):
        batches = iter(Batches(data, rows, 112, 256, augment=augment).epoch(0))
        start = time.process_time()
        images = sum(len(labels) for _, labels in batches)
        speed = images / (time.process_time() - start)
        print(f"pipeline, {augment}: {speed:,.0f} images a CPU-second, peak {peak_gb():.2f} GB")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (prepare, calibrate, evaluate, rec, pipeline)}
    if sys.argv[1:2] == ["stored"]:
        with tempfile.TemporaryDirectory() as scratch:
            stored(Path(scratch), *sys.argv[2:])
    else:
        for name in sys.argv[1:] or jobs:
            with tempfile.TemporaryDirectory() as scratch:
                jobs[name](Path(scratch))
