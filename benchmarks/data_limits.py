"""Runs the commands on small files that ask for much, with 2 GB of address space.

Each must end with a result or a message. The status is 1 if any ends otherwise.
"""

import os
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from child import run_child
from data_speed import make_embeddings, make_folder
from PIL import Image


def npz(path: Path, shape: tuple[int, int], megabytes: int) -> Path:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("paths.npy", "w") as file:
            np.save(file, ["a/1.jpg"])
        with archive.open("embeddings.npy", "w") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(megabytes):
                file.write(bytes(2**20))
    return path


def among_faces(root: Path) -> Path:
    return next(make_folder(root, 100).rglob("*.jpg")).with_name("a.png")


def thin_png(root: Path) -> list[str]:
    Image.new("1", (1, 20_000_000)).save(among_faces(root))
    return ["prepare", f"--source={root}/faces"]


def largest_png(root: Path) -> list[str]:
    Image.new("RGBA", (8_000, 10_000)).save(among_faces(root))
    return ["prepare", f"--source={root}/faces"]


def compressed_npz(root: Path) -> list[str]:
    return ["evaluate", f"--embeddings={npz(root / 'e.npz', (1, 2**28), 1024)}"]


def false_shape(root: Path) -> list[str]:
    return ["evaluate", f"--embeddings={npz(root / 'e.npz', (10**6, 10**6), 0)}"]


def repeating_bin(root: Path) -> list[str]:
    (root / "a.bin").write_bytes(pickle.dumps(([bytes(900_000)] * 2_600, [True] * 1_300), 2))
    return ["evaluate", f"--pairs={root}/a.bin", f"--model={root}/unopened"]


def doubling_flagfiles(root: Path) -> list[str]:
    for level in range(25):
        (root / f"{level}").write_text(f"--flagfile={level + 1}\n" * 2 * (level < 24))
    return ["evaluate", f"--flagfile={root}/0"]


def one_person_with_6000_of_9000(root: Path) -> list[str]:
    with np.load(make_embeddings(root, 9_000, 3)) as arrays:
        paths = [f"big/{row}.jpg" for row in range(6_000)] + list(arrays["paths"][6_000:])
        np.savez(root / "e.npz", paths=paths, embeddings=arrays["embeddings"])
    return ["evaluate", f"--embeddings={root}/e.npz"]


def cohort_of_15000(root: Path) -> list[str]:
    return ["calibrate", f"--embeddings={make_embeddings(root, 15_000, 2)}", "--method=isolation"]


CASES = (
    thin_png, largest_png, compressed_npz, false_shape, repeating_bin, doubling_flagfiles,
    one_person_with_6000_of_9000, cohort_of_15000,
)  # fmt: skip

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    failed = False
    for case in CASES:
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                flags = [*case(Path(scratch)), f"--output={scratch}/out"]
                ran = run_child("-m", "lface_tf", *flags, cap_bytes=2 * 10**9)
            failed |= ran.status not in (0, 1) or "Traceback" in ran.output
            print(
                f"{case.__name__}: status {ran.status}, {ran.cpu_seconds:.1f} s of CPU, "
                f"peak {ran.peak_gb:.2f} GB\n  {ran.output.splitlines()[-1][:200]}",
                flush=True,
            )
    sys.exit(failed)
