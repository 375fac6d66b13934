"""Noise as an attack: drawn at random, or trained with a Keras optimizer."""

import math
from typing import Any

import keras
from keras import ops

from keras_adv import arguments, internals, rows
from keras_adv.attacks.iterative import IterativeAttack
from keras_adv.attacks.problem import Problem, State, Trial
from keras_adv.backend import Tensor


@keras.saving.register_keras_serializable("keras_adv")
class RandomNoise(IterativeAttack):
    """Noise that spends the whole budget with no look at the model: the harmless baseline."""

    norms = ("inf", 2)
    steps = 1
    uses_gradients = False
    needs_labels = False
    last_iterate_will_do = True

    def __init__(self, epsilon: Any, **kwargs: Any) -> None:
        for name in ("targeted", "loss", "precision"):
            if kwargs.get(name):
                raise arguments.Unused(name, "random noise does not look at the model")
        super().__init__(epsilon, **kwargs)

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        return problem.begin(problem.region.random(key, on_surface=True))

    def step(self, problem: Problem, state: State, index: Tensor, key: Tensor) -> State:
        return state


class StatelessUpdate:
    """A Keras optimizer's update rule as a pure function, for a batch of any shape.

    `stateless_apply` would not do: TensorFlow lacks it, and it fixes the shape.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self.optimizer = type(optimizer).from_config(optimizer.get_config())
        self.noise = keras.Variable("zeros", (1, 1, 1), "float32", name="noise")
        self.optimizer.build([self.noise])
        self.slots = [each for each in self.optimizer.variables if len(each.shape)]
        self.optimizer._get_variable_index = lambda _: 0
        self.optimizer.assign = self._assign
        self.optimizer.assign_add = lambda each, value: self._assign(each, each.value + value)
        self.optimizer.assign_sub = lambda each, value: self._assign(each, each.value - value)

    def _assign(self, variable: keras.Variable, value: Tensor) -> None:
        internals.get_stateless_scope().add_update((variable, value))

    def first_slots(self, noise: Tensor) -> list[Tensor]:
        initial = [each.value for each in self.slots]
        shaped = self(noise, ops.ones_like(noise), initial, 0)[1]
        zeros = rows.zeros(noise)
        return [a + ops.zeros_like(b) + rows.spread(zeros, b) for a, b in zip(initial, shaped)]

    def __call__(
        self, noise: Tensor, gradient: Tensor, slots: list[Tensor], index: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        optimizer, counter = self.optimizer, self.optimizer._iterations
        values = [(self.noise, rows.flatten(noise)[:, None]), *zip(self.slots, slots)]
        with internals.scratch_scope([*values, (counter, ops.cast(index, counter.dtype))]):
            (gradient,) = optimizer._clip_gradients([rows.flatten(gradient)[:, None]])
            if decay := optimizer.weight_decay:
                rate = ops.cast(optimizer.learning_rate, "float32")
                self._assign(self.noise, self.noise.value * (1 - decay * rate))
            optimizer.update_step(gradient, self.noise, optimizer.learning_rate)
            return ops.reshape(self.noise.value, ops.shape(noise)), [s.value for s in self.slots]


@keras.saving.register_keras_serializable("keras_adv")
class OptimizedNoise(IterativeAttack):
    """Trains a noise tensor with a Keras optimizer, and clips it to the budget after each step.

    Args:
        epsilon: The budget, in the units of the model's input.
        optimizer: Any Keras optimizer; it is copied, never changed. By default Adam, at a rate
            that moves each feature a quarter of its budget in a step.
        steps: How many updates to make.
        **kwargs: The keywords of `Attack`.
    """

    norms = ("inf", 2)
    last_iterate_will_do = True
    starts_at_input = True
    traced_options = ("_update",)
    moves_have_state = True

    def __init__(
        self, epsilon: Any, *, optimizer: Any = None, steps: int = 40, **kwargs: Any
    ) -> None:
        super().__init__(epsilon, **kwargs)
        self.steps = arguments.check_count("steps", steps)
        self._in_epsilons = optimizer is None
        if optimizer is None:
            optimizer = keras.optimizers.Adam(0.25, epsilon=1e-20)
        optimizer = keras.optimizers.get(optimizer)
        for name in ("use_ema", "gradient_accumulation_steps"):
            if getattr(optimizer, name):
                rest = type(optimizer).from_config({**optimizer.get_config(), name: None})
                raise arguments.Unused(name, "noise takes only plain updates", optimizer=rest)
        self._update = StatelessUpdate(optimizer)

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        center = problem.region.center
        return problem.begin(center, slots=[self._update.first_slots(each) for each in center])

    def move(
        self, problem: Problem, state: State, trial: Trial, index: Tensor, key: Tensor
    ) -> State:
        assert trial.gradient is not None
        point, slots = [], []
        for ball, x, gradient, old in zip(
            problem.region.balls, trial.point, trial.gradient, state["slots"]
        ):
            noise = x - ball.center
            moved, new = self._update(
                noise, -ops.clip(gradient, -1e15, 1e15) * ball.mask, old, index
            )
            if self._in_epsilons:
                features = 1 if ball.is_box else math.prod(ops.shape(x)[1:])
                moved = (
                    noise + (moved - noise) * ball.epsilon / ops.cast(features, "float32") ** 0.5
                )
            point.append(ball.project(ball.center + moved))
            slots.append(new)
        state = problem.record(state, trial)
        return state | {"point": point, "slots": slots}
