"""Cheaper input gradients on a CPU, for two operations whose stock ones waste most of their time.

Each is chosen from the tensors that the operation is really given, and leaves its result as it is.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adv.backend import Tensor, backend, internals, patching

type Kernel = Callable[[Tensor], Tensor]

MOST_PATCH_VALUES = 32  # past this, writing out every patch costs more than it saves


@contextlib.contextmanager
def cheaper_gradients() -> Iterator[None]:
    """Within this block, weights may get no gradient."""
    with contextlib.ExitStack() as stack:
        if backend.on_cpu() and backend.NAME != "torch" and backend.is_traced():
            stack.enter_context(patching.intercept(internals.NN, "conv", _convolution))
            if backend.under_xla():  # TensorFlow's own pooling has a fast gradient already
                stack.enter_context(patching.intercept(internals.NN, "max_pool", _max_pool))
        yield


def _on_images(stock: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """A call's arguments by name, if it is on float32 images of a known size, channels last."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    x, layout = call.arguments["inputs"], call.arguments["data_format"]
    is_plain = ops.is_tensor(x) and len(x.shape) == 4 and None not in tuple(x.shape)[1:]
    is_plain = is_plain and keras.backend.standardize_dtype(x.dtype) == "float32"
    is_last = (layout or keras.config.image_data_format()) == "channels_last"
    return call.arguments if is_plain and is_last else None


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value)


def _convolution(stock: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    given = _on_images(stock, args, kwargs)
    # A kernel that is no weight may have been computed from the input.
    if given is None or not isinstance(given["kernel"], keras.Variable):
        return stock(*args, **kwargs)
    x, kernel = given.pop("inputs"), ops.stop_gradient(ops.convert_to_tensor(given.pop("kernel")))
    sizes = zip(x.shape[1:], kernel.shape, _pair(given["strides"]))
    down, across = (Axis(*each, given["padding"].lower() == "same") for each in sizes)
    channels, area = x.shape[3], down.hops * down.stride * across.hops * across.stride
    is_dense = kernel.shape[2] == channels and _pair(given["dilation_rate"]) == (1, 1)
    gains = area * channels <= MOST_PATCH_VALUES and (channels == 1 or backend.under_xla())
    if not (is_dense and gains and kernel.dtype == x.dtype):
        return stock(*args, **kwargs)
    pull_back = backend.fused(_gradient_by_patches(kernel, down, across))
    return ops.custom_gradient(
        lambda x: (stock(x, kernel, **given), lambda upstream: pull_back(upstream))
    )(x)


def _max_pool(stock: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if given := _on_images(stock, args, kwargs):
        x, size = given["inputs"], _pair(given["pool_size"])
        is_small = size == _pair(given["strides"] or size) == (2, 2) and min(x.shape[1:3]) > 1
        if is_small and (given["padding"] == "valid" or x.shape[1] % 2 == x.shape[2] % 2 == 0):
            return _small_pool(tuple(x.shape)[1:])(x)
    return stock(*args, **kwargs)


class Axis(NamedTuple):
    """A convolution along one spatial axis."""

    size: int
    width: int
    stride: int
    same: bool

    @property
    def outputs(self) -> int:
        return -(-(self.size if self.same else self.size - self.width + 1) // self.stride)

    @property
    def before(self) -> int:
        """The padding ahead of the input."""
        return max((self.outputs - 1) * self.stride + self.width - self.size, 0) // 2

    @property
    def hops(self) -> int:
        """The kernel's width in strides."""
        return -(-self.width // self.stride)


def _gradient_by_patches(kernel: Tensor, down: Axis, across: Axis) -> Kernel:
    """One matrix product gives every patch, and XLA pastes them together in one pass."""
    _, _, channels, filters = kernel.shape
    axes, outputs = (down, across), (down.outputs, across.outputs)
    height, width = ((each.outputs + each.hops - 1) * each.stride for each in axes)
    spare = [(0, each.hops * each.stride - each.width) for each in axes]
    weights = ops.pad(kernel, (*spare, (0, 0), (0, 0)))
    weights = ops.reshape(weights, (down.hops, down.stride, across.hops, -1, filters))
    weights = ops.reshape(ops.swapaxes(weights, 1, 2), (-1, filters))
    hops = list(itertools.product(range(down.hops), range(across.hops)))
    cell = (down.stride, across.stride * channels)

    def pull_back(upstream: Tensor) -> Tensor:
        planes = ops.matmul(weights, ops.transpose(ops.reshape(upstream, (-1, filters))))
        planes = ops.reshape(planes, (len(hops), *cell, -1, *outputs))
        pasted = sum(
            ops.pad(planes[n], (*[(0, 0)] * 3, (i, down.hops - 1 - i), (j, across.hops - 1 - j)))
            for n, (i, j) in enumerate(hops)
        )
        x = ops.reshape(ops.transpose(pasted, (2, 3, 0, 4, 1)), (-1, height, width, channels))
        x = x[:, down.before :, across.before :][:, : down.size, : across.size]
        unread = [(0, each.size - size) for each, size in zip(axes, x.shape[1:])]
        return ops.pad(x, ((0, 0), *unread, (0, 0)))

    return pull_back


def _small_pool(shape: tuple[int, ...]) -> Kernel:
    """2x2 max-pooling whose gradient is one pass. As usual, the first of equals wins."""
    height, width, channels = shape[0] // 2, shape[1] // 2, shape[2]

    def pool(x: Tensor) -> tuple[Tensor, Kernel]:
        x = ops.reshape(x[:, : 2 * height, : 2 * width], (-1, 2, width, 2, channels))
        a, b, c, d = (x[:, i : i + 1, :, j : j + 1] for i, j in itertools.product((0, 1), repeat=2))
        upper, lower = ops.maximum(a, b), ops.maximum(c, d)

        def route(upstream: Tensor) -> Tensor:
            winner = ops.where(lower > upper, 2 + ops.cast(d > c, "int8"), ops.cast(b > a, "int8"))
            wins = winner == ops.convert_to_tensor(np.arange(4, dtype="int8").reshape(2, 1, 2, 1))
            upstream = ops.reshape(upstream, (-1, 1, width, 1, channels))
            routed = ops.where(wins, upstream, ops.zeros((), upstream.dtype))
            routed = ops.reshape(routed, (-1, 2 * height, 2 * width, channels))
            return ops.pad(routed, ((0, 0), (0, shape[0] % 2), (0, shape[1] % 2), (0, 0)))

        return ops.reshape(ops.maximum(upper, lower), (-1, height, width, channels)), route

    return ops.custom_gradient(pool)
