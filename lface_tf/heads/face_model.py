"""An embedder and a head, as the model that `fit` trains, and how an embedder is taken apart."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from lface_tf.heads import baselines  # noqa: F401  It registers the heads that a file may name.
from lface_tf.heads.base import MarginHead
from lface_tf.heads.callback import FavoritismCallback
from lface_tf.heads.cosines import checked_labels
from lface_tf.heads.workarounds import note_call

_PARTS = ("scaling", "trunk", "neck")


@keras.saving.register_keras_serializable(package="lface_tf")
class FaceModel(keras.Model):
    """Trains any embedder through a head. Calling it, or `predict`, gives the embeddings.

    `compile` needs only an optimiser. `fit` takes `(x, y)` or `(x, y, weight)`, where `y` is
    class indices, or one-hot or soft rows. A soft row's most likely class gets the margin and the
    confidence. A row whose weight is 0 stays out of the head's state.

    `loss` has the margins and the penalties. `val_loss`, `accuracy` and any other metric are of
    the plain scaled cosines, so that epochs can be compared while the margins move.

    Args:
        embedder: a Keras model that gives (batch, dim).
        head: a `MarginHead`. If it needs a `FavoritismCallback` and `fit` has none, one is added.

    >>> import keras
    >>> labels = np.arange(120) % 6
    >>> embedder = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8)])
    >>> model = lf.FaceModel(embedder, lf.FairClassMargin(6, scale=8))
    >>> model.compile(keras.optimizers.Adam(0.05))
    >>> history = model.fit(np.eye(6)[labels], labels, epochs=8, validation_split=0.2, verbose=0)
    >>> history.history["val_accuracy"][-1], len(history.history["d_c_mean"])
    (1.0, 8)
    """

    def __init__(self, embedder: keras.Model, head: MarginHead, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(embedder, keras.Layer) or not isinstance(head, MarginHead):
            raise ValueError(
                "Expected FaceModel(embedder, head): a Keras model, then a head such as "
                f"FairClassMargin(num_classes). Received: {embedder=}, {head=}"
            )
        self.embedder, self.head = embedder, head
        self.accuracy = keras.metrics.Mean(name="accuracy", dtype="float32")
        self._reads_features = hasattr(head, "feature_offsets")
        # Made at the first call, since a model that is being loaded is not built yet.
        self._parts = functools.cache(lambda: _parts_of(embedder, needed=self._reads_features))
        if outputs := getattr(embedder, "outputs", None):
            self._build_head(outputs)
            self.built = True

    def _build_head(self, outputs: Any) -> None:
        shapes = [tuple(output.shape) for output in keras.tree.flatten(outputs)]
        if len(shapes) != 1 or len(shapes[0]) != 2:
            raise ValueError(
                "Expected an embedder with one output, of shape (batch, dim). After a feature map, "
                f"add a pooling or a Flatten layer, and a Dense one. Received: {shapes}"
            )
        size = shapes[0][1]
        if not self.head.built:
            self.head.build((None, size))
        if self.head.class_weights.shape[1] != size:
            raise ValueError(
                f"Expected embeddings of size {self.head.class_weights.shape[1]}, for which the "
                f"head was built. Received: {size=}"
            )

    def call(self, inputs: Any, training: bool = False) -> Any:
        """In training, a head that reads the feature map gets (embeddings, offsets)."""
        if (parts := self._parts()) is None:
            embeddings = self.embedder(inputs, training=training)
            self._build_head(embeddings)
            embeddings = keras.tree.flatten(embeddings)[0]
        else:
            features, neck = parts(inputs, training)
            embeddings = neck(features)
            if training and self._reads_features:
                return embeddings, self.head.feature_offsets(features, embeddings, neck)
        note_call(self.head, embeddings, None, training=False)
        return ops.cast(embeddings, "float32")

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        self._refuse_another_loss()
        if y is None:
            raise ValueError("FaceModel needs the labels: fit(x, y), or batches of (x, y).")
        embeddings, offsets = _embeddings_and_offsets(y_pred)
        counted = None if sample_weight is None else ops.reshape(sample_weight, (-1,)) != 0
        if len(y.shape) == 2 and y.shape[1] not in (1, None):
            losses, right, counted = self._soft_losses(embeddings, y, offsets, counted, training)
        elif training:
            losses, right = self.head.training_loss(
                embeddings, y, offsets, counted=True if counted is None else counted, training=True
            )
        else:
            losses, right = self._plain_losses(embeddings, y)
        weights = None if counted is None else ops.cast(counted, "float32")
        self.accuracy.update_state(ops.cast(right, "float32"), weights)
        loss = _MeanOfRows(name="mean_of_rows", dtype="float32")(losses, losses, sample_weight)
        if self.losses:  # The embedder's regularisers.
            loss += ops.cast(super().compute_loss(), "float32")
        return loss

    def _refuse_another_loss(self) -> None:
        if getattr(self, "loss", None) is not None:
            raise ValueError(
                "FaceModel has its own loss, the head's. Give `compile` no loss. "
                f"Received: loss={self.loss!r}"
            )

    def _plain_losses(self, embeddings: Any, labels: Any) -> tuple[Any, Any]:
        labels, in_range = checked_labels(labels, self.head.num_classes)
        logits = self.head.plain_logits(embeddings)
        losses = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return ops.where(in_range, losses, float("nan")), ops.argmax(logits, axis=1) == labels

    def _soft_losses(
        self, embeddings: Any, shares: Any, offsets: Any, counted: Any, training: bool
    ) -> tuple[Any, Any, Any]:
        """Also returns which rows count, since a row of zeros names no class."""
        head = self.head
        if shares.shape[1] != head.num_classes:
            raise ValueError(
                f"Expected class indices, or rows with a share for each of the {head.num_classes} "
                f"classes. Received: y.shape={tuple(shares.shape)}"
            )
        shares = ops.cast(shares, "float32")
        labels, named = ops.argmax(shares, axis=1), ops.max(shares, axis=1) > 0
        counted = named if counted is None else ops.logical_and(counted, named)
        if training:
            scores = head.scores(embeddings, labels, head.full_softmax, True, offsets, counted)
            logits, right, added = scores.logits(), scores.right(), scores.added
        else:
            logits, added = head.plain_logits(embeddings), None
            right = ops.argmax(logits, axis=1) == labels
        losses = ops.categorical_crossentropy(shares, logits, from_logits=True)
        return (losses if added is None else losses + added), right, counted

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if not any(metric.name == "compile_metrics" for metric in self.metrics):
            return self.get_metrics_result()
        logits = self.head.plain_logits(_embeddings_and_offsets(y_pred)[0])
        return super().compute_metrics(x, y, logits, sample_weight)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Keras's `fit`, with a `FavoritismCallback` where the head needs one."""
        self._refuse_another_loss()
        is_list = isinstance(callbacks, keras.callbacks.CallbackList)
        given = callbacks.callbacks if is_list else keras.tree.flatten(callbacks or [])
        if self.head.needs_end_epoch and not any(isinstance(c, FavoritismCallback) for c in given):
            given.insert(0, FavoritismCallback())
            given[0].set_model(self)
        callbacks = callbacks if is_list else given
        return super().fit(x, y, batch_size, epochs, verbose, callbacks, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        parts = {"embedder": self.embedder, "head": self.head}
        return {**super().get_config(), **keras.saving.serialize_keras_object(parts)}

    def get_build_config(self) -> dict[str, Any] | None:
        return {"built": True} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.built = True  # The embedder and the head each build themselves.

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "FaceModel":
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))


