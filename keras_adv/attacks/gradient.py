"""Attacks that follow the gradient with steps of a fixed length."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import arguments, backend, columns, losses
from keras_adv.attacks.iterative import IterativeAttack
from keras_adv.attacks.problem import Problem, State, Trial
from keras_adv.backend import Tensor, Tree
from keras_adv.threat import Ball, check_size, for_each_input


@keras.saving.register_keras_serializable("keras_adv")
class PGD(IterativeAttack):
    """Projected gradient descent (Madry et al., 2018).

    Args:
        epsilon: The budget, in the units of the model's input.
        steps: Steps in each run.
        step_size: By default `2.5 * epsilon / steps` (10 for L1), and at most `epsilon`.
        random_start: Whether a run starts at a random point within the budget.
        restarts: How many runs to take the worst of.
        **kwargs: The keywords of `Attack`.
    """

    last_iterate_will_do = True
    traced_options: tuple[str, ...] = ("random_start", "slides")

    def __init__(
        self,
        epsilon: Any,
        *,
        steps: int = 10,
        step_size: Any = None,
        random_start: bool = True,
        restarts: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon, **kwargs)
        self.steps = arguments.check_count("steps", steps)
        self.restarts = arguments.check_count("restarts", restarts)
        self.step_size, self.random_start = columns.plain(step_size), random_start
        self.starts_at_input = not random_start
        for each in keras.tree.flatten(self.step_size):
            if each is not None:
                check_size("step_size", each)
        if restarts > 1 and not random_start and not isinstance(self, NFGSM):
            raise arguments.Unused("restarts", "with no random start, every run is the same")

    @property
    def label(self) -> str:
        return f"{type(self).__name__}-{self.steps}"

    @property
    def slides(self) -> bool:
        return self.steps > 1

    def settings(self, x: Tree) -> dict[str, Any]:
        # Steps are kept in epsilons, so that they shrink with a ramped epsilon.
        sizes = []
        for limits, size in zip(
            self._threat.limits(x), for_each_input("step_size", self.step_size, x)
        ):
            if size is None:
                sizes.append(np.float32(self._default_step()))
            else:
                sizes.append(np.asarray(size, "float32") / np.maximum(limits.epsilon, 1e-30))
        return {"sizes": sizes}

    def _default_step(self) -> float:
        # An L1 step must also outweigh the features that earlier steps chose.
        return min((10 if self.norm == 1 else 2.5) / self.steps, 1.0)

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        region = problem.region
        return problem.begin(region.random(key) if self.random_start else region.center)

    def move(
        self, problem: Problem, state: State, trial: Trial, index: Tensor, key: Tensor
    ) -> State:
        assert trial.gradient is not None
        parts = zip(problem.region.balls, trial.point, trial.gradient, problem.settings["sizes"])
        point = [
            self._confine(ball, x + ball.ascent(x, gradient, size, self.slides))
            for ball, x, gradient, size in parts
        ]
        # The start counts only if it fools the model: a single step is always taken.
        trial = trial._replace(loss=ops.where(index > 0, trial.loss, -losses.FAR))
        return problem.record(state, trial) | {"point": point}

    def _confine(self, ball: Ball, point: Tensor) -> Tensor:
        return ball.project(point)


@keras.saving.register_keras_serializable("keras_adv")
class FGSM(PGD):
    """The fast gradient sign method (Goodfellow et al., 2015): one step of `PGD`.

    Args:
        epsilon: The budget, in the units of the model's input.
        random_start: Whether to step from a random point within the budget (Wong et al., 2020).
        step_size: By default `epsilon`, and `1.25 * epsilon` from a random start.
        **kwargs: The keywords of `Attack`.
    """

    def __init__(
        self, epsilon: Any, *, random_start: bool = False, step_size: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(epsilon, steps=1, step_size=step_size, random_start=random_start, **kwargs)

    @property
    def label(self) -> str:
        return type(self).__name__

    def _default_step(self) -> float:
        return 1.25 if self.random_start else 1.0


@keras.saving.register_keras_serializable("keras_adv")
class NFGSM(FGSM):
    """Noise, then one step with no projection (de Jorge et al., 2022). For training only.

    It goes up to `(noise + 1) * epsilon` from the input, which keeps one-step training from
    collapsing, and makes it no measure of robustness at `epsilon`.

    Args:
        epsilon: The budget that the model should withstand.
        noise: The size of the noise, in epsilons.
        step_size: By default `epsilon`.
        **kwargs: The keywords of `Attack`.
    """

    stays_within_epsilon = False
    traced_options = ("noise",)

    def __init__(
        self, epsilon: Any, *, noise: float = 2.0, step_size: Any = None, **kwargs: Any
    ) -> None:
        if "random_start" in kwargs:
            raise arguments.Unused("random_start", "`noise` sets where NFGSM starts")
        super().__init__(epsilon, step_size=step_size, **kwargs)
        check_size("noise", noise)
        self.noise, self.starts_at_input = noise, noise == 0

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        point = [
            self._confine(ball, ball.center + self.noise * ball.noise(backend.fold(key, 2 * index)))
            for index, ball in enumerate(problem.region.balls)
        ]
        return problem.begin(point)

    def _confine(self, ball: Ball, point: Tensor) -> Tensor:
        return ops.clip(point, ball.floor, ball.ceiling)
