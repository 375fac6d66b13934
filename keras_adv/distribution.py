"""Training on several machines, where stock Keras needs a hand.

Under `MultiWorkerMirroredStrategy` Keras's `fit` fails in two places, for any model: it averages
a whole batch across workers to learn its shapes, and it reduces scalar logs over axis 0.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_adv import rows


def _has_workers(model: keras.Model) -> bool:
    strategy = getattr(model, "distribute_strategy", None)
    return strategy is not None and strategy.extended._in_multi_worker_mode()


def step_for(model: keras.Model, step: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        logs = step(*arguments)
        if _has_workers(model):
            return keras.tree.map_structure(lambda each: ops.expand_dims(each, 0), logs)
        return logs

    return run


def build(
    model: keras.Model, stock: Callable[..., None], iterator: Any = None, data_batch: Any = None
) -> None:
    """Builds the model from one replica's batch: its shapes are all that count."""
    strategy = getattr(model, "_distribute_strategy", None)
    if strategy is None or iterator is None:
        return stock(iterator=iterator, data_batch=data_batch)
    _, _, batches = next(iter(iterator))
    batch = rows.each(lambda each: strategy.experimental_local_results(each)[0], next(batches))
    return stock(data_batch=batch)
