"""Any bytes give a result or an `LfaceError`, and what we write, we read back."""

import contextlib
import csv
import io
import os
import pickle
import struct

import numpy as np
import pytest
from formats import public_files as public
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from properties import examples
from samples import encoded, pattern, write

from lface_tf import storage
from lface_tf.errors import LfaceError
from lface_tf.flags import flagfile_text, read_flagfile
from lface_tf.formats import archives as tfrecord
from lface_tf.formats import images
from lface_tf.formats.archives import read_bin, scan_recordio
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.embeddings import Embeddings, read_embeddings, write_embeddings
from lface_tf.formats.folders import people_of
from lface_tf.formats.image_lists import read_identities, read_landmarks, select_subset, subset_text
from lface_tf.formats.images import Failure
from lface_tf.formats.protocols import read_pairs, read_scores
from lface_tf.formats.tables import csv_text

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
KNOWN = ["Ann/Ann_0001.jpg", "Ann/Ann_0002.jpg", "Bo/Bo_0001.jpg", "val/1.jpg", "c/000001.jpg"]


def npz(save):
    save(file := io.BytesIO(), paths=KNOWN[:2], embeddings=np.eye(2), features=np.eye(2))
    return file.getvalue()


def record(flag, label, key, rest):
    data = struct.pack("<IfQQ", flag, label, key, 0) + rest
    return b"\x0a\x23\xd7\xce" + struct.pack("<I", len(data)) + data


def beside(name, read):
    """Reads the file as one part of an input that is otherwise whole."""

    def run(path):
        if not (path.parent / "cfp").exists():
            public.write_cfp(path.parent / "cfp")
        write(path.parent / "cfp" / name, path.read_bytes())
        return read(path.parent / "cfp")

    return run


def indexed(path):
    write(path.with_name("a.idx"), path.read_bytes())
    return scan_recordio(write(path.with_name("a.rec"), record(0, 1, 0, b"jpeg")))


BIN = ([b"\xff\xd8a", np.zeros((2, 2, 3), "u1")], np.array([True]))
READERS = {
    "pairs": (
        read_pairs,
        "1\t1\nAnn\t1\t2\nAnn\t1\tBo\t1\n",
        "path_a,path_b,same,group,fold\na/1,a/2,1,x,1\na/1,b/1,0,y,2\n",
        "fold,p1,p2,label,att1,att2\n1,a/1,a/2,1,x,x\n",
        public.CPLFW,
    ),
    "cfp list": (
        beside("Protocol/Pair_list_P.txt", read_pairs),
        "1 a/p/1.jpg\n2 b/p/1.jpg\n3 c/p/1.jpg\n",
    ),
    "cfp fold": (beside("Protocol/Split/FP/01/same.txt", read_pairs), "2,1\n3,2\n"),
    "scores": (read_scores, "score;same;group\n0,5;yes;a\n-1;0;b\n", public.BOB),
    "attributes": (
        lambda path: read_attributes(path, KNOWN),
        "person,race,old,band\nAnn,Asian,yes,1\nBo,NA,no,2\nTotal,,,3\n",
        "#\tperson\timagenum\tMale\nAnn\t1\t-1.2\nBo\t1\t0.4\n",
        public.FAIRFACE,
        public.CELEBA_ATTRIBUTES,
    ),
    "identities": (
        read_identities,
        "path,person\n000001.jpg,Ann\nb/2.jpg,Bo\n",
        public.CELEBA_PEOPLE,
    ),
    "landmarks": (lambda path: read_landmarks(path, KNOWN), f"x y\n{KNOWN[0]} 7" + " 1.5" * 10),
    "subset": (
        lambda path: select_subset(path, KNOWN),
        "2\nAnn\t2\nBo\t1\n",
        "./val/1.jpg\n",
        "path\nval/1.jpg\n",
    ),
    "flagfile": (read_flagfile, "# a\n--epochs=3\n--noxla\n--data 'a b'\n--flagfile=other\n"),
    "stamp": (lambda path: storage.read_stamped("run", path), storage.stamp("run", {"a": [1]})),
    "embeddings": (read_embeddings, npz(np.savez), npz(np.savez_compressed)),
    "bin": (read_bin, *(pickle.dumps(BIN, protocol) for protocol in (0, 2, 5))),
    "rec": (
        scan_recordio,
        record(2, 0, 0, struct.pack("<2f", 3, 4)) + record(0, 1, 1, b"jpeg") * 2,
    ),
    "idx": (indexed, "0\t0\n"),
    "image": (
        lambda path: images.decode(path.read_bytes()),
        *(
            encoded(pattern(0, (8, 8)), kind)
            for kind in ("JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP")
        ),
    ),
}
TOKENS = [
    *'\n\r\t ,;"#/\\-.0|',
    "nan",
    "1e999",
    "1e99",
    "9" * 30,
    "9" * 5000,
    "é",
    "²",
    "\x85",
    "[" * 5000,
]
INSERTED = st.binary(max_size=4) | st.sampled_from([*map(str.encode, TOKENS), b"\xff" * 4])


