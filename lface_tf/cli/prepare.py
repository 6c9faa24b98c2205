"""`lface prepare`."""

from collections import Counter
from pathlib import Path

from lface_tf.commands.prepare import prepare
from lface_tf.config.prepare import PrepareConfig
from lface_tf.data.copies import CROPS
from lface_tf.errors import some_of

SETTINGS = PrepareConfig


def run(config: PrepareConfig) -> None:
    summary, output = prepare(**vars(config)), Path(config.output)
    manifest, size = summary.manifest, summary.manifest.image_size
    print(
        f"Packed {manifest.num_images:,} images of {manifest.num_classes:,} people into {output} "
        f"({size}×{size}, alignment: {manifest.alignment}, shards: {len(manifest.shards)})."
    )
    for part, count in summary.set_aside.items():
        depth = f" --person_depth={config.person_depth}" if config.person_depth else ""
        print(
            f"Set aside {count:,} images: --images={summary.images} "
            f"--subset={output / part}.txt{depth}"
        )
    if config.write_crops:
        print(f"The aligned faces are in {output / CROPS}.")
    if summary.left_out:
        print(f"Left out {len(summary.left_out):,}, all listed in {output / 'left_out.csv'}:")
    for reason, count in Counter(summary.left_out.values()).most_common():
        paths = sorted(path for path, why in summary.left_out.items() if why == reason)
        print(f"  {count:,} {reason}: {some_of([repr(path) for path in paths], 3)}")
    if summary.several_faces:
        print(
            f"In {len(summary.several_faces):,} images a central face was taken, though another is "
            f"larger: {some_of([repr(path) for path in summary.several_faces], 3)}."
        )
    if summary.duplicates:
        print(
            f"{summary.duplicates:,} images are exact duplicates filed under different people. "
            f"They were kept: see {output / 'duplicates.csv'}."
        )
