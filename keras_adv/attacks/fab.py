"""The targeted fast adaptive boundary attack (Croce and Hein, 2020)."""

from typing import Any

import keras
from keras import ops

from keras_adv import arguments, backend, losses, rows
from keras_adv.attacks.iterative import IterativeAttack
from keras_adv.attacks.problem import Problem, State, Trial
from keras_adv.backend import Tensor
from keras_adv.norms import TINY
from keras_adv.threat import Ball, Point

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
class FAB(IterativeAttack):
    """Walks along the decision boundary toward the clean input, for each of several classes.

    It returns the nearest misclassified point within the budget, or the input if it finds none.

    Args:
        epsilon: The budget, in the units of the model's input.
        steps: Steps for each target.
        targets: How many of the likeliest wrong classes to aim at.
        **kwargs: The keywords of `Attack`, but for `targeted` and `loss`.
    """

    norms = ("inf", 2)
    seeks_nearest = True

    def __init__(self, epsilon: Any, *, steps: int = 100, targets: int = 9, **kwargs: Any) -> None:
        super().__init__(epsilon, **kwargs)
        self.steps = arguments.check_count("steps", steps)
        self.targets = arguments.check_count("targets", targets)
        if self.targeted or self.loss is not None:
            raise ValueError("FAB picks its own targets and loss: leave out `targeted` and `loss`.")

    @property
    def label(self) -> str:
        return "FAB-T"

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        center = problem.region.center
        state = problem.begin(center, rival=problem.rival(rank))
        # An example that is wrong already is its own nearest break.
        return self._step_back(problem, state, problem.attempt(center, key))

    def step(self, problem: Problem, state: State, index: Tensor, key: Tensor) -> State:
        state = super().step(problem, state, index, key)
        found = problem.attempt(state["point"], backend.fold(key, 1))
        return self._step_back(problem, state, found)

    def move(
        self, problem: Problem, state: State, trial: Trial, index: Tensor, key: Tensor
    ) -> State:
        balls = problem.region.balls
        assert trial.gradient is not None
        here = _in_epsilons(balls, trial.point)
        low, high = (
            _in_epsilons(balls, [b.floor for b in balls]),
            _in_epsilons(balls, [b.ceiling for b in balls]),
        )
        slope = _joined([g * b.epsilon * b.mask for b, g in zip(balls, trial.gradient)])
        scale = ops.maximum(rows.largest(ops.abs(slope), keepdims=True), TINY)
        slope, gap = slope / scale, ops.clip(-trial.loss[:, None] / scale, -1e12, 1e12)
        norm, is_box = balls[0].norm, balls[0].is_box
        from_here = to_boundary(slope, gap, here - low, high - here, is_box)
        gap_at_clean = gap + rows.total(slope * here, keepdims=True)
        from_clean = to_boundary(slope, gap_at_clean, -low, high, is_box)
        near, far = norm.length(from_here) + 1e-8, norm.length(from_clean) + 1e-8
        bias = ops.minimum(near / (near + far), MOST_BIAS)
        moved = (1 - bias) * (here + OVERSHOOT * from_here) + bias * OVERSHOOT * from_clean

        point, first = [], 0
        for ball in balls:
            last = first + rows.flatten(ball.center).shape[1]
            offset = ops.reshape(moved[:, first:last], ops.shape(ball.center)) * ball.epsilon
            point.append(ops.clip(ball.center + offset, ball.floor, ball.ceiling))
            first = last
        return state | {"point": point}

    def _step_back(self, problem: Problem, state: State, found: Trial) -> State:
        """Keeps a misclassified point if it is within budget, and returns toward the input."""
        balls, point = problem.region.balls, found.point
        distance = balls[0].norm.length(_in_epsilons(balls, point))[:, 0]
        counts = found.fooled & (distance <= 1)
        found_within = found._replace(
            point=rows.where(counts, point, problem.region.center),
            loss=ops.where(counts, -distance, -losses.FAR),
            fooled=counts,
        )
        nearer = [b.center + STEP_BACK * (x - b.center) for b, x in zip(balls, point)]
        state = problem.record(state, found_within)
        return state | {"point": rows.where(found.fooled, nearer, point)}

    def finish(self, problem: Problem, state: State, key: Tensor) -> State:
        return state
