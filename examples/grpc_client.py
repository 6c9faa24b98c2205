"""Asks TF Serving over gRPC: one photo gives its template, and two give a decision.

Needs: pip install tensorflow-serving-api
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


def request_for(photos: list[Path], find: bool = False) -> predict_pb2.PredictRequest:
    request = predict_pb2.PredictRequest()
    request.model_spec.name = "lface"
    embed, verify = ("embed_photos", "verify_photos") if find else ("template", "verify")
    request.model_spec.signature_name = embed if len(photos) == 1 else verify
    names = ["image_bytes"] if len(photos) == 1 else ["image_a", "image_b"]
    for name, photo in zip(names, photos, strict=True):
        request.inputs[name].CopyFrom(tf.make_tensor_proto([photo.read_bytes()]))
    return request


def wait_for(channel: grpc.Channel, server: str, wait: float) -> None:
    """A server opens its port only once its model has loaded."""
    ready = grpc.channel_ready_future(channel)
    with contextlib.suppress(grpc.FutureTimeoutError):
        return ready.result(timeout=1)
    print(f"Waiting up to {wait:g} s for {server} to load its model.", file=sys.stderr)
    try:
        ready.result(timeout=wait)
    except grpc.FutureTimeoutError:
        sys.exit(f"No TF Serving answers at {server}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:8500")
    parser.add_argument("--wait", default=300.0, type=float, help="seconds to wait for the server")
    parser.add_argument("--find", action="store_true", help="search for a face even in a crop")
    parser.add_argument("photos", nargs="+", type=Path)
    arguments = parser.parse_args()
    if len(arguments.photos) > 2 or not all(photo.is_file() for photo in arguments.photos):
        parser.error("give one or two photos that exist")
    request = request_for(arguments.photos, arguments.find)
    # Left alone, gRPC waits ever longer between tries, up to two minutes.
    options = [("grpc.max_reconnect_backoff_ms", 1000)]
    with grpc.insecure_channel(arguments.server, options) as channel:
        wait_for(channel, arguments.server, arguments.wait)
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        try:
            outputs = stub.Predict(request, 60).outputs
        except grpc.RpcError as error:
            sys.exit(f"{arguments.server}: {error.code().name}: {error.details()}")
    answer = {name: tf.make_ndarray(value).tolist()[0] for name, value in outputs.items()}
    if not any(name.startswith("status") for name in answer):
        sys.exit("This export would take a photo for an aligned crop. Export the model again.")
    print(json.dumps(answer, default=bytes.decode))
