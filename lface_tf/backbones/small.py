"""A seven-convolution network that learns in minutes on a CPU."""

from typing import Any

from lface_tf.backbones.blocks import conv_norm, dense_neck

neck = dense_neck


def trunk(x: Any) -> Any:
    x = conv_norm(x, 16, "stem", stride=2)
    for stage, filters in enumerate((32, 64, 128), 1):
        x = conv_norm(x, filters, f"stage{stage}_down", stride=2)
        x = x + conv_norm(x, filters, f"stage{stage}_conv")
    return x
