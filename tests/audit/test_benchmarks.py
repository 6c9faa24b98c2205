import pickle
import statistics

import numpy as np
import pytest
from benchmark_sets import (
    RACES,
    face,
    ijb_images,
    ijb_pairs,
    pairs_of,
    race_pairs,
    write_bin,
    write_ijb,
    write_rfw,
)
from samples import read_metrics, read_rows, save_embeddings, write

import lface_tf as lf
from lface_tf.audit import benchmarks
from lface_tf.audit.benchmarks import TAR_COLUMNS, headline_figures, read_benchmarks
from lface_tf.errors import LfaceError
from lface_tf.formats.embeddings import Embeddings

WEIGHTS = np.random.default_rng(0).normal(size=(7 * 7 * 3, 12))


def embed(crops):
    """Its embeddings differ in length, and a mirror image's is another."""
    return (crops[:, 8::16, 8::16].reshape(len(crops), -1) // 8 - 16.0) @ WEIGHTS


def summed(person, number):
    crop = np.asarray(face(person, number))
    return embed(np.array([crop, np.fliplr(crop)])).sum(axis=0)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def scored(pairs):
    return [(cosine(summed(*a), summed(*b)), a[0] == b[0]) for a, b in pairs]


def naive_folds(pairs):
    def accuracy(some, distance):
        return sum((2 - 2 * score < distance) == same for score, same in some) / len(some)

    accuracies, start = [], 0
    for fold in range(10):
        end = start + len(pairs) // 10 + (fold < len(pairs) % 10)
        others = pairs[:start] + pairs[end:]
        best = max((step / 100 for step in range(400)), key=lambda d: accuracy(others, d))
        accuracies.append(accuracy(pairs[start:end], best))
        start = end
    return accuracies


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    return write_bin(root / "lfw.bin"), write_rfw(root / "rfw"), write_ijb(root / "IJBC")


def score(path, **settings):
    (benchmark,) = read_benchmarks(str(path))
    return benchmark.score(embed, 112, **settings)


def test_a_bin_is_scored_over_ten_folds_in_its_own_order(sets):
    (row,) = score(sets[0])
    folds = naive_folds(scored(pairs_of(range(17))))
    assert 0.5 < row.accuracy < 1
    assert (row.accuracy, row.fold_std) == pytest.approx((np.mean(folds), np.std(folds)))
    assert (row.benchmark, row.group, row.genuine, row.impostor) == ("lfw", "", 17, 17)


def test_each_race_has_its_own_accuracy_and_its_rates_at_a_shared_threshold(sets):
    *races, everyone = score(sets[1], fmr=0.15)
    pairs = {race: scored(race_pairs(race)) for race in RACES}
    accuracies = [np.mean(naive_folds(own)) for own in pairs.values()]
    assert [(row.group, row.accuracy) for row in races] == [
        (race, pytest.approx(accuracy)) for race, accuracy in zip(RACES, accuracies, strict=True)
    ]
    assert everyone.accuracy == pytest.approx(np.mean(accuracies))
    assert everyone.std == pytest.approx(statistics.stdev(accuracies))

    threshold = sorted(s for own in pairs.values() for s, same in own if not same)[-7]
    fmrs = [sum(s > threshold for s, same in own if not same) / 10 for own in pairs.values()]
    fnmrs = [sum(s <= threshold for s, same in own if same) / 10 for own in pairs.values()]
    assert [(row.fmr, row.fnmr) for row in races] == [*zip(fmrs, fnmrs, strict=True)]
    assert (everyone.threshold, everyone.fmr) == pytest.approx((threshold, 0.15))
    assert (everyone.worst_group, everyone.worst_fmr) == (RACES[np.argmax(fmrs)], max(fmrs))
    assert everyone.worst_fmr > 0.15


def naive_tars(people, vectors):
    templates = {}
    for (_, _, template, medium, detected), vector in zip(ijb_images(people), vectors, strict=True):
        templates.setdefault(template, {}).setdefault(medium, []).append(detected * vector)
    sums = {
        t: sum(np.mean(own, axis=0) for own in media.values()) for t, media in templates.items()
    }
    ranked = sorted((cosine(sums[a], sums[b]), same) for a, b, same in ijb_pairs(people))
    labels = [same for _, same in ranked[::-1]]
    # The ROC's corners, where a run of genuine or of impostor pairs ends.
    ends = [0, 1, *(n for n in range(1, len(labels)) if labels[n] != labels[n - 1]), len(labels)]
    corners = [(labels[:n].count(0) / labels.count(0), sum(labels[:n]) / people) for n in ends]
    return {
        name: min(corners, key=lambda corner: (abs(corner[0] - fmr), -corner[1]))[1]
        for name, fmr in TAR_COLUMNS.items()
    }


def test_ijb_is_aligned_and_scored_by_templates(sets):
    (row,) = score(sets[2])
    assert row.tars == pytest.approx(naive_tars(8, [summed(*own[:2]) for own in ijb_images()]))
    assert (row.genuine, row.impostor, row.accuracy) == (8, 56, None)


def test_ijb_weighs_lengths_scores_and_media(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "_TEMPLATES_AT_A_TIME", 50)
    random, images = np.random.default_rng(0), ijb_images(120)
    vectors = random.normal(size=(120, 16))[[own[0] for own in images]]
    vectors = (vectors + random.normal(0, 0.7, vectors.shape)) * random.lognormal(size=(600, 1))
    (ijb,) = read_benchmarks(str(write_ijb(tmp_path, 120, photos=False)))
    paths = [f"IJBC/loose_crop/{row + 1}.jpg" for row in range(600)]
    (row,) = ijb.score_stored(Embeddings(paths[::-1], vectors[::-1]))
    assert row.tars == pytest.approx(naive_tars(120, vectors))
    assert len(set(row.tars.values())) > 3
    with pytest.raises(LfaceError, match=r"lacks 1 of the images .* 600\.jpg"):
        ijb.score_stored(Embeddings(paths[:-1], vectors[:-1]))


def test_a_decoded_benchmark_reads_no_file_again(sets, monkeypatch):
    opened = read_benchmarks(f"{sets[0]}, {sets[1]},")
    assert len(opened[0].images) == 34  # Each of the 68 is in the file twice.
    expected = [own.score(embed, 112) for own in opened]
    decoded = [own.decoded(112) for own in opened]
    monkeypatch.setattr(benchmarks, "decode", None)
    assert [own.score(embed, 112) for own in decoded] == expected
    assert list(headline_figures([*expected[0], *expected[1]])) == [
        "lfw_accuracy",
        *(f"rfw_{race}_accuracy" for race in RACES),
        "rfw_accuracy",
        "rfw_std",
        "rfw_worst_fmr",
    ]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("template_pair_label", "100 1100 1", "100 99999 1", "template 99999 has no image"),
        ("template_pair_label", "100 1100 1", "100 1100 2", "must be 1 or 0"),
        ("template_pair_label", "100 1100 1", "100 1100", "two templates, then 1 or 0"),
        ("face_tid_mid", "1.jpg", "one.jpg", "the same images in one order"),
        ("name_5pts_score", " 0.75", " 75", "from 0 to 1"),
    ],
)
def test_damaged_ijb_lists_are_refused(tmp_path, name, old, new, message):
    file = write_ijb(tmp_path, photos=False) / f"meta/ijbc_{name}.txt"
    write(file, file.read_text().replace(old, new, 1))
    with pytest.raises(LfaceError, match=message):
        read_benchmarks(str(tmp_path))


