"""Enrolling and identifying people."""

import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest
from samples import visitors, write

import lface_tf as lf
from lface_tf.gallery import index as index_module
from lface_tf.gallery.enrolling import find_doubles
from lface_tf.gallery.index import Index
from lface_tf.gallery.threshold import ImpostorScores, NormalFit, find_thresholds
from lface_tf.metrics.templates import Templates, unit
from lface_tf.models.model import Detection

Plain = functools.partial(lf.Gallery, uncalibrated=True)


def test_members_are_named_and_strangers_are_not(gallery, own, caplog):
    found = [gallery.identify(own(person)[5]) for person in range(16)]
    assert [one.name for one in found] == [*gallery.names, *[None] * 6]
    assert list(map(bool, found)) == [True] * 10 + [False] * 6
    assert found[0].score > found[0].threshold > found[0].runner_up_score
    assert found[0].runner_up not in (None, "p000") and found[0].box == (0, 0, 32, 32)
    assert caplog.text.count("FPIR of 0.01") == 1
    junk = gallery.identify(b"junk")
    assert not junk and (junk.name, junk.status) == (None, "unreadable")


def test_enrolling_reports_bad_odd_repeated_and_known_photos(gallery, own):
    found = gallery.enroll("new", [own(11)[0], b"junk", own(12)[0], own(11)[1], own(11)[1]])
    assert (found.added, sorted(found.left_out), found.matches) == (2, [1, 2], None)
    assert "unlike" in found.left_out[2]
    assert gallery.enroll("new", own(11)[:3]).added == 1
    assert gallery.enroll("new", own(11)[:3]).added == 0
    with pytest.raises(lf.LfaceError, match="same person as 'p003'"):
        gallery.enroll("again", own(3)[4])
    assert gallery.enroll("again", own(3)[4], force=True).matches == "p003"
    assert gallery.identify(own(4)[5]).name == "p004"  # The repeat does not raise the threshold.
    with pytest.raises(lf.LfaceError, match="Nobody was enrolled"):
        gallery.enroll("nobody", [b"junk"])
    found = gallery.enroll_all({"nobody": [b"junk"], "none": [], "last": own(15)})
    assert [one.added for one in found] == [0, 0, 6] and len(gallery) == 13


@pytest.mark.parametrize("people", [(11, 12), (11, 11, 12, 12), (11, 11, 12, 13)])
def test_a_name_with_nobody_in_most_of_its_photos_is_refused(gallery, own, people):
    photos = [own(person)[place] for place, person in enumerate(people)]
    # Copies of one photo have one vote.
    for given in (photos, photos + photos[:1] * 3):
        with pytest.raises(lf.LfaceError, match="different people"):
            gallery.enroll("bob", given)
    assert [one.added for one in gallery.enroll_all({"bob": photos, "al": own(15)})] == [0, 6]
    assert "bob" not in gallery.names
    assert gallery.enroll("bob", photos, force=True).added == len(photos)


def test_a_name_goes_to_the_person_in_most_of_its_photos(gallery, own):
    assert sorted(gallery.enroll("bob", own(12)[:2] + own(11)[:3]).left_out) == [0, 1]
    assert [gallery.identify(own(person)[5]).name for person in (11, 12)] == ["bob", None]


def test_without_a_calibration_nobody_is_named_unless_asked(gallery, model, own, desk, tmp_path):
    opened, client = lf.Gallery(desk, model, align="none"), lf.Gallery(desk)
    for use in (
        lambda: opened.identify(own(0)[5]),
        lambda: opened.identify_all(own(0)[5]),
        lambda: opened.enroll("new", own(11)),
        lambda: client.search(gallery.templates()[1].take([0])),
        lambda: client.threshold,
        lambda: lf.Gallery(tmp_path / "new.db", model),
    ):
        with pytest.raises(lf.LfaceError, match="`uncalibrated`"):
            use()
    opened.unenroll("p000")
    assert len(client.names) == 9 and not (tmp_path / "new.db").exists()


