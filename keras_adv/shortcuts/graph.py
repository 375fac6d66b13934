"""A Functional or Sequential model rewritten for an attack, whose weights stand still.

Whatever depends on the weights alone is worked out once, before the attack's loop. Only stock
layers are rewritten; any other layer, and any other kind of model, runs as it is.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from keras_adv import backend, internals
from keras_adv.backend import Tensor, Tree
from keras_adv.shortcuts import kernels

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
_SUITED_TO_XLA = (
    layers.Activation,
    layers.Add,
    layers.BatchNormalization,
    layers.Concatenate,
    layers.Dense,
    layers.Dropout,
    layers.Flatten,
    layers.InputLayer,
    layers.LayerNormalization,
    layers.Normalization,
    layers.ReLU,
    layers.Rescaling,
    layers.Reshape,
    layers.Softmax,
)


def rewrite(model: Any, precision: str | None) -> Callable[[Tree], Tree] | None:
    """The model in inference mode, or `None` if it is not a plain graph of layers."""
    graph = internals.graph_of(model)
    # Keras lets one call's `training=True` spread to the layers after it.
    nodes = (node for layer in internals.layers_of(model) for node in layer._inbound_nodes)
    if graph is None or any(node.arguments.kwargs.get("training") for node in nodes):
        return None
    return _Rewriting(graph, precision)


def ends_linear(model: Any) -> bool:
    """Whether each output is that of a plain Dense layer, and so cannot be probabilities."""
    graph = internals.graph_of(model)
    heads = [] if graph is None else [each._keras_history.operation for each in graph.outputs]
    return bool(heads) and all(
        type(each) is layers.Dense and each.activation is keras.activations.linear for each in heads
    )


def suits_xla(model: Any) -> bool:
    """Whether a model is all stock layers that XLA runs well on a CPU, even inside a loop."""
    return internals.graph_of(model) is not None and all(
        type(each) in _SUITED_TO_XLA or internals.graph_of(each) is not None
        for each in internals.layers_of(model)
    )


class _Rewriting:
    def __init__(self, graph: keras.Model, precision: str | None) -> None:
        self.graph, self.precision = graph, precision
        self.new_kernels = backend.on_cpu() and backend.NAME != "torch"
        nodes = [node for level in graph._nodes_by_depth.values() for node in level]
        uses = collections.Counter(id(node.operation) for node in nodes)
        self.readers = collections.defaultdict(list)
        for node in nodes:
            for tensor in node.input_tensors:
                self.readers[id(tensor)].append(node if uses[id(node.operation)] == 1 else None)
        for tensor in graph.outputs:
            self.readers[id(tensor)].append(None)
        self.steps: dict[int, Callable[..., Tree]] = {}
        self.relu_after: set[int] = set()
        for depth in sorted(graph._nodes_by_depth, reverse=True):
            for node in graph._nodes_by_depth[depth]:
                layer = node.operation
                is_plain = uses[id(layer)] == 1 and not _has_options(node)
                if is_plain and id(layer) not in self.steps and (step := self._step(node)):
                    self.steps[id(layer)] = step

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

    def _only_reader(self, node: Any, kind: type) -> Any:
        readers = self.readers[id(node.outputs[0])]
        if len(readers) == 1 and readers[0] and not _has_options(readers[0]):
            return readers[0] if type(readers[0].operation) is kind else None
        return None

    def _dtype(self, node: Any) -> str:
        """Logits keep the layer's own precision."""
        return (
            None if self._feeds_output(node) else self.precision
        ) or node.operation.compute_dtype

    def _feeds_output(self, node: Any) -> bool:
        following = self._only_reader(node, layers.Softmax) or self._only_reader(
            node, layers.Activation
        )
        return any((following or node).outputs[0] is each for each in self.graph.outputs)

    def _step(self, node: Any) -> Callable[..., Tree] | None:
        layer, kind = node.operation, type(node.operation)
        if isinstance(layer, keras.Model):
            return rewrite(layer, self.precision)
        if getattr(layer, "quantization_mode", None) or "call" in vars(layer):
            return None
        if kind is layers.Conv2D and _is_image(node) and layer.groups == 1:
            return self._convolution(node)
        if kind is layers.BatchNormalization and _is_image(node):
            scale, shift = (ops.cast(each, self._dtype(node)) for each in _affine(layer))
            return lambda x: ops.cast(x, self._dtype(node)) * scale + shift
        if kind is layers.Dense:
            return self._dense(node)
        if self._is_small_pool(node):
            # TensorFlow's own pooling has a fast gradient already.
            pool = (
                kernels.max_pool(node.input_tensors[0].shape[1:])
                if backend.under_xla()
                else layer.call
            )
            return (lambda x: ops.relu(pool(x))) if id(layer) in self.relu_after else pool
        if kind in _WEIGHTLESS and self.precision:
            return lambda x: layer.call(
                keras.tree.map_structure(lambda each: ops.cast(each, self._dtype(node)), x)
            )
        return None

    def _is_small_pool(self, node: Any) -> bool:
        layer = node.operation
        if not (self.new_kernels and type(layer) is layers.MaxPooling2D and _is_image(node)):
            return False
        return (tuple(layer.pool_size), tuple(layer.strides), layer.padding) == (
            (2, 2),
            (2, 2),
            "valid",
        )

    def _dense(self, node: Any) -> kernels.Kernel:
        layer, dtype = node.operation, self._dtype(node)
        kernel = ops.cast(layer.kernel, dtype)
        bias = ops.cast(layer.bias if layer.use_bias else ops.zeros((layer.units,)), dtype)
        return lambda x: layer.activation(ops.matmul(ops.cast(x, dtype), kernel) + bias)

    def _convolution(self, node: Any) -> kernels.Kernel:
        layer, dtype, activation = node.operation, self._dtype(node), node.operation.activation
        kernel = ops.cast(layer.kernel, "float32")
        bias = ops.cast(layer.bias, "float32") if layer.use_bias else None
        norm = self._only_reader(node, layers.BatchNormalization)
        if norm and _is_image(norm) and activation is keras.activations.linear:
            scale, shift = _affine(norm.operation)
            kernel, bias = kernel * scale, shift if bias is None else bias * scale + shift
            self.steps[id(norm.operation)] = lambda x: x
        pool = self._only_reader(node, layers.MaxPooling2D)
        if pool and self._is_small_pool(pool) and activation is keras.activations.relu:
            activation = keras.activations.linear  # after the pool it has a quarter of the work
            self.relu_after.add(id(pool.operation))
        kernel, bias = ops.cast(kernel, dtype), None if bias is None else ops.cast(bias, dtype)

        convolve: kernels.Kernel = functools.partial(layer.convolution_op, kernel=kernel)
        shape = node.input_tensors[0].shape[1:]
        block = kernels.block_size(shape[-1], tuple(layer.strides))
        if self.new_kernels and block and tuple(layer.dilation_rate) == (1, 1):
            convolve = kernels.convolution(kernel, shape, layer.strides[0], layer.padding, block)

        def step(x: Tensor) -> Tensor:
            x = convolve(ops.cast(x, dtype))
            return activation(x if bias is None else backend.add_bias(x, bias))

        return step


def _has_options(node: Any) -> bool:
    """Whether the call was given more than its input, such as `training=True`."""
    options = [value for value in node.arguments.kwargs.values() if value is not False]
    return len(node.arguments.args) != 1 or any(
        each is not None for each in keras.tree.flatten(options)
    )


def _is_image(node: Any) -> bool:
    layer, shape = node.operation, node.input_tensors[0].shape
    channels_last = getattr(layer, "data_format", "channels_last") == "channels_last"
    last_axis = getattr(layer, "axis", -1) in (-1, 3)
    return len(shape) == 4 and None not in shape[1:] and channels_last and last_axis


def _affine(norm: layers.BatchNormalization) -> tuple[Tensor, Tensor]:
    """The scale and shift that batch normalisation is at inference."""
    scale = ops.rsqrt(ops.cast(norm.moving_variance, "float32") + norm.epsilon)
    scale = scale * ops.cast(norm.gamma, "float32") if norm.scale else scale
    shift = -ops.cast(norm.moving_mean, "float32") * scale
    return scale, shift + ops.cast(norm.beta, "float32") if norm.center else shift
