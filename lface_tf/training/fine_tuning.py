"""Keeps what a trained network knows while it learns new people."""

from collections.abc import Callable

import keras
import numpy as np

from lface_tf.backbones.norm import Norm
from lface_tf.internals import nested_layers
from lface_tf.metrics.pairs import first_of_each
from lface_tf.training.parts import Part
from lface_tf.training.strategy import Replicas

_PHOTOS_FOR_A_MEAN = 32


def freeze_statistics(backbone: keras.Model) -> None:
    """BatchNorm then normalises as it does in use. Keras's own layer stops learning altogether."""
    for layer in nested_layers(backbone):
        if isinstance(layer, Norm):
            layer.frozen = True
        elif isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False


def freeze_early_layers(trunk: keras.Layer, share: float) -> None:
    """Freezes the first `share` of the layers that have a kernel, with what follows each."""
    leaves = [layer for layer in nested_layers(trunk) if len(nested_layers(layer)) == 1]
    kernels = np.cumsum([any("kernel" in w.name for w in layer.weights) for layer in leaves])
    for layer, count in zip(leaves, kernels, strict=True):
        if share and count <= round(share * kernels[-1]):
            layer.trainable = False


def class_means(
    training: Part, embed: Callable[[Part], np.ndarray], replicas: Replicas
) -> np.ndarray:
    """Each class's mean embedding, at unit length. Each worker embeds a share of the photos."""
    photos = training.take(first_of_each(training.labels, _PHOTOS_FOR_A_MEAN))
    own = photos.take(slice(replicas.rank, None, replicas.workers))
    embeddings = embed(own)
    sums = np.zeros((len(training.names), embeddings.shape[1]), np.float32)
    np.add.at(sums, training.classes_of(own), embeddings)
    return keras.utils.normalize(replicas.summed(sums))
