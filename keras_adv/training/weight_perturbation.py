"""Adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Callable

import keras
from keras import ops

from keras_adv.backend import Tensor, backend, internals


def loss_at_worst_weights(model: keras.Model, loss: Callable[[], Tensor], share: float) -> Tensor:
    """`loss()` with each kernel moved uphill by `share` of its norm.

    The weights themselves never move, so optimizers, averages and checkpoints see nothing of it.
    """
    kernels = [each for each in model.trainable_weights if len(each.shape) > 1]
    # In a stateless scope Keras reads regularised weights from the scope alone.
    current = [(each, ops.convert_to_tensor(each.value)) for each in model.trainable_weights]

    def loss_at(values: list[Tensor]) -> tuple[Tensor, tuple[()]]:
        with internals.scratch_scope([*current, *zip(kernels, values)]):
            return loss(), ()

    values = [value for each, value in current if len(each.shape) > 1]
    _, _, slopes = backend.gradient(loss_at, [ops.stop_gradient(each) for each in values])
    return loss_at(
        [
            value + ops.stop_gradient(share * _norm(value) * slope / (_norm(slope) + 1e-20))
            for value, slope in zip(values, backend.sum_over_replicas(slopes))
        ]
    )[0]


def _norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(x * x))
