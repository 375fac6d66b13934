"""The built-in networks. Each takes pixels in [0, 1] and gives logits."""

from collections.abc import Callable

import keras
from keras import layers

from keras_adv.backend import Tensor, internals


def _small_cnn(x: Tensor) -> Tensor:
    for filters in (16, 32):
        x = layers.Conv2D(filters, 4, 2, "same", activation="relu")(x)
    return layers.Dense(100, "relu")(layers.Flatten()(x))


def _convolve(x: Tensor, filters: int, size: int = 3, stride: int = 1) -> Tensor:
    return layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)


def _activate(x: Tensor, activation: str = "relu") -> Tensor:
    # Keras's momentum of 0.99 leaves the statistics far behind in a short run.
    return layers.Activation(activation)(layers.BatchNormalization(momentum=0.9)(x))


def _wide_cnn(x: Tensor) -> Tensor:
    for filters, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        x = _activate(_convolve(x, filters, stride=stride), "silu")
    return layers.Dense(256, "silu")(layers.Flatten()(x))


def _residual(x: Tensor, stem: int, widths: tuple[int, ...], blocks: int) -> Tensor:
    """Pre-activation residual blocks (He et al., 2016)."""
    x = _convolve(x, stem)
    for group, filters in enumerate(widths):
        for block in range(blocks):
            stride = 2 if group and not block else 1
            active = _activate(x)
            if stride > 1 or x.shape[-1] != filters:
                x = _convolve(active, filters, 1, stride)
            branch = _convolve(_activate(_convolve(active, filters, stride=stride)), filters)
            x = layers.Add()([x, branch])
    return layers.GlobalAveragePooling2D()(_activate(x))


BODIES: dict[str, Callable[[Tensor], Tensor]] = {
    "small-cnn": _small_cnn,
    "wide-cnn": _wide_cnn,
    "preact-resnet18": lambda x: _residual(x, 64, (64, 128, 256, 512), blocks=2),
    "wide-resnet": lambda x: _residual(x, 16, (160, 320, 640), blocks=4),  # WRN-28-10
}


def build(name: str, image_shape: tuple[int, ...], classes: int) -> keras.Model:
    images = keras.Input(image_shape)
    logits = layers.Dense(classes, name="logits")(BODIES[name](images))
    return keras.Model(images, logits, name=name.replace("-", "_"))


def set_precision(model: keras.Model, policy: str) -> None:
    """Weights are float32 under any of the policies, so a model can change between them."""
    for layer in internals.layers_of(model):
        if not isinstance(layer, layers.InputLayer):
            layer.dtype_policy = policy
