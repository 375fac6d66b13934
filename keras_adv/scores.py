"""A model as an attack sees it: run with no side effects, with its logits laid bare."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_adv import backend, internals, rows
from keras_adv.backend import Tensor, Tree
from keras_adv.shortcuts import graph, xla

SMALLEST_PROBABILITY = 1e-37


class Activations:
    """The softmax and sigmoid calls of a forward pass, which lead from outputs back to logits.

    A saturated softmax has no gradient, and a model behind one looks robust when it is not.
    Listening to the operations finds the logits in any kind of model, wherever the call is made.
    """

    def __init__(self, outputs: str | None = None) -> None:
        self.declared = outputs
        self._calls: list[tuple[str | None, Tensor, Tensor]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            internals.listen("softmax", functools.partial(self.note, "softmax")),
            internals.listen("sigmoid", functools.partial(self.note, "sigmoid")),
        ):
            yield

    def note(self, kind: str | None, logits: Tensor, result: Tensor) -> None:
        self._calls.append((kind, logits, result))

    def kind(self, output: Tensor) -> str | None:
        """The activation that returned `output`, if one did."""
        return next((kind for kind, _, result in self._calls if result is output), None)

    def logits(self, output: Tensor) -> Tensor:
        """The float32 logits behind one output."""
        for _, logits, result in self._calls:
            if result is output:
                return ops.cast(logits, "float32")
        values = found = ops.cast(output, "float32")
        if self.declared == "logits":
            return values
        if self.declared == "probabilities":
            found = _log(values) - _log(1 - values) if _is_single(values) else _log(values)
        elif not _is_single(values):
            # Probabilities made some other way, such as an ensemble's mean, show in their values.
            off = ops.abs(ops.sum(ops.abs(values), -1) - 1) + ops.abs(ops.sum(values, -1) - 1)
            found = ops.where(ops.all(off < 0.02), _log(values), values)
        # A cast or a reshape after the activation gives a new tensor with the same values.
        alike = [call for call in self._calls if _may_be_same(call[2], output)]
        for _, logits, result in alike[-len(output.shape) - 2 :]:
            logits, result = (
                ops.reshape(ops.cast(each, "float32"), ops.shape(values))
                for each in (logits, result)
            )
            found = ops.where(ops.all(ops.abs(result - values) < 4e-3), logits, found)
        return found


class Scores:
    """A model's outputs on a batch, and the logits behind any of them."""

    def __init__(self, outputs: Tree, activations: Activations) -> None:
        self.outputs, self.kind = outputs, activations.kind
        self._activations = activations
        self._logits: dict[int, Tensor] = {}

    def logits(self, output: Tensor | None = None) -> Tensor:
        """The logits of `output`, or of the only output."""
        if output is None:
            output, *others = keras.tree.flatten(self.outputs)
            if others:
                raise ValueError(f"Expected a model with one output. Received: {len(others) + 1}")
        if id(output) not in self._logits:
            self._logits[id(output)] = self._activations.logits(output)
        return self._logits[id(output)]

    def part(self, index: slice) -> "Scores":
        """Some of the rows, with their masks and logits."""
        activations = Activations(self._activations.declared)

        def cut(output: Tensor) -> Tensor:
            part, logits = output[index], self.logits(output)[index]
            activations.note(self.kind(output), logits, part)
            if (mask := internals.get_keras_mask(output)) is not None:
                internals.set_keras_mask(part, mask[index])
            if hasattr(output, "_keras_logits"):  # Keras's own losses look for this
                part._keras_logits = output._keras_logits[index]
            return part

        return Scores(rows.each(cut, self.outputs), activations)

    def as_probabilities(self) -> "Scores":
        """The same outputs, now known to be probabilities."""
        activations = copy.copy(self._activations)
        activations.declared = activations.declared or "probabilities"
        return Scores(self.outputs, activations)


Loss = Callable[[Tree, Scores], Tensor]  # labels and scores in, a value for each example out


