"""Where a TensorFlow step spends its time, by kind of operation."""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2


def print_profile(step: Callable[[], object]) -> None:
    """XLA kernels are not listed. Operations that overlap on two cores each count in full."""
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            step()
        trace = xplane_pb2.XSpace.FromString(next(Path(folder).rglob("*.pb")).read_bytes())
    times = Counter[str]()
    for plane in trace.planes:
        for event in (event for line in plane.lines for event in line.events):
            name = plane.event_metadata[event.metadata_id].name
            if name.count(":") == 1 and " " not in name:
                times[name.partition(":")[2]] += event.duration_ps
    largest = (
        f"{op} {picoseconds / times.total():.0%} ({picoseconds / 1e9:.1f} ms)"
        for op, picoseconds in times.most_common(12)
    )
    print("  ", ", ".join(largest))
