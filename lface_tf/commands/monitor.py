"""`lf.monitor`."""

import dataclasses
import shlex
from pathlib import Path

from lface_tf.calibration import Calibration
from lface_tf.commands.running import command
from lface_tf.config.calibrate import CalibrateConfig
from lface_tf.config.monitor import MonitorConfig
from lface_tf.config.photos import PhotoOptions
from lface_tf.errors import LfaceError
from lface_tf.evaluation.provenance import content_digest, provenance_of, shell_command
from lface_tf.evaluation.traffic import assess_traffic, sample_paths
from lface_tf.recognition.image_sets import open_photos, stored_set
from lface_tf.reporting.monitoring import Monitoring


@command(MonitorConfig)
def monitor(config: MonitorConfig) -> Monitoring:
    """Checks a calibration's threshold on nameless traffic, and writes the report to `output`.

    It takes `lface monitor`'s flags.

    >>> _ = lf.calibrate(model="run", images="photos", fmr=0.1, output="calibration.npz")
    >>> result = lf.monitor(calibration="calibration.npz", model="run", images="photos")
    >>> result.photos, result.limit
    (96, 0.2)
    """
    calibration = Calibration.load(config.calibration)
    images = open_photos(config) if config.model else stored_set(Path(config.embeddings))
    paths = images.subset(config.subset)
    traffic = images.embed(sample_paths(paths))
    if not traffic.paths:
        raise LfaceError(f"None of the photos chosen from {images.origin} gave a face.")
    metrics = assess_traffic(calibration, traffic, len(paths))
    provenance = provenance_of(
        shell_command("monitor", config),
        config,
        model=traffic.model,
        calibration=calibration,
        photos=content_digest([traffic.vectors]),
        photos_from="embeddings",
    )
    again = _calibrating(config, calibration)
    result = Monitoring(
        **vars(metrics),
        provenance=provenance,
        calibrate_command=shell_command("calibrate", again),
        local_command=_with_given_paths(again),
    )
    result.save(config.output)
    return result


def _with_given_paths(config: CalibrateConfig) -> str:
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    flags = [f"--{name}={value}" for name, value in vars(config).items() if value != defaults[name]]
    return shlex.join(["lface", "calibrate", *flags])


def _calibrating(config: MonitorConfig, calibration: Calibration) -> CalibrateConfig:
    """The settings that make a calibration like this one from the traffic."""
    photos = {field.name: getattr(config, field.name) for field in dataclasses.fields(PhotoOptions)}
    method = calibration.name or "auto"
    if config.model and calibration.needs_features:
        photos["appearance_from"] = config.appearance_from or calibration.features_path
    return CalibrateConfig(
        **photos,
        embeddings=config.embeddings,
        nameless=True,
        method=method,
        fmr=calibration.fmr,
        threshold_for=calibration.threshold_for,
        output="recalibrated.npz",
    )
