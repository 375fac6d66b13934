"""Where XLA is used."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_adv.backend import Tensor, Tree, backend, internals, patching
from keras_adv.scores.view import ModelView
from keras_adv.threats.inputs import perturbable, with_perturbed

LEAST_WEIGHTS = 500  # below which no speed makes up for more compiling
# Layers and operations of Keras, by name, that hold no convolution and always compile.
_LIGHT = {
    *("InputLayer", "Identity", "Dropout", "Flatten", "Reshape", "Permute"),
    *("Add", "Subtract", "Multiply", "TrueDivide", "Concatenate", "Rescaling"),
    *("Activation", "ReLU", "LeakyReLU", "ELU", "Softmax"),
    *("Normalization", "BatchNormalization", "LayerNormalization", "GroupNormalization"),
    *("Dense", "EinsumDense", "MultiHeadAttention"),
    *("LSTM", "GRU", "SimpleRNN", "GlobalAveragePooling1D", "GlobalAveragePooling2D"),
}


def suits(model: Any) -> bool:
    """Whether Keras would let XLA run this model, had it no layers that only act in training."""
    layers = internals.layers_of(model)
    obstacles = [each for each in layers if not each.supports_jit]
    if not all(map(internals.is_augmentation, obstacles)):
        return False
    # With an obstacle, it was Keras that turned XLA off, and not the user.
    is_declined = not obstacles and internals.jit_setting(model) is False
    return not is_declined and internals.machine_supports_jit()


def is_held_back(model: Any) -> bool:
    """Whether some layer keeps Keras from using XLA."""
    return not all(each.supports_jit for each in internals.layers_of(model))


@contextlib.contextmanager
def despite_augmentation(model: keras.Model) -> Iterator[None]:
    """Keras's random image layers decline XLA for TensorFlow's sake; JAX compiles them all."""
    with contextlib.ExitStack() as stack:
        for layer in internals.layers_of(model):
            if backend.NAME == "jax" and internals.is_augmentation(layer):
                stack.enter_context(patching.lent(layer, supports_jit=True))
        yield


def lacks_input_gradient(model: keras.Model, specs: Tree) -> bool:
    """For TensorFlow. Plain training takes no such gradient, so Keras does not know."""

    def input_gradient(x: Tree) -> list[Tensor]:
        def total(point: list[Tensor]) -> tuple[Tensor, tuple[()]]:
            outputs = ModelView(model, training=False)(with_perturbed(x, point))
            return ops.sum(ops.cast(keras.tree.flatten(outputs)[0], "float32")), ()

        return backend.gradient(total, [ops.cast(each, "float32") for each in perturbable(x)])[2]

    if not model.built:
        model(internals.symbolic(specs))
    return backend.xla_refuses(input_gradient, specs)


def is_slow_in_loop(model: Any) -> bool:
    """On a CPU, XLA runs TensorFlow's convolutions several times slower inside a loop."""
    if not (backend.NAME == "tensorflow" and backend.under_xla() and backend.on_cpu()):
        return False
    layers = [each for each in internals.layers_of(model) if not internals.children_of(each)]
    kernels = (
        weight
        for each in layers
        if type(each) is not keras.layers.EinsumDense
        for weight in each.trainable_weights + each.non_trainable_weights
    )
    return not layers or any(len(each.shape) > 2 for each in kernels)


def may_pool(model: Any) -> bool:
    if internals.graph_of(model) is None:
        return True
    found = list(_operations(model))
    return not all(map(_is_stock, found)) or any("MaxPool" in type(e).__name__ for e in found)


def is_stock_graph(model: Any) -> bool:
    """Whether a model is Keras's layers alone, takes any number of rows, and is more than a toy."""
    graph = internals.graph_of(model)
    if graph is None or any(each.shape[0] is not None for each in graph.inputs):
        return False
    return model.count_params() >= LEAST_WEIGHTS and all(map(_is_stock, _operations(graph)))


def repays_on_cpu(model: Any) -> bool:
    """TensorFlow's own kernels beat XLA's, but for stock graphs of layers with no convolution."""
    if not is_stock_graph(model) or is_held_back(model):
        return False
    found = _operations(model)
    layers = (each.forward_layer if hasattr(each, "forward_layer") else each for each in found)
    return all(type(each).__name__ in _LIGHT for each in layers)


def _operations(model: Any) -> Iterator[Any]:
    for each in internals.graph_of(model).operations:  # type: ignore[union-attr]
        yield from _operations(each) if internals.graph_of(each) else [each]


def _is_stock(operation: Any) -> bool:
    parts = [operation, *internals.layers_of(operation)]
    functions = (getattr(e, name, None) for e in parts for name in ("activation", "function"))
    return all(internals.is_stock(each) and "call" not in vars(each) for each in parts) and all(
        inspect.isfunction(each) and internals.is_stock(each) for each in filter(None, functions)
    )