def test_what_cannot_be_scored_is_refused_with_its_cause(sets, tmp_path):
    few = write(tmp_path / "few.bin", pickle.dumps(([b"a", b"b"], [True])))
    for paths, message in {
        f"{tmp_path}/no.bin": "does not exist",
        f"{tmp_path}": "not a .bin file, RFW's folder",
        f"{few}": "1 pair, too few",
        f"{sets[0]},{write_bin(tmp_path / 'lfw.bin')}": "both be named lfw",
    }.items():
        with pytest.raises(LfaceError, match=message):
            read_benchmarks(paths)
    with pytest.raises(LfaceError, match=r"1\.jpg in .*loose_crop: cannot be read"):
        read_benchmarks(str(write_ijb(tmp_path / "ijb", photos=False)))[0].decoded(112)
    with pytest.raises(LfaceError, match="NaN or infinity"):
        read_benchmarks(str(sets[0]))[0].score(lambda crops: embed(crops) * np.nan, 112)

    rfw = write_rfw(tmp_path / "rfw")
    write(rfw / "txts/Asian/Asian_lmk.txt", "")
    with pytest.raises(LfaceError, match=r"Asian/m\.10/m\.10_0001\.jpg .* no usable landmarks"):
        score(rfw)
    for file in rfw.glob("txts/*/*_lmk.txt"):
        file.unlink()
    with pytest.raises(LfaceError, match="too large to be an aligned crop"):
        score(rfw)
    write(rfw / "txts/Asian/Asian_pairs.txt", "m.10\t1\t2\n" * 10)
    with pytest.raises(LfaceError, match="Asian needs both genuine and impostor"):
        score(rfw)


