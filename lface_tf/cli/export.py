"""`lface export`."""

from lface_tf.commands.export import export
from lface_tf.config.export import ExportConfig

SETTINGS = ExportConfig


def run(config: ExportConfig) -> None:
    print(f"{'Published' if config.format == 'savedmodel' else 'Wrote'} {export(**vars(config))}.")
