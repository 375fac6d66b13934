"""A Functional or Sequential model rewritten for an attack, whose weights stand still.

Whatever depends on the weights alone is worked out once, before the attack's loop. Only stock
layers are rewritten; any other layer, and any other kind of model, runs as it is.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from keras_adv import backend, internals
from keras_adv.backend import Tensor, Tree
from keras_adv.shortcuts import kernels, wiring

# These compute in the type of their input, so they need not undo reduced precision.
_WEIGHTLESS = (
    layers.Activation,
    layers.Add,
    layers.AveragePooling2D,
    layers.Flatten,
    layers.GlobalAveragePooling2D,
    layers.MaxPooling2D,
    layers.ReLU,
    layers.ZeroPadding2D,
)


def rewrite(model: Any, precision: str | None) -> Callable[[Tree], Tree] | None:
    """The model in inference mode, or `None` if it is not a plain graph of layers."""
    wires = wiring.Wiring.of(model)
    return None if wires is None else _Rewriting(wires, precision)


def ends_linear(model: Any) -> bool:
    """Whether each output is that of a plain Dense layer, and so cannot be probabilities."""
    graph = internals.graph_of(model)
    heads = [] if graph is None else [each._keras_history.operation for each in graph.outputs]
    return bool(heads) and all(
        type(each) is layers.Dense and each.activation is keras.activations.linear for each in heads
    )


class _Rewriting:
    def __init__(self, wires: wiring.Wiring, precision: str | None) -> None:
        self.wires, self.graph, self.precision = wires, wires.graph, precision
        self.new_kernels = backend.on_cpu() and backend.NAME != "torch"
        self.for_xla = self.new_kernels and backend.under_xla()
        self.steps: dict[int, Callable[..., Tree]] = {}
        self.relu_after: set[int] = set()
        for node in filter(wires.is_plain, wires.nodes):
            if id(node.operation) not in self.steps and (step := self._step(node)):
                self.steps[id(node.operation)] = step

    def __call__(self, x: Tree) -> Tree:
        def operation(layer: Any) -> Callable[..., Tree]:
            def run(*args: Any, **kwargs: Any) -> Tree:
                step = self.steps.get(id(layer))
                masks = map(internals.get_keras_mask, keras.tree.flatten(args))
                if step is None or any(mask is not None for mask in masks):
                    return layer(*args, **kwargs)
                return step(args[0])

            return run

        outputs = self.graph._run_through_graph(self.graph._standardize_inputs(x), operation)
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    def _dtype(self, node: Any) -> str:
        """Logits keep the layer's own precision. On a CPU, XLA gains only in Dense layers."""
        gains = not self.for_xla or type(node.operation) is layers.Dense
        is_reduced = gains and not self.wires.feeds_output(node)
        return (self.precision if is_reduced else None) or node.operation.compute_dtype

    def _step(self, node: Any) -> Callable[..., Tree] | None:
        layer, kind = node.operation, type(node.operation)
        if isinstance(layer, keras.Model):
            return rewrite(layer, self.precision)
        if wiring.is_convolution(node):
            return self._convolution(node)
        if kind is layers.BatchNormalization and wiring.is_image(node):
            scale, shift = (ops.cast(each, self._dtype(node)) for each in _affine(layer))
            return lambda x: ops.cast(x, self._dtype(node)) * scale + shift
        if kind is layers.Dense:
            return self._dense(node)
        if self.new_kernels and wiring.is_small_pool(node):
            # TensorFlow's own pooling has a fast gradient already.
            shape = node.input_tensors[0].shape[1:]
            pool = kernels.max_pool(shape) if self.for_xla else layer.call
            return (lambda x: ops.relu(pool(x))) if id(layer) in self.relu_after else pool
        if kind in _WEIGHTLESS and self.precision:
            return lambda x: layer.call(
                keras.tree.map_structure(lambda each: ops.cast(each, self._dtype(node)), x)
            )
        return None

    def _dense(self, node: Any) -> kernels.Kernel:
        layer, dtype = node.operation, self._dtype(node)
        kernel = ops.cast(layer.kernel, dtype)
        bias = ops.cast(layer.bias if layer.use_bias else ops.zeros((layer.units,)), dtype)
        multiply = kernels.dense(kernel) if self.for_xla else lambda x: ops.matmul(x, kernel)
        return lambda x: layer.activation(multiply(ops.cast(x, dtype)) + bias)

    def _convolution(self, node: Any) -> kernels.Kernel:
        layer, dtype, activation = node.operation, self._dtype(node), node.operation.activation
        kernel = ops.cast(layer.kernel, "float32")
        bias = ops.cast(layer.bias, "float32") if layer.use_bias else None
        norm = self.wires.only_reader(node, layers.BatchNormalization)
        if norm and wiring.is_image(norm) and activation is keras.activations.linear:
            scale, shift = _affine(norm.operation)
            kernel, bias = kernel * scale, shift if bias is None else bias * scale + shift
            self.steps[id(norm.operation)] = lambda x: x
        pool = self.wires.only_reader(node, layers.MaxPooling2D)
        is_pooled = self.new_kernels and pool and wiring.is_small_pool(pool)
        if is_pooled and activation is keras.activations.relu:
            activation = keras.activations.linear  # after the pool it has a quarter of the work
            self.relu_after.add(id(pool.operation))
        kernel, bias = ops.cast(kernel, dtype), None if bias is None else ops.cast(bias, dtype)

        def stock(x: Tensor) -> Tensor:
            return backend.add_bias(layer.convolution_op(x, kernel), bias)

        convolve: kernels.Kernel = stock
        if self.new_kernels and wiring.is_dense_convolution(node):
            sizes = zip(node.input_tensors[0].shape[1:], layer.kernel_size, layer.strides)
            axes = [kernels.Axis(*each, layer.padding == "same") for each in sizes]
            convolve = kernels.convolution(kernel, bias, *axes) or stock
        return lambda x: activation(convolve(ops.cast(x, dtype)))


def _affine(norm: layers.BatchNormalization) -> tuple[Tensor, Tensor]:
    """The scale and shift that batch normalisation is at inference."""
    scale = ops.rsqrt(ops.cast(norm.moving_variance, "float32") + norm.epsilon)
    scale = scale * ops.cast(norm.gamma, "float32") if norm.scale else scale
    shift = -ops.cast(norm.moving_mean, "float32") * scale
    return scale, shift + ops.cast(norm.beta, "float32") if norm.center else shift
