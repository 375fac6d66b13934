"""The geometry of each norm: its length, a random point, the steepest step and the projection.

All work on batches of offsets from the clean input. `down` and `up` are how far each feature may
fall and rise before it meets a bound; both are 0 for a feature that may not change.
"""

import math
from typing import Any

from keras import ops

from keras_adv import backend, rows
from keras_adv.backend import Tensor

TINY = 1e-30


class Norm:
    name: str | int

    def length(self, offset: Tensor) -> Tensor:
        """One length for each example, shaped to broadcast against `offset`."""
        raise NotImplementedError

    def direction(self, key: Tensor, shape: Any) -> Tensor:
        """Noise that is uniform on this norm's sphere once it is scaled to length 1."""
        raise NotImplementedError

    def steepest(self, gradient: Tensor, size: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """The step of length `size` that gains most along `gradient`."""
        raise NotImplementedError

    def slide(self, ball: Any, point: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        """A step of length `size` for a run of steps, which the ball's walls must not stall."""
        return self.steepest(gradient, size, None, None)

    def shrink(self, offset: Tensor, epsilon: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """Brings `offset` within `epsilon` and the bounds."""
        raise NotImplementedError

    def unit(self, offset: Tensor) -> Tensor:
        # Dividing by the largest entry first keeps the squares of tiny gradients from underflowing.
        offset = offset / ops.maximum(rows.largest(ops.abs(offset), keepdims=True), TINY)
        return offset / ops.maximum(self.length(offset), TINY)


class LInfinity(Norm):
    """Its ball is a box, so projection is a clip and needs nothing from here."""

    name = "inf"

    def length(self, offset: Tensor) -> Tensor:
        return rows.largest(ops.abs(offset), keepdims=True)

    def steepest(self, gradient: Tensor, size: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return size * ops.sign(gradient)


class L2(Norm):
    name = 2

    def length(self, offset: Tensor) -> Tensor:
        return ops.sqrt(rows.total(offset * offset, keepdims=True))

    def direction(self, key: Tensor, shape: Any) -> Tensor:
        return backend.normal(key, shape)

    def steepest(self, gradient: Tensor, size: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return size * self.unit(gradient)

    def slide(self, ball: Any, point: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        is_free = ops.where(gradient > 0, point < ball.ceiling, point > ball.floor)
        return size * self.unit(ops.where(is_free, gradient, 0.0))

    def shrink(self, offset: Tensor, epsilon: Tensor, down: Tensor, up: Tensor) -> Tensor:
        # Clipping first spends none of the budget on what the bounds would cut off.
        offset = ops.clip(offset, -down, up)
        return offset * ops.minimum(epsilon / ops.maximum(self.length(offset), TINY), 1.0)


class L1(Norm):
    name = 1

    def length(self, offset: Tensor) -> Tensor:
        return rows.total(ops.abs(offset), keepdims=True)

    def direction(self, key: Tensor, shape: Any) -> Tensor:
        noise = 2 * backend.uniform(key, shape) - 1
        return -ops.sign(noise) * ops.log(ops.maximum(1 - ops.abs(noise), 1e-7))  # Laplace

    def steepest(self, gradient: Tensor, size: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """Moves the steepest features as far as their bounds allow, until `size` is spent."""
        room = rows.flatten(ops.minimum(ops.where(gradient > 0, up, down), size))
        order = ops.argsort(-rows.flatten(ops.abs(gradient)), axis=1)
        room = ops.take_along_axis(room, order, axis=1)
        moves = ops.clip(size - (ops.cumsum(room, axis=1) - room), 0.0, room)
        moves = ops.take_along_axis(moves, ops.argsort(order, axis=1), axis=1)
        return ops.sign(gradient) * ops.reshape(moves, ops.shape(gradient))

    def slide(self, ball: Any, point: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        """Pushes evenly on the features that the best use of the whole budget would move.

        Projection takes the same amount off every feature, so it leaves these as they are once
        they are in place, and wears the others away. A pull toward that place shares the budget
        out among them.
        """
        down, up = ball.center - ball.floor, ball.ceiling - ball.center
        best = self.steepest(gradient, ball.epsilon, down, up)
        lack = ops.where(best != 0, best - (point - ball.center), 0.0)
        return size * (self.unit(ops.sign(best)) + lack / ops.maximum(ball.epsilon, TINY))

    def shrink(self, offset: Tensor, epsilon: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """The exact projection onto ball and box together (Croce and Hein, 2021).

        It is `clip(|offset| - t, 0, room)` for the least `t` that fits, found by bisection.
        """
        size, room = ops.abs(offset), ops.where(offset > 0, up, down)

        def fits(threshold: Tensor) -> Tensor:
            return self.length(ops.clip(size - threshold, 0.0, room)) <= epsilon

        def halve(_: Tensor, ends: list[Tensor]) -> list[Tensor]:
            middle = (ends[0] + ends[1]) / 2
            enough = fits(middle)
            return [ops.where(enough, ends[0], middle), ops.where(enough, middle, ends[1])]

        most = rows.largest(size, keepdims=True)
        threshold = backend.repeat(24, halve, [0 * most, most])[1]  # enough to exhaust float32
        threshold = ops.where(fits(0.0), 0.0, threshold)
        return ops.sign(offset) * ops.clip(size - threshold, 0.0, room)


_NORMS: dict[Any, Norm] = {
    **dict.fromkeys(["inf", "linf", math.inf], LInfinity()),
    **dict.fromkeys(["2", "l2", 2], L2()),
    **dict.fromkeys(["1", "l1", 1], L1()),
}


def get(name: Any) -> Norm:
    norm = _NORMS.get(name.lower() if isinstance(name, str) else name)
    if norm is None:
        raise ValueError(f'Expected `norm` to be "inf", 2 or 1. Received: {name!r}')
    return norm