def test_an_uncalibrated_gallery_is_copied_to_a_calibrated_one(
    gallery, imported, model, calibration, own, desk, tmp_path, lface, refused
):
    calibration.save(tmp_path / "c.npz")
    before, new = desk.read_bytes(), tmp_path / "new.db"
    flags = f"--model={imported}", f"--gallery={new}", f"--from_gallery={desk}"
    assert "--calibration" in refused("enroll", *flags, "--align=none")
    flags += (f"--calibration={tmp_path}/c.npz",)
    assert "--align=none" in refused("enroll", *flags, "--align=detect") and not new.exists()
    assert "30 new photos of 10 people" in lface("enroll", *flags, "--align=none")
    assert "people already" in refused("enroll", *flags, "--align=none")
    calibrated = model.with_settings(calibration)
    photos = [photo for person in range(10) for photo in own(person)[:3]]
    names, copied = lf.Gallery(new).templates()
    for found, expected in zip(
        copied, calibrated.embed_photos(photos, "none").templates, strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert names == gallery.templates()[0] and desk.read_bytes() == before
    assert lf.Gallery(new, calibrated, 0.2, align="none").identify(own(3)[5]).name == "p003"


def test_a_template_that_was_made_in_another_way_is_refused(model, calibration, own, desk):
    calibrated = model.with_settings(calibration)
    lf.Gallery(desk, calibrated, align="none").enroll("a", own(0)[:2])
    client, right = lf.Gallery(desk), calibrated.embed_photos(own(0)[5], "none").templates
    assert client.search(Templates(*right, right.fingerprint.encode())).name == "a"
    with pytest.raises(lf.LfaceError, match="another model or calibration"):
        client.search(model.embed_photos(own(0)[5], "none").templates)
    with pytest.raises(lf.LfaceError, match="fingerprint too"):
        client.search(Templates(*right))


def test_a_forgotten_setting_does_not_loosen_the_threshold(model, calibration, own, desk):
    strict = model.with_settings(calibration)
    loose = model.with_settings(dataclasses.replace(calibration, headroom=0.0))
    gallery = lf.Gallery(desk, strict, 0.005, align="none")
    gallery.enroll("a", own(0)[:2])
    other = lf.Gallery(desk, loose, align="none")
    other.enroll("b", own(1)[:2])
    assert lf.Gallery(desk).threshold == gallery.threshold > lf.Gallery(desk, fpir=0.01).threshold
    assert other.threshold == pytest.approx(gallery.threshold - calibration.headroom)
    assert calibration.headroom > 0


def test_a_calibration_for_everyone_still_keeps_out_the_strangers_whom_the_model_crowds(model):
    """It is fitted on the gallery's own members, only one of whom is of the crowded kind."""
    faces, people, _ = visitors(100, most_photos=2, crowding=8)
    kept = (people % 10 != 0) | (people == 0)
    faces, people = faces[kept], people[kept]
    strangers = visitors(3000, most_photos=1, crowding=8, seed=1)[0][::10]
    fitted = lf.Calibration.fit(faces, people, method="none", threshold_for="everyone")
    index = Index().extended(list(map(str, people)), fitted.templates(faces))
    best = index.scores(fitted.templates(strangers)).max(axis=1)
    bundled = NormalFit.of(index.templates, people)
    for calibration in (fitted, dataclasses.replace(fitted, curve=None)):
        impostors = ImpostorScores.of(dataclasses.replace(model, calibration=calibration), bundled)
        threshold = find_thresholds(index, 0.01, impostors).threshold
        assert np.mean(best > threshold) <= 0.02 < np.mean(best > threshold - impostors.headroom)
        assert np.mean(index.templates.pair_scores(*genuine_pairs(people)) > threshold) > 0.3


def genuine_pairs(people):
    firsts = np.flatnonzero(np.diff(people) == 0)
    return firsts, firsts + 1


def test_another_persons_photos_under_a_name_are_refused_unless_forced(gallery, own):
    with pytest.raises(lf.LfaceError, match="`force`"):
        gallery.enroll("p000", own(11))
    mixed = gallery.enroll("p000", [*own(11)[:2], own(0)[4]])
    assert (mixed.added, sorted(mixed.left_out)) == (1, [0, 1])
    assert not gallery.identify(own(11)[5])
    assert gallery.enroll("p000", own(11)[0], force=True).added == 1
    assert gallery.identify(own(11)[5]).name == "p000"
    assert gallery.enroll("p000", own(11)[1]).added == 1


def test_a_name_is_one_name_in_any_unicode_form(gallery, own):
    composed, decomposed = "Zo\xeb", "Zoe\u0308"
    assert gallery.enroll_all({decomposed: own(11)[0], composed: own(11)[1]})[0].added == 2
    assert gallery.enroll(composed, own(11)[2]).name == decomposed and len(gallery) == 11
    gallery.unenroll(composed)
    assert len(gallery) == 10


def test_one_person_under_two_names_and_nobody_else(model, own, desk, caplog):
    gallery = Plain(desk, model, align="none")
    gallery.enroll("a", own(0)[:2])
    assert gallery.enroll("b", own(0)[2:4], force=True).matches == "a"
    assert gallery.identify(own(0)[5]) and "bundled faces" in caplog.text
    assert not any(gallery.identify(own(person)[0]) for person in range(1, 16))


def test_a_model_that_crowds_everyone_gets_a_threshold_to_suit(model, own, desk):
    """As dlib's does, whose strangers score 0.8."""

    class Crowded:
        def describe(self, pixels):
            embeddings = model.embedder.describe(pixels)[0]
            return unit(embeddings + 3 * np.eye(64)[0]), None

    gallery = Plain(desk, dataclasses.replace(model, embedder=Crowded()), align="none")
    gallery.enroll("a", own(0)[:2])
    strangers = [gallery.identify(own(person)[0]) for person in range(1, 16)]
    assert min(one.score for one in strangers) > 0.5 and not any(strangers)
    assert gallery.identify(own(0)[5])


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_search_with_no_model_answers_alike(model, calibration, own, desk, calibrated):
    if calibrated:
        model = model.with_settings(calibration)
    gallery = Plain(desk, model, 0.05, align="none")
    gallery.enroll_all({str(person): own(person)[0] for person in range(5)})
    if calibrated:
        assert gallery.threshold == pytest.approx(calibration.threshold_at(1 - 0.95 ** (1 / 5)))
    for photo, name in ((own(2)[5], "2"), (b"junk", None)):
        template = model.embed_photos(photo, "none").templates
        as_json = lf.Templates(*(part.tolist() for part in template), template.fingerprint)
        assert Plain(desk, fpir=0.05).search(as_json) == gallery.search(template)
        found = gallery.search(template)
        assert (found.name, found.status) == (name, "ok" if name else "no_face")


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (Templates.of(np.ones((2, 64))), r"\(2, 64\)"),
        (Templates.of(np.ones((1, 63))), r"\(1, 64\).*\(1, 63\)"),
        (Templates(np.eye(64)[0], 0), r"got \(64,\)"),
        (Templates(np.ones((1, 64)), [0]), "length of 8"),
        (Templates(np.full((1, 64), np.nan), [0]), "length of nan"),
        (np.eye(64)[:1], "lf.Templates"),
        ("photo.jpg", "lf.Templates"),
    ],
)
def test_a_search_for_anything_but_one_template_is_refused(gallery, template, said):
    with pytest.raises(lf.LfaceError, match=said):
        gallery.search(template)


