"""Every head against its naive twin, and through the life of a Keras layer."""

import keras
import naive
import numpy as np
import pytest
import tensorflow as tf

import lface_tf
from lface_tf.training.kernels import fuse

HEADS = [
    "FairClassMargin",
    "LookalikeMargin",
    "ArcFace",
    "CosFace",
    "MagFace",
    "AdaFace",
    "CIFP",
    "MixFairFace",
]
# The others differ from these by a formula of the target cosine alone.
UNLIKE = ["FairClassMargin", "MagFace", "AdaFace", "CIFP", "MixFairFace"]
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


@pytest.mark.parametrize(("path", "seed"), [("logits", 0), ("training_loss", 1), ("fused", 0)])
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


def test_a_straight_through_margin_has_no_guard_and_no_gradient_of_its_own():
    x, w, labels = problem(0)
    head = built("FairClassMargin", w, margin=0.5, straight_through=True)
    assert head.from_config(head.get_config()).straight_through
    inputs = tf.Variable(x, dtype="float32")
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(head.training_loss(inputs, labels)[0])

    def targets(live_x):
        return naive.cosines(live_x, w)[np.arange(len(x)), labels]

    angles = np.arccos(targets(x)) + 0.5
    assert angles.max() > np.pi
    shifts = np.cos(angles) - targets(x)

    def expected(live_x):
        return naive.mean_loss(live_x, w, labels, targets(live_x) + shifts, SCALE)

    assert float(loss) == pytest.approx(expected(x), rel=1e-5)
    np.testing.assert_allclose(tape.gradient(loss, inputs), naive.gradient(expected, x), 1e-3, 1e-5)


@pytest.mark.parametrize("kind", HEADS)
def test_aligned_opposite_and_zero_embeddings_stay_finite(kind):
    w = np.eye(3, dtype="f4")
    head, x = built(kind, w), tf.Variable([w[0], -w[1], 0 * w[2]])
    with tf.GradientTape() as tape:
        loss = logits_loss(head, x, np.arange(3), tf.zeros(3))
    for value in (loss, *tape.gradient(loss, [x, head.class_weights.value])):
        assert np.isfinite(value).all()


@pytest.mark.parametrize("kind", ["FairClassMargin", "MixFairFace"])  # The second has its own call.
def test_without_labels_the_logits_are_scaled_cosines_and_training_is_refused(kind):
    x, w, _ = problem(0)
    np.testing.assert_allclose(built(kind, w)(x), SCALE * naive.cosines(x, w), atol=1e-5)
    with pytest.raises(ValueError, match="while training"):
        built(kind, w)(x, training=True)


def test_a_head_builds_itself_whichever_method_is_used_first():
    x, _, labels = problem(0)
    assert lface_tf.ArcFace(6).plain_logits(x).shape == (len(x), 6)
    head = lface_tf.FairClassMargin(6)
    tf.function(head.training_loss)(tf.constant(x), tf.constant(labels))
    assert head.images_seen.numpy().sum() == len(x)


def test_mixfairface_does_not_train_without_its_bias():
    x, w, labels = problem(0)
    head = built("MixFairFace", w)
    for step in (lambda: head(x, labels, training=True), lambda: head.training_loss(x, labels)):
        with pytest.raises(ValueError, match="identity_bias"):
            step()


def test_every_head_trains_in_mixed_precision_and_reloads(tmp_path):
    x, _, labels = problem(1)
    heads, outputs = [], []
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        inputs = [keras.Input((5,)), keras.Input((), dtype="int32")]
        embeddings, bias = (
            keras.layers.Dense(4)(inputs[0]),
            keras.ops.cast(inputs[1], "float32") * 0,
        )
        for kind in HEADS:
            heads.append(getattr(lface_tf, kind)(6, margin=0.2))
            extra = {"bias": bias} if kind == "MixFairFace" else {}
            outputs.append(heads[-1](embeddings, inputs[1], **extra))
        model = keras.Model(inputs, outputs)
    finally:
        keras.config.set_dtype_policy("float32")
    losses = [keras.losses.SparseCategoricalCrossentropy(from_logits=True)] * len(HEADS)
    model.compile("sgd", losses, run_eagerly=True)
    before = [head.class_weights.numpy() for head in heads]
    model.train_on_batch([x, labels], [labels] * len(HEADS))
    for head, weights in zip(heads, before, strict=True):
        assert not np.array_equal(weights, head.class_weights.numpy())
    model.save(tmp_path / "m.keras")
    logits = keras.models.load_model(tmp_path / "m.keras")([x, labels])
    assert {one.dtype for one in logits} == {tf.float32}
    np.testing.assert_array_equal(logits, model([x, labels]))


@pytest.mark.parametrize("kind", ["CIFP", "MixFairFace"])
def test_top_k_is_large_enough_for_a_gpus_parallel_sort(kind):
    x, w, labels = problem(0)
    head = built(kind, w)
    step = tf.function(
        lambda: head(tf.constant(x, "float32"), tf.constant(labels)), autograph=False
    )
    operations = step.get_concrete_function().graph.get_operations()
    (size,) = [op.outputs[0].shape[0] for op in operations if op.type == "TopKV2"]
    assert size >= 100


