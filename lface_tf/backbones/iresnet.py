"""The ResNets of the ArcFace paper, with BatchNorm first in each block and no early pooling."""

from typing import Any

from lface_tf.backbones.blocks import conv_norm, dense_neck
from lface_tf.backbones.norm import Norm

neck = dense_neck


def trunk(x: Any, blocks: tuple[int, ...]) -> Any:
    x = conv_norm(x, 64, "stem")
    for stage, (filters, count) in enumerate(zip((64, 128, 256, 512), blocks, strict=True), 1):
        for block in range(1, count + 1):
            x = _block(x, filters, 2 if block == 1 else 1, f"stage{stage}_block{block}")
    return x


def _block(x: Any, filters: int, stride: int, name: str) -> Any:
    y = conv_norm(Norm(name=f"{name}_norm")(x), filters, f"{name}_conv1")
    y = conv_norm(y, filters, f"{name}_conv2", stride=stride, activate=False)
    if stride > 1:
        x = conv_norm(x, filters, f"{name}_shortcut", size=1, stride=stride, activate=False)
    return x + y
