"""The calibration benchmark, on synthetic people."""

import runpy

import numpy as np
import pytest
from samples import ROOT, python, synthetic_faces, write

from lface_tf.metrics.templates import unit

PEERS = runpy.run_path(ROOT / "benchmarks/calibration_peers.py")
PATHS, VECTORS = synthetic_faces(people=800, images=2, size=16)
FACES, PEOPLE = unit(VECTORS), np.arange(1600) // 2


def test_adaptive_s_norm_matches_its_definition():
    scored = PEERS["adaptive_s_norm"](FACES[10:], FACES[:10], top=20)
    tops = [sorted(face @ other for other in FACES[10:])[-20:] for face in FACES[[2, 5]]]
    expected = np.mean([(FACES[2] @ FACES[5] - np.mean(top)) / np.std(top) for top in tops])
    assert scored.against(scored)[2, 5] == pytest.approx(expected, rel=1e-5)
    assert scored.pair_scores([5], [2])[0] == pytest.approx(expected, rel=1e-5)


def test_faircal_gives_the_crowded_a_lower_probability_at_one_cosine():
    scored = PEERS["faircal"](FACES, PEOPLE, FACES, 2)
    crowded, sparse = (scored.score(0.75, own, own) for own in scored.offsets[[0, -1]])
    assert 0 < 2 * crowded < sparse < 1


@pytest.mark.slow
def test_the_table_has_every_method(tmp_path):
    np.savez(tmp_path / "e.npz", paths=PATHS, embeddings=VECTORS, features=VECTORS)
    for part, name in enumerate(("cohort", "test")):
        write(tmp_path / f"audit_{name}.txt", "\n".join(np.array(PATHS)[part == PEOPLE % 2]))
    rows = ["path,Asian,White,Male,Female,Black,Youth,Middle Aged,Senior"]
    for path, person in zip(PATHS, PEOPLE, strict=True):
        labels = person < 300, person >= 400, *(person // 2 % 3 == n % 3 for n in range(6))
        rows.append(",".join([path, *(str(int(label)) for label in labels)]))
    write(tmp_path / "attributes_26.csv", "\n".join(rows))
    said = python(ROOT / "benchmarks/cohorts.py", "peers", tmp_path, f"toy={tmp_path}/e.npz")
    cells = [line.split(" | ") for line in said.splitlines() if line.startswith("| toy")]
    worst = {method: float(figure.split()[0]) for _, method, figure, *_ in cells}
    assert len(worst) == 4 and all(1 <= figure < 10 for figure in worst.values())
