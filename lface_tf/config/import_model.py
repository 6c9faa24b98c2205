"""The settings of `import`."""

import dataclasses

from lface_tf.config.options import Options, PathLike, option, reads, writes

SOURCE = "sface, which is downloaded; hf://OWNER/REPO/FILE; or an .onnx file."


@dataclasses.dataclass(frozen=True)
class ImportConfig(Options):
    """Turn an ONNX face model into a folder that every `model` and `init_from` takes."""

    source: PathLike = reads(f"{SOURCE} It may be given as the argument.", names=("sface",))
    _: dataclasses.KW_ONLY
    output: PathLike = writes("The folder to create.", required=True, kind="model")
    scaling: str = option(
        "auto",
        "The pixels that it takes: 0 to 255, 0 to 1, −1 to 1, or by ImageNet's mean and deviation. "
        "auto tries each on the bundled faces.",
        choices=("auto", "raw", "unit", "centered", "imagenet"),
    )
    channels: str | None = option(
        None, "The order of the colours that it takes. Default: rgb.", choices=("rgb", "bgr")
    )
    detector: PathLike = reads(
        "What finds its faces: yunet, which is downloaded; YuNet's .onnx file; or mtcnn. "
        "Default: yunet for a model that is downloaded, else mtcnn.",
        names=("yunet", "mtcnn"),
    )
    overwrite: bool = option(False, "Replace an imported model that is already at `output`.")
