"""A model's outputs on a batch, and labels in the same terms."""

from collections.abc import Callable

import keras
from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Key, Tensor, Tree, backend, internals
from keras_adv.scores.activations import Activations, Call, is_single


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

    def blend(self, key: Key) -> Tensor:
        """A random mixture of each example's margins, or of its outputs if they are no classes."""
        total = 0
        for number, output in enumerate(keras.tree.flatten(self.outputs)):
            logits = self.logits(output)
            weights = backend.normal(backend.fold_in(key, number), ops.shape(logits))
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
            internals.copy_notes(output, part, lambda each: each[index])
            return part

        return Scores(rows.each(cut, self.outputs), activations)


type Loss = Callable[[Tree, Scores], Tensor]  # labels and scores in, a value for each example out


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
