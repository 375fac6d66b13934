"""Auto-PGD (Croce and Hein, 2020, Algorithm 1)."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import arguments, losses, rows
from keras_adv.attacks.iterative import IterativeAttack
from keras_adv.attacks.problem import OnLogits, Problem, State, Trial
from keras_adv.backend import Tensor, Tree

MOMENTUM = 0.75
RISES_NEEDED = 0.75  # the share of steps between checkpoints that must raise the loss
# Checkpoints, in hundredths of the run: the gaps shrink from 22 by 3, to no less than 6.
CHECKPOINTS = np.array([0, 22, 41, 57, 70, 80, 87, 93, 99])


@keras.saving.register_keras_serializable("keras_adv")
class APGD(IterativeAttack):
    """PGD with momentum, which halves its step and returns to its best point when it stalls.

    Args:
        epsilon: The budget, in the units of the model's input.
        steps: Steps in each run.
        restarts: Runs for each target.
        targets: If not 0, aims at this many of the likeliest wrong classes in turn (APGD-T).
        **kwargs: The keywords of `Attack`. `loss` is `"crossentropy"` by default, and `"dlr"`
            with `targets`, where `"margin"` is the other choice.
    """

    norms = ("inf", 2)
    traced_options: tuple[str, ...] = ("default_loss",)

    def __init__(
        self, epsilon: Any, *, steps: int = 100, restarts: int = 1, targets: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(epsilon, **kwargs)
        self.steps = arguments.check_count("steps", steps)
        self.restarts = arguments.check_count("restarts", restarts)
        self.targets = targets and arguments.check_count("targets", targets)
        self.default_loss = "dlr" if targets else "crossentropy"
        if targets and (self.targeted or self.loss not in (None, "dlr", "margin")):
            raise ValueError(
                'With `targets`, expected `targeted=False` and the loss "dlr" or "margin". '
                f"Received: targeted={self.targeted}, loss={self.loss!r}"
            )

    @property
    def label(self) -> str:
        loss = self.loss or self.default_loss
        short = {"crossentropy": "-CE", "dlr": "-DLR", "margin": "-margin"}.get(loss, "")
        return "APGD-T" if self.targets else f"APGD{short}"

    def settings(self, x: Tree) -> dict[str, Any]:
        return {"checkpoints": np.ceil(CHECKPOINTS * self.steps / 100).astype("int32")}

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        point = problem.region.random(key, on_surface=self.norm != "inf")
        zeros = rows.zeros(point)
        lowest = zeros - losses.FAR
        state = problem.begin(
            point,
            previous=point,
            peak={"point": point, "gradient": point, "loss": lowest},
            size=zeros + 2,
            last_loss=lowest,
            rises=zeros,
            peak_at_checkpoint=lowest,
            just_halved=zeros == 0,
        )
        return state | {"rival": problem.rival(rank)} if self.targets else state

    def move(
        self, problem: Problem, state: State, trial: Trial, index: Tensor, key: Tensor
    ) -> State:
        state = problem.record(state, trial)
        here = {"point": trial.point, "gradient": trial.gradient, "loss": trial.loss}
        peak = rows.where(trial.loss > state["peak"]["loss"], here, state["peak"])
        rises = state["rises"] + ops.cast(
            (trial.loss > state["last_loss"]) & (index > 0), "float32"
        )

        checkpoints = problem.settings["checkpoints"]
        at_checkpoint = ops.any(checkpoints == index) & (index > 0)
        span = ops.cast(index - ops.max(ops.where(checkpoints < index, checkpoints, 0)), "float32")
        stuck = ~state["just_halved"] & (peak["loss"] <= state["peak_at_checkpoint"])
        halve = at_checkpoint & ((rises <= RISES_NEEDED * span) | stuck)
        size = ops.where(halve, state["size"] / 2, state["size"])
        here = rows.where(halve, peak, here)

        weight = 1 - (1 - MOMENTUM) * ops.cast(index > 0, "float32")
        point = []
        for ball, x, gradient, previous in zip(
            problem.region.balls, here["point"], here["gradient"], state["previous"]
        ):
            plain = ball.project(x + ball.ascent(x, gradient, rows.spread(size, x)))
            point.append(ball.project(x + weight * (plain - x) + (1 - weight) * (x - previous)))
        return state | {
            "point": point,
            "previous": here["point"],
            "peak": peak,
            "size": size,
            "last_loss": trial.loss,
            "rises": ops.where(at_checkpoint, 0.0, rises),
            "peak_at_checkpoint": ops.where(
                at_checkpoint, peak["loss"], state["peak_at_checkpoint"]
            ),
            "just_halved": ops.where(at_checkpoint, halve, state["just_halved"]),
        }

    def aim(self, state: State) -> OnLogits | None:
        if self.targets and self.loss != "margin":
            return functools.partial(losses.targeted_dlr, rival=state["rival"])
        return super().aim(state)
