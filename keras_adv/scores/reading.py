"""What a model says of NumPy data."""

import functools
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adv.arrays import batches
from keras_adv.backend import Tensor, Tree, backend, internals
from keras_adv.scores import padding, prediction, traces
from keras_adv.scores.outputs import predicted_labels
from keras_adv.scores.view import ModelView
from keras_adv.threats.inputs import as_floats, perturbable

# A model may toss one coin for a whole batch. One with a seed generator gets the larger number.
RUNS_TO_COMPARE = (8, 24)


class Reading(NamedTuple):
    """A forward pass, with an entry for each output."""

    outputs: Tree  # as the model gave them, in float32
    logits: Tree
    labels: Tree


def read(model: Any, x: Tree, outputs: str | None, batch_size: int, seed: int = 0) -> Reading:
    """Runs the user's own model. `seed` feeds whatever is random in it."""
    prediction.build(model, batches.as_tensors(batches.take(x, slice(1))))
    afresh = functools.partial(_forward, model, outputs)
    forward = traces.cached(model, ("read", outputs), lambda: traces.compiled(model, afresh))
    return _run(forward, x, batch_size, seed)


def _forward(model: Any, outputs: str | None, x: Tree, seeds: Tensor) -> Reading:
    scores = ModelView(model).scores(as_floats(x), outputs, backend.key(seeds[0]))
    return Reading(
        keras.tree.map_structure(lambda each: ops.cast(each, "float32"), scores.outputs),
        keras.tree.map_structure(scores.logits, scores.outputs),
        predicted_labels(scores),
    )


def _run(forward: Any, x: Tree, batch_size: int, seed: int) -> Reading:
    seeds = (seed + np.arange(batches.length(x))) % 2**31
    return batches.map_batches(forward, (x, seeds), batch_size)


def drop_stale_traces(model: Any, x: Tree, outputs: str | None, batch_size: int) -> None:
    """Checks what was compiled earlier against the model as it is, on one batch."""
    if traces.has_any(model):
        x = batches.take(x, slice(batch_size))
        now = _run(functools.partial(_forward, model, outputs), x, batch_size, 0)
        if not _agree(read(model, x, outputs, batch_size).logits, now.logits, 1e-5):
            traces.forget(model)


def _agree(first: Tree, second: Tree, tolerance: float) -> bool:
    return all(
        a.shape == b.shape
        and np.allclose(a, b, 0, tolerance * np.abs(np.nan_to_num(a)).max(), equal_nan=True)
        for a, b in zip(*map(keras.tree.flatten, (first, second)))
    )


def is_random(model: Any, x: Tree, outputs: str | None, batch_size: int, seed: int) -> bool:
    """Whether runs differ in their logits, which a saturated softmax would hide."""
    x = batches.take(x, slice(batch_size))
    count = RUNS_TO_COMPARE[bool(internals.own_seed_states(model))]
    runs = (read(model, x, outputs, batch_size, seed + n).logits for n in range(count))
    first = next(runs)
    return not all(_agree(first, each, 1e-5) for each in runs)


def with_padding(model: Any, x: Tree, point: list[np.ndarray], batch_size: int) -> list[np.ndarray]:
    """`point`, with the steps of `x` that the model skips put back."""
    if not padding.is_possible(model):
        return point

    restore = functools.partial(padding.restored, ModelView(model))
    run = traces.cached(model, "padding", lambda: traces.compiled(model, restore))
    return batches.map_batches(run, (x, point), batch_size)


def has_padding(model: Any, x: Tree, batch_size: int) -> bool:
    blanks = [np.full(each.shape, np.inf, "float32") for each in perturbable(x)]
    return any(np.isfinite(each).any() for each in with_padding(model, x, blanks, batch_size))


def class_count(model: Any, x: Tree, outputs: str | None, batch_size: int) -> int:
    logits = read(model, batches.take(x, slice(1)), outputs, batch_size).logits
    return max(keras.tree.flatten(logits)[0].shape[-1], 2)
