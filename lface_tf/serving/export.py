"""Publishes a SavedModel in TF Serving's layout."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.recognition.metadata import CALIBRATION, versions, write_info
from lface_tf.recognition.model import LoadedModel
from lface_tf.serving.probes import check_agreement, probe_images
from lface_tf.serving.signatures import serving_module
from lface_tf.serving.warmup import write_warmup
from lface_tf.storage import atomic_folder


def export_saved_model(model: LoadedModel, base: Path) -> Path:
    """Adds the next version under `base`. It appears only once it has been checked."""
    if base.is_file() or (base / "saved_model.pb").exists():
        raise LfaceError(f"{base} is not a folder of numbered versions. Choose another --output.")
    version = base / str(max((int(path.name) for path in versions(base)), default=0) + 1)
    files, pixels = probe_images(model.info.spec.image_size)
    requests: dict[str, dict[str, Any]] = {
        "serving_default": {"image_bytes": files},
        "embed_pixels": {"pixels": pixels},
        "template": {"image_bytes": files},
        "verify": {"image_a": files, "image_b": files[::-1]},
    }
    module, signatures = serving_module(model)
    with atomic_folder(version) as draft:
        try:
            tf.saved_model.save(module, str(draft), signatures)
        except tf.errors.OpError as error:
            raise LfaceError(f"Cannot write {version}: {error.message}") from None
        write_warmup(draft, requests)
        write_info(draft, model.info)
        if model.calibration:
            model.calibration.save(draft / CALIBRATION)

        loaded = tf.saved_model.load(str(draft))
        embeddings, rows = model.embed(pixels), np.arange(len(files))
        templates = model.templates(embeddings)
        for signature, output, offline in (
            ("serving_default", "embedding", embeddings),
            ("embed_pixels", "embedding", embeddings),
            ("verify", "score", templates.pair_scores(rows, rows[::-1])),
        ):
            inputs = {name: tf.constant(value) for name, value in requests[signature].items()}
            served = loaded.signatures[signature](**inputs)[output].numpy()
            check_agreement(f"{output} from {signature}", served, offline)
    return version
