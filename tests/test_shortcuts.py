"""Each shortcut against the plain model, on graphs drawn at random."""

import keras
import numpy as np
import pytest
from helpers import numpy, reference_model
from keras import layers, ops

import keras_adv as ka
from keras_adv import backend
from keras_adv.scores import Victim
from keras_adv.shortcuts import wiring, xla


def outputs_and_gradient(make_victim, x, xla=False):
    def work(x):
        victim = make_victim()

        def total(point):
            outputs = victim(point[0])
            return ops.sum(ops.sin(ops.cast(outputs, "float32"))), outputs

        return backend.gradient(total, [x])[1:]

    run = backend.compiled(lambda x: (backend.fused(work) if xla else work)(x), [])
    outputs, (gradient,) = run(ops.convert_to_tensor(x))
    return numpy(outputs), numpy(gradient)


def assert_same_as_plain(model, x):
    random = np.random.default_rng(0)
    model.set_weights([each + random.uniform(0, 0.1, each.shape) for each in model.get_weights()])
    plain = outputs_and_gradient(lambda: Victim(model), x)
    # A model that is not rewritten may have dropout at work, which XLA draws differently.
    has_two_forms = backend.NAME == "tensorflow" and wiring.Wiring.of(model)
    for xla_too in [False, True] if has_two_forms else [False]:
        rewritten = outputs_and_gradient(lambda: Victim(model).for_loop(None), x, xla_too)
        for ours, theirs in zip(rewritten, plain):
            np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_and_pools(seed):
    random = np.random.default_rng(seed)
    shape = (*map(int, random.integers(24, 32, 2)), [1, 3, 2, 6][seed % 4])
    model = keras.Sequential([keras.Input(shape)])
    for _ in range(2):
        size = tuple(map(int, random.integers(1, 6, 2)))
        stride = tuple(map(int, random.integers(1, 5 if len(model.layers) == 0 else 3, 2)))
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


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_grey_images_read_in_runs(padding, monkeypatch):
    monkeypatch.setattr(backend, "uses_onednn", lambda: False)
    random, image = np.random.default_rng(0), keras.Input((13, 18, 1))
    shapes = [((4, 4), 2), ((3, 3), 1), ((1, 1), 2), ((2, 7), (3, 2)), ((5, 2), (2, 1)), (3, 2)]
    branches = [
        layers.Flatten()(layers.Conv2D(3, *each, padding, use_bias=number > 0)(image))
        for number, each in enumerate(shapes)
    ]
    model = keras.Model(image, layers.Concatenate()(branches))
    assert_same_as_plain(model, random.random((2, 13, 18, 1), "float32"))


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


def cnn(*middle, **options):
    convolution = layers.Conv2D(4, 3, **{"activation": "relu", **options})
    return keras.Sequential(
        [keras.Input((16, 16, 1)), convolution, *middle, layers.Flatten(), layers.Dense(3)]
    )


def test_xla_takes_only_light_stock_models():
    assert xla.repays_compiling(cnn(layers.MaxPooling2D(), layers.BatchNormalization()))
    heavy = cnn(layers.Conv2D(2048, 3))
    assert xla.runs_in_loop(heavy) and not xla.repays_compiling(heavy)
    declined = cnn()
    declined.supports_jit = False
    assert not xla.repays_compiling(declined)
    shared = layers.Conv2D(4, 1)
    for model in (
        cnn(dilation_rate=2),
        cnn(activation=lambda x: x),
        cnn(layers.Lambda(ops.abs)),
        cnn(activation=layers.Lambda(ops.abs)),
        cnn(layers.DepthwiseConv2D(3)),
        cnn(keras.Sequential([shared, shared])),
    ):
        assert not xla.runs_in_loop(model) and not xla.repays_compiling(model)


def test_the_compiled_attack_lands_where_the_plain_one_does():
    model, x = cnn(layers.MaxPooling2D()), np.random.default_rng(0).random((8, 16, 16, 1), "f")
    attack, y = ka.PGD(0.1, steps=3, random_start=False), np.arange(8) % 3
    fast, plain = (attack.generate(each, x, y) for each in (model, lambda x: model(x)))
    assert np.mean(np.abs(fast - plain) < 1e-6) > 0.99


@pytest.mark.skipif(backend.NAME != "tensorflow", reason="TensorFlow alone can do without XLA")
def test_a_loss_that_xla_cannot_compile_still_works():
    import tensorflow as tf

    def loss(y, logits):
        weight = tf.numpy_function(lambda y: np.ones(len(y), "float32"), [y], "float32")
        return keras.losses.sparse_categorical_crossentropy(y, logits, True) * tf.reduce_mean(
            weight
        )

    x, y = np.full((4, 16, 16, 1), 0.5, "float32"), np.arange(4) % 3
    found = ka.FGSM(0.1, loss=loss).generate(cnn(), x, y)
    assert np.abs(found - x).max() == pytest.approx(0.1)


def test_an_attack_layer_trains_through_rewritten_convolutions():
    base, images = cnn(layers.BatchNormalization(), activation=None), keras.Input((16, 16, 1))
    model = keras.Model(images, base(ka.PGD(0.1, steps=2, model=base)(images)))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = numpy(base.layers[0].kernel).copy()
    model.train_on_batch(np.random.default_rng(0).random((4, 16, 16, 1), "f"), np.arange(4) % 3)
    assert np.abs(numpy(base.layers[0].kernel) - before).max() > 0
