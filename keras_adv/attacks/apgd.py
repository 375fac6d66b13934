"""Auto-PGD (Croce and Hein, 2020, Algorithm 1)."""

from typing import NamedTuple, Unpack

import keras
import numpy as np
from keras import ops

from keras_adv.arrays import rows
from keras_adv.attacks.base import Shared
from keras_adv.attacks.iterative import Feedback, IterativeAttack
from keras_adv.backend import Key, Tensor, Tree
from keras_adv.scores.losses import FAR
from keras_adv.threats.balls import Ball
from keras_adv.threats.inputs import perturbable
from keras_adv.threats.threat import ByFeature

MOMENTUM = 0.75
RISES_NEEDED = 0.75  # the share of steps between checkpoints that must raise the loss
# Checkpoints, in hundredths of the run: the gaps shrink from 22 by 3, to no less than 6.
CHECKPOINTS = np.array([0, 22, 41, 57, 70, 80, 87, 93, 99])


class State(NamedTuple):
    x: Tensor
    previous: Tensor
    peak: tuple[Tensor, Tensor, Tensor]  # the highest loss, with its point and gradient
    size: Tensor  # of a step, in epsilons
    last_loss: Tensor
    rises: Tensor  # since the last checkpoint
    peak_at_checkpoint: Tensor
    just_halved: Tensor


@keras.saving.register_keras_serializable("keras_adv")
class APGD(IterativeAttack[State]):
    """PGD with momentum, which halves its step and returns to its best point when it stalls.

    Args:
        epsilon, steps, restarts, targets: As for `IterativeAttack`. With `targets` it is APGD-T.
        **shared: The keywords of `Attack`. `loss` is `"crossentropy"` by default, and `"dlr"`
            with `targets`, where `"margin"` is the other choice.

    Example:
        >>> attack = ka.APGD(0.1, targets=9)
    """

    norms = ("inf", 2)

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        steps: int = 100,
        restarts: int = 1,
        targets: int = 0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(epsilon, steps=steps, restarts=restarts, targets=targets, **shared)
        self.default_loss = "dlr" if targets else "crossentropy"

    @property
    def label(self) -> str:
        short: dict = {"crossentropy": "-CE", "dlr": "-DLR", "margin": "-margin"}
        return "APGD" + ("-T" if self.targets else short.get(self.loss or self.default_loss, ""))

    def settings(self, x: Tree) -> list[Tree]:
        return [np.ceil(CHECKPOINTS * self.steps / 100).astype("int32") for _ in perturbable(x)]

    def start(self, ball: Ball, key: Key) -> State:
        x, zeros = ball.random(key, on_surface=self.norm != "inf"), rows.zeros(ball.center)
        lowest = zeros - FAR
        return State(x, x, (lowest, x, x), zeros + 2, lowest, zeros, lowest, zeros == 0)

    def step(self, ball: Ball, state: State, feedback: Feedback) -> State:
        loss, index, checkpoints = feedback.loss, feedback.index, feedback.setting
        here = loss, state.x, feedback.gradient
        peak = rows.where(loss > state.peak[0], here, state.peak)
        rises = state.rises + ops.cast((loss > state.last_loss) & (index > 0), "float32")

        at_checkpoint = ops.any(checkpoints == index) & (index > 0)
        span = ops.cast(index - ops.max(ops.where(checkpoints < index, checkpoints, 0)), "float32")
        stuck = ~state.just_halved & (peak[0] <= state.peak_at_checkpoint)
        halve = at_checkpoint & ((rises <= RISES_NEEDED * span) | stuck)
        size = ops.where(halve, state.size / 2, state.size)
        _, x, gradient = rows.where(halve, peak, here)

        weight = 1 - (1 - MOMENTUM) * ops.cast(index > 0, "float32")
        plain = ball.project(x + ball.ascent(x, gradient, rows.spread(size, x)))
        return State(
            x=ball.project(x + weight * (plain - x) + (1 - weight) * (x - state.previous)),
            previous=x,
            peak=peak,
            size=size,
            last_loss=loss,
            rises=ops.where(at_checkpoint, 0.0, rises),
            peak_at_checkpoint=ops.where(at_checkpoint, peak[0], state.peak_at_checkpoint),
            just_halved=ops.where(at_checkpoint, halve, state.just_halved),
        )
