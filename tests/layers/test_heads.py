"""Every head against its naive twin, and through the life of a Keras layer."""

import keras
import naive
import numpy as np
import pytest
import tensorflow as tf

import lface_tf
from lface_tf.training.fusion import fuse

HEADS = ["FairClassMargin", "LookalikeMargin", "ArcFace", "CosFace", "MagFace", "AdaFace", "CIFP"]
HEADS += ["MixFairFace"]
SCALE = 8.0


def problem(seed, rows=8, classes=6, size=5):
    """Targets from nearly aligned to nearly opposite, and lengths on both sides of each clip."""
    generator = np.random.default_rng(seed)
    w, labels = generator.normal(size=(classes, size)), generator.integers(classes, size=rows)
    x = np.linspace(4, -4, rows)[:, None] * w[labels] + 0.5 * generator.normal(size=(rows, size))
    x *= (
        generator.permutation(np.geomspace(5, 150, rows))[:, None]
        / np.linalg.norm(x, axis=1)[:, None]
    )
    return x.astype("f4").astype("f8"), w.astype("f4").astype("f8"), labels


def built(kind, w, **settings):
    head = getattr(lface_tf, kind)(len(w), scale=SCALE, **settings)
    head.build((None, w.shape[1]))
    head.class_weights.assign(w)
    return head


def logits_loss(head, x, labels, bias):
    extra = {"bias": bias} if isinstance(head, lface_tf.MixFairFace) else {}
    logits = head(x, labels, training=True, **extra)
    each = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    return tf.reduce_mean(each) + sum(head.losses)


@pytest.mark.parametrize("path", ["logits", "training_loss", "fused"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", HEADS)
def test_loss_and_gradients_match_the_naive_head(kind, seed, path):
    x, w, labels = problem(seed)
    head, d, bias = built(kind, w), np.linspace(0.1, 1.9, len(w)), np.linspace(-0.1, 0.1, len(x))
    if kind == "FairClassMargin":
        head.d_c.assign(d)
    if kind == "LookalikeMargin":
        head.isolation.assign(d)
    if path == "fused":
        fuse(head)
    inputs, offsets = tf.Variable(x, dtype="float32"), tf.constant(bias, "float32")
    with tf.GradientTape() as tape:
        if path == "logits":
            loss = logits_loss(head, inputs, labels, offsets)
        else:
            loss = tf.reduce_mean(head.training_loss(inputs, labels, offsets)[0])
    dx, dw = tape.gradient(loss, [inputs, head.class_weights.value])

    def expected(live_x, live_w):
        return naive.head_loss(kind, live_x, live_w, labels, SCALE, (x, w), d, bias)

    assert float(loss) == pytest.approx(expected(x, w), rel=1e-5)
    np.testing.assert_allclose(dx, naive.gradient(lambda v: expected(v, w), x), 1e-3, 1e-5)
    np.testing.assert_allclose(dw, naive.gradient(lambda v: expected(x, v), w), 1e-3, 1e-4)


@pytest.mark.parametrize("kind", HEADS)
def test_aligned_opposite_and_zero_embeddings_stay_finite(kind):
    w = np.eye(3, dtype="f4")
    head, x = built(kind, w), tf.Variable([w[0], -w[1], 0 * w[2]])
    with tf.GradientTape() as tape:
        loss = logits_loss(head, x, np.arange(3), tf.zeros(3))
    for value in (loss, *tape.gradient(loss, [x, head.class_weights.value])):
        assert np.isfinite(value).all()


@pytest.mark.parametrize("kind", HEADS)
def test_without_labels_the_logits_are_scaled_cosines(kind):
    x, w, _ = problem(0)
    np.testing.assert_allclose(built(kind, w)(x), SCALE * naive.cosines(x, w), atol=1e-5)


@pytest.mark.parametrize("kind", HEADS)
def test_training_without_labels_is_refused(kind):
    x, w, _ = problem(0)
    with pytest.raises(ValueError, match="while training"):
        built(kind, w)(x, training=True)


@pytest.mark.parametrize("kind", HEADS)
def test_trains_in_mixed_precision_and_reloads(kind, tmp_path):
    x, _, labels = problem(1)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        inputs = [keras.Input((5,)), keras.Input((), dtype="int32")]
        head, embeddings = getattr(lface_tf, kind)(6, margin=0.2), keras.layers.Dense(4)(inputs[0])
        extra = {"bias": keras.ops.cast(inputs[1], "float32") * 0} if kind == "MixFairFace" else {}
        model = keras.Model(inputs, head(embeddings, inputs[1], **extra))
    finally:
        keras.config.set_dtype_policy("float32")
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = head.class_weights.numpy()
    model.train_on_batch([x, labels], labels)
    assert not np.array_equal(before, head.class_weights.numpy())
    model.save(tmp_path / "m.keras")
    logits = keras.models.load_model(tmp_path / "m.keras")([x, labels])
    assert logits.dtype == tf.float32
    np.testing.assert_array_equal(logits, model([x, labels]))


def test_mixfairface_bias_matches_its_definition():
    generator = np.random.default_rng(0)
    features, matrix = generator.normal(size=(6, 7)).astype("f4"), generator.normal(size=(7, 4))
    head = lface_tf.MixFairFace(3)
    state = head.mixer.state.numpy()
    partners = head.partners(6).numpy()
    head.mixer.state.assign(state)

    def neck(rows):
        return np.tanh(np.asarray(rows) @ matrix)

    bias = head.identity_bias(features, neck(features), neck)
    for i, j in enumerate(partners):
        mixed = neck((features[i] + features[j]) / 2)
        to_partner, to_own = (naive.cosine(mixed, neck(features[k])) for k in (j, i))
        assert i != j
        assert float(bias[i]) == pytest.approx(to_partner**2 - to_own**2, abs=1e-5)


def test_accuracy_is_taken_without_the_margin():
    head = built("ArcFace", np.array([[1, 0.0], [1, 0.2]]))
    x = np.array([[1, 0.05], [1, 0.15]], "f4")
    assert np.argmax(head(x, np.zeros(2)), 1).tolist() == [1, 1]
    assert head.training_loss(x, [0, 0])[1].numpy().tolist() == [True, False]


def test_sampling_keeps_the_batchs_classes_and_touches_no_others():
    x, w, labels = problem(0, rows=8, classes=100)
    head = built("ArcFace", w, sample_rate=0.2)
    sampled = []
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(head.training_loss(x, labels)[0])
        rows = tape.gradient(loss, head.class_weights.value).indices.numpy().tolist()
        assert len(set(rows)) == 20 and set(labels) <= set(rows)
        columns = [rows.index(label) for label in labels]
        expected = naive.head_loss("ArcFace", x, w[rows], columns, SCALE, None)
        assert float(loss) == pytest.approx(expected, rel=1e-5)
        sampled.append(rows)
    assert sampled[0] != sampled[1]


@pytest.mark.parametrize(
    "settings",
    [{"num_classes": 1}, {"scale": 0}, {"margin": -1}, {"sample_rate": 0}, {"confidence": "x"}],
)
def test_bad_arguments_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        lface_tf.FairClassMargin(**{"num_classes": 3, **settings})
