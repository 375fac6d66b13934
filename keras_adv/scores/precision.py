"""Runs a model's own layers in another number type for a while, on the same weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers, ops

from keras_adv.backend import internals, patching

_WITH_KERNEL = (layers.Conv1D, layers.Conv2D, layers.Dense, layers.EinsumDense)
# Between two layers with kernels, these would only cast back and forth.
_BETWEEN = (
    layers.Activation,
    layers.Add,
    layers.AveragePooling2D,
    layers.BatchNormalization,
    layers.Flatten,
    layers.GlobalAveragePooling2D,
    layers.MaxPooling2D,
    layers.ReLU,
    layers.ZeroPadding2D,
)

type Loans = list[tuple[keras.Layer, dict[str, Any]]]  # the attributes to lend to each layer


def loans(model: Any, precision: str | None) -> Loans:
    """`"bfloat16"` lowers the hidden layers, and `"float32"` undoes mixed precision."""
    if precision == "bfloat16":
        return _lowered(model)
    mixed = (each for each in internals.layers_of(model) if each.compute_dtype != each.dtype)
    return [(each, internals.with_policy("float32")) for each in mixed if precision == "float32"]


@contextlib.contextmanager
def applied(loans: Loans) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer, attributes in loans:
            stack.enter_context(patching.lent(layer, **attributes))
        yield


def _lowered(model: Any) -> Loans:
    parts = list(_leaves(model, in_graph=True)) if isinstance(model, keras.Layer) else []
    kernels = [n for n, (layer, _) in enumerate(parts) if type(layer) in _WITH_KERNEL]
    if len(kernels) < 2:
        raise ValueError(
            '`precision="bfloat16"` acts on the Dense and convolution layers ahead of the last '
            "one, and this model has none. Leave `precision` out."
        )
    lower = internals.with_policy("mixed_bfloat16")
    found: Loans = []
    for layer, in_graph in parts[kernels[0] : kernels[-1]]:  # logits keep their own precision
        if layer.quantization_mode:
            continue
        if in_graph and type(layer) in (*_WITH_KERNEL, *_BETWEEN):
            found.append((layer, lower))
        elif type(layer) in _WITH_KERNEL:  # the code that calls it expects the usual type back
            found.append((layer, lower | {"call": _casting(layer.call, layer.compute_dtype)}))
    return found


def _casting(call: Any, dtype: str) -> Any:
    return lambda *args, **kwargs: ops.cast(call(*args, **kwargs), dtype)


def _leaves(layer: keras.Layer, in_graph: bool) -> Iterator[tuple[keras.Layer, bool]]:
    """The innermost layers in order, and whether only graphs of layers stand above each."""
    children = internals.children_of(layer)
    if not children:
        yield layer, in_graph
    for child in children:
        yield from _leaves(child, in_graph and internals.graph_of(layer) is not None)
