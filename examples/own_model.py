"""own_model.py PHOTOS BACKBONE OUTPUT EPOCHS, where BACKBONE is a KerasHub preset or a .keras."""

import sys
from importlib import import_module

import keras

import lface_tf as lf

SIDE = 64
photos, source, output, epochs = sys.argv[1:]
faces, mine = f"{output}/faces", f"{output}/model"
kept = {"test_share": 0.2, "write_crops": True}  # A fifth of the people are for the audit alone.
prepared = lf.prepare(source=photos, output=faces, detector="yunet", image_size=SIDE, **kept)
people = prepared.manifest.classes
crops = keras.utils.image_dataset_from_directory(
    f"{faces}/crops", class_names=people, image_size=(SIDE, SIDE)
)

if source.endswith(".keras"):
    backbone = keras.saving.load_model(source)
else:
    backbone = import_module("keras_hub").models.Backbone.from_preset(source)
pixels = keras.Input((SIDE, SIDE, 3))
scaled = keras.layers.Rescaling([1 / 58.4, 1 / 57.1, 1 / 57.4], [-2.118, -2.036, -1.804])(pixels)
features = backbone(scaled, training=False)
embedder = keras.Model(pixels, keras.layers.Dense(128)(keras.layers.Flatten()(features)))

model = lf.FaceModel(embedder, lf.FairClassMargin(len(people), scale=32))
for trainable, rate in ((False, 1e-3), (True, 1e-4)):
    for layer in backbone.layers:  # Before Keras 3.16, `fit` overrides training=False.
        layer.trainable = trainable and not isinstance(layer, keras.layers.BatchNormalization)
    model.compile(keras.optimizers.AdamW(rate))
    model.fit(crops, epochs=int(epochs), shuffle=False)

lf.import_model(model, output=mine, detector="yunet")
lf.evaluate(model=mine, images=photos, subset=f"{faces}/test.txt", output=f"{output}/audit")
lf.export(model=mine, output=f"{output}/export")
