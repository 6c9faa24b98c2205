"""The manual's table of limits says what the code does."""

from samples import ROOT

from lface_tf import flags as flagfile
from lface_tf import storage as arrays
from lface_tf.calibration import fitting as inputs
from lface_tf.calibration import formulas as appearance
from lface_tf.faces import served as decoding
from lface_tf.formats import archives as insightface_bin
from lface_tf.formats import attributes, images, text
from lface_tf.formats import folders as folder
from lface_tf.formats import networks as keras_archive
from lface_tf.formats import networks as onnx_file
from lface_tf.gallery import enrolling
from lface_tf.metrics import pairs
from lface_tf.serving import signatures as requests


def test_the_table_of_limits_has_the_codes_values():
    lines = (ROOT / "docs/limits.md").read_text(encoding="utf-8").splitlines()
    rows = dict(line[2:].split(" | ")[:2] for line in lines if line.startswith("| "))
    for name, values in {
        "A photo": [images.MAX_PIXELS, images.MAX_SIDE, images.MAX_BYTES >> 20],
        "A folder's depth": [folder.MAX_DEPTH],
        "A line of text": [text.MAX_LINE],
        "A flagfile's includes": [flagfile.MAX_INCLUDES],
        "An array in an `.npz`": [arrays.MAX_EXPANSION, arrays.ANY_FILE_MAY_HOLD >> 20],
        "An InsightFace `.bin`": [insightface_bin.MAX_PAIRS, insightface_bin.MAX_REPETITION],
        "An ONNX model": [onnx_file.MAX_BYTES >> 20],
        "A `.keras` model": [keras_archive.MAX_KERAS_BYTES >> 30],
        "An audit of all pairs": [pairs.MAX_GENUINE],
        "Groups": [attributes.MAX_GROUPS],
        "A cohort": [inputs.MIN_PEOPLE, inputs.MAX_IMAGES, appearance.MAX_FEATURES],
        "A served request": [requests.MAX_IMAGES],
        "A served crop": [decoding.MAX_SERVED_PIXELS, decoding.MAX_SERVED_SIDE],
        "Enrolling a person": [enrolling.MAX_PHOTOS_OF_A_PERSON],
    }.items():
        assert all(f" {value:,} " in f" {rows[name]} " for value in values), name
