"""The CPU that TF Serving's loader spends on an export: serving_start.py EXPORT/VERSION ...

It loads the export with the C++ library that the server is built on, and replays its warm-up
requests, as the server does before it takes traffic. Each export gets a new process. For Linux.
"""

import ctypes as c
import multiprocessing
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # As the Compose file has it.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def measure(export: Path) -> None:
    import tensorflow as tf
    from tensorflow.core.protobuf import saved_model_pb2
    from tensorflow_serving.apis import prediction_log_pb2
    from timing import peak_gb

    sys.path.append(str(Path(__file__).parents[1] / "tests/programs"))
    from session_loader import Session

    (saved,) = saved_model_pb2.SavedModel.FromString(
        (export / "saved_model.pb").read_bytes()
    ).meta_graphs
    records = tf.data.TFRecordDataset(str(export / "assets.extra/tf_serving_warmup_requests"))
    logs = [prediction_log_pb2.PredictionLog.FromString(record.numpy()) for record in records]
    library = c.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))

    def replay(request) -> None:
        signature = saved.signature_def[request.model_spec.signature_name]
        feeds = {}
        for name, proto in request.inputs.items():
            values = tf.make_ndarray(proto)
            content = values.tolist() if values.dtype == object else values.tobytes()
            feeds[signature.inputs[name].name] = session.tensor(content, values.shape)
        session.run(feeds, [output.name for output in signature.outputs.values()])

    began = time.process_time()
    session = Session(library, str(export))
    steps = {"load": time.process_time() - began}
    for request in (log.predict_log.request for log in logs):
        began = time.process_time()
        replay(request)
        steps[request.model_spec.signature_name] = time.process_time() - began
    nodes = sum(len(function.node_def) for function in saved.graph_def.library.function)
    print(f"{export}: {sum(steps.values()):.1f} s of CPU, {nodes:,} nodes, {peak_gb():.2f} GB")
    print("  " + ", ".join(f"{name} {seconds:.2f}" for name, seconds in steps.items()), flush=True)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        process = multiprocessing.Process(target=measure, args=(Path(path),))
        process.start()
        process.join()
