"""Where a batch may go: a ball for each input, with the geometry of its norm."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Key, Tensor, Tree, backend
from keras_adv.threats.inputs import Point, perturbable, with_perturbed

TINY = 1e-30


class Limits(NamedTuple):
    """The numbers of a ball, which broadcast against its input and change with no new trace."""

    epsilon: Tensor
    low: Tensor
    high: Tensor
    mask: Tensor  # 1 where a feature may change


class Ball:
    """The inputs within `epsilon` of `center`, within the bounds, and equal to it off the mask."""

    def __init__(self, center: Tensor, limits: Limits) -> None:
        self.center, self.limits = center, limits
        self.epsilon, low, high, self.mask = map(ops.convert_to_tensor, limits)
        # The bounds, widened to hold the data and closed on fixed features.
        self.floor = ops.minimum(center, ops.where(self.mask > 0, low, math.inf))
        self.ceiling = ops.maximum(center, ops.where(self.mask > 0, high, -math.inf))
        self.low = ops.maximum(self.floor, center - self.epsilon)
        self.high = ops.minimum(self.ceiling, center + self.epsilon)
        self.has_room = rows.largest(self.high - self.low) > 0

    def length(self, offset: Tensor) -> Tensor:
        """One length for each example, shaped to broadcast against `offset`."""
        raise NotImplementedError

    def steepest(self, x: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        """The step from `x`, `size` epsilons long, that gains most along `gradient`."""
        raise NotImplementedError

    def ascent(self, x: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        """A step like `steepest` for a run of steps, which the ball's walls must not stall."""
        return self.steepest(x, gradient, size)

    def project(self, x: Tensor) -> Tensor:
        """The point of the ball that stands for `x`."""
        return ops.minimum(ops.maximum(x, self.low), self.high)

    def clip(self, x: Tensor) -> Tensor:
        """`x` within the bounds and the mask, however far from the center."""
        return ops.clip(x, self.floor, self.ceiling)

    def random(self, key: Key, on_surface: bool = False) -> Tensor:
        return self.project(self.center + self.noise(key, on_surface))

    def noise(self, key: Key, on_surface: bool = False) -> Tensor:
        """A random offset within epsilon, which takes no heed of the bounds."""
        (way, reach), shape = backend.split(key, 2), ops.shape(self.center)
        offset = self.epsilon * self.unit(self._direction(way, shape) * self.mask)
        return (
            offset
            if on_surface
            else offset * rows.spread(backend.uniform(reach, shape[:1]), offset)
        )

    def _direction(self, key: Key, shape: Any) -> Tensor:
        """Noise that is uniform on the sphere once it is scaled to length 1."""
        return backend.normal(key, shape)

    def unit(self, offset: Tensor) -> Tensor:
        # Dividing by the largest entry first keeps the squares of tiny gradients from underflowing.
        offset = offset / ops.maximum(rows.largest(ops.abs(offset), keepdims=True), TINY)
        return offset / ops.maximum(self.length(offset), TINY)


