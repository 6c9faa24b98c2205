"""Writes a sample of everything that a release stores.

Extend it to what the release stores, and run it with that release's package first on the path:

    PYTHONPATH=RELEASE:tests python -P tests/stored/write_samples.py tests/stored/NAME

It writes NAME.tar.xz. The pixels are synthetic, and each network is random or has all
but four channels zero, so the samples hold no face, no useful weights and few bytes.
"""

import contextlib
import itertools
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from graphs import write_detector, write_embedder
from samples import TINY, visitors, write_people

import lface_tf as lf
from lface_tf.cli import main
from lface_tf.runtime import start_tensorflow

HEADS = (
    "AdaFace", "ArcFace", "CIFP", "CosFace", "FairClassMargin", "LookalikeMargin", "MagFace",
    "MixFairFace",
)  # fmt: skip
TRAIN = ("train", "--data=prepared", *TINY, "--epochs=2", "--deterministic")
SHARDED = (*TRAIN, "--shard_classes", "--sample_rate=0.5", "--optimizer=sgd")
METHODS = ("isolation", "local", "offset", "none", "appearance", "auto", "combined")
AUDIT = ("evaluate", "--embeddings=embeddings.npz", "--attributes=groups.csv", "--fmr=.05")
LIMITS = ("--max_group_fmr=0.6", "--max_fnmr=0.9")
STUDY = (
    "study", "--recipe=recipe.flags", "--data=prepared", "--methods=arcface,labellessface",
    "--seeds=1", "--images=strangers", "--attributes=strangers.csv", "--fmr=.05", "--bootstrap=20",
)  # fmt: skip


def lface(*arguments):
    assert main(arguments) == 0


def thinned(assemble):
    def thin(*arguments):
        model = assemble(*arguments)
        for variable in model.embedder.trainable_variables:
            value = variable.numpy()
            if "embedding_norm" not in variable.path:
                if value.ndim > 1:
                    value[..., 4:, :] = 0
                if value.ndim != 2:
                    value[..., 4:] = 0
            variable.assign(value)
        return model

    return thin


def write_runs():
    from lface_tf.training import train as run

    write_people(Path("photos"), people=16, images=5, size=16)
    lface("prepare", "--source=photos", "--output=prepared", "--image_size=16")
    with mock.patch.object(run, "assemble", thinned(run.assemble)):
        lface(*TRAIN, "--run_dir=finished")
        lface(*TRAIN, "--run_dir=paused", "--lookalike=0.2", "--stop_at_step=4")
        lface(*SHARDED, "--run_dir=sharded", "--stop_at_step=4")
    shutil.copytree("sharded", "sharded_resumed")
    lface(*SHARDED, "--run_dir=sharded_resumed", "--stop_at_step=5")
    shutil.copytree("paused", "resumed")
    lface(*TRAIN, "--run_dir=resumed", "--lookalike=0.2")
    lface("embed", "--model=finished", "--images=photos", "--output=embeddings.npz")
    cohort = ("calibrate", "--embeddings=embeddings.npz", "--fmr=.05")
    for method in METHODS:
        lface(*cohort, f"--method={method}", f"--output={method}.npz")
    lface("export", "--model=finished", "--calibration=isolation.npz", "--output=export")
    rows = [f"p{person:03d},{'ab'[person % 2]}\n" for person in range(16)]
    Path("groups.csv").write_text("person,kind\n" + "".join(rows))
    lface(*AUDIT, "--bootstrap=20", "--output=raw")
    lface(*AUDIT, "--bootstrap=20", "--calibration=isolation.npz", "--output=calibrated")
    main([*AUDIT, *LIMITS, "--output=judged"])
    lface("compare", "raw", "calibrated", "--output=comparison")

    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    values = {name: lf.load_model(name).embed(pixels) for name in ("finished", "paused", "resumed")}
    values["features"] = lf.load_model("finished").embed_with_features(pixels)[1]
    for method in METHODS:
        calibration = lf.Calibration.load(Path(f"{method}.npz"))
        templates = calibration.templates(values["finished"], values["features"])
        values |= {f"{method}_vectors": templates.vectors, f"{method}_offsets": templates.offsets}
    values |= {f"sharded/{name}": value for name, value in blocks("sharded_resumed").items()}
    shutil.rmtree("resumed")
    shutil.rmtree("sharded_resumed")
    return values | {"pixels": pixels}


def blocks(run):
    """The per-class arrays of a sharded run's last checkpoint, on one replica."""
    with np.load(max(Path(run).glob("checkpoints/classes-*"))) as arrays:
        return dict(arrays)


