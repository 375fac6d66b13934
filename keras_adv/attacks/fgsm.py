"""The attacks of a single step."""

from typing import Unpack

import keras

from keras_adv import arguments
from keras_adv.attacks.base import Attack, Shared
from keras_adv.attacks.iterative import Feedback, Iterate
from keras_adv.attacks.pgd import PGD
from keras_adv.backend import Key
from keras_adv.threats.balls import Ball
from keras_adv.threats.threat import ByFeature, check_size


@keras.saving.register_keras_serializable("keras_adv")
class FGSM(PGD):
    """The fast gradient sign method (Goodfellow et al., 2015): one step of `PGD`.

    Args:
        epsilon: The budget, in the units of the model's input.
        random_start: Whether to step from a random point within the budget (Wong et al., 2020).
        step_size: By default `epsilon`, and `1.25 * epsilon` from a random start.
        restarts: How many random starts to take the worst of.
        **shared: The keywords of `Attack`.

    Example:
        >>> attack = ka.FGSM(0.1, random_start=True)
    """

    label = Attack.label
    default_step = property(lambda self: 1.25 if self.random_start else 1.0)

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        random_start: bool = False,
        step_size: ByFeature | None = None,
        restarts: int = 1,
        **shared: Unpack[Shared],
    ) -> None:
        own: dict = {"random_start": random_start, "step_size": step_size, "restarts": restarts}
        super().__init__(epsilon, steps=1, **own, **shared)


@keras.saving.register_keras_serializable("keras_adv")
class NFGSM(FGSM):
    """Noise, then one step with no projection (de Jorge et al., 2022). For training only.

    It goes up to `(noise + 1) * epsilon` from the input, which keeps one-step training from
    collapsing, and makes it no measure of robustness at `epsilon`.

    Args:
        epsilon: The budget that the model should withstand.
        noise: The size of the noise, in epsilons.
        step_size: By default `epsilon`.
        restarts: How many draws of the noise to take the worst of.
        **shared: The keywords of `Attack`.

    Example:
        >>> robust = ka.AdversarialModel(model, attack=ka.NFGSM(0.1))
    """

    stays_within_epsilon = False
    default_step = property(lambda self: 1.0)

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        noise: float = 2.0,
        step_size: ByFeature | None = None,
        restarts: int = 1,
        **shared: Unpack[Shared],
    ) -> None:
        if "random_start" in shared:
            raise arguments.Unused("random_start", "`noise` sets where NFGSM starts")
        check_size("noise", noise)
        super().__init__(
            epsilon, random_start=noise > 0, step_size=step_size, restarts=restarts, **shared
        )
        self.noise = noise

    def start(self, ball: Ball, key: Key) -> Iterate:
        return Iterate(ball.clip(ball.center + self.noise * ball.noise(key)))

    def step(self, ball: Ball, state: Iterate, feedback: Feedback) -> Iterate:
        return Iterate(
            ball.clip(state.x + ball.steepest(state.x, feedback.gradient, feedback.setting))
        )
