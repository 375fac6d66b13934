"""A native PyTorch copy of a Keras model, for the peers that need one.

`describe` needs Keras and `Twin` needs PyTorch; the plain data between them crosses processes.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


def describe(model: Any) -> list[dict[str, Any]]:
    """Each layer's class, settings, weights and inputs, in running order."""
    graph = getattr(model, "_functional", None) or model
    nodes = [
        n for depth in sorted(graph._nodes_by_depth)[::-1] for n in graph._nodes_by_depth[depth]
    ]
    position = {id(node.outputs[0]): index for index, node in enumerate(nodes)}
    return [
        {
            **node.operation.get_config(),
            "kind": type(node.operation).__name__,
            "weights": node.operation.get_weights(),
            "inputs": [position[id(each)] for each in node.input_tensors],
            "shapes": [tuple(each.shape) for each in (*node.input_tensors[:1], node.outputs[0])],
        }
        for node in nodes
    ]


class Apply(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x: torch.Tensor, *_: Any) -> torch.Tensor:
        return super().forward(x, x, x, need_weights=False)[0]


def _filled(module: nn.Module, **weights: Any) -> nn.Module:
    for name, value in weights.items():
        *path, last = name.split("__")
        getattr(module.get_submodule(".".join(path)), last).data.copy_(torch.tensor(value))
    return module


def _convolution(layer: dict[str, Any]) -> nn.Module:
    kernel, *bias = layer["weights"]
    (size, _), (stride, _) = layer["kernel_size"], layer["strides"]
    before, after = (shape[1] for shape in layer["shapes"])
    total = max((after - 1) * stride + size - before, 0)
    even = total % 2 == 0
    conv = nn.Conv2d(*kernel.shape[2:], size, stride, total // 2 if even else 0, bias=bool(bias))
    _filled(conv, weight=kernel.transpose(3, 2, 0, 1), **dict(zip(["bias"], bias)))
    return conv if even else nn.Sequential(nn.ZeroPad2d((total // 2, total // 2 + 1) * 2), conv)


def _module(layer: dict[str, Any]) -> nn.Module:
    weights = layer["weights"]
    match layer["kind"]:
        case "InputLayer" | "Activation":
            return nn.Identity()
        case "Conv2D":
            return _convolution(layer)
        case "Dense":
            return _filled(nn.Linear(*weights[0].shape), weight=weights[0].T, bias=weights[1])
        case "BatchNormalization":
            norm = nn.BatchNorm2d(len(weights[0]), layer["epsilon"], 1 - layer["momentum"])
            return _filled(
                norm, **dict(zip(["weight", "bias", "running_mean", "running_var"], weights))
            )
        case "LayerNormalization":
            norm = nn.LayerNorm(len(weights[0]), layer["epsilon"])
            return _filled(norm, weight=weights[0], bias=weights[1])
        case "MultiHeadAttention":
            width = len(weights[0])
            flat = [each.reshape(-1, width) for each in weights]
            return _filled(
                SelfAttention(width, layer["num_heads"], batch_first=True),
                in_proj_weight=[row.tolist() for each in flat[:6:2] for row in each.T],
                in_proj_bias=[value for each in flat[1:6:2] for value in each[0].tolist()],
                out_proj__weight=flat[6].T,
                out_proj__bias=weights[7],
            )
        case "ReLU":
            return nn.ReLU()
        case "MaxPooling2D":
            return nn.MaxPool2d(layer["pool_size"])
        case "Flatten":
            return Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))
        case "Reshape":
            return Apply(lambda x: x.permute(0, 2, 3, 1).reshape(-1, *layer["target_shape"]))
        case "GlobalAveragePooling2D":
            return Apply(lambda x: x.mean((2, 3)))
        case "GlobalAveragePooling1D":
            return Apply(lambda x: x.mean(1))
        case "Add":
            return Apply(torch.add)
    raise ValueError(f"No PyTorch twin for {layer['kind']}")


class Twin(nn.Module):
    """Takes channels-first images, as PyTorch libraries expect."""

    def __init__(self, layers: list[dict[str, Any]]) -> None:
        super().__init__()
        self.steps = nn.ModuleList(map(_module, layers))
        self.inputs = [layer["inputs"] or [-1] for layer in layers]
        self.activations = [getattr(functional, e.get("activation", "linear")) for e in layers]
        self.to(memory_format=torch.channels_last)  # the faster layout on a CPU

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = {-1: x.contiguous(memory_format=torch.channels_last)}
        for index, step in enumerate(self.steps):
            x = step(*(values[each] for each in self.inputs[index]))
            activation = self.activations[index]
            values[index] = x = x if activation is functional.linear else activation(x)
        return x
