"""What sharding the classes saves: sharded_classes.py workers | people DIR | train DIR STEP

`workers` measures each worker's memory and traffic, with one dense layer for a backbone.
`people` makes up ten million, and `train` runs or resumes `lface train` on them up to STEP, which
needs 25 GB of disk. For Linux.
"""

import contextlib
import hashlib
import io
import json
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from child import run_child
from PIL import Image
from timing import peak_gb

from lface_tf.data.prepared import Manifest, write_manifest, write_shard

SIZE, BATCH, STEPS = 128, 128, 3
_BYTES_RECEIVED = 128  # Its place in Linux's `tcp_info`.


def received() -> int:
    """Bytes, over this process's own connections."""
    total = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if descriptor.readlink().name.startswith("socket:"):
                with socket.fromfd(int(descriptor.name), socket.AF_INET, socket.SOCK_STREAM) as own:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return total


def worker(sharded: bool, rate: float) -> None:
    """The first size shows what TensorFlow itself takes. Each peak is above the last."""
    from lface_tf.runtime import start_tensorflow

    start_tensorflow()
    import keras
    import tensorflow as tf

    from lface_tf.models.backbones import joined
    from lface_tf.training.distributed import Replicas
    from lface_tf.training.model import assemble
    from lface_tf.training.settings import TrainConfig

    def backbone() -> keras.Model:
        trunk, neck = (
            keras.Sequential([keras.Input([SIZE]), layer], name=name)
            for name, layer in (("trunk", keras.layers.ReLU()), ("neck", keras.layers.Dense(SIZE)))
        )
        return joined("dense", keras.layers.Identity(name="scaling"), trunk, neck)

    replicas, rows = Replicas("auto"), []
    config = TrainConfig(
        data="-", run_dir="-", optimizer="sgd", learning_rate=0.1, weight_decay=5e-4,
        shard_classes=sharded, sample_rate=rate,
    )  # fmt: skip
    for classes in (4_000, 1_000_000):
        model, share = assemble(config, backbone, classes, 100, replicas), BATCH // replicas.count
        model.make_train_function()
        for step in range(STEPS + 1):
            if step == 1:
                before = received()
            labels = tf.random.uniform([share], maxval=classes, dtype=tf.int32, seed=replicas.rank)
            loss = model.train_function([(tf.random.normal([share, SIZE]), labels)])["loss"]
            assert np.isfinite(loss)
        rows.append((peak_gb(), (received() - before) / STEPS / 1e6))
    (base, few), (peak, many) = rows
    print(f"  head {peak - base:.2f} GB; receives {few:.3f} MB a step, then {many:.3f}", flush=True)
    replicas.from_all(0)


def workers(*cases: str) -> None:
    """A case is the workers, `sharded` or `whole`, and the sample rate."""
    for case in cases or [
        f"{n},{r}" for r in (0.1, 1) for n in ("1,whole", "2,whole", "2,sharded")
    ]:
        count, *settings = case.split(",")
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
        print(f"{case}: 4,000 classes, then 1,000,000", flush=True)
        processes = []
        for index in range(int(count)):
            task = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = os.environ | ({"TF_CONFIG": task} if count == "2" else {})
            command = [sys.executable, __file__, "worker", *settings]
            processes.append(subprocess.Popen(command, env=environment))
        assert {process.wait() for process in processes} == {0}


def write_people(root: str, people: int = 10_000_000) -> None:
    """One image each, a single coloured pixel that `train` stretches."""
    folder, images, shards, index, each = Path(root, "data"), [], {}, [], 500_000
    for colour in np.random.default_rng(0).integers(256, size=(1000, 1, 1, 3), dtype=np.uint8):
        Image.fromarray(colour).save(file := io.BytesIO(), "PNG")
        images.append(file.getvalue())
    for shard, first in enumerate(range(0, people, each)):
        path = folder / f"faces-{shard:05d}-of-{people // each:05d}.tfrecord"
        examples = ((images[label % 1000], label) for label in range(first, first + each))
        index.append(write_shard(path, shard, examples))
        shards[path.name] = path.stat().st_size
    rows = np.concatenate(index)
    manifest = Manifest(
        num_images=people, num_classes=people, image_size=1, alignment="none", source_state="",
        digest=hashlib.sha256(rows.data).hexdigest(), shards=shards,
        classes=[f"{label:08d}" for label in range(people)],
    )  # fmt: skip
    write_manifest(folder, manifest, rows)


def ten_million(folder: str, step: str) -> None:
    data, start = Path(folder, "data"), time.monotonic()
    ran = run_child(
        "-m", "lface_tf", "train", f"--data={data}", f"--run_dir={folder}/run", "--image_size=48",
        "--optimizer=sgd", "--sample_rate=0.1", "--shard_classes", "--cpu_replicas=2",
        f"--batch_size={BATCH}", f"--stop_at_step={step}",
    )  # fmt: skip
    seconds = time.monotonic() - start
    print(f"{ran.output}Status {ran.status}, peak {ran.peak_gb:.1f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    job, *arguments = sys.argv[1:] or sys.exit(__doc__)
    if job == "worker":
        worker(arguments[0] == "sharded", float(arguments[1]))
    else:
        {"workers": workers, "people": write_people, "train": ten_million}[job](*arguments)
