"""A model as an attack sees it: run with no side effects, with its logits laid bare."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_adv import backend, internals, kernels, precision, prediction, rows
from keras_adv.activations import Activations, Call, is_single
from keras_adv.backend import Tensor, Tree


class Scores:
    """A model's outputs on a batch, and the logits behind any of them.

    `rerun` computes the outputs again, which shows how they are made from the activations.
    """

    def __init__(
        self, outputs: Tree, activations: Activations, rerun: Callable[[], Tree] | None = None
    ) -> None:
        self.outputs, self.kind = outputs, activations.kind
        self._activations, self._rerun = activations, rerun
        self._logits: dict[tuple[int, str | None], Tensor] = {}

    def logits(self, output: Tensor | None = None, assumed: str | None = None) -> Tensor:
        """The logits of `output`, or of the only output. See `Activations.logits`."""
        outputs, rerun = keras.tree.flatten(self.outputs), self._rerun
        if output is None:
            if len(outputs) > 1:
                raise ValueError(f"Expected a model with one output. Received: {len(outputs)}")
            output = outputs[0]
        if (id(output), assumed) not in self._logits:
            place = next((n for n, each in enumerate(outputs) if each is output), None)
            again = None
            if rerun is not None and place is not None:
                again = lambda: keras.tree.flatten(rerun())[place]  # noqa: E731
            self._logits[id(output), assumed] = self._activations.logits(output, again, assumed)
        return self._logits[id(output), assumed]

    def blend(self, key: Tensor) -> Tensor:
        """A random mixture of each example's margins, or of its outputs if they are no classes."""
        total = 0
        for number, output in enumerate(keras.tree.flatten(self.outputs)):
            logits = self.logits(output)
            weights = backend.normal(backend.fold(key, number), ops.shape(logits))
            if not is_single(logits):
                weights = weights - ops.mean(weights, -1, keepdims=True)
            total += rows.total(weights * logits)
        return total

    def size(self) -> Tensor:
        """The length of each example's logits, which their rounding errors grow with."""
        squares = (self.logits(each) ** 2 for each in keras.tree.flatten(self.outputs))
        return ops.sqrt(sum(map(rows.total, squares)))

    def part(self, index: slice) -> "Scores":
        """Some of the rows, with their masks and logits."""
        activations = Activations(self._activations.declared)

        def cut(output: Tensor) -> Tensor:
            part, logits = output[index], self.logits(output)[index]
            activations.note(Call(self.kind(output), logits, part))
            if (mask := internals.get_keras_mask(output)) is not None:
                internals.set_keras_mask(part, mask[index])
            if hasattr(output, "_keras_logits"):  # Keras's own losses look for this
                part._keras_logits = output._keras_logits[index]
            return part

        return Scores(rows.each(cut, self.outputs), activations)


Loss = Callable[[Tree, Scores], Tensor]  # labels and scores in, a value for each example out


