"""A gradient is tested, and `Cascade` reaches the true figure where it fails."""

import os
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    SPARSE,
    codes,
    fit,
    linear_case,
    numpy,
    reference_model,
    reference_verdicts,
    wrap,
)
from keras import layers, ops

import keras_adv as ka
from keras_adv.attacks.estimated import EstimatedAPGD
from keras_adv.evaluation.cascade import Gaps
from keras_adv.evaluation.predictor import Predictor
from keras_adv.evaluation.verdicts import Log, Outcome, Verdicts


def behind(first, model):
    first = first if isinstance(first, layers.Layer) else layers.Lambda(first)
    return keras.Sequential([keras.Input(model.input_shape[1:]), first, model])


def with_gradient(fake):
    """The identity, with the gradient of `fake`."""
    return lambda x: ops.stop_gradient(x) + (fake(x) - ops.stop_gradient(fake(x)))


def random_wrapper(seed, shape):
    random = np.random.default_rng(seed)
    factors = [random.random(shape) > random.uniform(0.2, 0.8), random.normal(size=shape)]
    turn, rate, level = (
        int(random.integers(1, 9)),
        random.uniform(10, 1e4),
        random.uniform(0.1, 0.5),
    )
    fakes = [
        ops.relu,
        lambda x: ops.multiply(x, factors[0].astype("float32")),
        lambda x: ops.multiply(x, factors[1].astype("float32")),
        lambda x: ops.roll(x, turn, axis=1),
        lambda x: ops.sin(rate * x) / rate,
        lambda x: ops.minimum(x, level),
    ]
    return with_gradient(fakes[seed % len(fakes)])


# `KERAS_ADV_WRAPPERS=12` tries every kind on both models, which takes some minutes.
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("KERAS_ADV_WRAPPERS", 2))))
def test_cascade_sees_through_random_false_gradients(fashion, seed):
    name, epsilon = [("natural_cnn", 0.03), ("pgd_cnn", 0.1)][(seed + seed // 6) % 2]
    (x, y), model = (each[:128] for each in fashion), reference_model(name)
    wrapped = behind(random_wrapper(seed, x.shape[1:]), model)
    report = ka.evaluate(wrapped, x, y, attack=ka.Cascade(epsilon, seed=seed))
    assert abs(report.robust.sum() - reference_verdicts(f"{name}.Linf")[:128].sum()) <= 2
    assert "false_gradients" in codes(report)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "norm"), [(1, "inf"), (2, 2)])
def test_finite_differences_are_exact_on_a_linear_model(seed, norm):
    model, x, y, needed = linear_case(norm=norm)
    wrapped = behind(random_wrapper(seed, (6,)), model)
    report = ka.evaluate(wrapped, x, y, attack=ka.Cascade(0.05, norm=norm))
    np.testing.assert_array_equal(report.robust, needed > 0.05)
    assert "false_gradients" in codes(report)


def test_one_nan_leaves_the_rest_of_the_gradient_in_use():
    model, x, y, needed = linear_case()
    first = ops.array(np.eye(6, dtype="float32")[0])

    def poison(x):
        zero = x - ops.stop_gradient(x) + 1 - first  # in the first feature
        return x + first * (ops.sqrt(zero) - ops.sqrt(2 * zero))

    poisoned = behind(poison, model)
    report = ka.evaluate(poisoned, x, y, attack=ka.Cascade(0.05))
    np.testing.assert_array_equal(report.robust, needed > 0.05)
    assert "APGD-100 on near misses" in [each["attack"] for each in report.stages]
    assert "non_finite_gradients" in codes(report)


def test_an_input_with_more_features_than_probes_is_estimated_in_blocks():
    kernel = np.sign(np.indices((16, 16, 1))[0].reshape(-1, 1) - 7.5) * [0, 1]
    model = keras.Sequential([keras.Input((16, 16, 1)), layers.Flatten(), layers.Dense(2)])
    model.set_weights([kernel, np.array([1e3, 0])])
    x = np.full((2, 16, 16, 1), 0.5, "float32")
    attack = EstimatedAPGD(0.1, probes=64, steps=10, targets=1, loss="margin", seed=0)
    found = attack.generate(behind(ops.stop_gradient, model), x, np.zeros(2, int))
    assert np.all((found - x).reshape(2, -1) @ kernel[:, 1] > 0.75 * 0.1 * 256)


