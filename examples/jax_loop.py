"""LabellessFace in a JAX loop, on the bundled faces."""

import os
import random
import tarfile
from importlib import resources

import jax
import numpy as np
from PIL import Image

import lface_tf as lf

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads this when the first head is used.


def load_batches():
    """The ORL faces of AT&T Laboratories Cambridge: 40 people, in 10 batches."""
    with tarfile.open(resources.files("lface_tf") / "data/orl/orl.tar.gz") as archive:
        names = sorted(name for name in archive.getnames() if name.endswith(".png"))
        photos = [Image.open(archive.extractfile(name)).resize((24, 24)) for name in names]
    pixels = np.array(photos, "float32").reshape(len(names), -1) / 255
    labels = np.unique([name.split("/")[1] for name in names], return_inverse=True)[1]
    batches = np.array_split(np.random.default_rng(0).permutation(len(names)), 10)
    return [(pixels[rows] - pixels.mean(axis=0), labels[rows]) for rows in batches]


def train(kernel, head, batches, epochs):
    def loss_and_state(weights, state, pixels, labels):
        inputs = weights["head"], state, pixels @ weights["kernel"], labels
        logits, state, penalties = head.stateless_call(*inputs, training=True, return_losses=True)
        log_probabilities = jax.nn.log_softmax(logits)[np.arange(len(labels)), labels]
        return sum(penalties) - log_probabilities.mean(), state

    step = jax.jit(jax.value_and_grad(loss_and_state, has_aux=True))
    weights = {"kernel": kernel, "head": [variable.value for variable in head.trainable_variables]}
    state = [variable.value for variable in head.non_trainable_variables]
    for epoch in range(1, epochs + 1):
        for pixels, labels in batches:
            (loss, state), gradients = step(weights, state, pixels, labels)
            weights = jax.tree.map(lambda old, slope: old - 0.01 * slope, weights, gradients)
        state = head.stateless_end_epoch(state, trainable_variables=weights["head"])
        d_c = state[0]  # The list is in the order of head.non_trainable_variables.
        print(f"Epoch {epoch}: loss {loss:.2f}, d_c {d_c.min():.2f} to {d_c.max():.2f}")
    return d_c


if __name__ == "__main__":
    random.seed(0)  # Keras seeds the class weights from this.
    head = lf.FairClassMargin(num_classes=40, scale=16, embedding_size=64)
    kernel = 0.02 * jax.random.normal(jax.random.key(0), (24 * 24, 64))
    train(kernel, head, load_batches(), epochs=5)
