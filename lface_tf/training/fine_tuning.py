"""Keeps what a trained network knows while it learns new people."""

import logging
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from lface_tf.heads.base import MarginHead
from lface_tf.metrics.pairs import first_of_each
from lface_tf.models.backbones import Norm
from lface_tf.runtime import nested_layers
from lface_tf.storage import open_arrays
from lface_tf.training.distributed import Replicas
from lface_tf.training.plan import Part
from lface_tf.training.run import RunFolder, class_blocks
from lface_tf.training.settings import TrainConfig
from lface_tf.training.sharding import Shard, Shards, head_variables, is_seed

# MERGED: Keeps what a trained network knows while it learns new people.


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


# MERGED: A run that starts from another keeps what that one learnt of the people whom they share.


_log = logging.getLogger(__name__)


def keep_known_people(
    checkpoint: Path, head: MarginHead | Shards, names: list[str], config: TrainConfig
) -> None:
    """Copies their class weights from a checkpoint, and their state if the head is the same."""
    earlier = RunFolder(checkpoint.parents[1])
    if not earlier.classes.is_file():
        _log.warning("%s is missing, so nobody keeps their class weights.", earlier.classes)
        return
    places = {_as_listed(name): place for place, name in enumerate(names)}
    earlier_names = earlier.classes.read_bytes().split(b"\n")[:-1]
    recipe, blocks = earlier.read_record().recipe, class_blocks(checkpoint)
    if not blocks:
        with open_arrays(checkpoint) as arrays:
            blocks = [(0, len(arrays["head/class_weights"]), checkpoint)]
    if len(earlier_names) != blocks[-1][1]:
        _log.warning("%s does not name each class once, so nobody is kept.", earlier.classes)
        return
    classes = np.array([places.get(name, -1) for name in earlier_names])
    known = np.count_nonzero(classes >= 0)
    if not known:
        _log.info("None of these people's names is in %s.", earlier.path)
        return
    # With γ turned to 0, every margin is to be m from the first step.
    turned_off = config.takes("gamma") and recipe["gamma"] and not config.gamma
    with_state = recipe["head"] == config.head and not turned_off
    shards = head.local if isinstance(head, Shards) else [Shard(0, len(names), head)]
    for shard in shards:
        for start, stop, file in blocks:
            for variable, values in _stored(file, shard, by_class=True, with_state=with_state):
                shard.put(variable, classes[start:stop], values)
        for variable, values in _stored(checkpoint, shard, by_class=False, with_state=with_state):
            variable.assign(values)
    _log.info(
        "%s of the %s people are in %s, and keep their class weights%s.",
        f"{known:,}",
        f"{len(names):,}",
        earlier.path,
        " and state" if with_state else "",
    )
    if all(name.isdigit() for name in (*places, *earlier_names)):
        _log.warning(
            "Both sets number their people, and equal numbers are taken for one person. If they "
            "are other people, rename them, or their classes start from strangers' weights."
        )


def _as_listed(name: str) -> bytes:
    return name.encode(errors="backslashreplace")


def _stored(
    file: Path, shard: Shard, *, by_class: bool, with_state: bool
) -> list[tuple[tf.Variable, np.ndarray]]:
    """The head's variables that are to be kept, with their values. An epoch's sums are not."""
    variables, found = head_variables(shard.head), []
    with open_arrays(file) as arrays:
        for name in shard.variables(by_class=by_class).keys() & variables.keys():
            variable = variables[name]
            is_sum = variable.value.synchronization == tf.VariableSynchronization.ON_READ
            is_state = with_state and not is_sum and not is_seed(variable)
            if name in arrays.names and (is_state or variable is shard.head.class_weights):
                found.append((variable.value, arrays[name]))
    return found
