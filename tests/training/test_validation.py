"""What a run holds out."""

from types import SimpleNamespace

import numpy as np
import pytest
from samples import write_people

import lface_tf as lf
from lface_tf.data.prepared import PreparedData
from lface_tf.training.settings import TrainConfig
from lface_tf.training.validation import (
    Subset,
    held_out_figures,
    hold_out_people,
    hold_out_photos,
    is_at_chance,
    other_people,
)


def test_held_out_photos_are_never_trained_on_and_never_over_half(prepared):
    everyone = Subset.whole(PreparedData(prepared))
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


def test_an_id_under_two_races_lands_on_one_side(tmp_path):
    for race, first in (("African", 0), ("Asian", 8)):
        write_people(tmp_path / "faces" / race, people=16, first=first)
    lf.prepare(source=tmp_path / "faces", output=tmp_path / "data", image_size=32, test_share=0.3)
    tested = {line.split("/")[-2] for line in (tmp_path / "data/test.txt").read_text().split()}
    training, held = hold_out_people(PreparedData(tmp_path / "data"), 6)
    sides = [tested, *({name[:4] for name in part.names} for part in (training, held))]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 24


def test_people_new_to_the_network_are_held_out_and_a_resumed_run_keeps_them(prepared):
    data = PreparedData(prepared)
    usual = hold_out_people(data, 4)[1].names
    training, held = hold_out_people(data, 4, trained_on=usual)
    assert not set(held.names) & set(usual)
    assert hold_out_people(data, 4, training.names, resuming=True)[1].names == held.names


@pytest.mark.parametrize("people", [6, 60, 141, 142])
def test_a_threshold_is_for_one_in_a_thousand_and_needs_enough_people(people):
    labels = np.arange(4 * people) // 4
    data = SimpleNamespace(index={"label": labels}, manifest=SimpleNamespace(classes=range(people)))
    embeddings = np.random.default_rng(0).normal(size=(len(labels), 16)).astype("f4")
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    figures = held_out_figures(Subset(data, np.arange(len(labels))), embeddings)
    assert ("val_threshold" in figures) == (people >= 142)
    if "val_threshold" in figures:
        impostors = (embeddings @ embeddings.T)[labels[:, None] < labels]
        assert np.mean(impostors > figures["val_threshold"]) == pytest.approx(1e-3, rel=0.02)


@pytest.mark.parametrize(("sample_rate", "choices"), [(1, 10_000), (0.1, 1000), (0.001, 128)])
def test_chance_is_one_in_the_classes_that_a_step_samples(sample_rate, choices):
    config = TrainConfig(data="-", run_dir="-", sample_rate=sample_rate, batch_size=128)
    assert is_at_chance(None, 1 / choices, 10_000, config)
    assert not is_at_chance(None, 4 / choices, 10_000, config)
