"""APGD on finite differences, for a model whose own gradient is dead or false."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

from keras_adv.arrays import rows
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.problem import Problem, Trial
from keras_adv.backend import Key, Tensor, backend
from keras_adv.scores import losses
from keras_adv.threats.balls import Ball, Box
from keras_adv.threats.inputs import Point

PROBES_AT_ONCE = 16  # for each example, so that a few examples still fill a batch


class EstimatedAPGD(APGD):
    """Aims at a wrong class, and asks the model what a change of each feature does.

    Args:
        epsilon: The budget, in the units of the model's input.
        probes: The most forward passes that one gradient of one input may take. An input with
            more features is probed in blocks, on a grid that shifts at every step.
        **kwargs: The keywords of `APGD`, with `targets`.
    """

    uses_gradients = False
    rows_in_a_pass = PROBES_AT_ONCE

    def __init__(self, epsilon: Any, *, probes: int, **kwargs: Any) -> None:
        super().__init__(epsilon, **kwargs)
        self.probes = probes

    def attempt(self, problem: Problem, point: Point, key: Key) -> Trial:
        gradient = [self._estimate(problem, point, number, key) for number in range(len(point))]
        return problem.attempt(point, key)._replace(gradient=gradient)

    def _estimate(self, problem: Problem, point: Point, number: int, key: Key) -> Tensor:
        ball, x = problem.region.balls[number], point[number]
        count, shape = x.shape[0], tuple(x.shape)[1:]
        key, grid_key, way_key = backend.split(backend.fold_in(key, number), 3)
        blocks, total = _blocks(shape, self.probes, grid_key)
        change, way = _probe(ball, x, way_key, in_blocks=total < math.prod(shape))
        copies = np.repeat(np.arange(count, dtype="int32"), PROBES_AT_ONCE)
        many, (point, moved) = problem.take(copies), rows.take((point, x + change), copies)
        places = rows.spread(ops.array(np.tile(np.arange(PROBES_AT_ONCE), count), "int32"), x)

        def lead(changed: Tensor) -> Tensor:
            inputs = [changed if n == number else each for n, each in enumerate(point)]
            values = losses.lead(*many.classes(many.scores(inputs, key)), many.target)
            return ops.reshape(values, (count, PROBES_AT_ONCE))

        # From a batch of the same shape, a probe that changes nothing gives exactly zero.
        start = lead(point[number])
        rounds = -(-total // PROBES_AT_ONCE)

        def probe(index: Tensor, gains: Tensor) -> Tensor:
            first = index * PROBES_AT_ONCE
            gain = lead(ops.where(blocks == first + places, moved, point[number])) - start
            return ops.slice_update(gains, ops.stack([0, first]), gain)

        gains = backend.repeat(
            rounds, probe, ops.zeros((count, rounds * PROBES_AT_ONCE), "float32")
        )
        gain = ops.reshape(ops.take(gains, ops.reshape(blocks, (-1,)), axis=1), x.shape)
        return gain * way


def _probe(ball: Ball, x: Tensor, key: Key, in_blocks: bool) -> tuple[Tensor, Tensor]:
    """Each feature's change, and what turns the gain of that change into a slope.

    A probe is as long as the attack's own moves, which also takes it over any rounding.
    """
    is_box = isinstance(ball, Box)
    reach = ball.epsilon * (1.0 if is_box else 2 / math.sqrt(math.prod(x.shape[1:])))
    low, high = ops.maximum(x - reach, ball.floor), ops.minimum(x + reach, ball.ceiling)
    if in_blocks:  # a block moves as one, or the changes within it would cancel
        way = ops.sign(backend.uniform(key, (1,)) - 0.5)
        return ops.where(way > 0, high, low) - x, way
    low, high = (ball.low, ball.high) if is_box else (low, high)
    change = ops.where(high - x >= x - low, high, low) - x
    return change, change / ops.maximum(change * change, 1e-30)


def _blocks(shape: tuple[int, ...], most: int, key: Key) -> tuple[Tensor, int]:
    """Each feature's block, and the number of blocks. The longest axes are cut coarsest."""
    sides = [1] * len(shape)

    def counts() -> Iterable[int]:
        return (-(-size // side) for size, side in zip(shape, sides))

    while math.prod(counts()) > most:
        sides[int(np.argmax(list(counts())))] += 1
    shifts = backend.uniform(key, (len(shape),))
    blocks = ops.zeros((), "int32")
    for axis, (size, side, count) in enumerate(zip(shape, sides, counts())):
        shifted = (ops.arange(size, dtype="int32") + ops.cast(shifts[axis] * side, "int32")) % size
        blocks = blocks[..., None] * count + shifted // side
    return blocks, math.prod(counts())
