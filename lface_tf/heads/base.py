"""What every head shares: the class weights, the path to the loss, and a state for each class."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from lface_tf.heads import workarounds
from lface_tf.heads.cosines import (
    Batch,
    MarginScores,
    Softmax,
    checked_labels,
    cosines_to,
    split_cosines,
    unit,
)
from lface_tf.heads.epoch import Classes, Epoch, EpochSummary, apply_rules
from lface_tf.heads.lookalike import LookalikePenalty, Penalty, class_contrast, sampling_weights
from lface_tf.heads.workarounds import zero_unless
from lface_tf.runtime import nested_layers


def _with_final_steps(init: Callable[..., None]) -> Any:
    """Adds two steps after a head's outermost `__init__`: keep its arguments, and build if asked.

    The body of `MarginHead.__init__` is too early for either, since a subclass's has yet to end.
    """
    names = inspect.getfullargspec(init).args[1:]

    @functools.wraps(init)
    def init_and_finish(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if type(self).__init__ is init_and_finish:
            # Through `vars`, or Keras would track an argument's variables as the layer's own.
            vars(self)["_arguments"] = dict(zip(names, args, strict=False)) | kwargs
            if self._embedding_size is not None:
                self.build((None, self._embedding_size))

    vars(init_and_finish).update(finishes_head=True, __signature__=inspect.signature(init))
    return init_and_finish


class MarginHead(keras.layers.Layer):
    """Scaled cosines between embeddings and class weights, with a margin on the true class.

    A subclass defines `target_entries`. One with per-class state also declares it in
    `build_state`, adds to it by `accumulate`, and gives its rule in `next_state`. That state is
    summed over replicas, sharded, saved, logged, and frozen by `trainable=False`. The layer
    computes in float32 under any precision policy.

    Args:
        num_classes: the number of identities.
        scale: s, which multiplies every cosine.
        margin: m, between 0 and 1. Its meaning is the subclass's.
        embedding_size: makes the weights at once, and not at the first call. PyTorch needs it.
        sample_rate: the share of the classes that `training_loss` uses in one step.
        penalties: additions to the loss, each a `Penalty`.
        lookalike: adds a `LookalikePenalty` of this weight to `penalties`.

    Call arguments:
        embeddings: (batch, dim). They need not be unit length.
        labels: class indices, (batch,) or (batch, 1). Without them no margin is applied.
        training: whether the head updates its state. In a model that has been fitted with
            `FavoritismCallback`, its training steps do and no others, whatever this says. In
            PyTorch it defaults to true, except after `eval()` or under `no_grad`.

    Returns:
        Logits, (batch, num_classes), for a cross-entropy with `from_logits=True`.

    Attributes:
        class_weights: trainable, (num_classes, dim).

    >>> class Halved(lf.MarginHead):
    ...     def target_entries(self, batch):
    ...         return batch.target / 2
    >>> head = Halved(num_classes=2, scale=10, embedding_size=2)
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head(np.array([[3.0, 4.0]]), np.array([0])), 2)
    array([[3., 8.]], dtype=float32)
    """

    @_with_final_steps
    def __init__(
        self,
        num_classes: int,
        scale: float = 64.0,
        margin: float = 0.3,
        *,
        embedding_size: int | None = None,
        sample_rate: float = 1.0,
        penalties: Sequence[Penalty] = (),
        lookalike: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32", "autocast": False})
        if num_classes < 2 or num_classes != int(num_classes):
            raise ValueError(f"Expected an integer of 2 or more. Received: {num_classes=}")
        if embedding_size is not None and (embedding_size < 1 or embedding_size % 1):
            raise ValueError(f"Expected a positive integer. Received: {embedding_size=}")
        if not 0 < scale < math.inf:
            raise ValueError(f"Expected a positive number. Received: {scale=}")
        if not 0 <= margin <= 1:
            raise ValueError(f"Expected a number from 0 to 1. Received: {margin=}")
        if not 0 < sample_rate <= 1:
            raise ValueError(f"Expected a number above 0, up to 1. Received: {sample_rate=}")
        self.num_classes: int = int(num_classes)
        self.scale: float = float(scale)
        self.margin: float = float(margin)
        self.sample_rate: float = float(sample_rate)
        self.lookalike: float = float(lookalike)
        self.penalties: tuple[Penalty, ...] = tuple(penalties)
        self._given_penalties = self.penalties
        if lookalike:
            self.penalties = (*self.penalties, LookalikePenalty(lookalike))
        if sample_rate < 1:
            self.sampler = keras.random.SeedGenerator(name="sampler")
        self.state_names: tuple[str, ...] = ()
        self.sum_names: tuple[str, ...] = ()
        self.invalid_labels: keras.Variable | None = None
        self._embedding_size = None if embedding_size is None else int(embedding_size)
        self._wired_to_labels = self._listed_before_built = False
        if workarounds.BACKEND == "torch":
            self.register_load_state_dict_pre_hook(workarounds.rename_state_dict_keys)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls.__init__, "finishes_head"):
            cls.__init__ = _with_final_steps(cls.__init__)  # type: ignore[method-assign]

    # What a subclass defines.

    def build_state(self) -> None:
        """Declares the head's state, by `add_class_state`, `add_class_sum` or `add_weight`."""

    def target_entries(self, batch: Batch) -> Any:
        """Each row's target logit divided by the scale, (batch,)."""
        raise NotImplementedError

    def penalty(self, batch: Batch) -> Any:
        """The head's own addition to each row's loss, or None."""
        return None

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        """The head's rule for the end of an epoch: new values of its states, by name, in NumPy."""
        return {}

    # What a subclass calls to keep its state.

    def add_class_state(self, name: str, start: float = 0.0, shape: tuple[int, ...] = ()) -> None:
        """Declares `self.<name>`: a value for each class, which `next_state` sets.

        `shape` is that of one class's value.
        """
        variable = self.add_weight(
            name=name,
            shape=(self.num_classes, *shape),
            initializer=keras.initializers.Constant(start),
            trainable=False,
        )
        setattr(self, name, variable)
        self.state_names = (*self.state_names, name)

    def add_class_sum(self, name: str, shape: tuple[int, ...] = ()) -> None:
        """Declares `self.<name>`: a sum for each class, which starts each epoch at 0."""
        setattr(self, name, workarounds.replica_sum(name, (self.num_classes, *shape)))
        self.sum_names = (*self.sum_names, name)

    def add_label_check(self) -> None:
        """Makes `end_epoch` refuse labels out of range, which a compiled step cannot do."""
        self.invalid_labels = workarounds.replica_sum("invalid_labels", ())

    def accumulate(self, batch: Batch, **values: Any) -> None:
        """In a training step, adds each row's values to its class's sums, by their names.

        A number stands for every row. A row with a value that is not finite adds to none of the
        sums: a float16 overflow costs the optimiser one step, and must not cost a class its state.
        """
        if not batch.training:
            return
        counted, rows = ops.logical_and(batch.valid, batch.finite), {}
        for name, value in values.items():
            value = ops.stop_gradient(ops.cast(ops.convert_to_tensor(value), "float32"))
            if len(value.shape) == 0:
                value = value * ops.ones_like(batch.target)
            finite = ops.isfinite(value)
            if len(value.shape) > 1:
                finite = ops.all(finite, axis=tuple(range(1, len(value.shape))))
            counted, rows[name] = ops.logical_and(counted, finite), value
        for name, value in rows.items():
            mask = ops.reshape(counted, (-1, *[1] * (len(value.shape) - 1)))
            summed = workarounds.segment_sum(
                zero_unless(mask, value), batch.labels, self.num_classes
            )
            getattr(self, name).assign_add(summed)

    # The path from embeddings to the loss.

    def call(self, embeddings: Any, labels: Any = None, training: bool | None = None) -> Any:
        return self._logits(embeddings, labels, training)

    def training_loss(
        self,
        embeddings: Any,
        labels: Any,
        offsets: Any = None,
        *,
        counted: Any = True,
        training: bool | None = None,
    ) -> tuple[Any, Any]:
        """One training step's loss for each row, and whether it is right without the margin.

        The loss equals the cross-entropy of `call`'s logits plus the penalties. It is cheaper,
        as it builds no logits, and it is where `sample_rate` applies. A row that is not `counted`
        stays out of the head's state. All rows do with `training=False`, which in PyTorch is the
        default after `eval()` or under `no_grad`.
        """
        self._build_for(embeddings)
        if training is None and workarounds.BACKEND != "torch":
            training = True
        training = workarounds.note_call(self, embeddings, labels, training)
        scores = self.scores(embeddings, labels, self._sampled_softmax, training, offsets, counted)
        return scores.loss(), scores.right()

    def scores(
        self,
        embeddings: Any,
        labels: Any,
        softmax_of: Callable[[Any, Any], Softmax],
        training: bool,
        offsets: Any = None,
        counted: Any = True,
    ) -> MarginScores:
        """Applies the margin and the penalties, for `call`, `training_loss` and the shards.

        They differ in `softmax_of`, which scores unit embeddings and their labels against the
        classes that take part.
        """
        embeddings = ops.cast(embeddings, "float32")
        if training:
            embeddings, offsets, finite = _without_overflows(embeddings, offsets)
            counted = ops.logical_and(counted, finite)
        with workarounds.without_autocast(embeddings):
            softmax = softmax_of(unit(embeddings), labels)
            batch = Batch(
                embeddings=embeddings,
                weights=softmax.weights,
                labels=softmax.labels,
                columns=softmax.columns,
                target=softmax.target,
                negative_logsumexp=softmax.negative_logsumexp,
                valid=ops.logical_and(softmax.in_range, softmax.owned),
                training=training and self.trainable,
                offsets=offsets,
                finite=counted,
                _cosines=softmax.cosines,
            )
            if batch.training and self.invalid_labels is not None:
                self.invalid_labels.assign_add(ops.sum(1.0 - ops.cast(softmax.in_range, "float32")))
            target_logits = self.scale * self.target_entries(batch)
            target_logits = ops.where(softmax.in_range, target_logits, math.nan)
            added = self.penalty(batch)
            for penalty in self.penalties:
                added = penalty(self, batch) + (0.0 if added is None else added)
        return MarginScores(softmax, self.scale, target_logits, added)

    def full_softmax(self, directions: Any, labels: Any) -> Softmax:
        """The softmax over every class, with the cosines that logits need."""
        weights = self._read_weights()
        cosines = cosines_to(directions, weights)
        labels, in_range = checked_labels(labels, self.num_classes)
        target, others, best = split_cosines(cosines, labels, self.scale)
        return Softmax(weights, labels, labels, target, others, best, in_range, cosines=cosines)

    def softmax_terms(self, directions: Any, weights: Any, columns: Any, scale: float) -> Any:
        """Gives what `split_cosines` does. The trainer replaces it with a compiled kernel."""
        return split_cosines(cosines_to(directions, weights), columns, scale)

    def plain_logits(self, embeddings: Any) -> Any:
        """The scaled cosines to every class, with no margin."""
        self._build_for(embeddings)
        directions = unit(ops.cast(embeddings, "float32"))
        with workarounds.without_autocast(directions):
            return self.scale * cosines_to(directions, self._read_weights())

    def _build_for(self, embeddings: Any) -> None:
        """Keras builds a layer when it is called, but not when another of its methods is."""
        if not self.built:
            self.build(tuple(embeddings.shape))

    def _logits(
        self, embeddings: Any, labels: Any, training: bool | None, offsets: Any = None
    ) -> Any:
        learning = workarounds.note_call(self, embeddings, labels, training)
        if labels is None:
            if training and not self._wired_to_labels:
                raise ValueError(
                    f"{type(self).__name__} needs the labels while training, or it would learn a "
                    "plain softmax. Call it as head(embeddings, labels), or use lf.FaceModel. For "
                    "cosines beside the logits, call head.plain_logits(embeddings)."
                )
            return self.plain_logits(embeddings)
        scores = self.scores(embeddings, labels, self.full_softmax, learning, offsets)
        if scores.added is not None:  # A replica's batch can be empty, and the mean of that is NaN.
            rows = ops.sum(ops.ones_like(scores.added))
            self.add_loss(ops.sum(scores.added) / ops.maximum(rows, 1.0))
        return scores.logits()

    def _sampled_softmax(self, directions: Any, labels: Any) -> Softmax:
        labels, in_range = checked_labels(labels, self.num_classes)
        weights, columns = self._classes_for(labels)
        target, others, best = self.softmax_terms(directions, weights, columns, self.scale)
        return Softmax(weights, labels, columns, target, others, best, in_range)

    def _read_weights(self) -> Any:
        """The class weights as one tensor, which all of a step shares.

        On TensorFlow, `convert_to_tensor` gives the variable itself, so each use reads it again.
        A read that the weights' own gradient does not need can then come after their update.
        """
        return ops.cast(self.class_weights, "float32")

    def _classes_for(self, labels: Any) -> tuple[Any, Any]:
        """The batch's own classes, topped up at random, and each label's place among them."""
        if self.sample_rate == 1:
            return self._read_weights(), labels
        share, rows = math.ceil(self.sample_rate * self.num_classes), ops.shape(labels)[0]
        if isinstance(rows, int):  # JAX needs a plain number.
            count = min(max(share, rows), self.num_classes)
        else:
            count = ops.clip(rows, share, self.num_classes)
        present = workarounds.segment_sum(
            ops.ones_like(labels, "float32"), labels, self.num_classes
        )
        priority = keras.random.uniform((self.num_classes,), seed=self.sampler) + 2 * present
        chosen = ops.sort(ops.top_k(priority, count, False)[1])
        columns = ops.searchsorted(chosen, labels)
        return ops.take(self.class_weights.value, chosen, axis=0), ops.cast(columns, "int32")

    # Between epochs.

    @property
    def needs_end_epoch(self) -> bool:
        """Whether the head or one of its penalties has sums, or a rule for the end of an epoch."""
        rules = {type(self).next_state, *(type(penalty).next_state for penalty in self.penalties)}
        return bool(self.sum_names or rules - {MarginHead.next_state, Penalty.next_state})

    def end_epoch(self, **settings: Any) -> EpochSummary:
        """Applies `next_state` to what was gathered since the last call, and empties the sums.

        In a loop of your own, call it once an epoch, outside any compiled step, and in every
        process. `FairClassMargin` takes `gamma`, `h` and `rule`, for this one call.
        """
        return self._end_epoch_of(self, settings)

    def stateless_end_epoch(
        self,
        non_trainable_variables: Sequence[Any],
        gamma: float | None = None,
        h: float | None = None,
        *,
        trainable_variables: Sequence[Any] | None = None,
        model: keras.Layer | None = None,
        **settings: Any,
    ) -> list[Any]:
        """`end_epoch` for a loop around `stateless_call`. Call it outside `jax.jit`.

        Args:
            non_trainable_variables: the list that the epoch's last `stateless_call` returned.
            gamma: γ. The default is the head's own, which is 10 unless it was given another.
            h: likewise for h, which is 1.
            trainable_variables: needed by a rule that reads the class weights, as `lookalike` does.
            model: the model that the lists belong to, if the head is one layer of it.

        Returns:
            The non-trainable variables for the next epoch. The layer itself does not change.
        """
        owner = self if model is None else model
        variables, values = list(owner.non_trainable_variables), list(non_trainable_variables)
        if trainable_variables is not None:
            variables += owner.trainable_variables
            values += trainable_variables
        if len(values) != len(variables):
            raise ValueError(
                f"Expected a value for each variable of '{owner.name}', as stateless_call takes "
                "them. If the lists are those of a whole model, pass that as `model`."
            )
        listed = _ListedVariables(self, variables, values)
        given = {name: value for name, value in (("gamma", gamma), ("h", h)) if value is not None}
        self._end_epoch_of(listed, settings | given)
        return listed.values[: len(non_trainable_variables)]

    def _end_epoch_of(self, classes: Classes, settings: dict[str, Any]) -> EpochSummary:
        if not self.built:
            raise ValueError(f"Layer '{self.name}' has not been called, so has nothing to update.")
        if self.invalid_labels is not None and (invalid := classes.class_values("invalid_labels")):
            classes.reset_sums()
            raise ValueError(
                f"Expected whole-number labels from 0 to {self.num_classes - 1}. "
                f"Received {invalid:.0f} others in this epoch, which made the loss NaN."
            )
        return apply_rules(self, classes, settings)

    def class_values(self, name: str) -> np.ndarray:
        """Reads a variable such as `class_weights`. A sum is the total over all the replicas."""
        if name in self._all_sum_names():
            return workarounds.sum_over_processes(getattr(self, name))
        return np.array(getattr(self, name).numpy())

    def set_class_values(self, name: str, values: np.ndarray, rows: Any = None) -> None:
        """Sets a variable that has a row for each class, or only its `rows`."""
        whole = np.array(getattr(self, name).numpy())
        whole[slice(None) if rows is None else rows] = values
        getattr(self, name).assign(whole)

    def reset_sums(self) -> None:
        """Forgets what has been gathered."""
        for name in self._all_sum_names():
            total = getattr(self, name)
            total.assign(np.zeros(total.shape, np.float32))

    def _all_sum_names(self) -> tuple[str, ...]:
        return (*self.sum_names, *(() if self.invalid_labels is None else ("invalid_labels",)))

    def sampling_weights(
        self, strength: float = 0.8, contrast: np.ndarray | None = None
    ) -> np.ndarray:
        """How often to draw each class's images, as `lf.train(rebalance=strength)` does.

        Args:
            strength: the weights run from 1, for most classes, to exp(2.5 · strength).
            contrast: of all the classes, from a trainer whose heads each hold a shard of them.
        """
        if contrast is None:
            contrast = class_contrast(self.class_weights.numpy())
        return sampling_weights(contrast, strength)

    def with_more_classes(self, count: int) -> Self:
        """A new head, in which `count` fresh classes follow this one's weights and state.

        >>> head = lf.FairClassMargin(num_classes=2, embedding_size=8)
        >>> _ = head.d_c.assign([0.5, 1.5])
        >>> head.with_more_classes(1).d_c.numpy()
        array([0.5, 1.5, 1. ], dtype=float32)
        """
        if count < 0 or count != int(count):
            raise ValueError(f"Expected an integer of 0 or more. Received: {count=}")
        config = self._init_arguments() | self.get_config()
        if self._given_penalties:  # As they are, so that they need not be registered with Keras.
            config["penalties"] = self._given_penalties
        grown = self.from_config(config | {"num_classes": self.num_classes + count})
        if self.built:
            grown.build((None, self.class_weights.shape[1]))
            for old, new in zip(self.variables, grown.variables, strict=True):
                values = np.array(new.numpy())
                values[tuple(slice(side) for side in old.shape)] = old.numpy()
                new.assign(values)
        return grown

    # What Keras and PyTorch call.

    def build(self, embeddings_shape: Any) -> None:
        if len(embeddings_shape) != 2 or not isinstance(embeddings_shape[1], numbers.Integral):
            raise ValueError(
                "Expected embeddings of shape (batch, dim), with the labels as a second argument: "
                f"head(embeddings, labels). Received: shape={embeddings_shape}"
            )
        if self.built and self.class_weights.shape[1] == embeddings_shape[1]:
            return
        if self._listed_before_built:
            raise ValueError(
                f"PyTorch listed the parameters of layer '{self.name}' before it had any, so an "
                "optimiser would never train its class weights. Make the head with "
                f"embedding_size={embeddings_shape[1]}."
            )
        self.class_weights: keras.Variable = self.add_weight(
            name="class_weights",
            shape=(self.num_classes, embeddings_shape[1]),
            initializer=keras.initializers.RandomNormal(stddev=0.01),
        )
        self.build_state()
        for penalty in self.penalties:  # A `.keras` file holds the variables in this order.
            penalty.build_state(self)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch calls this on its way to `parameters()`."""
        if not self.built:
            self._listed_before_built = True
        return super().named_modules(*args, **kwargs)

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
        """PyTorch calls this from `to` and `half`. The head changes its device, but not its type.

        In bfloat16 a class's sums would go wrong after 256 images.
        """
        return super()._apply(workarounds.keeping_dtype(convert), recurse)

    @property
    def metrics(self) -> list[keras.Metric]:
        """Refuses a `fit` that would never end the head's epochs.

        The check stands here because `fit` asks every layer for its metrics before each epoch,
        and calls nothing else of a layer outside the compiled step.
        """
        fit = workarounds.running_fit() if self.trainable and self.needs_end_epoch else None
        ended = not fit or any(hasattr(callback, "ends_epochs") for callback in fit.callbacks)
        if fit and not ended and self in nested_layers(fit.model):
            raise ValueError(
                f"Nothing in this `fit` would update the margins of layer '{self.name}'. Pass "
                "callbacks=[lf.FavoritismCallback()], or use lf.FaceModel. To leave the layer as "
                "it is, set its `trainable` to False."
            )
        return super().metrics

    def compute_output_shape(self, embeddings_shape: Any) -> tuple[int | None, int]:
        return (embeddings_shape[0], self.num_classes)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """A functional model that gives the head its labels may also take its plain cosines."""
        labels = args[1] if len(args) > 1 else kwargs.get("labels")
        self._wired_to_labels |= labels is not None
        return super().compute_output_spec(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """A subclass whose arguments are numbers or text needs no `get_config` of its own."""
        config = {
            **{name: value for name, value in self._init_arguments().items() if _is_plain(value)},
            **super().get_config(),
            "num_classes": self.num_classes,
            "scale": self.scale,
            "margin": self.margin,
            "sample_rate": self.sample_rate,
        }
        # These are left out unless they are used, since a subclass may not take them.
        if self._embedding_size is not None:
            config["embedding_size"] = self._embedding_size
        if len(self.penalties) > len(self._given_penalties):
            config["lookalike"] = self.lookalike
        if given := self._given_penalties:
            config["penalties"] = [keras.saving.serialize_keras_object(one) for one in given]
        return config

    def _init_arguments(self) -> dict[str, Any]:
        """The arguments that made the layer, unless its class has a `get_config` of its own."""
        return {} if "get_config" in vars(type(self)) else vars(self).get("_arguments", {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if "penalties" in config:
            penalties = [
                keras.saving.deserialize_keras_object(one) if isinstance(one, dict) else one
                for one in config["penalties"]
            ]
            config = {**config, "penalties": penalties}
        return super().from_config(config)


class _ListedVariables:
    """A head's values in the lists of `stateless_call`, as the `Classes` of one epoch's end."""

    def __init__(self, head: MarginHead, variables: list[Any], values: list[Any]) -> None:
        self._head, self.values = head, values
        self._places = {id(variable): place for place, variable in enumerate(variables)}

    def _place(self, name: str) -> int:
        if (place := self._places.get(id(getattr(self._head, name)))) is None:
            raise ValueError(
                f"Layer '{self._head.name}' reads its {name} at the end of an epoch. Give "
                "stateless_end_epoch the trainable_variables too."
            )
        return place

    def class_values(self, name: str) -> np.ndarray:
        values = ops.convert_to_numpy(self.values[self._place(name)])
        if values.ndim == getattr(self._head, name).ndim:
            return values
        # Under `jax.pmap`, the first axis has each device's share of a sum, or its copy of a state.
        return values.sum(axis=0) if name in self._head._all_sum_names() else values[0]

    def set_class_values(self, name: str, values: Any) -> None:
        old = self.values[self._place(name)]
        new = np.array(np.broadcast_to(values, old.shape), np.float32)
        self.values[self._place(name)] = workarounds.placed_like(new, old)

    def reset_sums(self) -> None:
        for name in self._head._all_sum_names():
            self.set_class_values(name, 0.0)


def _is_plain(value: Any) -> bool:
    kinds = (str, numbers.Number, np.ndarray, type(None))
    return all(isinstance(leaf, kinds) for leaf in keras.tree.flatten(value))


def _without_overflows(embeddings: Any, offsets: Any) -> tuple[Any, Any, Any]:
    """Replaces each row that is not finite by zeros, and also returns which rows were finite.

    If none of several rows is finite, they stay: the network has diverged, and the loss says so.
    """
    finite = ops.isfinite(ops.sum(ops.square(ops.stop_gradient(embeddings)), axis=1))
    diverged = ops.logical_and(ops.logical_not(ops.any(finite)), ops.shape(finite)[0] > 1)
    if offsets is not None:
        offsets = ops.convert_to_tensor(offsets, "float32")
        offsets = zero_unless(ops.isfinite(offsets), offsets)
    return zero_unless(ops.logical_or(finite, diverged)[:, None], embeddings), offsets, finite