class Victim:
    """A model under attack. Calling it gives the model's outputs and changes nothing in it.

    Args:
        model: A Keras model, or any function of the inputs.
        loss: What to maximise where the attack names no loss.
        training: Whether the model runs in training mode.
        draws: For a model that is random at inference, how many runs to average.
        keep_worst: Whether attacks return the most harmful iterate, and not the last.
        key: The source of the attack's randomness, in place of its own seed.
    """

    def __init__(
        self,
        model: Any,
        loss: Loss | None = None,
        training: bool = False,
        draws: int = 1,
        keep_worst: bool = False,
        key: Tensor | None = None,
    ) -> None:
        self.model, self.loss, self.training = model, loss, training
        self.draws, self.keep_worst, self.key = draws, keep_worst, key
        self._shortcut: Callable[[Tree], Tree] | None = None
        self._known_outputs: str | None = None
        self.had_gradient: Tensor | None = None  # left here by the attacks that take gradients

    @classmethod
    def of(cls, model: Any) -> "Victim":
        return model if isinstance(model, cls) else cls(model)

    def for_loop(self, precision: str | None) -> "Victim":
        """The same model, made ready to run many times while its weights stand still."""
        ready = copy.copy(self)
        ready._shortcut = None if self.training else graph.rewrite(self.model, precision)
        ready._known_outputs = "logits" if graph.ends_linear(self.model) else None
        return ready

    @property
    def is_slow_in_loop(self) -> bool:
        return backend.loops_slow_convolutions() and (
            self.training or not xla.runs_in_loop(self.model)
        )

    def __call__(self, x: Tree, training: bool = False) -> Tree:
        return self.run(x)

    def run(self, x: Tree, key: Tensor | None = None) -> Tree:
        """The model's outputs. `key` reseeds whatever is random in it."""
        seeds = [
            (state, ops.cast(ops.stack([ops.abs(backend.fold(key, index)), 0]), state.dtype))
            for index, state in enumerate([] if key is None else internals.seed_states(self.model))
        ]
        with internals.scratch_scope(seeds):
            if self._shortcut is not None:
                with internals.inference():
                    return self._shortcut(x)
            if isinstance(self.model, keras.Layer):
                return self.model(x, training=self.training)
            return self.model(x)

    def scores(self, x: Tree, outputs: str | None = None, key: Tensor | None = None) -> Scores:
        if self.draws == 1 or key is None:
            # In training mode the attack meets the very dropout that the training pass will.
            return self.draw(x, outputs, None if self.training else key)
        draws = [self.draw(x, outputs, backend.fold(key, n)) for n in range(self.draws)]
        mean = sum(each.logits() for each in draws) / self.draws
        return Scores(mean, Activations("logits"))

    def draw(self, x: Tree, outputs: str | None, key: Tensor | None) -> Scores:
        activations = Activations(outputs or self._known_outputs)
        with activations.recording():
            return Scores(self.run(x, key), activations)


def logits(model: Any, x: Tree, outputs: str | None = None) -> Tensor:
    """The logits of a model with one output, whatever activation it ends in."""
    return Victim.of(model).scores(x, outputs).logits()


def classes_last(logits: Tensor, binary: bool = False) -> Tensor:
    """Logits with a last axis of two or more classes: a yes-or-no logit z becomes (0, z)."""
    if len(logits.shape) > 1 and logits.shape[-1] == 1:
        logits = logits[..., 0]
    elif not (binary or _is_single(logits)):
        return logits
    return ops.stack([ops.zeros_like(logits), logits], axis=-1)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """A label outside the classes gives zeros on every backend."""
    classes = ops.arange(classes, dtype="int32")
    return ops.cast(ops.cast(labels, "int32")[..., None] == classes, "float32")


def class_targets(y: Tensor, logits: Tensor, binary: bool = False) -> Tensor:
    """Sparse, column, one-hot or yes-or-no labels as shares of `classes_last(logits)`."""
    y = ops.cast(y, "float32")
    if binary or _is_single(logits):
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
        if _is_single(logits) or scores.kind(output) == "sigmoid":
            return ops.cast(logits > 0, "float32")
        return ops.argmax(logits, axis=-1)

    return keras.tree.map_structure(answer, scores.outputs)


def _is_single(output: Tensor) -> bool:
    return len(output.shape) == 1 or output.shape[-1] == 1


def _log(probabilities: Tensor) -> Tensor:
    return ops.log(ops.maximum(probabilities, SMALLEST_PROBABILITY))


def _may_be_same(result: Tensor, output: Tensor) -> bool:
    shapes = [tuple(each.shape) for each in (result, output)]
    if not backend.same_graph(result, output) or not shapes[0] or shapes[0][0] != shapes[1][0]:
        return False
    if any(None in shape[1:] for shape in shapes):
        return shapes[0] == shapes[1]
    return math.prod(shapes[0][1:]) == math.prod(shapes[1][1:])


def finite(output: Tensor) -> Tensor:
    """Whether each example's output is free of NaN and infinity."""
    return ops.logical_not(rows.any_of(ops.logical_not(ops.isfinite(output))))