class Box(Ball):
    """The L-infinity ball."""

    def length(self, offset: Tensor) -> Tensor:
        return rows.largest(ops.abs(offset), keepdims=True)

    def steepest(self, x: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        return size * self.epsilon * ops.sign(gradient)

    def noise(self, key: Key, on_surface: bool = False) -> Tensor:
        unit = 2 * backend.uniform(key, ops.shape(self.center)) - 1
        return self.epsilon * self.mask * (ops.sign(unit) if on_surface else unit)


class L2Ball(Ball):
    def length(self, offset: Tensor) -> Tensor:
        return ops.sqrt(rows.total(offset * offset, keepdims=True))

    def steepest(self, x: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        # An overflow still has a sign.
        return size * self.epsilon * self.unit(ops.clip(gradient, -1e30, 1e30) * self.mask)

    def ascent(self, x: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        is_free = ops.where(gradient > 0, x < self.ceiling, x > self.floor)
        return self.steepest(x, ops.where(is_free, gradient, 0.0), size)

    def project(self, x: Tensor) -> Tensor:
        # Clipping first spends none of the budget on what the bounds would cut off.
        offset = self.clip(x) - self.center
        share = ops.minimum(self.epsilon / ops.maximum(self.length(offset), TINY), 1.0)
        return super().project(self.center + share * offset)


class L1Ball(Ball):
    def length(self, offset: Tensor) -> Tensor:
        return rows.total(ops.abs(offset), keepdims=True)

    def _direction(self, key: Key, shape: Any) -> Tensor:
        noise = 2 * backend.uniform(key, shape) - 1
        return -ops.sign(noise) * ops.log(ops.maximum(1 - ops.abs(noise), 1e-7))  # Laplace

    def _room(self, x: Tensor, way: Tensor) -> Tensor:
        return ops.where(way > 0, self.ceiling - x, x - self.floor)

    def steepest(self, x: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        """Moves the steepest features as far as their bounds allow, until the step is spent."""
        size = size * self.epsilon
        room = rows.flatten(ops.minimum(self._room(x, gradient), size))
        order = ops.argsort(-rows.flatten(ops.abs(gradient)), axis=1)
        room = ops.take_along_axis(room, order, axis=1)
        moves = ops.clip(size - (ops.cumsum(room, axis=1) - room), 0.0, room)
        moves = ops.take_along_axis(moves, ops.argsort(order, axis=1), axis=1)
        return ops.sign(gradient) * ops.reshape(moves, ops.shape(gradient))

    def ascent(self, x: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        """Pushes evenly on the features that the best use of the whole budget would move.

        Projection takes the same amount off every feature, so it leaves these as they are once
        they are in place, and wears the others away. A pull toward that place shares the budget
        out among them.
        """
        best = self.steepest(self.center, gradient, 1.0)
        lack = ops.where(best != 0, best - (x - self.center), 0.0)
        return size * (self.epsilon * self.unit(ops.sign(best)) + lack)

    def project(self, x: Tensor) -> Tensor:
        """The exact projection onto ball and box together (Croce and Hein, 2021).

        It is `clip(|offset| - t, 0, room)` for the least `t` that fits, found by bisection.
        """
        offset = x - self.center
        size, room = ops.abs(offset), self._room(self.center, offset)

        def fits(threshold: Tensor) -> Tensor:
            return self.length(ops.clip(size - threshold, 0.0, room)) <= self.epsilon

        def halve(_: Tensor, ends: list[Tensor]) -> list[Tensor]:
            middle = (ends[0] + ends[1]) / 2
            enough = fits(middle)
            return [ops.where(enough, ends[0], middle), ops.where(enough, middle, ends[1])]

        most = rows.largest(size, keepdims=True)
        threshold = backend.repeat(24, halve, [0 * most, most])[1]  # enough to exhaust float32
        threshold = ops.where(fits(0.0), 0.0, threshold)
        return super().project(
            self.center + ops.sign(offset) * ops.clip(size - threshold, 0.0, room)
        )


BALLS: dict[str | int, type[Ball]] = {"inf": Box, 2: L2Ball, 1: L1Ball}
_SPELLINGS: dict[Any, str | int] = {math.inf: "inf", 2: 2, 1: 1}
_SPELLINGS |= {f"{prefix}{norm}": norm for norm in BALLS for prefix in ("", "l")}


def norm_named(name: Any) -> str | int:
    norm = _SPELLINGS.get(name.lower() if isinstance(name, str) else name)
    if norm is None:
        raise ValueError(f'Expected `norm` to be "inf", 2 or 1. Received: {name!r}')
    return norm


class Region:
    """A ball round each input of the batch `x` that can be attacked."""

    def __init__(self, x: Tree, norm: str | int, limits: list[Limits]) -> None:
        self.x, self.norm = x, norm
        self.center = [ops.stop_gradient(ops.cast(each, "float32")) for each in perturbable(x)]
        self.balls = list(map(BALLS[norm], self.center, limits))

    def inputs(self, point: Point) -> Tree:
        """`point` among the fixed inputs, in the structure of `x`."""
        return with_perturbed(self.x, point)

    def project(self, point: Point) -> Point:
        return [ball.project(each) for ball, each in zip(self.balls, point)]
