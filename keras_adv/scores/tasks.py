"""Refusals of a model or labels that an attack would misunderstand."""

import inspect
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv.arrays import batches
from keras_adv.backend import Tree, backend, internals
from keras_adv.scores import heads, losses, prediction
from keras_adv.scores.reading import read

_REGRESSION = 'To attack a regression model, pass `y` and name its loss, as in `loss="mse"`.'


def check_task(
    model: Any, x: Tree, y: Tree, loss: Any, outputs: str | None, batch_size: int
) -> None:
    """Raises unless the labels and the outputs are what a loss on logits takes them to be."""
    check_compiled_task(model, y, loss, outputs)
    first = read(model, batches.take(x, slice(batch_size)), outputs, batch_size)
    if loss is not None and loss not in losses.ON_LOGITS:
        return
    if y is not None:
        names = getattr(model, "output_names", None)
        for head in heads.named(loss, names).heads(y, first.outputs):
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
        is_one_sided = len(values) >= 8 and (values.min() > 0 or values.max() < 0)
        if single and as_given and y is None and is_one_sided and not heads.of_model(model):
            raise ValueError(
                "Cannot tell whether the model's single output is a logit or a regression: all of "
                f'its values have one sign. Pass `outputs="logits"` for a classifier. {_REGRESSION}'
            )


def check_batch(model: Any, x: Tree, y: Tree, loss: Any, outputs: str | None) -> None:
    """As much of `check_task` as is cheap on tensors, which may have no values yet."""
    check_compiled_task(model, y, loss, outputs)
    if loss is None and backend.is_concrete((x, y)):
        labels = [ops.convert_to_numpy(each) for each in keras.tree.flatten(y) if each is not None]
        if any(np.any(each % 1) for each in labels):  # a regression's, or soft labels
            x, y = batches.as_arrays(x, y)
            check_task(model, x, y, None, outputs, 1)


def check_target(targeted: bool, y: Tree) -> None:
    if targeted and y is None:
        raise ValueError("A targeted attack needs `y`, the classes to reach.")


def check_compiled_task(model: Any, y: Tree, loss: Any, outputs: str | None) -> None:
    """Raises for a regression that would be attacked as a classifier. It needs no data."""
    if y is None and heads.is_regression(loss):
        raise ValueError(f"With `y=None` there is no error to raise. {_REGRESSION}")
    if loss is None and outputs is None and any(map(heads.is_regression, heads.of_model(model))):
        shapes = [tuple(each.shape) for each in keras.tree.flatten(y) if each is not None]
        is_one_number = all(shape[1:] in ((), (1,)) for shape in shapes)
        if (y is None or is_one_number) and not _has_squashed_head(model):
            raise ValueError(
                "The model was compiled with a regression's loss, so its outputs are no classes. "
                f'{_REGRESSION} If it is a classifier, pass `outputs="logits"` or "probabilities".'
            )


def _has_squashed_head(model: keras.Model) -> bool:
    while children := internals.children_of(model):
        model = children[-1]
    activation = getattr(model, "activation", None)
    squashes = activation in (keras.activations.softmax, keras.activations.sigmoid)
    return squashes or isinstance(model, keras.layers.Softmax)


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
        f"{y.min():.4g} to {y.max():.4g}. {_REGRESSION} Robust accuracy is only defined for "
        "classifiers."
    )


def check_predict(model: Any, x: Tree, outputs: str | None, batch_size: int) -> None:
    """Raises if the model's own `predict` gives other scores than those that are attacked."""
    predict = getattr(getattr(model, "predict", None), "__func__", keras.Model.predict)
    is_plain = internals.is_stock(predict) and not prediction.is_more_than_call(model)
    if not isinstance(model, keras.Model) or is_plain:
        return
    x = batches.take(x, slice(batch_size))
    reading = read(model, x, outputs, batch_size)
    takes_verbose = {"verbose", "kwargs"} & set(inspect.signature(predict).parameters)
    theirs = keras.tree.flatten(model.predict(x, **({"verbose": 0} if takes_verbose else {})))
    ours, logits = (
        keras.tree.flatten(each)[0].reshape(batches.length(x), -1) for each in reading[:2]
    )
    given = np.asarray(theirs if np.isscalar(theirs[0]) else theirs[0]).reshape(len(ours), -1)
    if given.dtype.kind in "biu" and given.shape[1] == 1:
        answers = given[:, 0].astype(int)
    elif given.dtype.kind != "f" or given.shape != ours.shape:
        return
    elif given.shape[1] > 1:  # a softmax after logits changes no answer
        answers = given.argmax(1)
    else:
        is_probability = (
            given.min() >= 0 and given.max() <= 1 and not np.allclose(given, logits, atol=1e-3)
        )
        answers = (given[:, 0] > 0.5 * is_probability).astype(int)
    logits = np.c_[0 * logits, logits] if logits.shape[1] == 1 else logits
    if answers.min() < 0 or answers.max() >= logits.shape[1]:
        return  # its classes have numbers of their own
    # Rounding changes no answer but for a near tie.
    behind = logits.max(1) - logits[np.arange(len(logits)), answers]
    if np.any(behind > 0.02 * np.ptp(logits, axis=1).max()):
        raise ValueError(
            f"`predict` of {type(model).__name__} answers otherwise than a call of the model, so "
            "the figures would be about another model than the one in use. Move what it adds into "
            "`call`, or into a `predict_step` that returns scores."
        )
