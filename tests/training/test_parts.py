"""What a run holds out."""

import numpy as np
import pytest
from samples import write_people

import lface_tf as lf
from lface_tf.data.prepared import PreparedData
from lface_tf.training.parts import hold_out_photos, other_people, whole


def test_held_out_photos_are_never_trained_on_and_never_over_half(prepared):
    everyone = whole(PreparedData(prepared))
    photos = np.arange(16) % 6 + 1
    rows = [np.flatnonzero(everyone.labels == label)[:count] for label, count in enumerate(photos)]
    part = everyone.take(np.sort(np.concatenate(rows)))
    training, held = hold_out_photos(part, 2)
    assert sorted([*training.rows, *held.rows]) == part.rows.tolist()
    assert np.bincount(held.labels).tolist() == [min(2, count // 2) for count in photos]
    assert [training.names[c] for c in training.classes_of(held)] == [
        f"p{label:03d}" for label in held.labels
    ]


def test_people_who_are_only_numbered_alike_are_others_unless_they_share_a_photo(tmp_path, caplog):
    def numbered(name, first):
        root = write_people(tmp_path / name, people=3, first=first)
        for number, folder in enumerate(sorted(root.iterdir())):
            folder.rename(root / str(number))
        lf.prepare(source=root, output=tmp_path / f"{name}_records", image_size=32)
        return tmp_path / f"{name}_records"

    training = PreparedData(numbered("first", 0))
    assert len(other_people(numbered("second", 3), training).names) == 3
    assert "3 numbers are in both" in caplog.text
    with pytest.raises(lf.LfaceError, match="people who are in `data`"):
        other_people(numbered("third", 2), training)
