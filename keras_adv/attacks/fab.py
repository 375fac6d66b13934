"""The targeted fast adaptive boundary attack (Croce and Hein, 2020)."""

from typing import Unpack

import keras
from keras import ops

from keras_adv import arguments
from keras_adv.arrays import rows
from keras_adv.attacks.base import Shared
from keras_adv.attacks.iterative import Iterate, IterativeAttack
from keras_adv.attacks.problem import Problem, Trial
from keras_adv.backend import Key, Tensor, Tree, backend
from keras_adv.scores.losses import FAR
from keras_adv.threats.balls import TINY, Ball
from keras_adv.threats.inputs import Point
from keras_adv.threats.threat import ByFeature

MOST_BIAS = 0.1  # alpha_max: the pull toward the clean input
OVERSHOOT = 1.05  # eta
STEP_BACK = 0.9  # beta
NEWTON_STEPS = 6


def to_boundary(slope: Tensor, gap: Tensor, down: Tensor, up: Tensor, is_box: bool) -> Tensor:
    """The shortest move within the box with `slope . move = gap`, or the nearest to it.

    Each feature moves by `min(t * rate, room)`. What that gains is concave and piecewise linear
    in `t`, so Newton's method reaches the answer from below in a few steps, with no sorting.
    """
    sign = ops.sign(slope * gap)
    slope, gap, room = ops.abs(slope), ops.abs(gap), ops.where(sign > 0, up, down)
    rate = 1.0 if is_box else slope
    gain = slope * rate
    t = ops.zeros_like(gap)
    for _ in range(NEWTON_STEPS):
        free = t * rate < room
        left = gap - rows.total(ops.where(free, 0.0, slope * room), keepdims=True)
        speed = rows.total(ops.where(free, gain, 0.0), keepdims=True)
        t = ops.maximum(t, left / ops.maximum(speed, 1e-12))
    return sign * ops.minimum(t * rate, room)


def _joined(parts: Point) -> Tensor:
    flat = [rows.flatten(each) for each in parts]
    return flat[0] if len(flat) == 1 else ops.concatenate(flat, axis=1)


def _in_epsilons(balls: list[Ball], point: Point) -> Tensor:
    """All inputs side by side, in epsilons from the clean input, so that the budget is 1."""
    scaled = [(x - b.center) / ops.maximum(b.epsilon, TINY) for b, x in zip(balls, point)]
    return ops.clip(_joined(scaled), -1e6, 1e6)


@keras.saving.register_keras_serializable("keras_adv")
class FAB(IterativeAttack[Iterate]):
    """Walks along the decision boundary toward the clean input, for each of several classes.

    It returns the nearest misclassified point within the budget, or the input if it finds none.

    Args:
        epsilon: The budget, in the units of the model's input.
        steps: Steps for each target.
        targets: How many of the likeliest wrong classes to aim at.
        **shared: The keywords of `Attack`, but for `targeted` and `loss`.

    Example:
        >>> attack = ka.FAB(1.0, norm=2)
    """

    norms = ("inf", 2)
    seeks_nearest = True
    label = "FAB-T"

    def __init__(
        self, epsilon: ByFeature, *, steps: int = 100, targets: int = 9, **shared: Unpack[Shared]
    ) -> None:
        if shared.get("targeted") or shared.get("loss") is not None:
            raise ValueError("FAB picks its own targets and loss: leave out `targeted` and `loss`.")
        targets = arguments.check_count("targets", targets)
        super().__init__(epsilon, steps=steps, restarts=1, targets=targets, **shared)

    def advance(
        self, problem: Problem, states: list[Iterate], index: Tensor, key: Key
    ) -> tuple[list[Iterate], Trial]:
        """Crosses the boundary, and steps back toward the input if that fooled the model."""
        states, before = super().advance(problem, states, index, backend.fold_in(key, 0))
        center = problem.region.center
        # An example that is wrong already is its own nearest break.
        point = rows.where(before.fooled & (index == 0), center, [each.x for each in states])
        found = problem.attempt(point, backend.fold_in(key, 1))
        nearer = [clean + STEP_BACK * (x - clean) for clean, x in zip(center, point)]
        states = list(map(Iterate, rows.where(found.fooled, nearer, point)))
        return states, _by_distance(problem, found)._replace(gradient=before.gradient)

    def judge(self, problem: Problem, point: Point, key: Key) -> Trial:
        return _by_distance(problem, problem.attempt(point, key))

    def step_all(
        self, balls: list[Ball], states: list[Iterate], trial: Trial, settings: Tree, *when: Tensor
    ) -> list[Iterate]:
        """The boundary runs through all inputs at once."""
        here = _in_epsilons(balls, trial.point)
        low = _in_epsilons(balls, [ball.floor for ball in balls])
        high = _in_epsilons(balls, [ball.ceiling for ball in balls])
        slope = _joined([g * ball.epsilon * ball.mask for ball, g in zip(balls, trial.gradient)])
        slope = ops.clip(ops.where(slope == slope, slope, 0.0), -1e30, 1e30)
        scale = ops.maximum(rows.largest(ops.abs(slope), keepdims=True), TINY)
        slope, gap = slope / scale, ops.clip(-trial.loss[:, None] / scale, -1e12, 1e12)
        length, is_box = balls[0].length, self.norm == "inf"
        from_here = to_boundary(slope, gap, here - low, high - here, is_box)
        gap_at_clean = gap + rows.total(slope * here, keepdims=True)
        from_clean = to_boundary(slope, gap_at_clean, -low, high, is_box)
        near, far = length(from_here) + 1e-8, length(from_clean) + 1e-8
        bias = ops.minimum(near / (near + far), MOST_BIAS)
        moved = (1 - bias) * (here + OVERSHOOT * from_here) + bias * OVERSHOOT * from_clean

        states, first = [], 0
        for ball in balls:
            last = first + rows.flatten(ball.center).shape[1]
            offset = ops.reshape(moved[:, first:last], ops.shape(ball.center)) * ball.epsilon
            states.append(Iterate(ball.clip(ball.center + offset)))
            first = last
        return states


def _by_distance(problem: Problem, found: Trial) -> Trial:
    """Only a break within the budget counts, and a nearer one is worse."""
    balls = problem.region.balls
    distance = balls[0].length(_in_epsilons(balls, found.point))[:, 0]
    counts = found.fooled & (distance <= 1)
    point = rows.where(counts, found.point, problem.region.center)
    return Trial(point, ops.where(counts, -distance, -FAR), counts)
