"""Projected gradient descent."""

from collections.abc import Hashable
from typing import Any, Unpack

import keras
import numpy as np

from keras_adv import arguments, columns
from keras_adv.attacks.base import Shared
from keras_adv.attacks.iterative import Feedback, Iterate, IterativeAttack
from keras_adv.backend import Key, Tree
from keras_adv.threats.balls import Ball
from keras_adv.threats.inputs import for_each_input
from keras_adv.threats.threat import ByFeature, check_size


@keras.saving.register_keras_serializable("keras_adv")
class PGD(IterativeAttack[Iterate]):
    """Projected gradient descent (Madry et al., 2018).

    Args:
        epsilon: The budget, in the units of the model's input.
        steps: Steps in each run.
        step_size: By default `2.5 * epsilon / steps` (10 for L1), and at most `epsilon`.
        random_start: Whether a run starts at a random point within the budget.
        restarts: How many runs to take the worst of.
        **shared: The keywords of `Attack`.

    Example:
        >>> attack = ka.PGD(8 / 255, steps=20)
    """

    returns_last = True

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        steps: int = 10,
        step_size: ByFeature | None = None,
        random_start: bool = True,
        restarts: int = 1,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(epsilon, steps=steps, restarts=restarts, targets=0, **shared)
        self.step_size, self.random_start = columns.plain(step_size), random_start
        self.starts_at_input = not random_start
        for each in keras.tree.flatten(self.step_size):
            if each is not None:
                check_size("step_size", each)
        if restarts > 1 and not random_start:
            raise arguments.Unused("restarts", "with no random start, every run is the same")

    def start(self, ball: Ball, key: Key) -> Iterate:
        return Iterate(ball.random(key) if self.random_start else ball.center)

    def step(self, ball: Ball, state: Iterate, feedback: Feedback) -> Iterate:
        ascent = ball.ascent if self.length > 1 else ball.steepest
        return Iterate(ball.project(state.x + ascent(state.x, feedback.gradient, feedback.setting)))

    def settings(self, x: Tree) -> list[Tree]:
        return self.step_sizes(self.step_size, self.default_step, x)

    def step_sizes(self, asked: Any, default: float, x: Tree) -> list[Tree]:
        """In epsilons, so that they shrink with a ramped epsilon."""
        sizes = zip(for_each_input("step_size", asked, x), self._threat.limits(x))
        return [
            np.float32(default if size is None else size / np.maximum(limits.epsilon, 1e-30))
            for size, limits in sizes
        ]

    @property
    def default_step(self) -> float:
        return self.step_for(self.length)

    def step_for(self, steps: int) -> float:
        # An L1 step must also outweigh the features that earlier steps chose.
        return min((10 if self.norm == 1 else 2.5) / steps, 1.0)

    @property
    def fusion_key(self) -> Hashable:
        return None if self.norm == "inf" else super().fusion_key

    @property
    def label(self) -> str:
        return f"{type(self).__name__}-{self.steps}"
