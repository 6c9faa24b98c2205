"""`lface verify`."""

from pathlib import Path

import numpy as np

from lface_tf.config.verify import VerifyConfig
from lface_tf.errors import LfaceError
from lface_tf.faces.face import Face
from lface_tf.recognition.photos import embed_faces, open_model

SETTINGS = VerifyConfig
TAKES = "PHOTO PHOTO"


def run(config: VerifyConfig, *photos: str) -> None:
    if len(photos) != 2:
        raise LfaceError(f"Give two photos to compare; got {len(photos)}.")
    faces = [Face(photo, "", Path()) for photo in photos]
    model = open_model(config.model).deciding_by(config.calibration, config.threshold)
    embedded = embed_faces(model, faces, config.align)
    for photo, reason in embedded.failed.items():
        raise LfaceError(f"{photo}: {reason}.")
    score = model.templates(embedded.vectors).pair_scores(np.array([0]), np.array([1]))[0]
    threshold, fmr = model.info.threshold, model.info.fmr
    print(f"score:     {score:.4f}" + " (calibrated)" * bool(model.calibration))
    if threshold is None:
        print("threshold: none; pass --calibration or --threshold\ndecision:  none")
        return
    print(f"threshold: {threshold:.4f}" + (f" (set for an FMR of {fmr:g})" if fmr else ""))
    print(f"decision:  {'same person' if score > threshold else 'different people'}")