def test_nobody_is_named_or_enrolled_from_several_faces(gallery, own, monkeypatch):
    embed_photos, crowded = lf.LoadedModel.embed_photos, (own(0)[5], own(11)[0])

    def flagged(model, photos, align):
        reasons = ["several_faces" * (photo in crowded) for photo in photos]
        status = [reason or "ok" for reason in reasons]
        faces = embed_photos(model, photos, align)
        return dataclasses.replace(faces, status=status, reasons=reasons)

    monkeypatch.setattr(lf.LoadedModel, "embed_photos", flagged)
    found = gallery.identify(crowded[0])
    assert (found.name, found.status, found.score) == (None, "several_faces", None)
    enrolled = gallery.enroll("new", own(11)[:3])
    assert enrolled.added == 2 and "several_faces" in enrolled.left_out[0]


def test_every_face_is_identified_with_its_box(imported, model, own, desk, lface, monkeypatch):
    gallery = Plain(desk, model)
    gallery.enroll_all({f"p{person}": own(person)[:2] for person in range(6)})
    assert [one.status for one in gallery.identify_all(b"junk")] == ["unreadable"]
    faces = model.embed_photos([own(3)[5], own(12)[5], own(1)[5]])
    group = [
        Detection((50 * row, 0, 40, 40), status, "", None, faces.templates.take([row]))
        for row, status in enumerate(["ok", "ok", "low_quality"])
    ]
    monkeypatch.setattr(lf.LoadedModel, "find_faces", lambda _, photo: group * (photo == "a.jpg"))
    found = [(one.name, one.status, one.box[0]) for one in gallery.identify_all("a.jpg")]
    assert found == [("p3", "ok", 0), (None, "ok", 50), (None, "low_quality", 100)]
    flags = f"--gallery={desk}", f"--model={imported}", "--uncalibrated"
    said = lface("identify", *flags, "--all", "a.jpg", "b.jpg")
    assert 'a.jpg at 0,0 (40x40): "p3"' in said and "b.jpg: no_face" in said


