"""Writes a sample of everything that a release stores, and of its public interface.

Run it with that release's package first on the path:

    PYTHONPATH=RELEASE:tests python tests/stored/write_samples.py tests/stored/NAME

It writes NAME.tar.xz and NAME.json. The pixels are synthetic, and all but four channels of the
network are zero, so the samples hold no face, no useful weights and few bytes.
"""

import contextlib
import dataclasses
import inspect
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from samples import TINY, write_people

import lface_tf as lf
from lface_tf.cli import COMMANDS, main
from lface_tf.runtime import start_tensorflow

HEADS = (
    "AdaFace", "ArcFace", "CIFP", "CosFace", "FairClassMargin", "LookalikeMargin", "MagFace",
    "MixFairFace",
)  # fmt: skip
TRAIN = ("train", "--data=prepared", *TINY, "--epochs=2", "--deterministic")
METHODS = ("isolation", "local", "offset", "none")


def lface(*arguments):
    assert main(arguments) == 0


def thinned(assemble):
    def thin(*arguments):
        model = assemble(*arguments)
        for variable in model.backbone.trainable_variables:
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
    from lface_tf.training import run

    write_people(Path("photos"), people=16, images=5, size=16)
    lface("prepare", "--source=photos", "--output=prepared", "--image_size=16")
    with mock.patch.object(run, "assemble", thinned(run.assemble)):
        lface(*TRAIN, "--run_dir=finished")
        lface(*TRAIN, "--run_dir=paused", "--lookalike=0.2", "--stop_at_step=4")
    shutil.copytree("paused", "resumed")
    lface(*TRAIN, "--run_dir=resumed", "--lookalike=0.2")
    lface("embed", "--model=finished", "--images=photos", "--output=embeddings.npz")
    cohort = ("calibrate", "--embeddings=embeddings.npz", "--fmr=.05")
    for method in METHODS:
        lface(*cohort, f"--method={method}", f"--output={method}.npz")
    lface("export", "--model=finished", "--calibration=isolation.npz", "--output=export")
    rows = [f"p{person:03d},{'ab'[person % 2]}\n" for person in range(16)]
    Path("groups.csv").write_text("person,kind\n" + "".join(rows))
    audit = ("evaluate", "--embeddings=embeddings.npz", "--attributes=groups.csv", "--fmr=.05")
    lface(*audit, "--bootstrap=20", "--output=raw")
    lface(*audit, "--bootstrap=20", "--calibration=isolation.npz", "--output=calibrated")
    lface("compare", "raw", "calibrated", "--output=comparison")

    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    values = {name: lf.load_model(name).embed(pixels) for name in ("finished", "paused", "resumed")}
    for method in METHODS:
        templates = lf.Calibration.load(Path(f"{method}.npz")).templates(values["finished"])
        values |= {f"{method}_vectors": templates.vectors, f"{method}_offsets": templates.offsets}
    shutil.rmtree("resumed")
    return values | {"pixels": pixels}


def write_heads():
    import keras

    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(24, 8)).astype("f4"), np.arange(24) % 12
    values = {"x": x, "y": y}
    for name in HEADS:
        keras.utils.set_random_seed(0)
        inputs = keras.Input((8,)), keras.Input((), dtype="int32")
        head = getattr(lf, name)(12, scale=8, name="head")
        extra = {"bias": inputs[0][:, 0] * 0} if name == "MixFairFace" else {}
        model = keras.Model(inputs, head(*inputs, **extra))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        callbacks = [lf.FavoritismCallback()] * isinstance(head, lf.FairClassMargin)
        model.fit((x, y), y, batch_size=12, epochs=2, callbacks=callbacks, verbose=0)
        model.save(f"{name}.keras")
        values[name] = model.predict((x, y), verbose=0)
        values[f"{name}_loss"] = model.evaluate((x, y), y, verbose=0)
    return values


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [
        " ".join([p.kind.name, p.name, *[repr(p.default)] * (p.default is not p.empty)])
        for p in listed
    ]


def interface():
    things = {name: getattr(lf, name) for name in lf.__all__}
    modules = {name: thing.__module__ for name, thing in things.items()}
    things["LoadedModel"] = type(lf.load_model("finished"))
    calls = {name: parameters(thing) for name, thing in things.items() if name != "LfaceError"}
    for name, thing in things.items():
        for member in vars(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_") and inspect.isroutine(getattr(thing, member)):
                calls[f"{name}.{member}"] = parameters(getattr(thing, member))
    flags = {
        command: {
            field.name: [field.default, *field.metadata["choices"]]
            for field in dataclasses.fields(settings)
        }
        for command, (settings, _) in COMMANDS.items()
    }
    return {"modules": modules, "calls": calls, "flags": flags}


if __name__ == "__main__":
    start_tensorflow()
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        np.savez("values.npz", **write_runs(), **write_heads())
        sections = (
            f'"{title}": {{\n'
            + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
            + "\n}"
            for title, rows in interface().items()
        )
        target.with_suffix(".json").write_text("{" + ",\n".join(sections) + "}\n")
        with tarfile.open(target.with_suffix(".tar.xz"), "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)
