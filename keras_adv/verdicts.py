"""What a model says of NumPy data, and whether its task is one that an attack understands."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adv import batches, losses
from keras_adv.backend import Tensor, Tree
from keras_adv.scores import Victim, predicted_labels
from keras_adv.threat import as_floats


class Reading(NamedTuple):
    """A forward pass, with an entry for each output."""

    outputs: Tree  # as the model gave them, in float32
    logits: Tree
    labels: Tree


def read(model: Any, x: Tree, outputs: str | None, batch_size: int, seed: int = 0) -> Reading:
    """Runs the user's own model. `seed` feeds whatever is random in it."""

    def make(model: Any) -> Any:
        def forward(x: Tree, seeds: Tensor) -> Reading:
            scores = Victim(model).draw(as_floats(x), outputs, seeds[0])
            return Reading(
                keras.tree.map_structure(lambda each: ops.cast(each, "float32"), scores.outputs),
                keras.tree.map_structure(scores.logits, scores.outputs),
                predicted_labels(scores),
            )

        return batches.compiled_for(model, forward)

    if isinstance(model, keras.Layer) and not model.built:
        model(batches.as_tensors(batches.take(x, slice(1))))
    forward = batches.cached(model, ("read", outputs), make)
    seeds = (seed + np.arange(batches.length(x))) % 2**31
    return batches.map_batches(forward, (x, seeds), batch_size)


def own_labels(model: Any, x: Tree, outputs: str | None, batch_size: int) -> Tree:
    return read(model, x, outputs, batch_size).labels


def class_count(model: Any, x: Tree, outputs: str | None, batch_size: int) -> int:
    logits = read(model, batches.take(x, slice(1)), outputs, batch_size).logits
    return max(keras.tree.flatten(logits)[0].shape[-1], 2)


def check_task(
    model: Any, x: Tree, y: Tree, loss: Any, outputs: str | None, batch_size: int
) -> None:
    """Raises unless the labels and the outputs are what a loss on logits takes them to be."""
    first = read(model, batches.take(x, slice(batch_size)), outputs, batch_size)
    if loss is not None and loss not in losses.ON_LOGITS:
        return
    if y is not None:
        names = getattr(model, "output_names", None)
        for head in losses.named(loss, names).heads(y, first.outputs):
            check_labels(head.y, head.output)
    for values, logits in zip(*map(keras.tree.flatten, (first.outputs, first.logits))):
        single = values.ndim == 1 or values.shape[-1] == 1
        as_given = outputs is None and np.array_equal(values, logits)
        if single and as_given and values.min() >= 0 and values.max() <= 1:
            raise ValueError(
                "Cannot tell whether the model's single output is a logit or a probability: it "
                "does not come from a Keras sigmoid, yet it lies in [0, 1]. "
                'Pass `outputs="logits"` or `outputs="probabilities"`.'
            )


def check_labels(y: np.ndarray, output: np.ndarray) -> None:
    if y.dtype.kind not in "biuf" and y.dtype.name != "bfloat16":
        raise ValueError(f"Expected labels to be numbers. Received: dtype {y.dtype}")
    classes = 1 if output.ndim == 1 else output.shape[-1]
    if classes > 1 and y.shape[1:] == output.shape[1:]:
        whole = np.all((y == 0) | (y == 1))
        if whole or (y.min() >= 0 and np.allclose(y.sum(-1), 1, atol=0.01)):
            return
    elif np.all(y == np.round(y)) and (classes > 1 or np.all((y == 0) | (y == 1))):
        # Per-pixel labels may hold a class to ignore, such as 255.
        if output.ndim > 2 or (y.min() >= 0 and y.max() < max(classes, 2)):
            return
        raise ValueError(
            f"Expected labels from 0 to {classes - 1}, as the model has {classes} outputs. "
            f"Received: labels from {y.min():g} to {y.max():g}"
        )
    raise ValueError(
        f"Expected class labels for outputs of shape {output.shape[1:]}. Received: values from "
        f"{y.min():.4g} to {y.max():.4g}. To attack a regression model, name its loss, as in "
        '`loss="mse"`; robust accuracy is only defined for classifiers.'
    )