def write_imported():
    """An imported model with a detector, its export, and its galleries."""
    write_people(Path("visitors"), people=12, images=3, size=32)
    write_embedder(Path("embedder.onnx")), write_detector(Path("detector.onnx"))
    files = ("embedder.onnx", "--scaling=raw", "--detector=detector.onnx")
    lface("import", *files, "--output=imported")
    Path("embedder.onnx").unlink(), Path("detector.onnx").unlink()
    cohort = ("--model=imported", "--images=photos", "--align=none", "--fmr=.05")
    lface("calibrate", *cohort, "--method=appearance", "--output=imported.npz")
    lface("export", "--model=imported", "--calibration=imported.npz", "--output=detecting")

    model = lf.load_model("imported").with_settings("imported.npz")
    members = {f"p{n:03d}": sorted(Path("visitors").glob(f"p{n:03d}/*"))[:2] for n in range(10)}
    probes = sorted(Path("visitors").glob("*/*3.jpg"))
    with lf.Gallery("gallery.db", model, align="none") as gallery:
        gallery.enroll_all(members)
        found = [gallery.identify(probe) for probe in probes]
    with lf.Gallery("uncalibrated.db", lf.load_model("imported"), align="none") as gallery:
        gallery.enroll_all(members)
    embedded = model.embed_photos(probes, align="none")
    return {
        "imported": embedded.embeddings,
        "imported_offsets": embedded.templates.offsets,
        "identified": [one.name or "" for one in found],
        "identified_scores": [one.score for one in found],
    }


def write_study():
    from lface_tf.training import train as run

    write_people(Path("strangers"), people=12, images=4, size=16, first=100)
    rows = [f"p{person},{'ab'[person % 2]}\n" for person in range(100, 112)]
    Path("strangers.csv").write_text("person,kind\n" + "".join(rows))
    Path("recipe.flags").write_text("\n".join([*TINY, "--epochs=1"]))
    with mock.patch.object(run, "assemble", thinned(run.assemble)):
        lface(*STUDY, "--output=study")


def write_crowd():
    """A calibration for look-alikes on a nameless cohort, and a monitoring with it."""
    for seed, name in enumerate(("crowd", "traffic")):
        embeddings, _, features = visitors(500, 2, seed)
        paths = [f"{row}.jpg" for row in range(len(embeddings))]
        np.savez(f"{name}.npz", paths=paths, embeddings=embeddings.round(), features=features)
    cohort = ("--embeddings=crowd.npz", "--fmr=.01", "--threshold_for=lookalikes")
    lface("calibrate", *cohort, "--method=offset", "--output=lookalikes.npz")
    main(["monitor", "--embeddings=traffic.npz", "--calibration=lookalikes.npz", "--output=watch"])
    Path("crowd.npz").unlink(), Path("traffic.npz").unlink()
    calibration = lf.Calibration.load("lookalikes.npz")
    templates = calibration.templates(embeddings[:4], features[:4])
    return {
        "crowd": embeddings[:4],
        "crowd_features": features[:4],
        "crowd_offsets": templates.offsets,
        "crowd_threshold": calibration.threshold,
    }


def write_face_models():
    import keras

    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(24, 8)).astype("f4"), np.arange(24) % 12
    Path("face_models").mkdir()
    values = {}
    for kind in (kind for kind in HEADS if kind != "MixFairFace"):
        keras.utils.set_random_seed(0)
        embedder = keras.Sequential([keras.Input((8,)), keras.layers.Dense(6)])
        penalty = {"lookalike": 0.3} if kind == "CosFace" else {}
        model = lf.FaceModel(embedder, getattr(lf, kind)(12, scale=8, **penalty))
        model.compile("adam")
        model.fit(x, y, batch_size=12, epochs=2, verbose=0)
        name = f"face_models/{kind}"
        model.save(f"{name}.keras")
        values[name] = model.predict(x, verbose=0)
        values[f"{name}_loss"] = model.evaluate(x, y, verbose=0, return_dict=True)["loss"]
        values |= {f"{name}/{v.name}": v.numpy() for v in model.head.weights}
    return values


def write_heads():
    import keras

    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(24, 8)).astype("f4"), np.arange(24) % 12
    values = {"x": x, "y": y}
    for kind, suffix in itertools.product(HEADS, ("", "_lookalike")):
        name, penalty = kind + suffix, {"lookalike": 0.3} if suffix else {}
        keras.utils.set_random_seed(0)
        inputs = keras.Input((8,)), keras.Input((), dtype="int32")
        head = getattr(lf, kind)(12, scale=8, name="head", **penalty)
        extra = {"bias": inputs[0][:, 0] * 0} if kind == "MixFairFace" else {}
        model = keras.Model(inputs, head(*inputs, **extra))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        callbacks = [lf.FavoritismCallback()] if suffix or hasattr(head, "d_c") else []
        model.fit((x, y), y, batch_size=12, epochs=2, callbacks=callbacks, verbose=0)
        model.train_on_batch((x[:7], y[:7]), y[:7])  # So that the epoch's sums are not zero.
        model.save(f"{name}.keras")
        values[name] = model.predict((x, y), verbose=0)
        values[f"{name}_loss"] = model.evaluate((x, y), y, verbose=0)
        values |= {f"{name}/{variable.name}": variable.numpy() for variable in head.variables}
    return values


if __name__ == "__main__":
    start_tensorflow()
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        values = write_runs() | write_imported() | write_crowd()
        np.savez("values.npz", **values, **write_heads(), **write_face_models())
        write_study()
        with tarfile.open(target.with_suffix(".tar.xz"), "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)
