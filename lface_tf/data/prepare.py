"""Turns a source of faces into prepared data, for `lface prepare` and for `lface train`."""

import dataclasses
import hashlib
import logging
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from lface_tf.data.packing import CROPS, Packing, PrepareSummary, pack
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.data.sources import Source, read_source, source_of_files
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.crops import Cropper, SourceImage, attempt
from lface_tf.formats.archives import read_orl
from lface_tf.formats.folders import AmbiguousLayout, list_folder
from lface_tf.formats.images import Failure, decode_photo
from lface_tf.models.hub import read_detector
from lface_tf.models.settings import DETECTOR, LANDMARKS, PERSON_DEPTH, SUBSET
from lface_tf.options import Options, PathLike, check_inputs, command, option, reads, writes
from lface_tf.storage import PARTIAL, replacing_files

_log = logging.getLogger(__name__)

DEMO = "demo"
# A smaller crop has less detail to spare, and is quick to decode as PNG.
_JPEG_FROM = 112
# The order of the colours is judged on a sample of the images, if enough of them are in colour.
# An image is in colour if red and blue differ by `_LEAST_TINT` levels in the middle of it.
_COLOUR_SAMPLE, _LEAST_IN_COLOUR, _LEAST_TINT = 200, 20, 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareConfig(Options):
    """Check, align and pack face images into shuffled TFRecord shards."""

    source: PathLike = reads(
        "An image folder, a CSV of path and person, a .rec file, WebDataset shards, TFRecords, or "
        "CelebA's download.",
        required=True,
    )
    output: PathLike = writes("The folder to create.", required=True, kind="prepared data")
    image_size: int = option(112, "The side of the stored images.", at_least=16, at_most=512)
    detector: PathLike = reads(f"{DETECTOR} It implies `align=detect`.", names=("yunet",))
    test_share: float = option(
        0.0, "The share of people set aside in test.txt.", at_least=0, below=1
    )
    calibration_share: float = option(
        0.0, "The share of people set aside in calibration.txt.", at_least=0, below=1
    )
    min_images: int = option(1, "Leave out training people with fewer usable images.", at_least=1)
    overwrite: bool = option(False, "Replace prepared data that is already at `output`.")

    images: PathLike = reads(
        "For a list as `source`, its images' folder. Default: beside the list.", group="Source"
    )
    person_depth: int = option(0, PERSON_DEPTH, at_least=0, group="Source")
    subset: PathLike = reads(SUBSET, group="Source")
    channels: str = option(
        "auto",
        "The order of the colours in a .rec file or in shards. bgr swaps red and blue. auto takes "
        "them as rgb, and stops if the faces look blue.",
        choices=("auto", "rgb", "bgr"),
        group="Source",
    )

    align: str = option(
        "none",
        "detect finds and aligns the face in each photo.",
        choices=("none", "detect"),
        group="Alignment",
    )
    landmarks: PathLike = reads(LANDMARKS, group="Alignment")

    lossless: bool = option(
        False,
        f"Store aligned crops of {_JPEG_FROM} px or more as PNG, not JPEG. They are then three "
        "times as large, and slower to read.",
        group="Records",
    )
    write_crops: bool = option(
        False, "Also write the aligned faces as crops/<person>/<photo>.png.", group="Records"
    )
    seed: int = option(0, "Fixes the split and the shuffle.", at_least=0, group="Records")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.landmarks and (self.align == "detect" or self.detector):
            raise LfaceError("Give `landmarks`, or `align=detect` or `detector`, not both.")
        if self.calibration_share + self.test_share >= 1:
            raise LfaceError("`calibration_share` and `test_share` leave nobody to train on.")

    @property
    def alignment(self) -> str:
        return "landmarks" if self.landmarks else "detect" if self.detector else self.align

    @property
    def stores_jpeg(self) -> bool:
        """Whether crops are encoded as JPEG. Photos that are only resized are always PNG."""
        is_changed = self.alignment != "none" or self.channels == "bgr"
        return is_changed and self.image_size >= _JPEG_FROM and not self.lossless


@command(PrepareConfig)
def prepare(config: PrepareConfig) -> PrepareSummary:
    """Checks, aligns and packs face images for training. It takes `lface prepare`'s flags.

    >>> summary = lf.prepare(source="photos", output="data/mine", image_size=32)
    >>> summary.manifest.num_classes, summary.left_out
    (16, {})
    """
    output, images = Path(config.output), Path(config.images) if config.images else None
    _check_output(output, overwrite=config.overwrite)
    cropper = Cropper(config.image_size, config.alignment, read_detector(config.detector))
    with (
        replacing_files(output, "prepared data", replace=config.overwrite) as draft,
        tempfile.TemporaryDirectory(dir=draft) as scratch,
    ):
        source = read_source(Path(config.source), config.person_depth, images, Path(scratch))
        if output.exists():
            check_inputs(config, source.listed, "a listed image")
        _check_channels(source, config.channels)
        if config.subset:
            source = source.subset(Path(config.subset))
        if config.landmarks:
            source = source.with_landmarks(Path(config.landmarks))
        packing = Packing(
            cropper,
            shares={"test": config.test_share, "calibration": config.calibration_share},
            min_images=config.min_images,
            seed=config.seed,
            as_jpeg=config.stores_jpeg,
            is_bgr=config.channels == "bgr",
            write_crops=config.write_crops,
        )
        return pack(source, packing, draft, output)


