"""Noise as an attack: drawn at random, or trained with a Keras optimizer."""

import math
from collections.abc import Hashable
from typing import NamedTuple, Unpack

import keras
from keras import ops

from keras_adv import arguments
from keras_adv.arrays import rows
from keras_adv.attacks.base import Shared
from keras_adv.attacks.iterative import Feedback, Iterate, IterativeAttack
from keras_adv.backend import Key, Tensor
from keras_adv.backend.internals.optimizers import StatelessUpdate
from keras_adv.threats.balls import Ball
from keras_adv.threats.threat import ByFeature


@keras.saving.register_keras_serializable("keras_adv")
class RandomNoise(IterativeAttack[Iterate]):
    """Noise that spends the whole budget with no look at the model: the harmless baseline.

    Args:
        epsilon: The budget, in the units of the model's input.
        **shared: The keywords of `Attack`, but for `targeted`, `loss` and `precision`.

    Example:
        >>> noisy = ka.RandomNoise(0.1).generate(model, x)
    """

    norms = ("inf", 2)
    uses_gradients = False
    returns_last = True

    def __init__(self, epsilon: ByFeature, **shared: Unpack[Shared]) -> None:
        for name in ("targeted", "loss", "precision"):
            if shared.get(name):
                raise arguments.Unused(name, "random noise does not look at the model")
        super().__init__(epsilon, steps=1, restarts=1, targets=0, **shared)
        self.steps = 0

    def start(self, ball: Ball, key: Key) -> Iterate:
        return Iterate(ball.random(key, on_surface=True))

    def step(self, ball: Ball, state: Iterate, feedback: Feedback) -> Iterate:
        return state


class State(NamedTuple):
    x: Tensor
    slots: list[Tensor]  # the optimizer's


@keras.saving.register_keras_serializable("keras_adv")
class OptimizedNoise(IterativeAttack[State]):
    """Trains a noise tensor with a Keras optimizer, and clips it to the budget after each step.

    Args:
        epsilon: The budget, in the units of the model's input.
        optimizer: Any Keras optimizer; it is copied, never changed. By default Adam, at a rate
            that moves each feature a quarter of its budget in a step.
        steps: How many updates to make.
        **shared: The keywords of `Attack`.

    Example:
        >>> attack = ka.OptimizedNoise(0.1, optimizer=keras.optimizers.SGD(0.01))
    """

    norms = ("inf", 2)
    returns_last = True
    starts_at_input = True

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        optimizer: keras.optimizers.Optimizer | str | None = None,
        steps: int = 40,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(epsilon, steps=steps, restarts=1, targets=0, **shared)
        self._in_epsilons = optimizer is None
        chosen = keras.optimizers.get(optimizer) or keras.optimizers.Adam(0.25, epsilon=1e-20)
        for name in ("use_ema", "gradient_accumulation_steps"):
            if getattr(chosen, name):
                rest = type(chosen).from_config({**chosen.get_config(), name: None})
                raise arguments.Unused(name, "noise takes only plain updates", optimizer=rest)
        self._update = StatelessUpdate(chosen)

    @property
    def trace_key(self) -> tuple[Hashable, ...]:
        return *super().trace_key, self._update

    def start(self, ball: Ball, key: Key) -> State:
        return State(ball.center, self._update.first_slots(rows.flatten(ball.center)[:, None]))

    def step(self, ball: Ball, state: State, feedback: Feedback) -> State:
        noise, slope = state.x - ball.center, -ops.clip(feedback.gradient, -1e15, 1e15) * ball.mask
        flat = (rows.flatten(each)[:, None] for each in (noise, slope))
        moved, slots = self._update(next(flat), next(flat), state.slots, feedback.index)
        change = ops.reshape(moved, ops.shape(noise)) - noise
        if self._in_epsilons:
            features = 1 if self.norm == "inf" else math.prod(ops.shape(noise)[1:])
            change = change * ball.epsilon / ops.cast(features, "float32") ** 0.5
        return State(ball.project(state.x + change), slots)