def test_the_commands(imported, photos, own, lface, refused, tmp_path):
    flags = (f"--gallery={tmp_path}/desk.db", f"--model={imported}", "--uncalibrated")
    assert "--uncalibrated" in refused("enroll", *flags[:2], "--name=a", own(0)[0])
    assert "does not exist" in refused("identify", *flags, own(0)[0])
    assert "Nobody was" in refused("enroll", *flags, "--name=a", write(tmp_path / "a.jpg", b"junk"))
    assert not list(tmp_path.glob("*desk.db*"))
    members = shutil.copytree(
        photos, tmp_path / "members", ignore=shutil.ignore_patterns("p01*", "*[3-6].jpg")
    )
    assert "20 new photos of 10 people" in lface("enroll", *flags, f"--images={members}")
    asked = (own(3)[5], own(12)[5], tmp_path / "a.jpg")
    lines = lface("identify", *flags, "--json", *asked).splitlines()[:3]
    found = [tuple(map(json.loads(line).get, ("photo", "status", "name"))) for line in lines]
    assert found == [
        *zip(map(str, asked), ("ok", "ok", "unreadable"), ("p003", None, None), strict=True)
    ]
    assert "--from_gallery" in refused("identify", *flags[:2], asked[0])
    assert "9 people left" in lface("unenroll", flags[0], "p003")
    assert ": stranger (score" in lface("identify", *flags, asked[0])
    assert "--force" in refused("enroll", *flags, "--name=p004", asked[1])
    assert "1 new photo" in lface("enroll", *flags, "--name=p004", "--force", asked[1])
    lface("enroll", *flags, "--name=\x1b[2J\nx", own(13)[0])
    assert lface("identify", flags[0], "--list").splitlines()[:2] == [r"\x1b[2J\nx", "p000"]
    assert "--model" in refused("identify", flags[0], asked[0])
    assert "--list" in refused("identify", flags[0], "--list", asked[0])


def test_no_message_steers_the_terminal(imported, refused, lface, tmp_path):
    write(tmp_path / "bad/p/\x1b[2J\x9b.jpg", b"junk")
    flags = f"--model={imported}", f"--images={tmp_path}/bad", f"--output={tmp_path}/e.npz"
    assert r"\x1b[2J\x9b.jpg" in refused("embed", *flags)


def random_index(generator, people, each, size=32):
    vectors = unit(generator.normal(size=(people * each, size)))
    names = [str(row % people) for row in range(len(vectors))]
    templates = Templates(vectors, generator.uniform(0, 0.1, len(vectors)))
    return Index().extended(names, templates), names


def test_search_is_exact():
    generator = np.random.default_rng(0)
    index, names = random_index(generator, 30, 3)
    for vector in unit(generator.normal(size=(20, 32))):
        best = {}
        for name, other, offset in zip(names, *index.templates, strict=True):
            best[name] = max(best.get(name, -9), vector @ other - (offset + 0.2) / 2)
        expected = sorted(best.items(), key=lambda item: -item[1])[:2]
        found = index.nearest(Templates(vector[None], np.array([0.2])))
        assert found == [(name, pytest.approx(score, abs=1e-5)) for name, score in expected]


def test_doubles_are_those_that_every_pair_shows(monkeypatch):
    monkeypatch.setattr(index_module, "_SCORES_AT_ONCE", 1)  # Several blocks.
    generator = np.random.default_rng(0)
    faces = generator.normal(size=(400, 128))
    faces[[399, 250, 201, 20]] = faces[[150, 3, 200, 21]]

    def photos(person):
        return Templates.of(faces[person] + generator.normal(0, 0.5, (2, 128)))

    held = {str(person): photos(person) for person in range(100)}
    vectors = np.concatenate([own.vectors for own in held.values()])
    enrolled = Index().extended(np.repeat(list(held), 2).tolist(), Templates.of(vectors))
    added = {str(person): photos(person) for person in (7, 20, *range(100, 400))}
    names, everyone = zip(*held.items(), *added.items(), strict=True)
    stacked = np.array([own.vectors for own in everyone])
    expected = {
        name: names[other]
        for name, own in added.items()
        for other in np.flatnonzero((stacked @ own.vectors.T).max(axis=(1, 2)) > 0.6)
        if names[other] != name
    }
    found = {name: other for name, (other, _) in find_doubles(added, enrolled, 0.6).items()}
    assert found == expected and len(expected) == 6


@pytest.mark.parametrize(("people", "most"), [(1, 0.07), (15, 0.05), (600, 0.07)])
def test_the_threshold_admits_its_share_of_strangers(people, most):
    generator, rates = np.random.default_rng(0), []
    impostors = ImpostorScores(
        NormalFit.of(random_index(generator, 80, 1)[0].templates, np.arange(80))
    )
    for _ in range(8):
        index, _ = random_index(generator, people, 2)
        thresholds, strangers = (
            find_thresholds(index, 0.05, impostors),
            random_index(generator, 500, 1)[0],
        )
        rates.append(np.mean(index.scores(strangers.templates).max(axis=1) > thresholds.threshold))
        assert bool(thresholds.warning) == (people < 60)
    assert (0.035 if people > 20 else 0.001) < np.mean(rates) < most
    held = {"threshold_for": "lookalikes", "headroom": 0.1}
    stricter = find_thresholds(index, 0.05, dataclasses.replace(impostors, **held))
    assert stricter.alike == pytest.approx(thresholds.alike + 0.1) and not stricter.warning
    assert stricter.threshold == pytest.approx(thresholds.threshold + 0.1)
