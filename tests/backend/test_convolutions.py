"""The forms that convolutions take on JAX give the stock gradients."""

import keras
import numpy as np
import pytest
from helpers import numpy, only_on
from keras import layers, ops

from keras_adv.backend import backend

KINDS = [
    lambda: layers.Conv2D(3, (3, 2), (2, 1), "same"),
    lambda: layers.Conv2D(2, 3, groups=2, data_format="channels_first"),
    lambda: layers.Conv2DTranspose(3, 3, 2),
    lambda: layers.DepthwiseConv2D((3, 2), 2, "same"),
    lambda: layers.DepthwiseConv2D(3, dilation_rate=2),
    lambda: layers.DepthwiseConv2D(3, depth_multiplier=2),
    lambda: layers.SeparableConv2D(3, 3, 2, data_format="channels_first"),
]


@only_on("jax")
@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_input_and_kernel_gradients(kind):
    import jax

    layer, x = KINDS[kind](), keras.random.normal((2, 6, 7, 6), seed=kind)
    layer.build(x.shape)

    def total(values):
        outputs, _ = layer.stateless_call(values[1:], [], values[0])
        return ops.sum(ops.sin(outputs)), ()

    values = [x, *(each.value for each in layer.trainable_variables)]
    stock = jax.grad(total, has_aux=True)(values)[0]
    for ours, theirs in zip(backend.gradient(total, values)[2], stock, strict=True):
        np.testing.assert_allclose(numpy(ours), numpy(theirs), atol=1e-4)
