"""Faster settings of Keras's trainer for light networks, where its overhead is most of a step."""

from typing import Any

import keras
import numpy as np

from keras_adv.backend import backend, internals
from keras_adv.backend.internals import trainer
from keras_adv.scores import heads, xla

STEPS_AT_ONCE = 8
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def steps_under_xla(model: Any, given: dict[str, Any]) -> int:
    """How many steps a `fit` with these arguments runs in one call, or 0 to leave all to Keras."""
    is_plain = backend.NAME == "tensorflow" and backend.is_one_cpu() and model.compiled
    if not (is_plain and xla.repays_on_cpu(model.plain()) and trainer.has_usual_pace(model)):
        return 0
    config = trainer.compile_arguments(model) or {}
    parts = [model, model.attack, model.attack.loss, model.objective, model.optimizer]
    parts += keras.tree.flatten(
        [config.get(key) for key in ("loss", "metrics", "weighted_metrics")]
    )
    parts += [*map(trainer.function_within, parts)]
    parts += [e.regularizer for e in model.weights] + [e.constraint for e in model.weights]
    if not all(each is None or isinstance(each, str) or internals.is_stock(each) for each in parts):
        return 0
    if not _has_sound_labels(model, given.get("y")):
        return 0
    callbacks = given.get("callbacks") or []
    callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks))
    is_watched = any(map(_has_batch_hook, callbacks)) or given.get("steps_per_epoch")
    return 1 if is_watched else STEPS_AT_ONCE


def _has_sound_labels(model: Any, y: Any) -> bool:
    """XLA would answer a label outside the classes with NaN, where TensorFlow names it."""
    if not hasattr(y, "shape") or len(outputs := model.plain().outputs) > 1:
        return False
    is_sparse = any(map(heads.is_sparse, heads.of_model(model)))
    return not is_sparse or 0 <= np.min(y) <= np.max(y) < outputs[0].shape[-1]


def _has_batch_hook(callback: keras.callbacks.Callback) -> bool:
    hooks = {name: getattr(getattr(callback, name), "__func__", None) for name in _BATCH_HOOKS}
    return any(hook is not getattr(keras.callbacks.Callback, n) for n, hook in hooks.items())
