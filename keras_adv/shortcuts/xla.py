"""Which models XLA runs well on a CPU."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import keras

from keras_adv import backend, internals
from keras_adv.shortcuts import wiring

# For each example. Past this, TensorFlow's own convolutions are faster than XLA's.
MOST_CONVOLUTION_PRODUCTS = 4_000_000

# Layers and operations of Keras, by name, that hold no convolution and always compile.
_LIGHT = {
    *("InputLayer", "Identity", "Dropout", "Flatten", "Reshape", "Permute", "ZeroPadding2D"),
    *("Add", "Subtract", "Multiply", "TrueDivide", "Concatenate", "Rescaling"),
    *("Activation", "ReLU", "LeakyReLU", "ELU", "Softmax"),
    *("Normalization", "BatchNormalization", "LayerNormalization", "GroupNormalization"),
    *("Dense", "EinsumDense", "MultiHeadAttention"),
    *("GlobalAveragePooling1D", "GlobalAveragePooling2D"),
}


def runs_in_loop(model: Any) -> bool:
    """Inside a loop, XLA runs all but the rewritten convolutions several times slower."""
    return None not in _products(model)


def repays_compiling(model: Any, in_pieces: bool = False) -> bool:
    """Whether an attack on this model is faster under XLA than in TensorFlow's own kernels.

    Pieces run on two full batches at once, which leaves XLA no gaps between convolutions to close.
    """
    products = list(_products(model))
    parts = internals.layers_of(model)
    # XLA cannot read a weight that lives on another device.
    if (
        None in products
        or not all(each.supports_jit for each in parts)
        or backend.has_several_devices()
    ):
        return False
    total = sum(filter(None, products))
    in_float32 = all(each.compute_dtype == "float32" for each in parts)
    return total <= (MOST_CONVOLUTION_PRODUCTS if in_float32 and not in_pieces else 0)


def _products(model: Any) -> Iterator[int | None]:
    """The multiplications in each convolution, and `None` for each part that XLA does not suit."""
    wires = wiring.Wiring.of(model)
    if wires is None:
        yield None
        return
    for node in wires.nodes:
        layer = node.operation
        activation = getattr(layer, "activation", keras.activations.linear)
        is_function = inspect.isfunction(activation)  # a layer there may hold anything
        if not (internals.is_stock(layer) and is_function and internals.is_stock(activation)):
            yield None
        elif type(layer).__name__ in _LIGHT:
            yield None if "call" in vars(layer) else 0
        elif not wires.is_plain(node):
            yield None
        elif isinstance(layer, keras.Model):
            yield from _products(layer)
        elif wiring.is_dense_convolution(node):
            yield math.prod(node.outputs[0].shape[1:3]) * math.prod(layer.kernel.shape)
        else:
            yield 0 if wiring.is_small_pool(node) else None
