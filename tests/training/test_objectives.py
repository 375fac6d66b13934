"""Each objective against a NumPy statement of its formula, on a linear softmax model."""

import keras
import numpy as np
import pytest
from helpers import (
    SPARSE,
    assert_same_weights,
    fit,
    linear,
    linear_fgsm,
    mlp,
    numpy,
    softmax,
    table,
    wrap,
)
from keras import layers

import keras_adv as ka


class Shift(ka.Attack):
    def perturb(self, m, x, y=None):
        return x + self.epsilon


class Worst(ka.Objective):
    def loss(self, clean, adversarial):
        return keras.ops.maximum(clean.loss, adversarial.loss)


def entropy(p, y):
    return -np.log(p[np.arange(len(y)), y])


def divergence(p, q):
    return np.sum(p * np.log(p / q), axis=1)


def mart(p, q, y, w):
    rival = np.max(np.where(np.eye(3)[y], 0, q), axis=1)
    doubt = 1 - p[np.arange(len(y)), y]
    return np.mean(w * (entropy(q, y) - np.log(1 - rival) + 5 * divergence(p, q) * doubt))


FORMULAS = {
    "madry": (ka.Mix(1.0), lambda p, q, y, w: np.mean(w * entropy(q, y))),
    "additive": (
        ka.Additive(0.3),
        lambda p, q, y, w: np.mean(w * (entropy(p, y) + 0.3 * entropy(q, y))),
    ),
    "trades": (
        ka.TRADES(4),
        lambda p, q, y, w: np.mean(w * (entropy(p, y) + 4 * divergence(p, q))),
    ),
    "mart": (ka.MART(5), mart),
    "subclass": (Worst(), lambda p, q, y, w: max(np.mean(w * entropy(each, y)) for each in (p, q))),
}


def slope_of(function, at):
    steps = 1e-5 * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([(function(at + h) - function(at - h)) / 2e-5 for h in steps], at.shape)


@pytest.mark.parametrize(
    ("name", "share"), [*((name, 0) for name in FORMULAS), ("madry", 0.05), ("trades", 0.05)]
)
def test_loss_and_update(name, share):
    objective, formula = FORMULAS[name]
    objective = type(objective).from_config(
        {**objective.get_config(), "weight_perturbation": share}
    )
    base, kernel = linear(activation="softmax")
    base.layers[0].kernel.regularizer = keras.regularizers.L2(0.01)
    (x, y), bias = table(), base.get_weights()[1]
    weights = np.linspace(0.5, 1.5, len(x), dtype="float32")

    def data_loss(kernel):
        return formula(softmax(x @ kernel + bias), softmax((x + 0.1) @ kernel + bias), y, weights)

    kernel = kernel.astype("float64")
    uphill = slope_of(data_loss, kernel)
    worst = kernel + share * np.linalg.norm(kernel) * uphill / np.linalg.norm(uphill)
    model = wrap(base, Shift(0.1), objective, optimizer=keras.optimizers.SGD(1.0))
    loss = model.train_on_batch(x, y, sample_weight=weights)
    assert loss == pytest.approx(data_loss(worst) + 0.01 * np.sum(kernel**2), rel=1e-4)
    expected = kernel - slope_of(data_loss, worst) - 0.02 * kernel
    np.testing.assert_allclose(base.get_weights()[0], expected, atol=1e-4)


def test_training_attacks_the_compiled_loss():
    base, kernel = linear(activation="softmax")
    (x, y), bias = table(), base.get_weights()[1]
    expected = entropy(softmax(linear_fgsm(x, y, kernel, bias, 0.1) @ kernel + bias), y).mean()
    assert wrap(base, objective=ka.Mix(1.0)).train_on_batch(x, y) == pytest.approx(expected, 1e-5)


def test_trades_attacks_the_divergence_whatever_the_labels():
    (base, kernel), (x, y) = linear(units=2, activation="softmax"), table(classes=2)
    model = wrap(base, ka.PGD(0.1, steps=3, step_size=0.1), ka.TRADES())
    along = (numpy(model.perturb(x, y)) - x) * np.sign(kernel @ [1, -1])
    np.testing.assert_allclose(np.abs(along.mean(1)), 0.1, atol=1e-6)
    assert 0.2 < np.mean((along[:, 0] > 0) == y) < 0.8
    with pytest.raises(ValueError, match="random start"):
        wrap(base, ka.FGSM(0.1), ka.TRADES())


@pytest.mark.parametrize(
    ("objective", "epsilon"), [(ka.Mix(0.0), 0.1), (ka.Mix(0.5), 0.0), (ka.Mix(1.0), 0.0)]
)
def test_with_no_perturbation_training_is_plain_keras(objective, epsilon):
    def make():
        middle = layers.BatchNormalization(), layers.Dropout(0.3, seed=1)
        return mlp(*middle, kernel_regularizer="l2", activity_regularizer="l1")

    plain, base, (x, y) = make(), make(), table()
    plain.compile("adam", SPARSE)
    options = {"class_weight": {0: 1.0, 1: 2.0, 2: 0.5}, "batch_size": 16}
    logs = fit(wrap(base, ka.PGD(epsilon, steps=2), objective, optimizer="adam"), x, y, **options)
    assert logs == pytest.approx(fit(plain, x, y, **options), rel=1e-5)
    assert_same_weights(plain, base)


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_a_step_updates_statistics_once(batch_statistics):
    norm, (x, y) = layers.BatchNormalization(momentum=0.5), table()
    base = keras.Sequential([keras.Input((6,)), norm, layers.Dense(3, "softmax")])
    model = wrap(base, ka.PGD(0.0, steps=2), ka.Additive(1.0, weight_perturbation=0.01))
    model.batch_statistics = batch_statistics
    model.train_on_batch(x, y)
    np.testing.assert_allclose(numpy(norm.moving_mean), 0.5 * x.mean(0), atol=1e-6)


def test_batch_statistics_tie_an_example_to_its_batch():
    model, (x, y) = wrap(mlp(layers.BatchNormalization()), ka.FGSM(0.1, norm=2)), table()
    model.batch_statistics = True
    assert np.abs(numpy(model.perturb(x, y))[:4] - numpy(model.perturb(x[:4], y[:4]))).max() > 0.01


def test_mix_attacks_its_share_of_rows_and_picks_new_ones():
    # Row i's output is 1 if it was attacked and else 0, and its label 2**i says which it is.
    base = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    which = keras.metrics.MeanMetricWrapper(lambda y, z: keras.ops.ravel(y) * z[:, 0], name="which")
    model = wrap(base, Shift(1.0), ka.Mix(0.25), "mse", keras.optimizers.SGD(0.0), metrics=[which])
    x, y = np.zeros((8, 1), "float32"), 2.0 ** np.arange(8, dtype="float32")
    history = model.fit(x, y, batch_size=8, epochs=8, shuffle=False, verbose=0).history
    picked = [round(2 * each) for each in history["adv_which"]]
    assert {each.bit_count() for each in picked} == {2} and len(set(picked)) > 3
    assert set(history["which"]) == {0}