def test_evaluate_needs_no_other_test_set(sets, imported, lface, tmp_path):
    flags = [f"--model={imported}", f"--output={tmp_path}/out"]
    lface("evaluate", *flags, f"--benchmarks={sets[0]}")  # The next run replaces this one's table.
    printed = lface("evaluate", *flags, f"--benchmarks={','.join(map(str, sets))}", "--fmr=0.15")
    model = lf.load_model(imported)
    expected = [
        row
        for own in read_benchmarks(",".join(map(str, sets)))
        for row in own.score(model.embed_raw, model.info.spec.image_size, 0.15)
    ]
    lfw, *races, rfw, ijb = rows = read_rows(tmp_path / "out/benchmarks.csv")
    assert [row["group"] for row in rows] == ["", *RACES, "", ""]
    assert [float(row["accuracy"]) for row in rows[:-1]] == [own.accuracy for own in expected[:-1]]
    assert float(rfw["worst_fmr"]) == max(float(race["fmr"]) for race in races) > 0
    assert float(ijb["tar_at_1e-04"]) == expected[-1].tars["tar_at_1e-04"]
    assert (lfw["tar_at_1e-04"], ijb["accuracy"]) == ("", "")
    assert f"{expected[0].accuracy:.2%}" in printed and "cannot measure an FMR below" in printed


def test_benchmarks_stand_beside_an_audit_of_aligned_crops(sets, imported, lface, tmp_path):
    flags = [f"--model={imported}", f"--pairs={sets[0]}", "--bootstrap=0", f"--output={tmp_path}"]
    assert "mean little" not in lface("evaluate", *flags, f"--benchmarks={sets[0]}")
    metrics, (row,) = read_metrics(tmp_path), read_rows(tmp_path / "benchmarks.csv")
    assert metrics["benchmarks"][0]["accuracy"] == float(row["accuracy"])
    assert "--benchmarks=/" not in metrics["provenance"]["command"]
    lface("evaluate", *flags)
    assert not (tmp_path / "benchmarks.csv").exists()


def test_a_setting_that_benchmarks_would_ignore_is_refused(sets, imported, tmp_path):
    given = {"model": imported, "benchmarks": sets[1], "output": tmp_path}
    for name, value in {"max_group_fmr": 0.1, "calibration": "c.npz", "threshold": 0.3}.items():
        with pytest.raises(LfaceError, match=f"`{name}` has no effect"):
            lf.evaluate(**given, **{name: value})
    with pytest.raises(LfaceError, match="which is an input"):
        lf.evaluate(**given | {"output": sets[1] / "out"})
    write(tmp_path / "benchmarks.csv", "benchmark,mine\n")
    with pytest.raises(LfaceError, match="did not write it"):
        lf.evaluate(**given)


def test_an_audit_of_rfws_pairs_gives_each_races_accuracy(sets, tmp_path):
    """Each race separates perfectly, but only at a threshold of its own. One pair is wrong."""
    paths, vectors = [], []
    for number, race in enumerate(RACES):
        for person, image in sorted({image for pair in race_pairs(race) for image in pair}):
            paths.append(f"{race}/m.{person}/m.{person}_{image:04d}.jpg")
            own = np.eye(40)[person] * ((person, image) != (35, 2))
            vectors.append([*own, *np.eye(2)[image - 1] * 2**number, 3**number])
    settings = {"embeddings": save_embeddings(tmp_path / "e.npz", paths, vectors), "fmr": 0.1}
    result = lf.evaluate(**settings, pairs=sets[1], bootstrap=20, output=tmp_path / "audit")
    found = read_metrics(tmp_path / "audit")["group_accuracy"]
    assert list(found["groups"]) == list(RACES)
    *others, indian = found["groups"].values()
    assert others == [1, 1, 1] and 0.8 < indian < 1 and result.accuracy < 0.8
    assert (found["mean"], found["std"]) == pytest.approx(((3 + indian) / 4, (1 - indian) / 2))
    assert "“African” 100%" in result.summary()
    rows = lf.evaluate(**settings, benchmarks=sets[1], output=tmp_path / "table")
    assert [row.group for row in rows] == [*RACES, ""] and rows[0].accuracy == 1
