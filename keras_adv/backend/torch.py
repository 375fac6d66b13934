"""PyTorch, which runs eagerly."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import ops

from keras_adv.backend.base import Backend, Function, Key, Tensor, Tree, Variables


def _kernels() -> list[Any]:
    return [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]


class Torch(Backend):
    def gradient(self, function: Function, inputs: list[Tensor]) -> tuple[Tensor, Tree, Tree]:
        with torch.enable_grad():
            inputs = [each.detach().requires_grad_() for each in inputs]
            values, extra = function(inputs)
            if values.requires_grad:
                found = torch.autograd.grad(values.sum(), inputs, materialize_grads=True)
            else:
                found = [torch.zeros_like(each) for each in inputs]
        return values.detach(), keras.tree.map_structure(ops.stop_gradient, extra), list(found)

    def bits(self, x: Tensor) -> Tensor:
        return x.detach().view(torch.int32)

    def write_rows(self, variable: keras.Variable, indices: Tensor, values: Tensor) -> None:
        variable.value.data[indices] = values

    def on_cpu(self) -> bool:
        return not torch.cuda.is_available()

    def is_traced(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def uses_tf32(self) -> bool:
        return not self.on_cpu() and any(each.fp32_precision != "ieee" for each in _kernels())

    def turn_off_tf32(self, undo: contextlib.ExitStack) -> None:
        for each in _kernels():
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "ieee"

    # PyTorch has no keys. One is a path of numbers here, which NumPy hashes only if it is used.

    def key(self, seed: Tensor) -> Key:
        return (seed,)

    def fold_in(self, key: Key, number: Tensor) -> Key:
        return (*key, number)

    def uniform(self, key: Key, shape: Sequence[Tensor]) -> Tensor:
        seed, *path = (int(each) % 2**32 for each in key)
        (state,) = np.random.SeedSequence(seed, spawn_key=path).generate_state(1)
        generator = torch.Generator(ops.zeros(()).device).manual_seed(int(state))
        return torch.rand(tuple(shape), generator=generator, device=generator.device)

    def compiled(self, function: Function, reads: Variables, writes: Variables, xla: bool) -> Any:
        return torch.no_grad()(function)


BACKEND = Torch()
