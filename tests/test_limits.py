"""The manual's table of limits says what the code does."""

from samples import ROOT

from lface_tf import flags, storage
from lface_tf.calibration import fitting, formulas
from lface_tf.faces import served
from lface_tf.formats import archives, attributes, folders, images, lines, networks
from lface_tf.gallery import enrolling
from lface_tf.metrics import pairs
from lface_tf.serving import signatures


def test_the_table_of_limits_has_the_codes_values():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8").splitlines()
    rows = dict(line[2:].split(" | ")[:2] for line in page if line.startswith("| "))
    for name, values in {
        "A photo": [images.MAX_PIXELS, images.MAX_SIDE, images.MAX_BYTES >> 20],
        "A folder's depth": [folders.MAX_DEPTH],
        "A line of text": [lines.MAX_LINE],
        "Flagfiles that include others": [flags.MAX_INCLUDES],
        "An array in an `.npz`": [storage.MAX_EXPANSION, storage.ALWAYS_ALLOWED_BYTES >> 20],
        "A WebDataset shard": [archives.MAX_EXPANSION],
        "An InsightFace `.bin`": [archives.MAX_PAIRS, archives.MAX_REPETITION],
        "An imported model": [networks.MAX_BYTES >> 20, networks.MAX_KERAS_BYTES >> 30],
        "An audit of all pairs": [pairs.MAX_GENUINE, attributes.MAX_GROUPS],
        "A cohort": [fitting.MIN_PEOPLE, fitting.MAX_IMAGES, formulas.MAX_FEATURES],
        "A served request": [signatures.MAX_IMAGES],
        "An image for a server with no detector": [
            served.MAX_SERVED_PIXELS,
            served.MAX_SERVED_SIDE,
        ],
        "Enrolling one person": [enrolling.MAX_PHOTOS_OF_A_PERSON],
    }.items():
        assert all(f" {value:,} " in f" {rows[name]} " for value in values), name
