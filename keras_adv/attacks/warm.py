"""PGD that goes on from where it last ended (Zheng et al., 2020)."""

from typing import NamedTuple, Unpack

import keras
from keras import ops

from keras_adv import arguments
from keras_adv.arrays import rows
from keras_adv.attacks import fusion, loop
from keras_adv.attacks.base import Shared
from keras_adv.attacks.iterative import Iterate
from keras_adv.attacks.pgd import PGD
from keras_adv.attacks.problem import Problem
from keras_adv.backend import Key, Tensor, Tree, backend
from keras_adv.threats.balls import Ball
from keras_adv.threats.inputs import Point
from keras_adv.threats.threat import ByFeature


class Recalled(NamedTuple):
    """For each row, whether it is remembered, and the direction of its last perturbation."""

    known: Tensor
    directions: Point  # in epsilons, at any scale
    will_return: Tensor  # whether it is sure to come back for several epochs


@keras.saving.register_keras_serializable("keras_adv")
class WarmPGD(PGD):
    """Trains like PGD-10 at a fraction of the cost: each example's attack resumes in each epoch.

    An `AdversarialModel` remembers the perturbations, in one byte for each feature of each example.
    A batch with a row that it does not remember gets `PGD(steps=cold_steps)`, and so does any use
    outside of training.

    Args:
        epsilon: The budget, in the units of the model's input.
        steps: Steps from a remembered perturbation.
        step_size: Of those steps; by default half of `epsilon`, and all of it for L1.
        cold_steps: Steps from a random start. By default 10, but `steps + 1` in the first of five
            or more epochs on arrays, since the later ones are sure to go on with each attack.
        max_bytes: The most memory that the perturbations may take.
        **shared: The keywords of `Attack`.

    Example:
        >>> robust = ka.AdversarialModel(model, attack=ka.WarmPGD(0.1), objective=ka.Mix(1.0))
    """

    label = property(lambda self: type(self).__name__)
    length = property(lambda self: self.cold_steps)

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        steps: int = 2,
        step_size: ByFeature | None = None,
        cold_steps: int | None = None,
        max_bytes: int = 2**30,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(
            epsilon, steps=steps, step_size=step_size, random_start=True, restarts=1, **shared
        )
        self.first_steps = steps + 1 if cold_steps is None else cold_steps
        cold_steps = max(steps + 1, 10) if cold_steps is None else cold_steps
        self.cold_steps = arguments.check_count("cold_steps", cold_steps)
        self.max_bytes = arguments.check_count("max_bytes", max_bytes)
        if cold_steps < steps:
            raise ValueError(
                "Expected `cold_steps`, for rows that are not remembered, to be at least `steps`. "
                f"Received: cold_steps={cold_steps}, steps={steps}"
            )

    def settings(self, x: Tree) -> list[Tree]:
        return self.step_sizes(None, self.default_step, x)

    def run(self, problem: Problem, key: Key, *recalled: Recalled) -> tuple[Point, Tensor]:
        if not recalled:
            return super().run(problem, key)
        start_key, key = backend.split(key, 2)
        start = fusion.on_balls(problem, "resume", _resumed, *recalled, start_key)
        # All rows step together, so one that is new sets the pace.
        is_warm, will_return = ops.all(recalled[0].known), ops.all(recalled[0].will_return)
        x = problem.region.x

        def choose(warm: Tensor, first: Tensor, cold: Tensor) -> Tensor:
            return ops.where(is_warm, warm, ops.where(will_return, first, cold))

        warm = self.step_sizes(self.step_size, 1.0 if self.norm == 1 else 0.5, x)
        first = self.step_sizes(None, self.step_for(self.first_steps), x)
        problem.settings = list(map(choose, warm, first, problem.settings))
        steps = ops.cast(choose(self.steps, self.first_steps, self.cold_steps), "int32")
        return loop.climb(problem, list(map(Iterate, start)), steps, key)


def _resumed(balls: list[Ball], recalled: Recalled, key: Key) -> Point:
    offsets = [ball.epsilon * ball.unit(each) for ball, each in zip(balls, recalled.directions)]
    noise = [ball.noise(each) for ball, each in zip(balls, backend.split(key, len(balls)))]
    chosen = rows.where(recalled.known, offsets, noise)
    return [ball.project(ball.center + each) for ball, each in zip(balls, chosen)]
