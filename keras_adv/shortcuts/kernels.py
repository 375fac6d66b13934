"""Layers that are cheaper on a CPU, most of them in their input gradients.

Weights get no gradient: on JAX, a custom gradient may not close over one that is being trained.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_adv import backend
from keras_adv.backend import Tensor

Kernel = Callable[[Tensor], Tensor]


MOST_PATCH_VALUES = 32  # past this, writing out every patch costs more than it saves
GREY_RUN = 4  # pixels of a one-channel image that are read as the channels of one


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

    def taps(self, pixels: np.ndarray, period: int) -> tuple[np.ndarray, tuple[int, int]]:
        """The kernel's index for each output near these pixels, or its width where there is none.

        With it comes the padding of the outputs that lets the pattern repeat over the input.
        """
        places, repeats = pixels + self.before, -(-(self.size - min(pixels[0], 0)) // period)
        first, last = (
            -(max(self.width - 1 - places[0], 0) // self.stride),
            places[-1] // self.stride,
        )
        taps = places - self.stride * np.arange(first, last + 1)[:, None]
        after = (repeats - 1) * period // self.stride + last + 1 - self.outputs
        return np.where((taps >= 0) & (taps < self.width), taps, self.width), (-first, after)


def convolution(kernel: Tensor, bias: Tensor | None, down: Axis, across: Axis) -> Kernel | None:
    """This convolution with its cheapest input gradient, or `None` if that is the stock one."""
    kernel, bias = ops.stop_gradient(kernel), None if bias is None else ops.stop_gradient(bias)
    channels, area = kernel.shape[2], down.hops * down.stride * across.hops * across.stride
    if area * channels <= MOST_PATCH_VALUES:
        pull_back = backend.fused(_gradient_by_patches(kernel, down, across))
    elif backend.under_xla() or channels <= 4 or (channels <= 16 and down.stride > 1):
        pull_back = _gradient_by_convolutions(kernel, down, across)
    else:
        return None
    forward = _forward(kernel, bias, down, across)
    return ops.custom_gradient(lambda x: (forward(x), lambda upstream: pull_back(upstream)))


def _forward(kernel: Tensor, bias: Tensor | None, down: Axis, across: Axis) -> Kernel:
    """Eigen, which convolves where oneDNN does not, reads a grey image one value at a time."""
    _, _, channels, filters = kernel.shape
    if channels == 1 and across.stride <= 2:
        is_narrow = filters * GREY_RUN // across.stride <= 32  # XLA's gain ends here
        if is_narrow if backend.under_xla() else not backend.uses_onednn():
            return _forward_by_runs(kernel, bias, down, across)
    strides, padding = (down.stride, across.stride), "same" if down.same else "valid"
    return lambda x: backend.add_bias(_convolve(x, kernel, strides, padding), bias)


def _forward_by_runs(kernel: Tensor, bias: Tensor | None, down: Axis, across: Axis) -> Kernel:
    """Reads a run of pixels as channels, and writes the outputs for that run as more filters."""
    height, _, _, filters = kernel.shape
    shifts = range(0, GREY_RUN, across.stride)
    reach = -(-(shifts[-1] + across.width) // GREY_RUN)  # in runs
    spare = reach * GREY_RUN - across.width
    shifted = [ops.pad(kernel, ((0, 0), (n, spare - n), (0, 0), (0, 0))) for n in shifts]
    weights = ops.reshape(ops.concatenate(shifted, axis=3), (height, reach, GREY_RUN, -1))
    bias = None if bias is None else ops.tile(bias, [len(shifts)])
    runs = -(-across.outputs // len(shifts))
    rows, columns = (down.outputs - 1) * down.stride + height, (runs + reach - 1) * GREY_RUN

    def forward(x: Tensor) -> Tensor:
        x = ops.reshape(x, (-1, down.size, across.size))[:, :rows, :columns]
        ends = [
            (axis.before, full - axis.before - size)
            for axis, full, size in zip((down, across), (rows, columns), x.shape[1:])
        ]
        x = ops.reshape(ops.pad(x, ((0, 0), *ends)), (-1, rows, columns // GREY_RUN, GREY_RUN))
        x = backend.add_bias(_convolve(x, weights, (down.stride, 1)), bias)
        x = ops.reshape(x, (-1, runs * len(shifts) * filters))[:, : across.outputs * filters]
        return ops.reshape(x, (-1, down.outputs, across.outputs, filters))

    return forward


def _gradient_by_convolutions(kernel: Tensor, down: Axis, across: Axis) -> Kernel:
    """Forward convolutions, one for each row within a stride.

    Each writes a run of pixels as that many more channels: the usual gradient wastes most of a
    vector register on an input with few. XLA also runs only this form at full speed in a loop.
    """
    _, _, channels, filters = kernel.shape
    hop = max(16 // (channels * across.stride), 1) if channels <= 4 else 1
    run, skip = hop * across.stride, across.before % across.stride
    columns, sides = across.taps(np.arange(run) - skip, run)
    wide = ops.take(ops.pad(kernel, ((0, 1), (0, 1), (0, 0), (0, 0))), columns.ravel(), axis=1)
    wide = ops.reshape(wide, (-1, len(columns), run * channels, filters))
    phases = [down.taps(np.array([row]), down.stride) for row in range(down.stride)]
    backward = [ops.swapaxes(ops.take(wide, taps[:, 0], axis=0), 2, 3) for taps, _ in phases]

    def pull_back(upstream: Tensor) -> Tensor:
        rows = [
            _convolve(ops.pad(upstream, ((0, 0), ends, sides, (0, 0))), weights, (1, hop))
            for weights, (_, ends) in zip(backward, phases)
        ]
        shape = (-1, rows[0].shape[1] * len(rows), rows[0].shape[2] * run, channels)
        pixels = ops.reshape(ops.stack(rows, axis=2) if len(rows) > 1 else rows[0], shape)
        return pixels[:, : down.size, skip : skip + across.size]

    return pull_back


def _convolve(
    x: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str = "valid"
) -> Tensor:
    return ops.conv(x, kernel, strides, padding, "channels_last")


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


def max_pool(shape: tuple[int, ...]) -> Kernel:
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


def dense(kernel: Tensor) -> Kernel:
    """XLA would otherwise transpose the kernel at every step of a loop."""
    kernel = ops.stop_gradient(kernel)
    backward = ops.transpose(kernel)
    return ops.custom_gradient(
        lambda x: (ops.matmul(x, kernel), lambda upstream: ops.matmul(upstream, backward))
    )
