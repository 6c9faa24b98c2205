"""Faster kernels for a training step: BatchNorm, the head's softmax, and a CPU's convolutions.

On a CPU, XLA's convolutions are slower than oneDNN's, while its fused elementwise work is much
faster. So only the parts that are limited by memory are compiled, each with its own gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.heads.base import MarginHead
from lface_tf.heads.cosines import inverse_norm, split_cosines, target_mask
from lface_tf.models.backbones import Norm
from lface_tf.runtime import nested_layers

_compiled = tf.function(jit_compile=True, autograph=False)
Tensors = tuple[tf.Tensor, ...]
_BLOCK_ROWS, _FITS_THE_CACHE = 128, 1 << 19


def fuse(model: keras.Layer) -> None:
    """Makes the model's training steps use the kernels. A GPU's convolutions stay cuDNN's."""
    for layer in nested_layers(model):
        if isinstance(layer, Norm):
            layer.kernel = norm_kernel
        elif isinstance(layer, MarginHead):
            layer.softmax_terms = softmax_kernel
        elif type(layer) is keras.layers.Conv2D and not _has_gpu():
            use_matrix_products(layer)


def _has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


# BatchNorm with PReLU


def norm_kernel(
    x: tf.Tensor, gamma: Any, beta: Any, slope: Any, epsilon: float, moments: Any = ()
) -> Tensors:
    """Returns the output, and the mean and variance that it used: `moments`, or the batch's."""
    fixed = tuple(map(tf.convert_to_tensor, moments))

    @tf.custom_gradient
    def run(x: tf.Tensor, *weights: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        y, *used = _norm_forward(x, weights, fixed, epsilon)
        saved = (x, weights, (*used,), epsilon, bool(fixed))
        return (y, *used), lambda dy, *_: _norm_backward(dy, *saved)

    return run(x, *(tf.convert_to_tensor(w) for w in (gamma, beta, slope) if w is not None))


@_compiled
def _norm_forward(x: tf.Tensor, weights: Tensors, fixed: Tensors, epsilon: float) -> Tensors:
    gamma, beta, *slope = weights
    rows = _rows(x)
    count = tf.cast(tf.shape(rows)[0], tf.float32)
    mean = fixed[0] if fixed else tf.reduce_mean(rows, 0)
    variance = fixed[1] if fixed else _sums(lambda x: [tf.square(x - mean)], rows)[0] / count
    y = (rows - mean) * (tf.math.rsqrt(variance + epsilon) * gamma) + beta
    return _like(tf.where(y > 0, y, slope[0] * y) if slope else y, x), mean, variance


@_compiled
def _norm_backward(
    upstream: tf.Tensor,
    x: tf.Tensor,
    weights: Tensors,
    moments: Tensors,
    epsilon: float,
    fixed: bool,
) -> Tensors:
    (gamma, beta, *slope), (mean, variance) = weights, moments
    inverse = tf.math.rsqrt(variance + epsilon)

    def terms(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
        normal, d_slope = (x - mean) * inverse, []
        if slope:
            y = normal * gamma + beta
            d_slope, dy = [dy * tf.minimum(y, 0.0)], tf.where(y > 0, dy, slope[0] * dy)
        return [dy, dy * normal, *d_slope]

    rows = _rows(x), _rows(upstream)
    d_beta, d_gamma, *d_slope = _sums(terms, *rows)
    normal, dy = (rows[0] - mean) * inverse, terms(*rows)[0]
    if not fixed:
        count = tf.cast(tf.shape(dy)[0], tf.float32)
        dy = dy - d_beta / count - normal * (d_gamma / count)
    return _like(dy * (gamma * inverse), x), d_gamma, d_beta, *d_slope


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(x, (-1, x.shape[-1])), tf.float32)


def _like(rows: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(rows, x.dtype), tf.shape(x))


def _sums(terms: Callable[..., list[tf.Tensor]], *matrices: tf.Tensor) -> list[tf.Tensor]:
    """The column sums of each of `terms(*matrices)`.

    On a CPU, XLA writes each term out in full before it sums it. So large ones go in blocks of
    rows, which stay in the cache.
    """
    rows, columns = matrices[0].shape
    block = math.gcd(rows or 1, _BLOCK_ROWS)
    if _has_gpu() or block < _BLOCK_ROWS // 8 or rows * columns <= _FITS_THE_CACHE:
        return [tf.reduce_sum(term, 0) for term in terms(*matrices)]
    blocks = [tf.reshape(matrix, (-1, block, columns)) for matrix in matrices]

    def add(at: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        return at + 1, [*map(tf.add, totals, terms(*(matrix[at] for matrix in blocks)))]

    first = terms(*(matrix[0] for matrix in blocks))
    _, totals = tf.while_loop(lambda at, _: at < rows // block, add, (1, first))
    # Under an eager tape, TensorFlow would give the loop a gradient that XLA cannot compile.
    return [tf.reduce_sum(tf.stop_gradient(total), 0) for total in totals]


# The head's softmax


def softmax_kernel(
    directions: tf.Tensor, weights: tf.Tensor, columns: tf.Tensor, scale: float
) -> Tensors:
    """See `MarginHead.softmax_terms`. The best other cosine has no gradient."""

    @tf.custom_gradient
    def run(directions: tf.Tensor, weights: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        products = tf.matmul(directions, weights, transpose_b=True)
        inverse, target, negative_logsumexp, best = _softmax_forward(
            products, weights, columns, scale
        )

        def gradient(d_target: tf.Tensor, d_negatives: tf.Tensor, _: tf.Tensor) -> Tensors:
            d_products, radial = _softmax_backward(
                (d_target, d_negatives), products, (inverse, negative_logsumexp), columns, scale
            )
            d_weights = tf.matmul(d_products, directions, transpose_a=True)
            return tf.matmul(d_products, weights), _along_the_sphere(d_weights, weights, radial)

        return (target, negative_logsumexp, best), gradient

    return run(directions, tf.convert_to_tensor(weights))


@_compiled
def _softmax_forward(
    products: tf.Tensor, weights: tf.Tensor, columns: tf.Tensor, scale: float
) -> Tensors:
    inverse = inverse_norm(weights)
    return inverse, *split_cosines(products * inverse, columns, scale)


@_compiled
def _softmax_backward(
    upstream: Tensors, products: tf.Tensor, saved: Tensors, columns: tf.Tensor, scale: float
) -> Tensors:
    (d_target, d_negatives), (inverse, negative_logsumexp) = upstream, saved
    softmax = tf.exp(scale * inverse * products - negative_logsumexp[:, None])
    d_products = inverse * tf.where(
        target_mask(products, columns),
        d_target[:, None],
        softmax * (scale * d_negatives[:, None]),
    )
    return d_products, tf.reduce_sum(d_products * products, 0) * tf.square(inverse)


@_compiled
def _along_the_sphere(gradient: tf.Tensor, weights: tf.Tensor, radial: tf.Tensor) -> tf.Tensor:
    return gradient - weights * radial[:, None]


# Convolutions and their gradients as matrix products, for CPUs
#
# A 1×1 convolution is one already. A 3×3 one needs a quarter of the multiplications in Winograd's
# form, F(4×4, 3×3) of Lavin and Gray (2016). A 6×6 tile of the input and the filter are each
# transformed, multiplied place by place, and transformed back to a 4×4 tile of the output. Over
# channels and tiles, each of the 36 places is one matrix product.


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


def use_matrix_products(layer: keras.layers.Conv2D) -> None:
    """Makes the layer use them for large inputs. For small ones they cost more than they save."""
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