@st.composite
def mutated(draw, files):
    data = bytearray(draw(st.sampled_from(files)))
    for _ in range(draw(st.integers(1, 4))):
        start, new = draw(st.integers(0, len(data))), draw(INSERTED)
        # A binary file survives best what keeps its length.
        data[start : start + draw(st.sampled_from([len(new), len(new), 0, 1, 8, 40]))] = new
    return bytes(data)


@pytest.mark.parametrize("name", READERS)
def test_any_bytes_give_a_result_or_a_message(name, tmp_path):
    read, *files = READERS[name]
    files = [file.encode() if isinstance(file, str) else file for file in files]
    write(tmp_path / "other", ""), write(tmp_path / "000001.jpg", "")
    for file in files:
        assert read(write(tmp_path / "file", file)) is not None

    @examples(40)
    @given(mutated(files) | mutated(files) | st.binary(max_size=60))
    def check(data):
        with contextlib.suppress(LfaceError):
            assert read(write(tmp_path / "file", data)) is not None

    check()


NAME = (
    st.text(" ab.%,;\"'\\\t\n\r#=A5C\xa0\x85", min_size=1, max_size=5)
    | st.binary(min_size=1, max_size=4).map(os.fsdecode)
).filter(lambda name: name[0] != "." and not {"/", "\0"} & set(name))
PATHS = st.lists(st.tuples(NAME, NAME).map("/".join), min_size=1, max_size=5, unique=True)


@examples(60)
@given(PATHS, st.data())
def test_a_subset_is_read_back(tmp_path, paths, data):
    chosen = sorted(data.draw(st.sets(st.integers(0, len(paths) - 1), min_size=1)))
    storage.write_text(tmp_path / "list", subset_text(paths[row] for row in chosen))
    assert select_subset(tmp_path / "list", paths) == chosen


@examples(25)
@given(PATHS, arrays(np.float32, (5, 3), elements=st.floats(0.5, 9, width=32)))
def test_embeddings_are_read_back(tmp_path, paths, vectors):
    written = Embeddings(
        paths[:3],
        vectors[: len(paths[:3])],
        dict.fromkeys(paths[3:], Failure("no_face", "a reason")),
        "m",
    )
    write_embeddings(tmp_path / "e.npz", written)
    read = read_embeddings(tmp_path / "e.npz")
    assert (read.paths, read.failures, read.model) == (written.paths, written.failures, "m")
    np.testing.assert_array_equal(read.vectors, written.vectors)


@examples(60)
@given(
    st.text(" a#/-='\"“\\\t\n\x85\x1c", min_size=1) | st.text(min_size=1).filter(str.isprintable)
)
def test_a_flag_is_read_back_or_left_as_a_comment(tmp_path, value):
    read = read_flagfile(write(tmp_path / "flags", flagfile_text({"data": value})))
    assert [setting[:2] for setting in read] == ([] if "\n" in value else [("data", value)])


@examples(60)
@given(st.lists(st.lists(st.text(' a=+-@,"\r\n\t'), min_size=2, max_size=2)))
def test_a_csv_keeps_its_cells_and_none_is_a_formula(rows):
    read = list(csv.reader(io.StringIO(csv_text(rows), newline="")))
    assert [[cell.removeprefix("'") for cell in row] for row in read] == rows
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in read for cell in row)


@examples(5)
@given(
    st.lists(st.tuples(st.binary(min_size=1, max_size=300), st.integers(0, 2**31 - 1)), min_size=1)
)
def test_tensorflow_reads_the_records_that_we_write(tmp_path, faces):
    from lface_tf.data.pipeline import scan_tfrecords

    data = b"".join(tfrecord.framed(tfrecord.face_example(*face)) for face in faces)
    found = scan_tfrecords(write(tmp_path / "faces.tfrecord", data))
    assert [(data[at : at + length], label) for label, [(at, length)] in found] == faces


FOLDER = st.sampled_from(["a", "b", "c", "Asian", "train", "frontal", "2020-01-01", ".."])


@examples(80)
@given(
    st.lists(st.lists(FOLDER, max_size=3), min_size=1, max_size=8), st.integers(0, 3), st.randoms()
)
def test_people_do_not_depend_on_the_order_of_the_paths(folders, depth, random):
    def read(paths):
        try:
            return dict(zip(paths, people_of(paths, depth, "root"), strict=True))
        except LfaceError as error:
            return type(error)

    paths = ["/".join([*folder, f"{number}.jpg"]) for number, folder in enumerate(folders)]
    assert read(random.sample(paths, len(paths))) == read(paths)
