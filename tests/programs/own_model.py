"""A user's own model, trained with stock Keras: own_model.py OUTPUT.npz [REPLICAS]."""

import contextlib
import sys

import keras
import numpy as np

import lface_tf

scope = contextlib.nullcontext
if len(sys.argv) > 2:
    import tensorflow as tf

    cpus = [tf.config.LogicalDeviceConfiguration()] * int(sys.argv[2])
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
    scope = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(len(cpus))]).scope

generator = np.random.default_rng(0)
# In every batch of 16, the first replica gets classes 0 to 3 and the second 4 to 7.
labels = np.tile(np.repeat(np.arange(8), 2), 3).astype("int32")
x = (generator.normal(size=(8, 6))[labels] + 0.5 * generator.normal(size=(48, 6))).astype("f4")
kernel, w = (generator.normal(size=shape).astype("f4") for shape in ((6, 5), (8, 5)))
loss, results = keras.losses.SparseCategoricalCrossentropy(from_logits=True), {}
by_batch = ("AdaFace", "CIFP")  # These differ by design under replicas.
for kind in ("FaceModel", "FairClassMargin", "MagFace") + by_batch * (len(sys.argv) == 2):
    whole = kind == "FaceModel"
    with scope():
        inputs = [keras.Input((6,)), keras.Input((), dtype="int32")]
        head = getattr(lface_tf, "FairClassMargin" if whole else kind)
        dense, head = keras.layers.Dense(5), head(8, scale=8.0, lookalike=0.2 * (kind == "CIFP"))
        embeddings = dense(keras.layers.Dropout(0.0)(inputs[0], training=False))
        if whole:
            model = lface_tf.FaceModel(keras.Model(inputs[0], embeddings), head)
        else:
            model = keras.Model(inputs, head(embeddings, inputs[1]))
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), None if whole else loss)
    dense.kernel.assign(3 * kernel)
    head.class_weights.assign(w)
    train, held_out = (rows if whole else [rows, labels] for rows in (x, x[::-1]))
    callbacks = [lface_tf.FavoritismCallback(held_out=(held_out, labels))]
    history = model.fit(
        train, labels, batch_size=16, epochs=3, shuffle=False, verbose=0,
        validation_data=(held_out, labels), callbacks=callbacks,
    ).history  # fmt: skip
    results |= {f"{kind}/kernel": dense.kernel.numpy(), f"{kind}/w": head.class_weights.numpy()}
    results[f"{kind}/held_out"] = callbacks[0].tables[0].held_out_confidence
    if whole:
        results |= {name: history[name] for name in ("loss", "accuracy", "val_loss", "d_c_std")}
    if kind == "FairClassMargin":
        results |= {"d_c": head.d_c.numpy(), "images": callbacks[0].latest[0].images}
        fair_model = model

if len(sys.argv) > 2:  # The last batch has one row, so the second replica gets none.
    with scope():
        embeddings = keras.layers.Dense(5)(inputs[0])
        kinds = (lface_tf.FairClassMargin, lface_tf.AdaFace, lface_tf.CIFP, lface_tf.MagFace)
        outputs = [kind(8, lookalike=0.2)(embeddings, inputs[1]) for kind in kinds]
        model = keras.Model(inputs, keras.layers.Add()(outputs))
        model.compile("sgd", loss)
    history = model.fit([x[:17], labels[:17]], labels[:17], batch_size=16, verbose=0).history
    assert all(np.isfinite(value).all() for value in [history["loss"], *model.get_weights()])

try:
    fair_model.predict_on_batch([x[:16], labels[:16] + 1])
except Exception as error:
    results["refused"] = "labels from 0 to 7" in str(error)
np.savez(sys.argv[1], **results)
