"""`lf.monitor`."""

import dataclasses
import itertools
import shlex
from pathlib import Path

from lface_tf.audit.provenance import content_digest, provenance_of, shell_command
from lface_tf.calibration import Calibration
from lface_tf.commands.running import command
from lface_tf.config.calibrate import CalibrateConfig
from lface_tf.config.monitor import MonitorConfig
from lface_tf.config.photos import PhotoOptions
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
    metrics = assess_traffic(calibration, traffic, len(paths))
    provenance = provenance_of(
        shell_command("monitor", config),
        config,
        model=traffic.model,
        calibration=calibration,
        photos=content_digest([traffic.vectors]),
        photos_from="embeddings",
    )
    again = _from_any_folder(_calibrating(config, calibration))
    result = Monitoring(**vars(metrics), provenance=provenance, calibrate_command=again)
    result.save(config.output)
    return result


def _calibrating(config: MonitorConfig, calibration: Calibration) -> CalibrateConfig:
    """The settings that calibrate on the traffic, into a new file beside the report's folder."""
    photos = {field.name: getattr(config, field.name) for field in dataclasses.fields(PhotoOptions)}
    if config.model and calibration.needs_features:
        photos["appearance_from"] = config.appearance_from or calibration.features_path
    folder = Path(config.output).resolve().parent
    files = (folder / f"recalibrated{f'_{n}' * (n > 1)}.npz" for n in itertools.count(1))
    return CalibrateConfig(
        **photos,
        embeddings=config.embeddings,
        nameless=True,
        method=calibration.name or "auto",
        fmr=calibration.fmr,
        output=next(file for file in files if not file.exists()),
    )


def _from_any_folder(config: CalibrateConfig) -> str:
    """The command, with whole paths. `~` stands for the home folder, which may name the user."""
    flags = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if value == field.default:
            continue
        if "role" in field.metadata and value not in field.metadata.get("names", ()):
            value = Path(value).resolve()
            if value.is_relative_to(Path.home()):
                value = "~" / value.relative_to(Path.home())
        flags.append(f"--{field.name}" if value is True else f"--{field.name}={value}")
    return shlex.join(["lface", "calibrate", *flags])
