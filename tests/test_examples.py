"""The scripts in examples/ that need no TF Serving."""

import json
import math
import os
import runpy
import shutil
import subprocess
import tempfile

import pytest
from samples import ROOT, read_metrics

import lface_tf as lf


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.slow
def test_from_photos_to_an_audit_and_a_verification(example, imported, photos, tmp_path):
    lines = example("audit_and_verify.py", imported, photos, tmp_path)
    usable = lf.load_model(imported).embed_photos(sorted(photos.glob("*/*"))).ok.reshape(16, 6)
    assert lines[0].startswith(f"{usable.sum()} of 96") and usable.mean() > 0.9
    assert [line.split()[-1] for line in lines[-2:]] == ["True", "False"]
    assert read_metrics(tmp_path / "audit")["genuine"] == sum(
        math.comb(n, 2) for n in usable.sum(1)
    )


@pytest.fixture
def postgres():
    """A server of our own, on a socket in a folder of our own."""
    control = shutil.which("pg_ctl", path=os.environ.get("LFACE_POSTGRES_BIN"))
    if not control:
        pytest.skip("pg_ctl is not on PATH, and LFACE_POSTGRES_BIN names no folder that has it")
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments):
            command = [control, "--silent", "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder)

        if user:
            shutil.chown(folder, user)
        run("init", "-o", "--username=lface --auth=trust --no-sync")
        run("start", "-l", f"{folder}/log", "-o", f"-c listen_addresses= -k {folder}")
        yield f"host={folder} user=lface dbname=postgres"
        run("stop", "-m", "immediate")


def test_postgres_gives_the_gallerys_answers(example, postgres, imported, photos, tmp_path):
    import psycopg

    with psycopg.connect(postgres) as db:
        if not db.execute("SELECT 1 FROM pg_available_extensions WHERE name='vector'").fetchone():
            pytest.skip("this PostgreSQL has no pgvector")
    cohort = tmp_path / "c.npz"
    settings = {"method": "offset", "fmr": 0.05, "threshold_for": "everyone"}
    lf.calibrate(model=imported, images=photos, output=cohort, **settings)
    asked = sorted(photos.glob("*/*6.jpg"))
    model = lf.load_model(imported).with_settings(cohort)
    # So small a cohort would otherwise raise the threshold until nobody is named.
    with lf.Gallery(tmp_path / "desk.db", model, uncalibrated=True) as gallery:
        gallery.enroll_all({f"o'{n}\t": photos.glob(f"p00{n}/*[12].jpg") for n in range(10)})
        expected = [gallery.identify(photo) for photo in asked]
    flags = (postgres, tmp_path / "desk.db", imported, f"--calibration={cohort}", "--uncalibrated")
    found = [json.loads(line) for line in example("postgres_gallery.py", *flags, *asked)]
    assert [(f["name"], f["status"]) for f in found] == [(e.name, e.status) for e in expected]
    assert None in {one.name for one in expected} != {None}
    assert [f["score"] for f in found] == pytest.approx([e.score for e in expected], abs=1e-5)
