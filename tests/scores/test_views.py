"""On models drawn at random, an attack's view gives the model's own outputs and gradients."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, Function, compiled, finish, numpy, softmax, spawn
from keras import layers, ops

import keras_adv as ka
from keras_adv.backend import backend
from keras_adv.scores.view import ModelView

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def convolution(random, x):
    size, stride = (tuple(map(int, random.integers(1, most, 2))) for most in (5, 3))
    padding = str(random.choice(["same", "valid"]))
    return layers.Conv2D(3, size, stride, padding, use_bias=bool(random.integers(2)))(x)


def residual(random, x):
    x = convolution(random, x)
    return layers.ReLU()(x + layers.BatchNormalization()(layers.Conv2D(3, 3, padding="same")(x)))


def pooled(random, x):
    return layers.MaxPooling2D(padding=str(random.choice(["same", "valid"])))(
        convolution(random, x)
    )


def depthwise(random, x):
    return layers.SeparableConv2D(3, 2, activation="gelu")(layers.DepthwiseConv2D(2)(x))


def steps(x):
    return layers.Reshape((x.shape[1], -1))(x)


def recurrent(random, x):
    return [layers.GRU, layers.LSTM][random.integers(2)](4)(steps(x))


def attention(random, x):
    x = layers.Dense(4)(steps(x))
    return layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x))


def masked(random, x):
    return layers.GlobalAveragePooling1D()(layers.Dense(4, "tanh")(layers.Masking()(steps(x))))


def nested(random, x):
    shared = layers.Conv2D(x.shape[-1], 3, dilation_rate=2, padding="same")
    return Function(keras.Sequential([shared, layers.Dropout(0.5)]), ops.tanh)(shared(x))


BODIES = [residual, pooled, depthwise, recurrent, attention, masked, nested]
HEADS = [
    lambda x: layers.Dense(4)(x),
    lambda x: layers.Dense(4, "softmax")(x),
    lambda x: layers.Average()([layers.Dense(4, "softmax")(x) for _ in range(3)]),
    lambda x: layers.Flatten()(layers.Softmax()(layers.Reshape((1, 4))(layers.Dense(4)(x)))),
    lambda x: layers.Dense(4, "log_softmax")(x),
    lambda x: ops.mean(layers.Softmax()(layers.Reshape((2, 4))(layers.Dense(8)(x))), 1),
]


def random_model(seed):
    random = np.random.default_rng(seed)
    images = keras.Input((*map(int, random.integers(9, 14, 2)), int(random.choice([1, 1, 3]))))
    bodies = BODIES[seed % len(BODIES)], BODIES[random.integers(len(BODIES))]
    features = layers.Concatenate()([layers.Flatten()(each(random, images)) for each in bodies])
    model = keras.Model(images, HEADS[seed % len(HEADS)](features))
    model.set_weights([each + random.uniform(0, 0.02, each.shape) for each in model.get_weights()])
    x = random.random((3, *images.shape[1:]), "float32")
    x[0, 6:] = 0  # padding for a mask, and ties for a pool
    return model, x, seed % len(HEADS) in (0, 4)


@pytest.mark.parametrize(
    "seed", [*range(7), *(pytest.param(n, marks=pytest.mark.slow) for n in range(7, 14))]
)
def test_an_attack_sees_the_models_own_outputs_and_gradients(seed):
    model, x, gives_logits = random_model(seed)

    def margin_of(logits):
        return logits[:, 0] - logits[:, 1], logits

    def own(point):
        outputs = model(point[0])
        return margin_of(outputs if gives_logits else ops.log(outputs))

    def seen(x):
        view = ModelView(model, training=False).for_gradients(None)  # with every cheaper kernel
        return backend.gradient(lambda point: margin_of(view.scores(point[0]).logits()), [x])

    _, logits, (slope,) = compiled(lambda x: backend.gradient(own, [x]))(ops.array(x))
    ways = (
        [seen, lambda x: backend.fused(seen)(x)]
        if BACKEND == "tensorflow" and seed == 1
        else [seen]
    )
    for way in ways:
        _, our_logits, (our_slope,) = compiled(way)(ops.array(x))
        np.testing.assert_allclose(softmax(numpy(our_logits)), softmax(numpy(logits)), atol=1e-5)
        np.testing.assert_allclose(
            numpy(our_slope), numpy(slope), atol=1e-4 * np.abs(numpy(slope)).max()
        )


def cnn(*middle):
    parts = [layers.Conv2D(4, 3), *middle, layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((16, 16, 1)), *parts])


def test_a_kernel_that_is_computed_from_the_input_keeps_its_gradient():
    def model(x):
        return ops.reshape(ops.conv(x, ops.reshape(x[0, :2, :2], (2, 2, 1, 1))), (1, -1))

    def slope(x):
        view = ModelView(model, training=False).for_gradients(None)
        return [
            backend.gradient(lambda p, f=f: (ops.sum(f(p[0])), ()), [x])[2][0]
            for f in (model, view)
        ]

    x = ops.array(np.random.default_rng(0).random((1, 4, 4, 1), "float32"))
    np.testing.assert_allclose(*map(numpy, compiled(slope)(x)), rtol=1e-5)


def test_an_attack_layer_trains_through_the_convolutions_that_it_attacks():
    base, images = cnn(layers.MaxPooling2D()), keras.Input((16, 16, 1))
    model = keras.Model(images, base(ka.PGD(0.1, steps=2, model=base)(images)))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = numpy(base.layers[0].kernel).copy()
    model.train_on_batch(np.random.default_rng(0).random((4, 16, 16, 1), "f"), np.arange(4) % 3)
    assert np.abs(numpy(base.layers[0].kernel) - before).max() > 0


@pytest.mark.parametrize("first", [layers.Identity, lambda: layers.Conv2D(2, 3)])
def test_a_long_generate_lands_where_a_short_one_does(first):
    model = keras.Sequential([keras.Input((16, 16, 1)), first(), layers.Flatten(), layers.Dense(2)])
    x, y = np.random.default_rng(0).random((512, 16, 16, 1), "float32"), np.arange(512) % 2
    attack = ka.PGD(0.1, random_start=False)
    np.testing.assert_allclose(
        attack.generate(model, x, y)[:8], attack.generate(model, x[:8], y[:8]), atol=1e-6
    )


RESIDUAL = """
import keras, numpy as np, keras_adv as ka
from keras import layers
images = keras.Input((28, 28, 1))
stem = layers.Conv2D(8, 3, 2, "same", activation="relu")(images)
branch = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(stem))
model = keras.Model(images, layers.Dense(10)(layers.Flatten()(layers.ReLU()(stem + branch))))
x = np.random.default_rng(0).random((512, 28, 28, 1), "float32")
y = model.predict(x, verbose=0).argmax(1)
assert ka.evaluate(model, x, y, attack=ka.APGD(1e-4, steps=200)).robust_accuracy > 0.5
"""


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="oneDNN is TensorFlow's")
def test_a_residual_network_is_evaluated_with_onednn():
    finish(spawn("-c", RESIDUAL, TF_ENABLE_ONEDNN_OPTS="1"))
