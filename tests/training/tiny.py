"""A backbone with one layer of each kind, which traces several times faster than `small`."""

import keras
from samples import TINY

from lface_tf import AdaFace
from lface_tf.models import backbones
from lface_tf.models.record import BACKBONES, Backbone

FLAGS = (*TINY, "--backbone=tiny")


def install(patch):
    """Adds the backbone `tiny`, which takes the IResNets' place while `patch` lasts."""
    patch.setitem(BACKBONES, "tiny", Backbone("iresnet"))
    patch.setattr(backbones, "iresnet_trunk", trunk)


def trunk(x):
    x = backbones.conv_norm(x, 8, "stem", stride=4)
    return x + keras.layers.DepthwiseConv2D(3, padding="same", use_bias=False, name="mix")(x)


class Noisy(AdaFace):
    """A user's head, with a random generator of its own."""

    def build_state(self):
        super().build_state()
        self.noise = keras.random.SeedGenerator()

    def target_entries(self, batch):
        noise = keras.random.normal(keras.ops.shape(batch.target), stddev=0.1, seed=self.noise)
        return super().target_entries(batch) + noise
