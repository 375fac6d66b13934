"""Every private part of Keras, TensorFlow and JAX that this package leans on.

CI runs on the oldest and the newest Keras, which pins these down. A part that only steers speed
is looked up when it is used, and done without if it is gone.
"""

import contextlib
import copy
import functools
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src import backend as _backend
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.models.functional import Functional

from keras_adv.backend.patching import intercept, lent

__all__ = ["get_keras_mask", "in_stateless_scope", "set_keras_mask"]

# Where `keras.ops.softmax` and its like end up; Keras 3.16 moved it.
NN = getattr(_backend, "ops", _backend).nn
NOT_INLINED = {"_noinline": True}  # attributes of a `tf.function`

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


def is_in_xla_context(tf: Any) -> bool:
    find = getattr(getattr(tf, "__internal__", None), "get_enclosing_xla_context", bool)
    return bool(find())


def machine_supports_jit() -> bool:
    """False on Apple's Metal, and with op determinism."""
    supports = getattr(sys.modules.get("keras.src.trainers.trainer"), "model_supports_jit", None)
    return supports is not None and supports(types.SimpleNamespace(_flatten_layers=list))


def jax_trainer_using(jit: Any, in_place_of: Any) -> contextlib.AbstractContextManager[None]:
    trainer = sys.modules.get("keras.src.backend.jax.trainer")
    is_usual = getattr(trainer, "jit", None) is in_place_of
    return lent(trainer, jit=jit) if is_usual else contextlib.nullcontext()


@contextlib.contextmanager
def jax_convolving_by(handler: Any) -> Iterator[None]:
    """The gradients of JAX's convolutions look the function up in a private module."""
    with contextlib.ExitStack() as stack:
        for name in ("jax.lax", "jax._src.lax.convolution") if handler else ():
            if hasattr(module := sys.modules.get(name), "conv_general_dilated"):
                stack.enter_context(intercept(module, "conv_general_dilated", handler))
        yield


def jax_trace(tensor: Any) -> Any:
    return getattr(tensor, "_trace", None)


def local_spec(spec: Any) -> Any:
    """What one replica gets of a distributed dataset."""
    return getattr(spec, "_value_specs", [spec])[0]


def symbolic(x: Any) -> Any:
    """Keras's stand-ins for a batch of any size."""
    return keras.tree.map_structure(lambda t: keras.KerasTensor((None, *t.shape[1:]), t.dtype), x)


def with_policy(policy: str) -> dict[str, Any]:
    """The attributes that give a layer this dtype policy."""
    return {"_dtype_policy": keras.DTypePolicy(policy)}


def copy_notes(whole: Any, part: Any, cut: Callable[[Any], Any]) -> None:
    """Gives some rows of a tensor its mask, and the logits that Keras's own losses look for."""
    if (mask := get_keras_mask(whole)) is not None:
        set_keras_mask(part, cut(mask))
    if hasattr(whole, "_keras_logits"):
        part._keras_logits = cut(whole._keras_logits)


def loss_function(loss: keras.losses.Loss) -> tuple[Any, dict[str, Any]]:
    """The function behind a loss object, and its options."""
    is_wrapper = type(loss).__module__.startswith("keras.") and hasattr(loss, "fn")
    return (loss.fn, loss._fn_kwargs) if is_wrapper else (loss.call, {})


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