@pytest.mark.slow
def test_every_other_way_to_a_figure_warns(fashion):
    x, y = (each[:64] for each in fashion)
    model = behind(layers.ReLU(), reference_model("natural_cnn"))
    assert "false_gradients" in codes(ka.evaluate(model, x, y, attack=ka.FGSM(0.03)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    wrapper = wrap(model, ka.FGSM(0.03), loss=loss, optimizer=keras.optimizers.SGD(0.0))
    callbacks = [
        ka.CollapseGuard((x, y), ka.FGSM(0.03)),
        ka.AdversarialAccuracy((x, y), ka.FGSM(0.03)),
    ]
    with pytest.warns(UserWarning, match="did not predict") as caught:
        fit(wrapper, x, y, validation_data=(x, y), callbacks=callbacks)
    subjects = {
        str(each.message).split("`")[1] for each in caught if "too high" in str(each.message)
    }
    assert subjects == {"adv_", "guard_accuracy", "robust_accuracy"}


def test_validation_warns_of_rows_with_no_gradient():
    model, x, y, _ = linear_case(2)
    level = keras.Sequential(
        [keras.Input((6,)), model, layers.Lambda(lambda z: ops.clip(z, -0.1, 0.1))]
    )
    with pytest.warns(UserWarning, match="too high"):
        wrap(level, ka.FGSM(0.01, loss="margin")).evaluate(x, y, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_sound_network_with_many_kinks_passes(fashion, policy):
    keras.config.set_dtype_policy(policy)
    parts = [layers.Conv2D(4, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    hidden = [layers.Dense(64, "relu", kernel_initializer="he_normal") for _ in range(8)]
    model = keras.Sequential(
        [keras.Input((28, 28, 1)), *parts, *hidden, layers.Dense(10, "softmax")]
    )
    x = fashion[0][:32]
    y = numpy(ops.argmax(model(x), 1))
    for epsilon in (1e-4, 0.3):
        assert "false_gradients" not in codes(ka.evaluate(model, x, y, attack=ka.FGSM(epsilon)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*too high")
        wrap(model, ka.FGSM(0.03), loss=SPARSE).evaluate(x, y, verbose=0)


def gaps_of(model, x, y):
    return Gaps(Verdicts(Predictor(model, x, None, len(x), 0), Log(), x, y))


class Scripted(ka.Cascade):
    """Its checks and restarts report what they are told to, and it notes how it escalates."""

    def __init__(self, checks, restarts):
        super().__init__(0.05)
        self.checks, self.found, self.escalated = list(checks), list(restarts), []

    def _close_in(self, *args, **kwargs):
        return 0

    def _cross_check(self, gaps, queries):
        return self.checks.pop(0)

    def _restart(self, gaps):
        return self.found.pop(0)

    def _outward(self, gaps, attack, size):
        self.escalated.append(attack.label)


EVERYTHING = ["APGD-CE", "APGD-T", "FAB-T", "Square"]


@pytest.mark.parametrize(
    ("checks", "restarts", "escalated"),
    [
        ([(0, False)], [0], []),
        ([(0, True)], [0], ["Square"]),
        ([(1, False), (0, False)], [0, 1], []),
        ([(1, False), (0, False)], [0, 4], EVERYTHING),
        ([(1, False), (1, False)], [0, 0], EVERYTHING),
    ],
)
def test_what_makes_cascade_escalate(checks, restarts, escalated, monkeypatch):
    model, x, y, _ = linear_case(count=8)
    monkeypatch.setattr(Verdicts, "run", lambda *args, **kwargs: Outcome(0, np.zeros(0)))
    cascade = Scripted(checks, restarts)
    cascade._follow_gradients(gaps_of(model, x, y), np.zeros(8, bool))
    assert cascade.escalated == escalated and not cascade.checks


def test_square_leads_only_where_it_comes_nearer_than_the_gradients():
    model, x, y, needed = linear_case(2)
    x, y, cascade = x[needed > 0.06][:16], y[needed > 0.06][:16], ka.Cascade(0.05)
    for attacked, leads in ((model, False), (behind(with_gradient(ops.negative), model), True)):
        assert cascade._cross_check(gaps_of(attacked, x, y), 100) == (0, leads)


@pytest.mark.slow
@pytest.mark.skipif("KERAS_ADV_TRADES" not in os.environ, reason="needs the published network")
def test_cascade_on_the_trades_authors_mnist_network():
    """`KERAS_ADV_TRADES` holds `trades_mnist.keras`, and MNIST's test files in `mnist/`."""
    from keras_adv import data

    folder = Path(os.environ["KERAS_ADV_TRADES"])
    mnist = data.load(str(folder / "mnist"))
    test, model = mnist.test or mnist.train, keras.saving.load_model(folder / "trades_mnist.keras")
    report = ka.evaluate(model, test.images(range(400)), test.labels[:400], attack=ka.Cascade(0.3))
    assert report.robust.sum() <= 366
