import pytest

import lface_tf as lf


@pytest.fixture(scope="package")
def model(imported):
    return lf.load_model(imported)


@pytest.fixture
def own(photos):
    return lambda person: sorted(photos.glob(f"p{person:03d}/*"))


@pytest.fixture
def desk(tmp_path):
    return tmp_path / "desk.db"


@pytest.fixture
def gallery(model, own, desk):
    with lf.Gallery(desk, model, align="none") as opened:
        opened.enroll_all({f"p{person:03d}": own(person)[:3] for person in range(10)})
        yield opened
