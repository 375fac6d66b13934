"""The private parts of Keras's optimizers."""

import keras
from keras import ops

from keras_adv.backend.base import Tensor
from keras_adv.backend.internals import get_stateless_scope, scratch_scope


def clock(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """The step count and the rate."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return [inner._iterations, inner._learning_rate]


class StatelessUpdate:
    """A Keras optimizer's update rule as a pure function, for noise of shape (examples, 1, n).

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
        get_stateless_scope().add_update((variable, value))

    def first_slots(self, noise: Tensor) -> list[Tensor]:
        initial = [each.value for each in self.slots]
        shaped = self(noise, ops.ones_like(noise), initial, 0)[1]
        zeros = ops.zeros_like(noise[..., :1])
        return [a + ops.zeros_like(b) + zeros for a, b in zip(initial, shaped)]

    def __call__(
        self, noise: Tensor, gradient: Tensor, slots: list[Tensor], index: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        optimizer, counter = self.optimizer, self.optimizer._iterations
        values = [(self.noise, noise), *zip(self.slots, slots)]
        with scratch_scope([*values, (counter, ops.cast(index, counter.dtype))]):
            (gradient,) = optimizer._clip_gradients([gradient])
            if decay := optimizer.weight_decay:
                rate = ops.cast(optimizer.learning_rate, "float32")
                self._assign(self.noise, self.noise.value * (1 - decay * rate))
            optimizer.update_step(gradient, self.noise, optimizer.learning_rate)
            return self.noise.value, [s.value for s in self.slots]
