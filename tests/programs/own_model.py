"""Trains a user's own models with stock Keras, on one device and then on two replicas."""

import keras
import numpy as np
import tensorflow as tf

import lface_tf as lf

cpus = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
one, two = tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

generator = np.random.default_rng(0)
# In every batch of 16, the first replica gets classes 0 to 3 and the second 4 to 7.
labels = np.tile(np.repeat(np.arange(8), 2), 3).astype("int32")
x = (generator.normal(size=(8, 6))[labels] + 0.5 * generator.normal(size=(48, 6))).astype("f4")
kernel, w = (generator.normal(size=shape).astype("f4") for shape in ((6, 5), (8, 5)))
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
inputs = [keras.Input((6,)), keras.Input((), dtype="int32")]


class Penalised(lf.FairClassMargin):
    """It has a loss of its own, which the replicas must weigh as one device does."""

    def penalty(self, batch):
        return batch.target**2


def trained(strategy, bare):
    with strategy.scope():
        dense, head = keras.layers.Dense(5), Penalised(8, scale=8.0)
        embeddings = dense(keras.layers.Dropout(0.0)(inputs[0], training=False))
        if bare:
            model = keras.Model(inputs, head(embeddings, inputs[1]))
        else:
            model = lf.FaceModel(keras.Model(inputs[0], embeddings), head)
        optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
        model.compile(optimizer, loss if bare else None, run_eagerly=strategy is one)
    dense.kernel.assign(3 * kernel)
    head.class_weights.assign(w)
    train, held_out = ([rows, labels] if bare else rows for rows in (x, x[::-1]))
    callback = lf.FavoritismCallback(held_out=(held_out, labels))
    history = model.fit(
        train, labels, batch_size=16, epochs=3, shuffle=False, verbose=0,
        validation_data=(held_out, labels), callbacks=[callback],
    ).history  # fmt: skip
    assert callback.latest[0].images.tolist() == [6] * 8 and np.ptp(head.d_c.numpy()) > 0.5
    figures = {name: history[name] for name in ("loss", "accuracy", "val_loss") if not bare}
    return figures | {
        "kernel": dense.kernel.numpy(),
        "w": head.class_weights.numpy(),
        "d_c": head.d_c.numpy(),
        "held_out": callback.tables[0].held_out_confidence,
    }


alone = trained(one, bare=False)
for bare in (False, True):
    for name, value in trained(two, bare).items():
        np.testing.assert_allclose(value, alone[name], atol=2e-5, err_msg=f"{name}, {bare=}")

with two.scope():
    embeddings = keras.layers.Dense(5)(inputs[0])
    heads = lf.LookalikeMargin(8), lf.AdaFace(8), lf.CIFP(8), lf.MagFace(8)
    model = keras.Model(inputs, keras.layers.Add()([head(embeddings, inputs[1]) for head in heads]))
    model.compile("sgd", loss)
# The last batch has one row, so the second replica gets none.
data, callbacks = ([x[:17], labels[:17]], labels[:17]), [lf.FavoritismCallback()]
history = model.fit(*data, batch_size=16, callbacks=callbacks, verbose=0).history
assert all(np.isfinite(value).all() for value in [history["loss"], *model.get_weights()])
print("done")
