"""The example clients, against TF Serving's protos and the signatures."""

import base64
import http.server
import json
import runpy
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tensorflow as tf
import yaml
from samples import ROOT
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


def test_both_clients_send_what_the_signatures_take(trained, photos):
    model = tf.saved_model.load(str(trained / "export/1"))
    rest, rpc = (
        runpy.run_path(str(ROOT / f"examples/{kind}_client.py")) for kind in ("rest", "grpc")
    )
    for count, outputs in ((1, {"vector", "fingerprint", "status"}), (2, {"score", "status_a"})):
        files = sorted(photos.glob("p000/*"))[:count]
        body, message = rest["request_for"](files), rpc["request_for"](files)
        inputs = {name: [base64.b64decode(v["b64"])] for name, v in body["instances"][0].items()}
        assert inputs == {name: tf.make_ndarray(v).tolist() for name, v in message.inputs.items()}
        assert body["signature_name"] == message.model_spec.signature_name
        signature = model.signatures[body["signature_name"]]
        result = signature(**{name: tf.constant(value) for name, value in inputs.items()})
        # REST's row format needs the batch as every output's first dimension.
        assert outputs <= result.keys() and {value.shape[0] for value in result.values()} == {1}


def test_the_rest_client_waits_for_a_starting_server_and_reports_errors(capsys):
    answers = [None, (200, {"predictions": [[0.6, 0.8]]}), (400, {"error": "bad image"}), None]

    class Canned(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if answer := answers.pop(0):  # Else hang up, as Docker does until the model loads.
                self.send_response(answer[0])
                self.end_headers()
                self.wfile.write(json.dumps(answer[1]).encode())

    predict = runpy.run_path(str(ROOT / "examples/rest_client.py"))["predict"]
    with http.server.HTTPServer(("127.0.0.1", 0), Canned) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        assert predict(address, {}, 30) == [0.6, 0.8]
        assert capsys.readouterr().err.count("Waiting") == 1
        for said in ("bad image", "No TF Serving answers"):
            with pytest.raises(SystemExit, match=said):
                predict(address, {}, 0)
        server.shutdown()


def test_the_grpc_client_prints_an_answer_or_one_line_of_error(photos, monkeypatch, capsys):
    class Canned(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            if request.model_spec.signature_name == "verify":
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "bad image")
            outputs = {name: tf.make_tensor_proto([row]) for name, row in answer.items()}
            return predict_pb2.PredictResponse(outputs=outputs)

    def client(*files):
        monkeypatch.setattr("sys.argv", ["client", f"--server=127.0.0.1:{port}", *map(str, files)])
        runpy.run_path(str(ROOT / "examples/grpc_client.py"), run_name="__main__")

    answer = {"vector": [0.5, 0.25], "status": "ok"}
    server, photo = grpc.server(ThreadPoolExecutor(1)), next(photos.glob("p000/*"))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Canned(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        client(photo)
        assert json.loads(capsys.readouterr().out) == answer
        del answer["status"]  # As an export of 0.3 answers, which looks for no face.
        with pytest.raises(SystemExit, match="Export the model again"):
            client(photo)
        with pytest.raises(SystemExit, match="INVALID_ARGUMENT: bad image"):
            client(photo, photo)
    finally:
        server.stop(None).wait()


def test_the_grpc_client_says_what_it_waits_for(monkeypatch, capsys):
    class NeverReady:
        def result(self, timeout):
            raise grpc.FutureTimeoutError

    monkeypatch.setattr(grpc, "channel_ready_future", lambda channel: NeverReady())
    with pytest.raises(SystemExit, match="No TF Serving answers at there"):
        runpy.run_path(str(ROOT / "examples/grpc_client.py"))["wait_for"](None, "there", 7)
    assert "7 s for there" in capsys.readouterr().err


@pytest.mark.parametrize(("state", "status"), [("AVAILABLE", 0), ("LOADING", 1)])
def test_the_compose_files_health_check_passes_once_a_version_is_available(state, status):
    class Status(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            if self.path == "/v1/models/lface":
                self.wfile.write(json.dumps({"model_version_status": [{"state": state}]}).encode())

    service = yaml.safe_load((ROOT / "examples/compose.yaml").read_text())["services"]["lface"]
    assert service["command"] == ["--grpc_max_threads=64"]
    _, *shell, script = service["healthcheck"]["test"]
    with http.server.HTTPServer(("127.0.0.1", 0), Status) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert "/127.0.0.1/8501 " in script
        script = script.replace("8501", str(server.server_port))
        assert subprocess.run([*shell, script], timeout=30).returncode == status
