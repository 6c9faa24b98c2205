"""From each kind of source to prepared records."""

import gzip
import io
import os
import shutil
import struct
import tarfile
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from samples import encoded, pattern, read_rows, write, write_people

from lface_tf.data.pipeline import Batches, parse
from lface_tf.data.prepare import open_data
from lface_tf.data.prepared import PreparedData
from lface_tf.data.sources import read_source
from lface_tf.errors import LfaceError
from lface_tf.faces import crops
from lface_tf.faces.align import TEMPLATE
from lface_tf.formats import archives, images
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folders import list_folder
from lface_tf.formats.image_lists import select_subset

MAGIC = b"\x0a\x23\xd7\xce"


@pytest.fixture
def pack(lface, tmp_path):
    def run(source, *flags, name="out"):
        lface(
            "prepare",
            f"--source={source}",
            f"--output={tmp_path / name}",
            "--image_size=32",
            *flags,
        )
        return PreparedData(tmp_path / name)

    return run


def contents(data):
    """Sorted (person, image), as a stock TFRecord reader finds them."""
    shards = [str(data.folder / name) for name in data.manifest.shards]
    files, labels = parse(list(tf.data.TFRecordDataset(shards).as_numpy_iterator()))
    return sorted(zip([data.manifest.classes[n] for n in labels], files.numpy(), strict=True))


def test_aligned_jpegs_are_stored_as_they_are(photos, prepared):
    data = PreparedData(prepared)
    assert (data.manifest.num_images, data.manifest.num_classes) == (96, 16)
    assert contents(data) == sorted((p.parent.name, p.read_bytes()) for p in photos.glob("*/*"))
    assert np.count_nonzero(np.diff(data.index["label"])) > 80


def test_worker_processes_pack_the_same_records(photos, prepared, pack, monkeypatch):
    monkeypatch.setitem(crops._PARALLEL_FROM, "none", 1)
    assert pack(photos).manifest == PreparedData(prepared).manifest


def test_good_files_are_packed_and_bad_ones_listed(pack, tmp_path):
    source = write_people(tmp_path / "in")
    write(source / "Zoë 山田/a b.JPG", encoded(pattern(7, (50, 70))))
    write(source / "Zoë 山田/gif.jpg", encoded(pattern(8), "GIF"))
    write(source / "Zoë 山田/no extension", encoded(pattern(9), "WEBP"))
    bad = {
        "p000/empty.jpg": b"",
        "p000/.DS_Store": b"x",
        "=gone/cut.jpg": encoded(pattern(1))[:700],
    }
    for name, content in (bad | {"loose.jpg": encoded(pattern(1))}).items():
        write(source / name, content)
    data = pack(source)
    assert (data.manifest.num_images, data.manifest.classes[0]) == (9, "Zoë 山田")
    assert {row["path"]: row["reason"] for row in read_rows(data.folder / "left_out.csv")} == {
        "'=gone/cut.jpg": "truncated or damaged image",
        "loose.jpg": "not in a person's folder",
        "p000/.DS_Store": "hidden or system file",
        "p000/empty.jpg": "empty file",
    }
    assert sorted(set(data.index["label"])) == [0, 1, 2, 3]


def test_race_folders_leave_no_trace(pack, tmp_path):
    write_people(tmp_path / "in/race_per_7000/African", first=2)
    write_people(tmp_path / "in/race_per_7000/Asian")
    data = pack(tmp_path / "in")
    assert data.manifest.classes == ["p000", "p001", "p002", "p002~2", "p003", "p004"]
    for name in (*data.manifest.shards, "manifest.json"):
        assert b"Asian" not in (data.folder / name).read_bytes()
    assert len(read_rows(data.folder / "duplicates.csv")) == 4


def test_a_csv_gives_the_same_records_as_its_folder(photos, prepared, pack, tmp_path):
    rows = [f"{p.parent.name};{os.path.relpath(p, tmp_path)};x" for p in photos.glob("*/*")]
    table = write(
        tmp_path / "faces.csv", "\ufeffMy faces\r\nPerson;Path;Race\r\n" + "\r\n".join(rows)
    )
    assert contents(pack(table)) == contents(PreparedData(prepared))


