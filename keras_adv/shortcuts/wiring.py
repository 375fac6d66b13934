"""How the layers of a Functional or Sequential model are joined, and which may be rewritten."""

import collections
from typing import Any

import keras
from keras import layers

from keras_adv import internals


class Wiring:
    def __init__(self, graph: keras.Model) -> None:
        self.graph = graph
        levels = graph._nodes_by_depth
        self.nodes = [node for depth in sorted(levels, reverse=True) for node in levels[depth]]
        self._uses = collections.Counter(id(node.operation) for node in self.nodes)
        self._readers = collections.defaultdict(list)
        for node in self.nodes:
            for tensor in node.input_tensors:
                self._readers[id(tensor)].append(node)
        for tensor in graph.outputs:
            self._readers[id(tensor)].append(None)

    @classmethod
    def of(cls, model: Any) -> "Wiring | None":
        """`None` unless the model is a graph of layers that all run in inference mode."""
        graph = internals.graph_of(model)
        # Keras lets one call's `training=True` spread to the layers after it.
        nodes = (node for layer in internals.layers_of(model) for node in layer._inbound_nodes)
        if graph is None or any(node.arguments.kwargs.get("training") for node in nodes):
            return None
        return cls(graph)

    def is_plain(self, node: Any) -> bool:
        """Whether a layer is as Keras wrote it, and is called once, on its input alone."""
        layer, arguments = node.operation, node.arguments
        options = keras.tree.flatten([v for v in arguments.kwargs.values() if v is not False])
        return (
            self._uses[id(layer)] == 1
            and len(arguments.args) == 1
            and all(each is None for each in options)
            and not getattr(layer, "quantization_mode", None)
            and "call" not in vars(layer)
        )

    def only_reader(self, node: Any, kind: type) -> Any:
        """The node that alone reads this one's output, if it is a plain layer of that kind."""
        reader, *others = self._readers[id(node.outputs[0])] or [None]
        is_alone = reader is not None and not others and self.is_plain(reader)
        return reader if is_alone and type(reader.operation) is kind else None

    def feeds_output(self, node: Any) -> bool:
        last = self.only_reader(node, layers.Softmax) or self.only_reader(node, layers.Activation)
        return any((last or node).outputs[0] is each for each in self.graph.outputs)


def is_image(node: Any) -> bool:
    layer, shape = node.operation, node.input_tensors[0].shape
    channels_last = getattr(layer, "data_format", "channels_last") == "channels_last"
    last_axis = getattr(layer, "axis", -1) in (-1, 3)
    return len(shape) == 4 and None not in shape[1:] and channels_last and last_axis


def is_convolution(node: Any) -> bool:
    layer = node.operation
    return type(layer) is layers.Conv2D and is_image(node) and layer.groups == 1


def is_dense_convolution(node: Any) -> bool:
    return is_convolution(node) and tuple(node.operation.dilation_rate) == (1, 1)


def is_small_pool(node: Any) -> bool:
    layer = node.operation
    if type(layer) is not layers.MaxPooling2D or not is_image(node):
        return False
    return (*layer.pool_size, *layer.strides, layer.padding) == (2, 2, 2, 2, "valid")
