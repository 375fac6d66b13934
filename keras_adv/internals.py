"""Every private part of Keras that this package leans on, but for the trainer's own hooks.

CI runs on the oldest and the newest Keras, which pins these down.
"""

import contextlib
import contextvars
import copy
import functools
import importlib
import re
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src import backend as _backend
from keras.src.backend.common import global_state
from keras.src.backend.common.keras_tensor import KerasTensor
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.models.functional import Functional
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics
from keras.src.trainers.trainer import model_supports_jit
from keras.src.utils.python_utils import pythonify_logs

__all__ = [
    "CompileLoss",
    "CompileMetrics",
    "KerasTensor",
    "get_keras_mask",
    "get_stateless_scope",
    "in_stateless_scope",
    "in_symbolic_scope",
    "pythonify_logs",
    "set_keras_mask",
]

# Where `keras.ops.softmax` and its like end up; Keras 3.16 moved it.
NN = getattr(_backend, "ops", _backend).nn

# Attributes that training, saving or a call changes, and that have no part in a forward pass.
_BOOKKEEPING = re.compile(
    r"history|optimizer|loss|compiled.*|run_eagerly|steps_per_execution|stop_.+ing"
    r"|(train|test|predict)_function|_(compile|jax|eval|self|loss)_.+|_(in|out)bound_nodes"
    r"|_losses.*|_metrics|_called|_(parent_)?path|_jit_compile|_run_eagerly|_own|_made_with"
    r"|_tracker|_tracked|_initial_(epoch|step)|_.+_shardings|_setattr_tracking"
)


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, is Keras's own or this package's."""
    return getattr(thing, "__module__", "").split(".")[0] in ("keras", "keras_adv")


def jax_trainer() -> Any:
    return importlib.import_module("keras.src.backend.jax.trainer")


def layers_of(model: Any) -> list[keras.Layer]:
    """A model and all the layers in it; nothing for a plain function."""
    return model._flatten_layers() if isinstance(model, keras.Layer) else []


def children_of(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Sequential):  # it also holds a graph of the same layers
        return layer.layers
    return list(layer._layers)


def settings_of(layer: keras.Layer) -> dict[str, Any]:
    return {name: each for name, each in vars(layer).items() if not _is_bookkeeping(name)}


@functools.cache
def _is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name))


def is_augmentation(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.src.layers.preprocessing.image_preprocessing")


def jit_setting(model: Any) -> bool | None:
    """`None` until the model is compiled."""
    return model._jit_compile if getattr(model, "compiled", False) else None


def compiled_like(model: Any, other: Any) -> contextlib.AbstractContextManager[None]:
    """Within this block, `model` has the `jit_setting` of `other`."""
    return lent(model, compiled=other.compiled, _jit_compile=other._jit_compile)


def batch_specs(iterator: Any) -> Any:
    """The shapes and types of the batches that TensorFlow's trainer is about to read."""
    return iterator._distributed_dataset.element_spec


def machine_supports_jit() -> bool:
    """False on Apple's Metal, and with op determinism."""
    return model_supports_jit(types.SimpleNamespace(_flatten_layers=list))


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


_handlers = threading.local()
_patch_lock = threading.Lock()
_originals: dict[str, Callable[..., Any]] = {}
_patch_counts: dict[str, int] = {}


@contextlib.contextmanager
def intercept(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `owner.name(...)` runs `handler(original, ...)`.

    Other threads (the replicas of a strategy) have only their own handlers.
    """

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if handle := getattr(_handlers, name, None):
            return handle(_originals[name], *args, **kwargs)
        return _originals[name](*args, **kwargs)

    with _patch_lock:
        if not _patch_counts.get(name):
            _originals[name] = getattr(owner, name)
            setattr(owner, name, intercepted)
        _patch_counts[name] = _patch_counts.get(name, 0) + 1
    outer = getattr(_handlers, name, None)
    setattr(_handlers, name, handler)
    try:
        yield
    finally:
        setattr(_handlers, name, outer)
        with _patch_lock:
            _patch_counts[name] -= 1
            if not _patch_counts[name]:
                setattr(owner, name, _originals[name])
