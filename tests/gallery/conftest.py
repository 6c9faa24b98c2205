import numpy as np
import pytest

import lface_tf as lf


@pytest.fixture(scope="package")
def model(imported):
    return lf.load_model(imported)


@pytest.fixture(scope="package")
def calibration():
    faces = np.random.default_rng(0).normal(size=(400, 64))
    return lf.Calibration.fit(faces, np.arange(400), fmr=0.01, method="offset")


@pytest.fixture
def own(photos):
    return lambda person: sorted(photos.glob(f"p{person:03d}/*"))


@pytest.fixture
def desk(tmp_path):
    return tmp_path / "desk.db"


@pytest.fixture
def gallery(model, own, desk):
    with lf.Gallery(desk, model, align="none", uncalibrated=True) as opened:
        opened.enroll_all({f"p{person:03d}": own(person)[:3] for person in range(10)})
        yield opened
