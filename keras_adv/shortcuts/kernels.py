"""Convolution and pooling with cheaper input gradients on a CPU. Weights get no gradient."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_adv import backend
from keras_adv.backend import Tensor

Kernel = Callable[[Tensor], Tensor]


class _Axis(NamedTuple):
    """How a convolution's input gradient is laid out in blocks along one spatial axis."""

    taps: np.ndarray  # [neighbour, place in block] -> index into the kernel, or its size for none
    padding: tuple[int, int]
    blocks: int
    places: np.ndarray  # of each input position, counted from the start of the first block


def _plan(size: int, width: int, stride: int, same: bool, block: int) -> _Axis:
    outputs = -(-size // stride) if same else (size - width) // stride + 1
    before = max((outputs - 1) * stride + width - size, 0) // 2 if same else 0
    behind, hop = (width - 1) // stride, block // stride
    taps = np.arange(block) - stride * np.arange(-behind, hop)[:, None]
    blocks = max(-(-(size + before) // block), -(-outputs // hop))
    return _Axis(
        np.where((taps >= 0) & (taps < width), taps, width),
        (behind, blocks * hop - outputs),
        blocks,
        before + np.arange(size),
    )


def block_size(channels: int, strides: tuple[int, int]) -> int | None:
    """The side of the blocks that pay for this layer, if any do."""
    if strides[0] != strides[1] or strides[0] > 2:
        return None
    if channels <= 4:
        return 4 if channels == 1 else 2
    return strides[0] if backend.under_xla() or (strides[0] == 2 and channels <= 16) else None


def convolution(
    kernel: Tensor, shape: tuple[int, ...], stride: int, padding: str, block: int
) -> Kernel:
    """A convolution whose input gradient is a forward convolution.

    The usual gradient wastes most of each vector register when the input has few channels. This
    one writes a square block of pixels as that many more channels, and then puts them in place.
    """
    *widths, channels, filters = kernel.shape
    down, across = (_plan(*pair, stride, padding == "same", block) for pair in zip(shape, widths))
    padded = ops.pad(kernel, ((0, 1), (0, 1), (0, 0), (0, 0)))
    spread = ops.take(ops.take(padded, across.taps.ravel(), axis=1), down.taps.ravel(), axis=0)
    spread = ops.reshape(spread, (*down.taps.shape, *across.taps.shape, channels, filters))
    backward = ops.reshape(
        ops.transpose(spread, (0, 2, 5, 1, 3, 4)),
        (len(down.taps), len(across.taps), filters, block * block * channels),
    )
    (row, in_row), (column, in_column) = (
        divmod(down.places[:, None], block),
        divmod(across.places, block),
    )
    places = ((row * across.blocks + column) * block + in_row) * block + in_column

    @ops.custom_gradient
    def convolve(x: Tensor) -> tuple[Tensor, Kernel]:
        def pull_back(upstream: Tensor) -> Tensor:
            upstream = ops.pad(upstream, ((0, 0), down.padding, across.padding, (0, 0)))
            blocks = ops.conv(upstream, backward, block // stride, "valid", "channels_last")
            if block == 1:
                return blocks[:, down.places[0] :, across.places[0] :]
            pixels = ops.reshape(blocks, (-1, down.blocks * across.blocks * block**2, channels))
            return ops.take(pixels, places.astype("int32"), axis=1)

        return ops.conv(x, kernel, stride, padding, "channels_last"), pull_back

    return convolve


def max_pool(shape: tuple[int, ...]) -> Kernel:
    """2x2 max-pooling whose gradient is one pass. As usual, the first of equals wins."""
    height, width, channels = shape[0] // 2, shape[1] // 2, shape[2]

    def route(x: Tensor, upstream: Tensor) -> Tensor:
        x = ops.reshape(x[:, : 2 * height, : 2 * width], (-1, 2, width, 2, channels))
        a, b, c, d = (x[:, i : i + 1, :, j : j + 1] for i, j in itertools.product((0, 1), repeat=2))
        lower = ops.maximum(c, d) > ops.maximum(a, b)
        winner = ops.where(lower, 2 + ops.cast(d > c, "int8"), ops.cast(b > a, "int8"))
        wins = winner == ops.convert_to_tensor(np.arange(4, dtype="int8").reshape(2, 1, 2, 1))
        upstream = ops.reshape(upstream, (-1, 1, width, 1, channels))
        routed = ops.where(wins, upstream, ops.zeros((), upstream.dtype))
        routed = ops.reshape(routed, (-1, 2 * height, 2 * width, channels))
        return ops.pad(routed, ((0, 0), (0, shape[0] % 2), (0, shape[1] % 2), (0, 0)))

    @ops.custom_gradient
    def pool(x: Tensor) -> tuple[Tensor, Kernel]:
        return ops.max_pool(x, 2, 2, "valid", "channels_last"), functools.partial(route, x)

    return pool