def prepare_command(config: PrepareConfig) -> None:
    """Runs `lface prepare`, and prints what was packed, set aside and left out."""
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


def open_data(
    data: str, cache: Path, image_size: int, alignment: str = "none", detector: bytes | None = None
) -> PreparedData:
    """Opens the training set that `data` names. A plain folder, or the demo, is packed first.

    The records go to `cache`, and are used again only while every file of their source is
    untouched. The last three arguments are `Cropper`'s.
    """
    if data != DEMO and is_prepared(Path(data)):
        return PreparedData(Path(data))
    state = DEMO if data == DEMO else _folder_state(Path(data))
    if detector:
        state += f"+{hashlib.sha256(detector).hexdigest()}"
    if cached := _open_cache(cache, state, image_size, alignment):
        return cached
    with tempfile.TemporaryDirectory() as scratch:
        try:
            source = read_source(unpack_demo(Path(scratch)) if data == DEMO else Path(data))
        except AmbiguousLayout as error:
            raise LfaceError(
                f"{error} Give that to `lface prepare`, and train on its output."
            ) from None
        return _pack_cache(source, cache, Cropper(image_size, alignment, detector), state)


def open_originals(data: PreparedData, cache: Path, cropper: Cropper) -> PreparedData:
    """Packs the people and photos of `data` again from its source folder, with new crops."""
    if cached := _open_cache(cache, data.manifest.digest, cropper.size, cropper.alignment):
        return cached
    folder, names = data.originals()
    people = dict(
        zip(names, map(data.manifest.classes.__getitem__, data.index["label"]), strict=True)
    )
    source = source_of_files(data.folder, folder, people, {}, None)
    return _pack_cache(source, cache, cropper, data.manifest.digest)


def unpack_demo(folder: Path) -> Path:
    """Writes the bundled ORL faces as `<person>/<photo>`, and returns their folder."""
    for name, content in read_orl().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / "orl"


def _check_output(output: Path, *, overwrite: bool) -> None:
    if output.is_dir() and any(PARTIAL not in path.name for path in output.iterdir()):
        if not is_prepared(output):
            raise LfaceError(f"{output} exists and is not prepared data. Choose another `output`.")
        if not overwrite:
            raise LfaceError(f"{output} already exists. Pass `overwrite` to replace it.")


def _check_channels(source: Source, channels: str) -> None:
    """Notices records whose red and blue are swapped, since all skin is redder than blue."""
    if not source.is_records:
        if channels == "bgr":
            raise LfaceError(f"`channels=bgr` is for a .rec file or shards, not {source.origin}.")
        return
    rows = np.unique(np.linspace(0, len(source.faces) - 1, _COLOUR_SAMPLE).astype(int))
    tried = [attempt(_red_less_blue, source.faces[row]) for row in rows]
    tints = [tint for tint in tried if not isinstance(tint, Failure) and abs(tint) >= _LEAST_TINT]
    if len(tints) < _LEAST_IN_COLOUR:
        return
    blue = np.mean(np.less(tints, 0))
    if channels == "auto" and blue > 0.8:
        raise LfaceError(
            f"Red and blue seem to be swapped in {source.origin}: {blue:.0%} of {len(tints)} faces "
            "in colour look blue. Pass `channels=bgr` to swap them back, or `channels=rgb` to keep "
            "them as they are."
        )
    if channels == "bgr" and blue < 0.2:
        _log.warning("The colours in %s look right, and `channels=bgr` swaps them.", source.origin)


def _red_less_blue(face: SourceImage) -> float:
    """Returns by how many levels the middle ninth of the image is redder than it is blue."""
    middle = np.asarray(decode_photo(face.read()).resize((9, 9)), float)[3:6, 3:6]
    return float(np.mean(middle[..., 0] - middle[..., 2]))


def _open_cache(cache: Path, state: str, image_size: int, alignment: str) -> PreparedData | None:
    if not is_prepared(cache):
        return None
    cached = PreparedData(cache)
    was = cached.manifest
    same = (was.source_state, was.image_size, was.alignment) == (state, image_size, alignment)
    return cached if same else None


def _pack_cache(source: Source, cache: Path, cropper: Cropper, state: str) -> PreparedData:
    with replacing_files(cache, "prepared data") as draft:
        summary = pack(source, Packing(cropper, source_state=state), draft, cache)
    if summary.left_out:
        reasons = some_of([f"{path} ({reason})" for path, reason in summary.left_out.items()])
        _log.warning("Left out: %s. The full list is %s.", reasons, cache / "left_out.csv")
    if summary.duplicates:
        _log.warning("Some images are filed under two people: see %s.", cache / "duplicates.csv")
    return PreparedData(cache)


def _folder_state(folder: Path) -> str:
    if folder.is_file():
        raise LfaceError(f"{folder} is not a folder. Turn it into one with `lface prepare`.")
    state = hashlib.sha256()
    for name in list_folder(folder).paths:
        status = (folder / name).stat()
        state.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return state.hexdigest()
