"""The Square attack (Andriushchenko et al., 2020): random search, with no gradients."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import arguments, backend, rows
from keras_adv.attacks.iterative import IterativeAttack
from keras_adv.attacks.problem import Problem, State, Trial
from keras_adv.backend import Tensor
from keras_adv.norms import TINY
from keras_adv.threat import Ball

# The share of the image that a square covers halves after each of these queries.
HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000], "int32")


class Canvas:
    """One input seen as a batch of images, whatever its shape."""

    def __init__(self, ball: Ball) -> None:
        self.ball = ball
        shape = tuple(ball.center.shape)[1:]
        self.channels_first = len(shape) == 3 and shape[0] <= 4 < shape[2]
        if self.channels_first:
            shape = (*shape[1:], shape[0])
        elif len(shape) < 3:
            shape = (*(1, 1, *shape)[-2:], 1)
        self.height, self.width, self.channels = math.prod(shape[:-2]), *shape[-2:]
        self.count = rows.count(ball.center)

    def image(self, x: Tensor) -> Tensor:
        x = ops.transpose(x, (0, 2, 3, 1)) if self.channels_first else x
        return ops.reshape(x, (self.count, self.height, self.width, self.channels))

    def restore(self, image: Tensor) -> Tensor:
        image = ops.transpose(image, (0, 3, 1, 2)) if self.channels_first else image
        return ops.reshape(image, ops.shape(self.ball.center))

    def signs(self, key: Tensor, height: int = 1, width: int = 1) -> Tensor:
        noise = backend.uniform(key, (self.count, height, width, self.channels))
        return 1 - 2 * ops.cast(noise < 0.5, "float32")

    def sides(self, share: Tensor, least: int) -> list[Tensor]:
        ratio = share if 1 in (self.height, self.width) else ops.sqrt(share)
        return [
            ops.clip(ops.round(ratio * full), min(least, full), full)
            for full in (self.height, self.width)
        ]

    def window(self, key: Tensor, sides: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """A random window in each image: its mask, and each pixel's row and column within it."""
        corner = backend.uniform(key, (2, self.count, 1, 1, 1))
        row = _coordinates(self.height, 1) - ops.floor(corner[0] * (self.height - sides[0] + 1))
        column = _coordinates(self.width, 2) - ops.floor(corner[1] * (self.width - sides[1] + 1))
        return ((row >= 0) & (row < sides[0])) & ((column >= 0) & (column < sides[1])), row, column


def _coordinates(size: int, axis: int) -> Tensor:
    return ops.reshape(
        ops.arange(size, dtype="float32"), [size if n == axis else 1 for n in range(4)]
    )


def _channel_length(image: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(image * image, (1, 2), keepdims=True))


def _dipole(row: Tensor, column: Tensor, sides: list[Any], turned: Tensor, most: int) -> Tensor:
    """Two peaks of opposite sign side by side: the paper's eta, for L2 updates."""
    along, across = ops.where(turned, column, row), ops.where(turned, row, column)
    length, breadth = ops.where(turned, sides[1], sides[0]), ops.where(turned, sides[0], sides[1])
    half = ops.floor(length / 2)
    first = along < half
    middle = ops.where(first, ops.floor(half / 2), half + ops.floor((length - half) / 2))
    ring = ops.maximum(ops.abs(along - middle), ops.abs(across - ops.floor(breadth / 2)))
    rings = ops.floor(ops.maximum(breadth, half) / 2) + 1
    # A ring's height is the sum of 1 / k**2 from that ring outward.
    sums = np.cumsum([0, *(1 / np.arange(1, most + 2) ** 2)], dtype="float32")
    outer, inner = (ops.take(sums, ops.cast(ops.minimum(r, most), "int32")) for r in (rings, ring))
    return (2 * ops.cast(first, "float32") - 1) * ops.relu(outer - inner)


