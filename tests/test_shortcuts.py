"""Each shortcut against the plain model, on graphs drawn at random."""

import keras
import numpy as np
import pytest
from helpers import numpy, reference_model
from keras import layers, ops

import keras_adv as ka
from keras_adv import backend
from keras_adv.scores import Victim


def outputs_and_gradient(victim, x):
    def total(point):
        outputs = victim(point[0])
        return ops.sum(ops.sin(ops.cast(outputs, "float32"))), outputs

    run = backend.compiled(lambda x: backend.gradient(total, [x])[1:], [])
    outputs, (gradient,) = run(ops.convert_to_tensor(x))
    return numpy(outputs), numpy(gradient)


def assert_same_as_plain(model, x):
    random = np.random.default_rng(0)
    model.set_weights([each + random.uniform(0, 0.1, each.shape) for each in model.get_weights()])
    plain = Victim(model)
    for ours, theirs in zip(
        outputs_and_gradient(plain.for_loop(None), x), outputs_and_gradient(plain, x)
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_and_pools(seed):
    random = np.random.default_rng(seed)
    shape = (*map(int, random.integers(24, 32, 2)), [1, 3, 2, 6][seed % 4])
    model = keras.Sequential([keras.Input(shape)])
    for _ in range(2):
        size, stride = tuple(map(int, random.integers(1, 6, 2))), int(random.integers(1, 3))
        padding, activation = str(random.choice(["same", "valid"])), [None, "relu"][seed % 2]
        model.add(layers.Conv2D(5, size, stride, padding, activation=activation, use_bias=seed < 6))
        if random.random() < 0.5:
            model.add(layers.BatchNormalization(scale=seed < 8, center=seed > 3))
        if random.random() < 0.5 and min(model.output_shape[1:3]) > 9:
            model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(3))
    x = random.random((3, *shape), "float32")
    x[:, :12, :12] = 0  # a flat patch makes ties in the pools
    assert_same_as_plain(model, x)


@pytest.mark.parametrize("training", [False, True])
def test_branches_shared_layers_nesting_and_foreign_layers(training):
    class Doubled(layers.Conv2D):
        def call(self, x):
            return 2 * super().call(x)

    images = keras.Input((8, 8, 3))
    shared, norm = layers.Conv2D(3, 3, padding="same"), layers.BatchNormalization()
    x = layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3])(images)
    x = norm(shared(norm(shared(x))))
    skip = layers.Conv2D(4, 3, dilation_rate=2, padding="same")(x)
    x = layers.BatchNormalization()(skip) + skip
    x = layers.BatchNormalization()(layers.Conv2D(4, 1)(x), training=training)
    x = keras.Sequential([Doubled(4, 3), layers.BatchNormalization(), layers.Dropout(0.5, seed=1)])(
        x
    )
    model = keras.Model(images, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)))
    assert_same_as_plain(model, np.random.default_rng(0).random((3, 8, 8, 3), "float32"))


def test_sequence_masks_survive():
    model = keras.Sequential(
        [keras.Input((4, 2)), layers.Masking(), layers.Dense(3), layers.GlobalAveragePooling1D()]
    )
    x = np.random.default_rng(0).random((3, 4, 2), "float32")
    x[:, 2:] = 0
    assert_same_as_plain(model, x)


def test_bfloat16_attacks_as_hard(fashion):
    model, (x, y) = reference_model("natural_cnn"), (each[:256] for each in fashion)
    plain, fast = (
        ka.evaluate(model, x, y, attack=ka.PGD(0.03, precision=each, seed=0)).robust.sum()
        for each in (None, "bfloat16")
    )
    assert abs(plain - fast) <= 3
