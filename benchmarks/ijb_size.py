"""Times `lface evaluate` on made-up embeddings and lists of IJB-C's size: ijb_size.py FOLDER

The first run writes 1.2 GB into the folder. The figures cover the whole command: it starts, reads
the lists and the embeddings, and scores every pair.
"""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

IMAGES, GALLERY, PROBES, PAIRS, WIDTH = 469_375, 3_531, 19_593, 15_658_489, 512
POINTS = "38.295 51.696 73.532 51.501 56.025 71.737 41.549 92.366 70.730 92.204"


def write_set(folder):
    random, meta = np.random.default_rng(0), folder / "IJBC/meta"
    meta.mkdir(parents=True, exist_ok=True)
    people = np.concatenate([np.arange(GALLERY), random.integers(GALLERY, size=PROBES)])
    templates = np.sort(np.arange(IMAGES) % len(people))
    names = [f"{row + 1}.jpg" for row in range(IMAGES)]
    (meta / "ijbc_name_5pts_score.txt").write_text("".join(f"{n} {POINTS} 0.9\n" for n in names))
    rows = enumerate(zip(names, templates.tolist(), strict=True))
    (meta / "ijbc_face_tid_mid.txt").write_text(
        "".join(f"{n} {t} {r // 4}\n" for r, (n, t) in rows)
    )
    with (meta / "ijbc_template_pair_label.txt").open("w") as file:
        for probe in range(GALLERY, GALLERY + PROBES):
            others = PAIRS // PROBES - 1 + (probe - GALLERY < PAIRS % PROBES)
            strangers = (people[probe] + 1 + random.choice(GALLERY - 1, others, False)) % GALLERY
            file.write(f"{people[probe]} {probe} 1\n")
            file.write(f" {probe} 0\n".join([*map(str, strangers.tolist()), ""]))
    embeddings = random.standard_normal((IMAGES, WIDTH), np.float32)
    centres = 0.12 * random.standard_normal((GALLERY, WIDTH), np.float32)
    for rows in np.array_split(np.arange(IMAGES), 100):
        embeddings[rows] += centres[people[templates[rows]]]
    np.savez(folder / "embeddings.npz", paths=names, embeddings=embeddings)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    if not (folder / "embeddings.npz").exists():
        write_set(folder)
    flags = [f"--embeddings={folder}/embeddings.npz", f"--benchmarks={folder}/IJBC"]
    command = [sys.executable, "-m", "lface_tf", "evaluate", *flags, f"--output={folder}/table"]
    subprocess.run(command, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{used.ru_utime + used.ru_stime:.0f} CPU-seconds, {used.ru_maxrss * 1024 / 1e9:.2f} GB")