class Victim:
    """A model under attack. Calling it gives the model's outputs and changes nothing in it.

    Args:
        model: A Keras model, or any function of the inputs.
        loss: What to maximise where the attack names no loss.
        training: The mode that the model is called in; by default it runs as in `predict`.
        draws: For a model that is random at inference, how many runs to average.
        keep_worst: Whether attacks return the most harmful iterate, and not the last.
        key: The source of the attack's randomness, in place of its own seed.
    """

    def __init__(
        self,
        model: Any,
        loss: Loss | None = None,
        training: bool | None = None,
        draws: int = 1,
        keep_worst: bool = False,
        key: Tensor | None = None,
    ) -> None:
        self.model, self.loss, self.training = model, loss, training
        self.draws, self.keep_worst, self.key = draws, keep_worst, key
        # TensorFlow never frees a custom gradient or XLA's code, so verdicts go without them.
        self.may_use_lasting_memory = not keep_worst
        self._loans: precision.Loans = []
        self._kernels: Any = contextlib.nullcontext
        self.had_gradient: Tensor | None = None  # left here by the attacks that take gradients

    @classmethod
    def of(cls, model: Any) -> "Victim":
        return model if isinstance(model, cls) else cls(model)

    def for_gradients(self, dtype: str | None) -> "Victim":
        """The same model in this precision, for gradients with respect to its input alone."""
        other = copy.copy(self)
        other._loans = precision.loans(self.model, dtype)
        if self.may_use_lasting_memory or backend.NAME == "jax":
            other._kernels = kernels.cheaper_gradients
        return other

    def __call__(self, x: Tree, training: bool = False) -> Tree:
        return self.run(x)

    def run(self, x: Tree, key: Tensor | None = None) -> Tree:
        """The model's outputs. `key` reseeds whatever is random in it."""
        seeds = [
            (state, ops.cast(ops.stack([ops.abs(backend.fold(key, index)), 0]), state.dtype))
            for index, state in enumerate([] if key is None else internals.seed_states(self.model))
        ]
        with internals.scratch_scope(seeds), precision.applied(self._loans), self._kernels():
            if self.training is None:
                return prediction.predicted(self.model, x)
            return prediction.called(self.model, x, self.training)

    def scores(self, x: Tree, outputs: str | None = None, key: Tensor | None = None) -> Scores:
        if self.draws == 1 or key is None:
            # In training mode the attack meets the very dropout that the training pass will.
            return self.draw(x, outputs, None if self.training else key)
        draws = [self.draw(x, outputs, backend.fold(key, n)) for n in range(self.draws)]
        mean = sum(each.logits() for each in draws) / self.draws
        return Scores(mean, Activations("logits"))

    def draw(self, x: Tree, outputs: str | None, key: Tensor | None) -> Scores:
        activations = Activations(outputs)
        with activations.recording():
            found = self.run(x, key)
        return Scores(found, activations, lambda: self.run(rows.without_gradient(x), key))


def logits(model: Any, x: Tree, outputs: str | None = None) -> Tensor:
    """The logits of a model with one output, whatever activation it ends in."""
    return Victim.of(model).scores(x, outputs).logits()


def classes_last(logits: Tensor, binary: bool = False) -> Tensor:
    """Logits with a last axis of two or more classes: a yes-or-no logit z becomes (0, z)."""
    if len(logits.shape) > 1 and logits.shape[-1] == 1:
        logits = logits[..., 0]
    elif not (binary or is_single(logits)):
        return logits
    return ops.stack([ops.zeros_like(logits), logits], axis=-1)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """A label outside the classes gives zeros on every backend."""
    classes = ops.arange(classes, dtype="int32")
    return ops.cast(ops.cast(labels, "int32")[..., None] == classes, "float32")


def class_targets(y: Tensor, logits: Tensor, binary: bool = False) -> Tensor:
    """Sparse, column, one-hot or yes-or-no labels as shares of `classes_last(logits)`."""
    y = ops.cast(y, "float32")
    if binary or is_single(logits):
        y = ops.reshape(y, ops.shape(classes_last(logits, binary))[:-1])
        return ops.stack([1 - y, y], axis=-1)
    if len(y.shape) == len(logits.shape) and y.shape[-1] == 1:
        y = y[..., 0]
    if len(y.shape) == len(logits.shape) - 1:
        return one_hot(y, logits.shape[-1])
    if len(y.shape) != len(logits.shape) or y.shape[-1] not in (None, logits.shape[-1]):
        raise ValueError(
            f"Expected labels that fit outputs of shape {tuple(logits.shape)}. "
            f"Received: shape {tuple(y.shape)}"
        )
    return y


def predicted_labels(scores: Scores) -> Tree:
    """The model's own answers, as labels."""

    def answer(output: Tensor) -> Tensor:
        logits = ops.stop_gradient(scores.logits(output))
        if is_single(logits) or scores.kind(output) == "sigmoid":
            return ops.cast(logits > 0, "float32")
        return ops.argmax(logits, axis=-1)

    return keras.tree.map_structure(answer, scores.outputs)


def finite(output: Tensor) -> Tensor:
    """Whether each example's output is free of NaN and infinity."""
    return ops.logical_not(rows.any_of(ops.logical_not(ops.isfinite(output))))