@keras.saving.register_keras_serializable("keras_adv")
class Square(IterativeAttack):
    """Changes a random square of the input at each query, and keeps what raises the loss.

    It takes no gradients, so it breaks models that only hide theirs.

    Args:
        epsilon: The budget, in the units of the model's input.
        queries: Forward passes for each example in a run.
        first_share: The share of the input that the first squares cover.
        restarts: How many runs to take the worst of.
        targets: If not 0, aims at this many of the likeliest wrong classes in turn.
        **kwargs: The keywords of `Attack`.
    """

    norms = ("inf", 2)
    uses_gradients = False
    traced_options = ("first_share", "targets")

    def __init__(
        self,
        epsilon: Any,
        *,
        queries: int = 5000,
        first_share: float = 0.8,
        restarts: int = 1,
        targets: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon, **kwargs)
        self.steps = self.queries = arguments.check_count("queries", queries)
        self.restarts = arguments.check_count("restarts", restarts)
        if not 0 < first_share <= 1:
            raise ValueError(f"Expected `first_share` in (0, 1]. Received: {first_share!r}")
        self.first_share = first_share
        self.targets = targets and arguments.check_count("targets", targets)
        if targets and (self.targeted or self.loss is not None):
            raise ValueError("With `targets`, leave out `targeted` and `loss`.")

    @property
    def label(self) -> str:
        return "Square-T" if self.targets else "Square"

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        point = []
        for index, ball in enumerate(problem.region.balls):
            draw = self._stripes if ball.is_box else self._tiles
            point.append(draw(Canvas(ball), backend.fold(key, index)))
        return problem.begin(point) | ({"rival": problem.rival(rank)} if self.targets else {})

    def move(
        self, problem: Problem, state: State, trial: Trial, index: Tensor, key: Tensor
    ) -> State:
        state = problem.record(state, trial)
        halvings = ops.sum(ops.cast(index > ops.convert_to_tensor(HALVINGS), "float32"))
        share = self.first_share / 2**halvings
        point = []
        for number, (ball, best) in enumerate(zip(problem.region.balls, state["worst"])):
            change = self._repaint if ball.is_box else self._move_mass
            point.append(change(Canvas(ball), best, share, backend.fold(key, 100 + number)))
        return state | {"point": point}

    def _stripes(self, canvas: Canvas, key: Tensor) -> Tensor:
        low, high = canvas.image(canvas.ball.low), canvas.image(canvas.ball.high)
        return canvas.restore(ops.where(canvas.signs(key, 1, canvas.width) > 0, high, low))

    def _repaint(self, canvas: Canvas, best: Tensor, share: Tensor, key: Tensor) -> Tensor:
        low, high, best = map(canvas.image, (canvas.ball.low, canvas.ball.high, best))
        inside, _, _ = canvas.window(key, canvas.sides(share, least=1))
        signs = canvas.signs(backend.fold(key, 0))
        # A query that changes nothing is wasted: if these signs are there already, flip them.
        changes = rows.any_of(inside & (best != ops.where(signs > 0, high, low)))
        rise = (signs > 0) == rows.spread(changes, signs)
        return canvas.restore(ops.where(inside, ops.where(rise, high, low), best))

    def _tiles(self, canvas: Canvas, key: Tensor) -> Tensor:
        sizes = canvas.height, canvas.width
        sides = [max(size // 5, 1) for size in sizes]
        row, column = _coordinates(sizes[0], 1) % sides[0], _coordinates(sizes[1], 2) % sides[1]
        turned = canvas.signs(backend.fold(key, 0))[..., :1] > 0
        signs = canvas.signs(key, *(-(-size // side) for size, side in zip(sizes, sides)))
        for axis, (size, side) in enumerate(zip(sizes, sides), start=1):
            signs = ops.take(signs, np.arange(size, dtype="int32") // side, axis=axis)
        tiles = signs * _dipole(
            row, column, [ops.array(s, "float32") for s in sides], turned, max(sizes)
        )
        return self._on_sphere(canvas, tiles)

    def _move_mass(self, canvas: Canvas, best: Tensor, share: Tensor, key: Tensor) -> Tensor:
        """Moves the noise of one window into another, with whatever budget is unused."""
        ball, keys = canvas.ball, [backend.fold(key, number) for number in range(4)]
        offset, sides = canvas.image(best - ball.center), canvas.sides(share, least=3)
        inside, row, column = canvas.window(keys[0], sides)
        either = inside | canvas.window(keys[1], sides)[0]
        turned = canvas.signs(keys[2])[..., :1] > 0
        shape = _dipole(row, column, sides, turned, max(canvas.height, canvas.width))

        def unit(image: Tensor) -> Tensor:
            image = ops.where(inside, image, 0.0)
            return image / ops.maximum(_channel_length(image), TINY)

        unused = ops.relu(ball.epsilon**2 - ball.norm.length(offset) ** 2) / canvas.channels
        budget = ops.sqrt(_channel_length(ops.where(either, offset, 0.0)) ** 2 + unused)
        new = budget * unit(canvas.signs(keys[3]) * unit(shape) + unit(offset))
        return self._on_sphere(canvas, ops.where(either, new, offset))

    def _on_sphere(self, canvas: Canvas, offset: Tensor) -> Tensor:
        ball = canvas.ball
        offset = ball.norm.unit(canvas.restore(offset) * ball.mask)
        return ops.clip(ball.center + ball.epsilon * offset, ball.low, ball.high)
