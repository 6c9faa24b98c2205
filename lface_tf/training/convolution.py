"""Convolutions and their gradients as matrix products, for CPUs.

A 1×1 convolution is one already. A 3×3 one needs a quarter of the multiplications in Winograd's
form, F(4×4, 3×3) of Lavin and Gray (2016). A 6×6 tile of the input and the filter are each
transformed, multiplied place by place, and transformed back to a 4×4 tile of the output. Over
channels and tiles, each of the 36 places is one matrix product.
"""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

_TILE, _READ = 4, 6
_FEWEST_CHANNELS, _LEAST_WORK = 64, 1 << 25
# A batch of large maps goes in pieces, whose tiles stay in the processor's cache.
_LARGE_SIDE, _PIECES = 48, 8
# The polynomials are evaluated here and at infinity. Other points give larger rounding errors.
_POINTS = np.array([0, 1, -1, 2, -0.5])


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _on_both_axes(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


_INPUT = _on_both_axes(np.linalg.inv(_evaluation(_READ)).T)
_FILTER = _on_both_axes(_evaluation(3))
_OUTPUT = _on_both_axes(_evaluation(_TILE).T)


@functools.cache
def _pixels_of_tiles(batch: int, height: int, width: int, side: int) -> np.ndarray:
    """The pixel at each place of each tile, (side² · tiles,), or −1 outside the image."""
    border = (side - _TILE) // 2
    pixels = np.arange(batch * height * width, dtype=np.int32).reshape(batch, height, width)
    ends = [(0, 0), *((border, border + -size % _TILE) for size in (height, width))]
    padded = np.pad(pixels, ends, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
    return windows[:, ::_TILE, ::_TILE].transpose(3, 4, 0, 1, 2).ravel()


def _tiles(maps: tf.Tensor, side: int) -> tf.Tensor:
    pixels, rows = _pixels_of_tiles(*maps.shape[:3], side), tf.reshape(maps, (-1, maps.shape[3]))
    if pixels.min() < 0:
        rows, pixels = tf.concat([tf.zeros_like(rows[:1]), rows], 0), pixels + 1
    return tf.gather(rows, pixels)


def _mixed(matrix: np.ndarray, places: tf.Tensor, *shape: int) -> tf.Tensor:
    return tf.reshape(tf.matmul(matrix, tf.reshape(places, (matrix.shape[1], -1))), shape)


def _maps(products: tf.Tensor, size: tf.TensorShape) -> tf.Tensor:
    channels, written = products.shape[2], _pixels_of_tiles(*size, _TILE)
    order = np.argsort(written)[np.count_nonzero(written < 0) :].astype(np.int32)
    return tf.reshape(tf.gather(_mixed(_OUTPUT, products, -1, channels), order), (*size, channels))


@tf.custom_gradient
def winograd(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tuple]]:
    """`tf.nn.conv2d(x, kernel, 1, "SAME")`, for a 3×3 kernel and an `x` of known shape."""
    (inputs, outputs), places = kernel.shape[2:], _READ**2
    pieces = math.gcd(x.shape[0], _PIECES) if x.shape[1] >= _LARGE_SIDE else 1
    xs = tf.split(x, pieces)
    size, filters = xs[0].shape[:3], _mixed(_FILTER, kernel, places, inputs, outputs)
    ys = [_maps(_mixed(_INPUT, _tiles(x, _READ), places, -1, inputs) @ filters, size) for x in xs]

    def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Both are convolutions of `dy`, so they share its tiles, and only `x` is kept for them."""
        dxs, d_filters = [], []
        with tf.control_dependencies([dy]):  # Or the tiles of `x` would be made early, and held.
            turned = _mixed(_FILTER[:, ::-1], kernel, places, inputs, outputs)
            for x, d in zip(xs, tf.split(dy, pieces), strict=True):
                d = _mixed(
                    _INPUT, _tiles(tf.ensure_shape(d, ys[0].shape), _READ), places, -1, outputs
                )
                dxs.append(_maps(tf.matmul(d, turned, transpose_b=True), size))
                x = _mixed(_OUTPUT.T, _tiles(x, _TILE), places, -1, inputs)
                d_filters.append(tf.matmul(x, d, transpose_a=True))
        return tf.concat(dxs, 0), _mixed(_FILTER.T[::-1], tf.add_n(d_filters), *kernel.shape)

    return tf.concat(ys, 0), gradient


def use_matrix_products(layer: keras.layers.Conv2D) -> None:
    """For the calls in which they are the faster. In a small one they cost more than they save."""
    form = (layer.strides, layer.dilation_rate, layer.groups, layer.data_format)
    if form != ((1, 1), (1, 1), 1, "channels_last"):
        return
    direct = layer.convolution_op

    def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        inputs, outputs = kernel.shape[2:]
        work = (x.shape.num_elements() or 0) * outputs
        if (
            x.dtype == tf.float32
            and work >= _LEAST_WORK
            and min(inputs, outputs) >= _FEWEST_CHANNELS
        ):
            kernel = tf.convert_to_tensor(kernel)
            if layer.kernel_size == (1, 1):
                products = tf.reshape(x, (-1, inputs)) @ tf.reshape(kernel, (inputs, outputs))
                return tf.reshape(products, (*x.shape[:3], outputs))
            if (layer.kernel_size, layer.padding) == ((3, 3), "same") and x.shape[1] >= _TILE:
                return winograd(x, kernel)
        return direct(x, kernel)

    layer.convolution_op = convolve