def test_splits_are_by_person_and_seeded(photos, pack):
    shares = ("--test_share=.25", "--calibration_share=.25")
    parts = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        data = pack(photos, *shares, f"--seed={seed}", name=name)
        lists = [
            (data.folder / f"{part}.txt").read_text().split() for part in ("test", "calibration")
        ]
        assert [len(paths) for paths in lists] == [24, 24]
        parts.append([{path.split("/")[1] for path in paths} for paths in lists])
        assert (
            len(set(data.manifest.classes).union(*parts[-1])) == 16 == data.manifest.num_classes + 8
        )
    assert parts[0] == parts[1] != parts[2]


def test_subset_and_min_images(photos, pack, tmp_path):
    people = write(tmp_path / "people.txt", "3\np000\t3\np001\t2\np002\t1\n")
    data = pack(photos, f"--subset={people}", "--min_images=2")
    assert [person for person, _ in contents(data)] == ["p000"] * 3 + ["p001"] * 2


def test_landmarks_align_and_a_missing_line_is_listed(pack, tmp_path):
    source = write_people(tmp_path / "in", size=160)
    points = TEMPLATE + 20
    lines = [
        f"{p.relative_to(source)} {' '.join(map(str, points.ravel()))}"
        for p in sorted(source.glob("*/*"))
    ]
    data = pack(source, f"--landmarks={write(tmp_path / 'l.txt', chr(10).join(lines[1:]))}")
    assert data.manifest.alignment == "landmarks"
    assert [row["reason"] for row in read_rows(data.folder / "left_out.csv")] == [
        "no face: no landmarks"
    ]
    expected = images.resize(Image.open(source / "p000/p000_0002.jpg").crop((20, 20, 132, 132)), 32)
    found = images.decode(contents(data)[0][1]).image
    assert np.abs(np.asarray(found, float) - np.asarray(expected)).mean() < 3


def rec_record(key, labels, image=b""):
    array = isinstance(labels, list)
    data = struct.pack("<IfQQ", len(labels) if array else 0, 0 if array else labels, key, 0)
    data += (struct.pack(f"<{len(labels)}f", *labels) if array else b"") + image
    parts = data.split(MAGIC)
    kinds = [0] if len(parts) == 1 else [1, *[2] * (len(parts) - 2), 3]
    frames = zip(kinds, parts, strict=True)
    return b"".join(
        MAGIC + struct.pack("<I", k << 29 | len(p)) + p + bytes(-len(p) % 4) for k, p in frames
    )


