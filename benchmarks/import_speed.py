"""An imported model beside ONNX Runtime on its source file: import_speed.py MODEL SOURCE.onnx."""

import sys
from pathlib import Path

import numpy as np
from timing import interleaved, report

import lface_tf as lf
from lface_tf.formats.networks import read_onnx
from lface_tf.onnx_session import onnxruntime  # That module switches its telemetry off.

model, source = lf.load_model(sys.argv[1]), read_onnx(Path(sys.argv[2]))
layers = model.graph
# The peer at its best: any batch, weights dequantised once, and denormals flushed.
for value in (*source.graph.input, *source.graph.output):
    value.type.tensor_type.shape.dim[0].dim_param = "n"
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_quant_qdq", "1")
options.add_session_config_entry("session.set_denormal_as_zero", "1")
peer = onnxruntime.InferenceSession(source.SerializeToString(), options)


def measure(batch, rounds, calls):
    pixels = np.random.default_rng(0).integers(256, size=(batch, 112, 112, 3), dtype=np.uint8)
    fed = {source.graph.input[0].name: pixels.transpose(0, 3, 1, 2).astype("f4", order="C")}
    contenders = {
        "embed": lambda: model.embed(pixels),
        "ONNX Runtime": lambda: peer.run(None, fed),
        "Keras layers": lambda: layers.embed(pixels),
    }
    report(f"batch {batch}", interleaved(contenders, rounds, calls), batch)


measure(1, 8, 10)
measure(64, 4, 1)