@pytest.mark.parametrize("kind", ["FairClassMargin", "MagFace"])
def test_the_look_alike_penalty_adds_to_any_head(kind):
    x, w, labels = problem(0)
    isolation, bias = np.linspace(0.1, 1.9, len(w)), np.zeros(len(x), "f4")
    expected = 0.3 * SCALE * np.array(naive.lookalike_penalties(x, w, labels, isolation))
    assert np.abs(expected).max() > 0.1
    without = built(kind, w).training_loss(x, labels)[0]
    heads = [built(kind, w, lookalike=0.3) for _ in range(2)]
    for head in heads:
        head.isolation.assign(isolation)
    np.testing.assert_allclose(heads[0].training_loss(x, labels)[0] - without, expected, atol=1e-4)
    total = logits_loss(heads[1], x, labels, bias)
    assert float(total) == pytest.approx(np.mean(without + expected), rel=1e-5)
    assert type(head).from_config(head.get_config()).lookalike == 0.3


def penalised(kind, w):
    head = built(kind, w, lookalike=0.2)
    head.isolation.assign(np.ones(len(w)))
    return head


def state(head):
    return [v.numpy() for v in head.weights if v is not head.class_weights]


def stepped(head, x, labels, path):
    """The loss and gradients of one traced step whose batch size is not known."""

    signature = [tf.TensorSpec((None, 5)), tf.TensorSpec((None,), tf.int32)]

    @tf.function(input_signature=signature, autograph=False)
    def step(x, labels):
        with tf.GradientTape() as tape:
            tape.watch(x)
            mixes = isinstance(head, lface_tf.MixFairFace)
            bias = head.feature_offsets(x, x, lambda mixed: mixed) if mixes else None
            if path == "logits":
                extra = {"bias": bias} if mixes else {}
                logits = head(x, labels, training=True, **extra)
                loss = keras.losses.SparseCategoricalCrossentropy(True)(labels, logits)
                loss += sum(head.losses)
            else:
                loss = tf.reduce_sum(head.training_loss(x, labels, tf.stop_gradient(bias))[0])
        return loss, tape.gradient(loss, head.class_weights.value)

    return lambda x=x, labels=labels: [v.numpy() for v in step(x.astype("f4"), labels.astype("i4"))]


@pytest.mark.parametrize(
    ("kind", "path"), [*((kind, "logits") for kind in UNLIKE), ("MixFairFace", "training_loss")]
)
def test_an_empty_batch_and_an_infinite_embedding_do_no_harm(kind, path):
    x, w, labels = problem(0)
    head = penalised(kind, w)
    step, before = stepped(head, x, labels, path), state(head)
    for value in step(x[:0], labels[:0]):
        assert not value.any()
    np.testing.assert_equal(state(head), before)

    for overflow in (np.inf, np.nan, 1e30):
        x[3, 1] = overflow
        loss, gradient = step()
        assert np.isfinite(loss) and np.isfinite(gradient).all() and gradient.any()
    clean = penalised(kind, w)
    for _ in range(3):
        clean.training_loss(np.delete(x, 3, 0), np.delete(labels, 3), 0.0)
    for value, expected in zip(state(head), state(clean), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-6)

    assert np.isnan(step(x * np.nan)[0]), "a network that has diverged must show it"
    assert all(np.isfinite(value).all() for value in state(head))


@pytest.mark.parametrize("kind", ["FairClassMargin", "AdaFace"])
def test_a_head_that_is_not_trainable_keeps_its_state(kind, recwarn):
    x, w, labels = problem(0, classes=20)
    head = penalised(kind, w)
    head.trainable, before = False, state(head)
    logits_loss(head, x, labels, np.zeros(len(x), "f4"))
    head.training_loss(x, labels)
    head.end_epoch()
    np.testing.assert_equal(state(head), before)
    assert not head.trainable_weights and not recwarn.list
    head.trainable = True
    head.training_loss(x, labels)
    head.end_epoch()
    assert np.ptp(head.isolation.numpy()) > 0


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
    [
        {"num_classes": 1},
        {"scale": 0},
        {"margin": -1},
        {"sample_rate": 0},
        {"confidence": "x"},
        {"gamma": -1},
        {"embedding_size": 0},
        {"lookalike": -1},
    ],
)
def test_bad_arguments_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        lface_tf.FairClassMargin(**{"num_classes": 3, **settings})


@pytest.mark.parametrize("path", ["__call__", "training_loss"])
@pytest.mark.parametrize("kind", ["CIFP", "FairClassMargin"])
def test_a_step_reads_the_class_weights_once(kind, path):
    """TensorFlow may run a second read after the optimiser has changed them."""
    x, w, labels = problem(0)
    method = getattr(built(kind, w, lookalike=0.2), path)
    step = tf.function(
        lambda: method(tf.constant(x, "float32"), tf.constant(labels)), autograph=False
    )
    operations = step.get_concrete_function().graph.get_operations()
    reads = [op.outputs[0].shape for op in operations if op.type == "ReadVariableOp"]
    assert reads.count(w.shape) == 1