class _MeanOfRows(keras.losses.Loss):
    """Keras's own reduction, which weighs the rows and each replica's share."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return y_pred


def _embeddings_and_offsets(outputs: Any) -> tuple[Any, Any]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs, None)


def _parts_of(embedder: keras.Model, *, needed: bool) -> Callable[[Any, bool], Any] | None:
    """Returns a function that gives the last feature map, and the neck that embeds such a map.

    If it were a layer, Keras would save the embedder's layers a second time.
    """
    if tuple(layer.name for layer in getattr(embedder, "layers", ()))[1:] == _PARTS:
        scaling, trunk, neck = map(embedder.get_layer, _PARTS)
    elif not needed:
        return None
    elif getattr(embedder, "outputs", None):
        scaling, (trunk, neck) = keras.layers.Identity(dtype="float32"), trunk_and_neck(embedder)
    else:
        raise ValueError(
            "This head reads the last feature map, so the embedder must be a functional model, or "
            "a Sequential one that begins with an Input."
        )

    def parts(inputs: Any, training: bool) -> tuple[Any, Callable[[Any], Any]]:
        return trunk(scaling(inputs), training=training), functools.partial(neck, training=training)

    return parts


def trunk_and_neck(model: keras.Model) -> tuple[keras.Model, keras.Model]:
    """Cuts a model in two: a trunk that gives the last feature map, and a neck that embeds it.

    The cut is at the last map that no connection bypasses. With no such map, it is at the end.
    """
    (pixels,), (end,), calls = calls_of(model)
    embeddings = keras.layers.Identity(name="lface_embedding", dtype="float32")(end)
    tensors = [tensor for call in calls for tensor in call.outputs]
    for maps in filter(is_map, reversed(tensors)):
        with contextlib.suppress(ValueError):
            neck = keras.Model(maps, embeddings, name="neck")
            return keras.Model(pixels, maps, name="trunk"), neck
    return keras.Model(pixels, end, name="trunk"), keras.Model(end, embeddings, name="neck")


class Call(NamedTuple):
    """One use of a layer or an operation in a model's graph."""

    layer: Any
    inputs: list[Any]
    keywords: dict[str, Any]
    outputs: list[Any]


def calls_of(model: keras.Model) -> tuple[list[Any], list[Any], list[Call]]:
    """Calls a model's layers on new inputs, and returns those, the outputs, and each call in order.

    The layers are called afresh, since a nested model's `output` belongs to its own graph.
    """
    inputs = [keras.Input(tensor.shape[1:], dtype=tensor.dtype) for tensor in model.inputs]
    calls = []

    def record(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        outputs = layer(*arguments, **keywords)
        calls.append(Call(layer, _tensors((arguments, keywords)), keywords, _tensors(outputs)))
        return outputs

    functional = keras.Model(model.inputs, model.outputs)
    copy = keras.models.clone_model(functional, inputs, lambda layer: layer, record)
    return inputs, copy.outputs, calls


def _tensors(nested: Any) -> list[Any]:
    return [item for item in keras.tree.flatten(nested) if isinstance(item, keras.KerasTensor)]


def is_map(tensor: Any) -> bool:
    return len(tensor.shape) == 4 and tensor.shape[1] != 1
