"""The networks of the speed benchmark, in terms that Keras 2 (for NSL) and Keras 3 share."""

import keras
from keras import layers


def mlp(x):
    return layers.Dense(256, "relu")(layers.Dense(256, "relu")(layers.Flatten()(x)))


def small_cnn(x):
    for filters in (16, 32):
        x = layers.Conv2D(filters, 4, 2, "same", activation="relu")(x)
    return layers.Dense(100, "relu")(layers.Flatten()(x))


def pool_cnn(x):
    for filters in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    return layers.Dense(128, "relu")(layers.Flatten()(x))


def bn_net(x):
    for filters, stride in ((32, 1), (32, 2), (64, 1), (64, 2)):
        x = layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
    return layers.GlobalAveragePooling2D()(x)


def resnet18(x):
    from keras_adv.training.architectures import BODIES

    return BODIES["preact-resnet18"](x)


def transformer(x):
    x = layers.Reshape((49, 64))(layers.Conv2D(64, 4, 4)(x))
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(4, 16)(normal, normal)])
        hidden = layers.Dense(128, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(64)(hidden)])
    return layers.GlobalAveragePooling1D()(x)


def build(name, policy="float32"):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    images = keras.Input((32, 32, 3) if name == "resnet18" else (28, 28, 1))
    model = keras.Model(images, layers.Dense(10, dtype="float32")(globals()[name](images)))
    keras.mixed_precision.set_global_policy("float32")
    return model
