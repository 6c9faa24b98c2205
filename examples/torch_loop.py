"""LabellessFace in a PyTorch loop, on the bundled faces."""

import os
import random
import tarfile
from importlib import resources

import numpy as np
import torch
from PIL import Image

import lface_tf as lf

os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this when the first head is used.


def load_batches():
    """The ORL faces of AT&T Laboratories Cambridge: 40 people, in 10 batches."""
    with tarfile.open(resources.files("lface_tf") / "data/orl/orl.tar.gz") as archive:
        names = sorted(name for name in archive.getnames() if name.endswith(".png"))
        photos = [Image.open(archive.extractfile(name)).resize((24, 24)) for name in names]
    pixels = np.array(photos, "float32").reshape(len(names), -1) / 255
    labels = np.unique([name.split("/")[1] for name in names], return_inverse=True)[1]
    batches = np.array_split(np.random.default_rng(0).permutation(len(names)), 10)
    return [(pixels[rows] - pixels.mean(axis=0), labels[rows]) for rows in batches]


def train(embedder, head, batches, epochs):
    optimizer = torch.optim.SGD([*embedder.parameters(), *head.parameters()], lr=0.01)
    for epoch in range(1, epochs + 1):
        for pixels, labels in batches:
            losses, _ = head.training_loss(embedder(torch.tensor(pixels)), torch.tensor(labels))
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
        d_c = head.end_epoch().state["d_c"]  # This is what moves the margins.
        print(f"Epoch {epoch}: loss {losses.mean():.2f}, d_c {d_c.min():.2f} to {d_c.max():.2f}")
    return d_c


if __name__ == "__main__":
    random.seed(0)  # Keras seeds the class weights from this.
    torch.manual_seed(0)
    head = lf.FairClassMargin(num_classes=40, scale=16, embedding_size=64)
    train(torch.nn.Linear(24 * 24, 64), head, load_batches(), epochs=5)
