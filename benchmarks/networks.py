"""The networks of the speed benchmarks, in terms that Keras 2 (for NSL) and Keras 3 share."""

import keras
from keras import layers

GREY, COLOUR = (28, 28, 1), (32, 32, 3)
NETWORKS = {}


def network(shape):
    return lambda body: NETWORKS.setdefault(body.__name__, (shape, body))


@network(GREY)
def mlp(x):
    return layers.Dense(256, "relu")(layers.Dense(256, "relu")(layers.Flatten()(x)))


@network(GREY)
def small_cnn(x):
    for filters in (16, 32):
        x = layers.Conv2D(filters, 4, 2, "same", activation="relu")(x)
    return layers.Dense(100, "relu")(layers.Flatten()(x))


@network(GREY)
def pool_cnn(x):
    for filters in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    return layers.Dense(128, "relu")(layers.Flatten()(x))


@network(GREY)
def bn_net(x):
    for filters, stride in ((32, 1), (32, 2), (64, 1), (64, 2)):
        x = layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
    return layers.GlobalAveragePooling2D()(x)


@network(COLOUR)
def resnet18(x):
    from keras_adv.runs.architectures import BODIES

    return BODIES["preact-resnet18"](x)


@network(GREY)
def transformer(x):
    x = layers.Reshape((49, 64))(layers.Conv2D(64, 4, 4)(x))
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(4, 16)(normal, normal)])
        hidden = layers.Dense(128, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(64)(hidden)])
    return layers.GlobalAveragePooling1D()(x)


@network(COLOUR)
def separable(x):
    x = layers.Conv2D(16, 3, 2, "same", activation="relu")(x)
    for filters, stride in ((32, 1), (64, 2), (64, 1)):
        x = layers.SeparableConv2D(filters, 3, stride, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
    return layers.GlobalAveragePooling2D()(x)


@network((128, 6))
def conv1d(x):
    for filters in (32, 64):
        x = layers.MaxPooling1D()(layers.Conv1D(filters, 5, padding="same", activation="relu")(x))
    return layers.Dense(64, "relu")(layers.GlobalAveragePooling1D()(x))


@network((28, 28))
def lstm(x):
    return layers.LSTM(64)(x)


@network(COLOUR)
def colour_cnn(x):
    for filters in (16, 32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    return layers.Dense(64, "relu")(layers.Flatten()(x))


@network((40,))
def table_mlp(x):
    return layers.Dense(32, "relu")(layers.Dense(64, "relu")(x))


# No choice in the package was made with these four at hand.


@network(COLOUR)
def branches(x):
    x = layers.Conv2D(16, 5, 2, "same", activation="silu")(x)
    for _ in range(2):
        paths = [layers.Conv2D(16, size, padding="same", activation="silu")(x) for size in (1, 3)]
        x = layers.AveragePooling2D(2)(layers.Concatenate()(paths))
    return layers.Flatten()(x)


@network((96, 4))
def dilated(x):
    x = layers.Conv1D(32, 1)(x)
    for rate in (1, 2, 4):
        x = x + layers.Conv1D(32, 3, padding="causal", dilation_rate=rate, activation="tanh")(x)
    return layers.GlobalMaxPooling1D()(x)


@network((20, 12))
def two_way_gru(x):
    return layers.Dense(32, "relu")(layers.Bidirectional(layers.GRU(32))(x))


@network((100,))
def residual_mlp(x):
    x = layers.Dense(128)(x)
    for _ in range(3):
        hidden = layers.Dense(256, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(128)(layers.Dropout(0.1)(hidden))
    return x


def build(name, policy="float32"):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    shape, body = NETWORKS[name]
    inputs = keras.Input(shape)
    model = keras.Model(inputs, layers.Dense(10, dtype="float32")(body(inputs)))
    keras.mixed_precision.set_global_policy("float32")
    return model