def rec_file(header_count):
    files = [encoded(pattern(n)) for n in range(6)]
    files[2] += bytes(-len(files[2]) % 4) + MAGIC + b"tail"  # The writer must split this record.
    body = [
        rec_record(n + 1, n // 2 if n % 2 else [n // 2, 9], file) for n, file in enumerate(files)
    ]
    if header_count:
        body = [rec_record(0, [header_count, 10]), *body, rec_record(7, [1, 3])]
    return body, sorted((str(n // 2), file) for n, file in enumerate(files))


@pytest.mark.parametrize("header_count", [None, 7, 8, 6])
def test_recordio_gives_exactly_its_images(header_count, pack, tmp_path):
    body, expected = rec_file(header_count)
    assert contents(pack(write(tmp_path / "train.rec", b"".join(body)))) == expected


def test_a_truncated_rec_is_named(tmp_path):
    body, _ = rec_file(7)
    write(tmp_path / "indexed.idx", f"0\t0\n1\t{len(body[1])}\n")
    cuts = {"within": b"".join(body)[:-99], "between": b"".join(body[:4]), "indexed": body[1]}
    for name, content in cuts.items():
        with pytest.raises(LfaceError, match=rf"{name}\.rec is truncated"):
            read_source(write(tmp_path / f"{name}.rec", content))


def test_the_real_rec_reads_back(reference, pack):
    assert pack(reference / "formats/im2rec.rec").manifest.num_images == 12


def test_tfrecords_are_a_source_and_can_be_split(prepared, pack, tmp_path):
    [shard] = prepared.glob("*.tfrecord")
    data = pack(shard, "--test_share=.25")
    aside = [
        (data.folder / "set_aside" / p).read_bytes()
        for p in (data.folder / "test.txt").read_text().split()
    ]
    everything = sorted(file for _, file in contents(PreparedData(prepared)))
    assert sorted(aside + [file for _, file in contents(data)]) == everything
    with pytest.raises(LfaceError, match=r"cut\.tfrecord is truncated"):
        read_source(write(tmp_path / "cut.tfrecord", shard.read_bytes()[:-9]))


def test_unusable_sources_and_outputs_are_refused(photos, prepared, refused, tmp_path):
    (tmp_path / "empty").mkdir()
    write_people(tmp_path / "one", people=1)
    write(write_people(tmp_path / "mixed") / "p000/old/a.jpg", encoded(pattern(0)))
    for source, output, message in (
        ("absent", "out", "does not exist"),
        ("empty", "out", "holds no images"),
        ("one", "out", "only one identity"),
        ("mixed", "out", "one person or two"),
        ("one", "one/out", "is inside"),
        (photos, prepared, "Pass --overwrite"),
        (photos, "one", "is not prepared data"),
    ):
        assert message in refused(
            "prepare", f"--source={tmp_path / source}", f"--output={tmp_path / output}"
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "mixed", "one"]


def test_an_interrupted_overwrite_keeps_the_old_data(photos, pack, refused, tmp_path, monkeypatch):
    before = pack(photos).manifest

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("lface_tf.data.prepare.write_shard", full_disk)
    assert "No space" in refused(
        "prepare", f"--source={photos}", f"--output={tmp_path}/out", "--overwrite"
    )
    assert PreparedData(tmp_path / "out").manifest == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_changed_folder_is_never_served_from_stale_records(tmp_path):
    source, cache = write_people(tmp_path / "in"), tmp_path / "cache"
    first = open_data(str(source), cache, 32).manifest
    written = (cache / "manifest.json").stat().st_ino
    assert open_data(str(source), cache, 32).manifest == first
    assert (cache / "manifest.json").stat().st_ino == written
    write(source / "p000/p000_0001.jpg", encoded(pattern(50)))
    assert open_data(str(source), cache, 32).manifest.digest != first.digest


def test_sorted_classes_are_shuffled_globally_and_anew_each_epoch(pack, tmp_path):
    file = encoded(pattern(0).convert("L"))
    body = b"".join(rec_record(n, n // 50, file) for n in range(10_000))
    batches = Batches(pack(write(tmp_path / "sorted.rec", body)), np.arange(10_000), 32, 64)
    epochs = [np.stack([y for _, y in batches.epoch(n).as_numpy_iterator()]) for n in (0, 1)]
    assert epochs[0].shape == (156, 64)
    assert np.mean([len(set(batch)) for batch in epochs[0]]) > 45
    assert np.mean(epochs[0] == epochs[1]) < 0.05
    assert np.bincount(epochs[0].ravel()).max() == 50


def test_a_folder_for_each_pose_needs_its_depth_and_then_gives_the_flat_result(
    photos, pack, refused, tmp_path
):
    for number, path in enumerate(sorted(photos.glob("*/*"))):
        pose = "frontal" if number % 6 < 4 else "profile"
        write(tmp_path / "in" / path.parent.name / pose / path.name, path.read_bytes())
    said = refused("prepare", f"--source={tmp_path}/in", f"--output={tmp_path}/out")
    assert "--person_depth=1 reads 16" in said and "--person_depth=2 reads 32" in said
    with pytest.raises(LfaceError, match="Give that to `lface prepare`"):
        open_data(str(tmp_path / "in"), tmp_path / "cache", 32)
    nested = pack(tmp_path / "in", "--person_depth=1", "--test_share=.25")
    assert nested.manifest == pack(photos, "--test_share=.25", name="flat").manifest


@pytest.mark.parametrize(
    ("lists", "folder", "source"),
    [
        ("Anno", "Img/img_align_celeba", ""),
        ("Anno", "Img/img_align_celeba", "Anno/identity_CelebA.txt"),
        ("", "img_align_celeba", "identity_CelebA.txt"),
        ("", "", ""),
    ],
)
def test_a_celeba_download_is_packed_and_its_attributes_still_match(
    lists, folder, source, photos, pack, tmp_path
):
    root, files = tmp_path / "celeba", sorted(photos.glob("*/*"))
    names = [f"{number + 1:06d}.jpg" for number in range(len(files))]
    for name, path in zip(names, files, strict=True):
        write(root / folder / name, path.read_bytes())
    write(
        root / lists / "identity_CelebA.txt",
        "".join(f"{x} {n // 6}\n" for n, x in enumerate(names)),
    )
    data = pack(root / source, "--test_share=.25")
    everyone = [(str(n // 6), path.read_bytes()) for n, path in enumerate(files)]
    assert contents(data) == sorted(row for row in everyone if row[0] in data.manifest.classes)

    aside = list_folder(data.folder / "set_aside").paths
    assert len(select_subset(data.folder / "test.txt", aside)) == len(aside) == 24
    rows = "".join(f"{name} {1 if n % 2 else -1:2}\n" for n, name in enumerate(names))
    groups = read_attributes(write(tmp_path / "attributes.txt", f"96\nEven\n{rows}"), aside).groups
    assert groups["Even"].tolist() == [int(name[-10:-4]) % 2 == 0 for name in aside]


def test_two_folders_of_celebas_images_need_a_choice(pack, refused, tmp_path):
    for seed, folder in enumerate(("img_celeba", "img_align_celeba")):
        for number in (1, 2):
            write(tmp_path / f"in/{folder}/{number}.jpg", encoded(pattern(seed)))
    write(tmp_path / "in/identity_CelebA.txt", "1.jpg 1\n2.jpg 2\n")
    assert "--images" in refused("prepare", f"--source={tmp_path}/in", f"--output={tmp_path}/out")
    data = pack(tmp_path / "in", f"--images={tmp_path}/in/img_align_celeba")
    assert contents(data) == [(person, encoded(pattern(1))) for person in "12"]


def test_the_lists_that_are_written_are_read_whatever_the_names(pack, tmp_path):
    odd = [os.fsdecode(b"caf\xe9"), "back\\slash", "new\nline", "100%41", 'comma, "quote",', "path"]
    for person in range(4):
        for name in odd:
            write(tmp_path / f"in/{odd[person]}/{name}", encoded(pattern(person)))
    data, known = pack(tmp_path / "in", "--test_share=.5"), list_folder(tmp_path / "in").paths
    chosen = [known[row] for row in select_subset(data.folder / "test.txt", known)]
    assert chosen == [path for path in known if path.split("/")[0] not in data.manifest.classes]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_crops_are_the_pixels_that_were_packed(seed, pack, lface, refused, tmp_path):
    source = write_people(tmp_path / "in/Asian", people=4, size=48).parent
    write(source / "Asian/p000/p000_0001.png", encoded(pattern(9), "PNG"))
    data = pack(source, "--write_crops", "--test_share=.5", f"--seed={seed}")
    written = sorted((data.folder / "crops").glob("*/*.png"))
    assert [path.parent.name for path in written] == ["p000"] + [f"p00{n // 2}" for n in range(8)]
    pixels = {(path.parent.name, Image.open(path).tobytes()) for path in written}
    assert {(p, images.decode(file).image.tobytes()) for p, file in contents(data)} < pixels

    table = write(tmp_path / "l.csv", f"path,person\n{written[0]},a\n{written[-1]},b\n")
    said = refused("prepare", f"--source={table}", f"--output={data.folder}", "--overwrite")
    assert "holds a listed image" in said
    pack(source, "--overwrite")
    assert not (data.folder / "crops").exists()


def test_overwrite_replaces_only_what_was_prepared(photos, pack, refused, tmp_path):
    mine = [write(tmp_path / "mine" / name, "mine") for name in ("index.npz", "thesis.tex")]
    refused("prepare", f"--source={photos}", f"--output={tmp_path}/mine", "--overwrite")
    mine.append(write(pack(photos, "--test_share=.25").folder / "notes/a.txt", "mine"))
    assert not (pack(photos, "--overwrite").folder / "test.txt").exists()
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_listing_a_rec_takes_at_most_fifty_bytes_an_image(tmp_path):
    path = write(tmp_path / "a.rec", b"".join(rec_record(n, n // 47, b"x") for n in range(20_000)))
    read_source(write(tmp_path / "warm.rec", rec_record(0, 0, b"x")))
    tracemalloc.start()
    try:
        source = read_source(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (source.faces[-1].name, source.faces[-1].read()) == ("425/00019999", b"x")
    assert peak < 50 * 20_000


def test_one_id_under_two_races_is_never_on_both_sides(pack, tmp_path):
    for race in ("African", "Asian"):
        write_people(tmp_path / "in" / race, people=8)
    data = pack(tmp_path / "in", "--test_share=.5")
    tested = {path.split("/")[-2] for path in (data.folder / "test.txt").read_text().split()}
    assert len(tested) == 4 and not tested & {name.split("~")[0] for name in data.manifest.classes}


def test_large_aligned_crops_are_jpeg_unless_they_must_be_lossless(pack, tmp_path):
    source = write_people(tmp_path / "in", size=160)
    points = " ".join(map(str, (TEMPLATE + 20).ravel()))
    lines = "".join(f"{path.relative_to(source)} {points}\n" for path in source.glob("*/*"))
    landmarks = f"--landmarks={write(tmp_path / 'l.txt', lines)}"

    def stored(name, *flags):
        data = pack(source, *flags, name=name)
        return [Image.open(io.BytesIO(file)) for file in parse(data.read([0, 1]))[0].numpy()]

    usual = stored("usual", landmarks, "--image_size=112")
    exact = stored("exact", landmarks, "--image_size=112", "--lossless")
    small, resized = stored("small", landmarks), stored("resized", "--image_size=112")
    kinds = [files[0].format for files in (usual, exact, small, resized)]
    assert kinds == ["JPEG", "PNG", "PNG", "PNG"]
    assert np.abs(np.array(usual, float) - np.array(exact)).mean() < 2


def skin(seed):
    pixels = np.asarray(pattern(seed).convert("L"))[..., None] * [0.4, 0.3, 0.2] + [90, 60, 40]
    return pixels.astype(np.uint8)


def test_swapped_red_and_blue_are_noticed_and_swapped_back(pack, refused, photos, tmp_path):
    def rec(name, change):
        files = [encoded(Image.fromarray(change(skin(n))), "PNG") for n in range(24)]
        body = b"".join(rec_record(n, n // 3, file) for n, file in enumerate(files))
        return write(tmp_path / f"{name}.rec", body)

    blue, output = rec("blue", lambda pixels: pixels[..., ::-1]), f"--output={tmp_path}/out"
    assert "--channels=bgr" in refused("prepare", f"--source={blue}", output)
    folder = write(tmp_path / "download/train.rec", blue.read_bytes()).parent
    with pytest.raises(LfaceError, match=r"look blue.*Give that to `lface prepare`"):
        open_data(str(folder), tmp_path / "cache", 32)
    assert pack(blue, "--channels=rgb", name="kept").manifest.num_images == 24
    assert pack(rec("grey", lambda pixels: pixels[..., 0]), name="grey").manifest.num_images == 24

    right = pack(rec("right", lambda pixels: pixels), "--test_share=.25", name="right")
    swapped = pack(blue, "--channels=bgr", "--test_share=.25", name="swapped")
    assert contents(swapped) == contents(right)
    aside = [
        [Image.open(path).tobytes() for path in sorted(data.folder.glob("set_aside/*/*"))]
        for data in (swapped, right)
    ]
    assert len(aside[0]) == 6 and aside[0] == aside[1]
    assert "is for a .rec" in refused("prepare", f"--source={photos}", output, "--channels=bgr")


def tar_of(*members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def header_of(name, size, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    return header.tobuf(tarfile.GNU_FORMAT)


def test_webdataset_shards_give_exactly_their_images(pack, tmp_path):
    files = [encoded(pattern(n)) for n in range(8)]
    spellings = [b"%d", b"%d\r\n", b"\xef\xbb\xbf%d", b" 00%d"]
    faces = [(f"../a.b/{n % 4}.{'JPG' if n % 2 else 'jpg'}", files[n]) for n in range(8)]
    labels = [(f"../a.b/{n % 4}.cls", spellings[n % 4] % (n // 2)) for n in range(8)]
    extras = [("../a.b/._0.jpg", b"resource fork"), ("../a.b/0.json", b"{}")]
    plain = write(tmp_path / "in/0.tar", tar_of(*faces[:4], *extras, *labels[:4]))
    packed = write(tmp_path / "in/1.tar.gz", gzip.compress(tar_of(*labels[4:], *faces[4:])))
    write(tmp_path / "in/._1.tar.gz", b"resource fork")
    for picture in ("assets/logo.png", ".cache/a/b.png"):
        write(tmp_path / "in" / picture, files[0])
    expected = [(str(n // 2), file) for n, file in enumerate(files)]
    data = pack(tmp_path / "in")
    assert contents(data) == sorted(expected)
    assert all(path.is_file() for path in data.folder.iterdir())
    assert contents(pack(plain, name="plain")) == sorted(expected[:4])
    assert contents(pack(packed, name="packed")) == sorted(expected[4:])
    assert not list(tmp_path.parent.glob("a.b")) + list(tmp_path.rglob("a.b"))
    with pytest.raises(LfaceError, match="`lface prepare` first"):
        read_source(packed)

    people = write_people(tmp_path / "people")
    shutil.copy(packed, people)
    assert pack(people, name="folders").manifest.classes == ["p000", "p001", "p002"]


IMAGE, LABEL = ("a.jpg", encoded(pattern(0))), ("a.cls", b"1")
SHARD = tar_of(LABEL, IMAGE, ("b.cls", b"2"), ("b.jpg", IMAGE[1]))
BAD_SHARDS = {
    "'a.jpg' has no .cls": tar_of(IMAGE),
    "'a.cls' has no image": tar_of(LABEL),
    "'a.cls' holds 'Ann'": tar_of(IMAGE, ("a.cls", b"Ann")),
    "'a.cls' holds '1'": tar_of(IMAGE, ("a.cls", b"1" + b" " * 99 + b"2")),
    "'a.png' repeats the key": tar_of(IMAGE, ("a.png", b""), LABEL),
    "'a.jpg' is a link": header_of("a.jpg", 0, tarfile.SYMTYPE) + bytes(1024),
    "'a.jpg' is larger than 256 MiB": header_of("a.jpg", 2**30),
    "has a header of more than": header_of("name", 2**33, tarfile.GNUTYPE_LONGNAME),
    f"more than {archives.MAX_EXPANSION} times": header_of("a.json", 2**33),
    "holds no images": tar_of(),
    "is truncated": SHARD[:1600],
    "breaks off at byte": SHARD[: SHARD.index(b"b.cls")],
    "more data follows": SHARD + SHARD,
    "is not a tar file": b"text",
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_bad_shard_is_refused_with_its_cause(compress, refused, tmp_path):
    for message, content in BAD_SHARDS.items():
        shard = write(tmp_path / "a.tar", compress(content))
        said = refused("prepare", f"--source={shard}", f"--output={tmp_path}/out")
        assert message in said and "a.tar" in said
    assert list(tmp_path.iterdir()) == [shard]


def test_a_wrong_checksum_of_a_compressed_shard_is_noticed(tmp_path):
    shard = write(tmp_path / "a.tgz", gzip.compress(SHARD)[:-8] + bytes(8))
    with pytest.raises(LfaceError, match="CRC"):
        read_source(shard, scratch=tmp_path)
