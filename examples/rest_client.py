"""Asks TF Serving over REST: one photo gives its template, and two give a decision."""

import argparse
import base64
import json
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path


def request_for(photos: list[Path], find: bool = False) -> dict:
    # The server decodes {"b64": ...} itself, so the model receives the file's bytes.
    files = [{"b64": base64.b64encode(photo.read_bytes()).decode()} for photo in photos]
    embed, verify = ("embed_photos", "verify_photos") if find else ("template", "verify")
    if len(files) == 1:
        return {"signature_name": embed, "instances": [{"image_bytes": files[0]}]}
    image_a, image_b = files
    return {"signature_name": verify, "instances": [{"image_a": image_a, "image_b": image_b}]}


def predict(server: str, request: dict, wait: float) -> dict:
    """Tries for `wait` seconds, since a server opens its port only once its model has loaded."""
    url, deadline = f"http://{server}/v1/models/lface:predict", time.monotonic() + wait
    announced = False
    while True:
        try:
            with urllib.request.urlopen(url, json.dumps(request).encode(), timeout=60) as response:
                return json.load(response)["predictions"][0]
        except urllib.error.HTTPError as error:
            sys.exit(error.read().decode())
        except OSError as error:
            if time.monotonic() >= deadline:
                sys.exit(f"No TF Serving answers at {server}: {error}")
        if not announced:
            print(f"Waiting up to {wait:g} s for {server} to load its model.", file=sys.stderr)
            announced = True
        time.sleep(0.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:8501")
    parser.add_argument("--wait", default=300.0, type=float, help="seconds to wait for the server")
    parser.add_argument("--find", action="store_true", help="search for a face even in a crop")
    parser.add_argument("photos", nargs="+", type=Path)
    arguments = parser.parse_args()
    if len(arguments.photos) > 2 or not all(photo.is_file() for photo in arguments.photos):
        parser.error("give one or two photos that exist")
    request = request_for(arguments.photos, arguments.find)
    answer = predict(arguments.server, request, arguments.wait)
    if not any(name.startswith("status") for name in answer):
        sys.exit("This export would take a photo for an aligned crop. Export the model again.")
    print(json.dumps(answer))
