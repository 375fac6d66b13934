"""The Square attack (Andriushchenko et al., 2020): random search, with no gradients."""

import math
from typing import Any, NamedTuple, Unpack

import keras
import numpy as np
from keras import ops

from keras_adv import arguments
from keras_adv.arrays import rows
from keras_adv.attacks.base import Shared
from keras_adv.attacks.iterative import Feedback, IterativeAttack
from keras_adv.attacks.problem import Trial, keep_worst
from keras_adv.backend import Key, Tensor, backend
from keras_adv.scores.losses import FAR
from keras_adv.threats.balls import TINY, Ball
from keras_adv.threats.threat import ByFeature

# The share of the image that a square covers halves after each of these queries.
HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000], "int32")


class State(NamedTuple):
    x: Tensor
    best: Trial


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

    def signs(self, key: Key, height: int = 1, width: int = 1) -> Tensor:
        noise = backend.uniform(key, (self.count, height, width, self.channels))
        return 1 - 2 * ops.cast(noise < 0.5, "float32")

    def sides(self, share: Tensor, least: int) -> list[Tensor]:
        ratio = share if 1 in (self.height, self.width) else ops.sqrt(share)
        return [
            ops.clip(ops.round(ratio * full), min(least, full), full)
            for full in (self.height, self.width)
        ]

    def window(self, key: Key, sides: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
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
class Square(IterativeAttack[State]):
    """Changes a random square of the input at each query, and keeps what raises the loss.

    It takes no gradients, so it breaks models that only hide theirs.

    Args:
        epsilon: The budget, in the units of the model's input.
        queries: Forward passes for each example in a run.
        first_share: The share of the input that the first squares cover.
        restarts, targets: As for `IterativeAttack`.
        **shared: The keywords of `Attack`.

    Example:
        >>> attack = ka.Square(0.1, queries=1000)
    """

    norms = ("inf", 2)
    uses_gradients = False
    label = property(lambda self: "Square-T" if self.targets else "Square")

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        queries: int = 5000,
        first_share: float = 0.8,
        restarts: int = 1,
        targets: int = 0,
        **shared: Unpack[Shared],
    ) -> None:
        queries = arguments.check_count("queries", queries)
        super().__init__(epsilon, steps=queries, restarts=restarts, targets=targets, **shared)
        if not 0 < first_share <= 1:
            raise ValueError(f"Expected `first_share` in (0, 1]. Received: {first_share!r}")
        self.queries, self.first_share = queries, first_share

    def start(self, ball: Ball, key: Key) -> State:
        x = (self._stripes if self.norm == "inf" else self._tiles)(Canvas(ball), key)
        return State(x, Trial([x], rows.zeros(x) - FAR, rows.zeros(x) > 0))

    def step(self, ball: Ball, state: State, feedback: Feedback) -> State:
        best = keep_worst(state.best, Trial([state.x], feedback.loss, feedback.fooled))
        halvings = ops.sum(ops.cast(feedback.index > ops.convert_to_tensor(HALVINGS), "float32"))
        change = self._repaint if self.norm == "inf" else self._move_mass
        share = self.first_share / 2**halvings
        return State(change(Canvas(ball), best.point[0], share, feedback.key), best)

    def _stripes(self, canvas: Canvas, key: Key) -> Tensor:
        low, high = canvas.image(canvas.ball.low), canvas.image(canvas.ball.high)
        return canvas.restore(ops.where(canvas.signs(key, 1, canvas.width) > 0, high, low))

    def _repaint(self, canvas: Canvas, best: Tensor, share: Tensor, key: Key) -> Tensor:
        low, high, best = map(canvas.image, (canvas.ball.low, canvas.ball.high, best))
        keys = backend.split(key, 2)
        inside, signs = canvas.window(keys[0], canvas.sides(share, 1))[0], canvas.signs(keys[1])
        # A query that changes nothing is wasted: if these signs are there already, flip them.
        changes = rows.any_of(inside & (best != ops.where(signs > 0, high, low)))
        rise = (signs > 0) == rows.spread(changes, signs)
        return canvas.restore(ops.where(inside, ops.where(rise, high, low), best))

    def _tiles(self, canvas: Canvas, key: Key) -> Tensor:
        sizes, keys = (canvas.height, canvas.width), backend.split(key, 2)
        sides = [max(size // 5, 1) for size in sizes]
        row, column = _coordinates(sizes[0], 1) % sides[0], _coordinates(sizes[1], 2) % sides[1]
        turned = canvas.signs(keys[0])[..., :1] > 0
        signs = canvas.signs(keys[1], *(-(-size // side) for size, side in zip(sizes, sides)))
        for axis, (size, side) in enumerate(zip(sizes, sides), start=1):
            signs = ops.take(signs, np.arange(size, dtype="int32") // side, axis=axis)
        shape = _dipole(row, column, [ops.array(s, "float32") for s in sides], turned, max(sizes))
        return self._on_sphere(canvas, signs * shape)

    def _move_mass(self, canvas: Canvas, best: Tensor, share: Tensor, key: Key) -> Tensor:
        """Moves the noise of one window into another, with whatever budget is unused."""
        ball, keys = canvas.ball, backend.split(key, 4)
        offset, sides = canvas.image(best - ball.center), canvas.sides(share, least=3)
        inside, row, column = canvas.window(keys[0], sides)
        either = inside | canvas.window(keys[1], sides)[0]
        turned = canvas.signs(keys[2])[..., :1] > 0
        shape = _dipole(row, column, sides, turned, max(canvas.height, canvas.width))

        def unit(image: Tensor) -> Tensor:
            image = ops.where(inside, image, 0.0)
            return image / ops.maximum(_channel_length(image), TINY)

        unused = ops.relu(ball.epsilon**2 - ball.length(offset) ** 2) / canvas.channels
        budget = ops.sqrt(_channel_length(ops.where(either, offset, 0.0)) ** 2 + unused)
        new = budget * unit(canvas.signs(keys[3]) * unit(shape) + unit(offset))
        return self._on_sphere(canvas, ops.where(either, new, offset))

    def _on_sphere(self, canvas: Canvas, offset: Tensor) -> Tensor:
        ball = canvas.ball
        offset = ball.unit(canvas.restore(offset) * ball.mask)
        return ops.clip(ball.center + ball.epsilon * offset, ball.low, ball.high)
