"""Every private part of Keras that this package leans on, but for the trainer's own hooks.

CI runs on the oldest and the newest Keras, which pins these down.
"""

import contextlib
import contextvars
import copy
import importlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src import backend as _backend
from keras.src.backend.common import global_state
from keras.src.backend.common.keras_tensor import KerasTensor
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.layer import CallContext
from keras.src.models.functional import Functional
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.utils.python_utils import pythonify_logs

__all__ = [
    "CompileLoss",
    "CompileMetrics",
    "KerasTensor",
    "get_data_adapter",
    "get_keras_mask",
    "get_stateless_scope",
    "in_stateless_scope",
    "in_symbolic_scope",
    "pythonify_logs",
    "set_keras_mask",
]

# Where `keras.ops.softmax` and its like end up; Keras 3.16 moved it.
_NN = getattr(_backend, "ops", _backend).nn


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, is Keras's own or this package's."""
    return getattr(thing, "__module__", "").split(".")[0] in ("keras", "keras_adv")


def jax_trainer() -> Any:
    return importlib.import_module("keras.src.backend.jax.trainer")


def layers_of(model: Any) -> list[keras.Layer]:
    """A model and all the layers in it; nothing for a plain function."""
    return model._flatten_layers() if isinstance(model, keras.Layer) else []


def graph_of(model: Any) -> keras.Model | None:
    """The graph of layers that a Functional or Sequential model runs, and nothing besides."""
    if not isinstance(model, keras.Model) or "call" in vars(model):
        return None
    if model.__class__.call is keras.Sequential.call:
        return model._functional
    return model if model.__class__.call is Functional.call else None


def own_seed_states(model: Any) -> list[keras.Variable]:
    return [each.state for layer in layers_of(model) for each in layer._seed_generators]


def seed_states(model: Any) -> list[keras.Variable]:
    """All that the model may draw from: its own generators, and Keras's global one."""
    shared = global_state.get_global_attribute("global_seed_generator")
    return [*own_seed_states(model), *([] if shared is None else [shared.state])]


@contextlib.contextmanager
def scratch_scope(
    values: Iterable[tuple[keras.Variable, Any]] = (), collect_losses: bool = False
) -> Iterator[keras.StatelessScope]:
    """Runs layers and leaves no trace: no update, no added loss, no change of `training`.

    Variables read as they do outside, but for those in `values`.
    """
    scope = keras.StatelessScope(collect_losses=collect_losses)
    if in_stateless_scope():
        scope.state_mapping.update(get_stateless_scope().state_mapping)
    for update in values:
        scope.add_update(update)
    call_context = global_state.get_global_attribute("current_call_ctx")
    global_state.set_global_attribute("current_call_ctx", copy.copy(call_context))
    try:
        with scope:
            yield scope
    finally:
        global_state.set_global_attribute("current_call_ctx", call_context)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """Inside a scratch scope, layers run as if a model had been called with `training=False`."""
    context = CallContext(entry_layer=None)
    context.set_value("training", False)
    global_state.set_global_attribute("current_call_ctx", context)
    yield


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    """Replicas are traced in threads that take turns, so a step's state cannot be an attribute."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def lent(owner: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, unseen by Keras's tracking."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


_listeners = threading.local()
_patch_lock = threading.Lock()
_originals: dict[str, Callable[..., Any]] = {}
_patch_counts: dict[str, int] = {}


@contextlib.contextmanager
def listen(operation: str, listener: Callable[[Any, Any], None]) -> Iterator[None]:
    """Calls `listener(argument, result)` whenever this thread runs `keras.ops.<operation>`.

    Results are untouched, and other threads (the replicas of a strategy) hear only their own.
    """

    def overheard(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = _originals[operation](x, *args, **kwargs)
        if hear := getattr(_listeners, operation, None):
            hear(x, result)
        return result

    with _patch_lock:
        if not _patch_counts.get(operation):
            _originals[operation] = getattr(_NN, operation)
            setattr(_NN, operation, overheard)
        _patch_counts[operation] = _patch_counts.get(operation, 0) + 1
    outer = getattr(_listeners, operation, None)
    setattr(_listeners, operation, listener)
    try:
        yield
    finally:
        setattr(_listeners, operation, outer)
        with _patch_lock:
            _patch_counts[operation] -= 1
            if not _patch_counts[operation]:
                setattr(_NN, operation, _originals[operation])
