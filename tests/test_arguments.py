"""An argument is obeyed or refused."""

import itertools

import keras
import numpy as np
import pytest
from helpers import Net, codes, linear, linear_case, mlp, numpy, table, wrap
from keras import layers, ops

import keras_adv as ka


class Own(ka.PGD):
    def __init__(self, epsilon, by=1):
        super().__init__(epsilon)
        self.steps, self.by, self.calls = 2 * by, by, 0


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ka.PGD(0.1), "steps"),
        (lambda: ka.FGSM(0.1), "epsilon"),
        (lambda: ka.FGSM(0.1), "loss"),
        (lambda: ka.Square(0.1), "queries"),
        (lambda: ka.FAB(0.1), "restarts"),
        (lambda: ka.Cascade(0.1), "epsilon"),
        (lambda: ka.AutoAttack(0.1), "steps"),
        (lambda: Own(0.1), "by"),
        (lambda: ka.Mix(), "ratio"),
        (lambda: ka.TRADES(), "weight_perturbation"),
        (lambda: wrap(mlp()), "base"),
    ],
)
def test_a_setting_cannot_be_assigned(make, name):
    with pytest.raises(AttributeError, match=f"`{name}`.* cannot be assigned"):
        setattr(make(), name, 1)


def test_a_subclass_keeps_its_other_attributes():
    attack = Own(0.1, by=3)
    attack.calls += 1
    assert (attack.calls, attack.replace(epsilon=0.2).steps) == (1, 6)
    model = Net(attack=attack)
    model.base = backbone = mlp()
    assert model.base is backbone


UNUSED = [
    (ka.PGD, {"random_start": False, "restarts": 3}),
    (ka.NFGSM, {"random_start": True}),
    (ka.RandomNoise, {"loss": "mse"}),
    (ka.OptimizedNoise, {"optimizer": keras.optimizers.SGD(use_ema=True)}),
]


@pytest.mark.parametrize(("kind", "options"), UNUSED)
def test_an_argument_with_no_effect_is_refused_but_a_file_that_has_it_opens(kind, options):
    with pytest.raises(ValueError, match="would have no effect"):
        kind(0.1, **options)
    stored = {name: keras.saving.serialize_keras_object(each) for name, each in options.items()}
    assert kind.from_config({"epsilon": 0.1, "name": "old", **stored}).epsilon == 0.1


def test_a_layers_own_keywords_are_refused_but_a_file_that_has_them_opens():
    with pytest.raises(TypeError, match="dtype"):
        ka.FGSM(0.1, dtype="float16")
    assert ka.FGSM.from_config({"epsilon": 0.1, "name": "old", "dtype": "float16"}).epsilon == 0.1


def test_settings_that_training_would_ignore_are_refused():
    with pytest.raises(ValueError, match="bound to another model"):
        ka.AdversarialModel(mlp(), attack=ka.FGSM(0.1, model=mlp()))
    with pytest.raises(ValueError, match="batch_statistics"):
        ka.AdversarialModel(mlp(), attack=ka.FGSM(0.1, precision="bfloat16"), batch_statistics=True)
    config = ka.AdversarialModel(mlp(), attack=ka.FGSM(0.1)).get_config()
    config["attack"] = keras.saving.serialize_keras_object(ka.FGSM(0.1, model=mlp()))
    assert ka.AdversarialModel.from_config(config).attack.model is None


def test_the_seed_of_an_assigned_attack_counts():
    models, (x, y) = [wrap(mlp(), ka.RandomNoise(0.1, seed=seed)) for seed in (1, 2)], table()
    models[0].attack = ka.RandomNoise(0.1, seed=2)
    np.testing.assert_array_equal(*(numpy(each.perturb(x, y)) for each in models))


def test_an_optimizers_weight_decay_acts_on_the_noise():
    (model, kernel), (x, _) = linear(units=1), table()
    sgd = keras.optimizers.SGD(0.001, weight_decay=500)
    attack = ka.OptimizedNoise(0.1, optimizer=sgd, steps=2, loss="mae")
    found = numpy(attack.perturb(model, x, numpy(model(x))[:, 0] - 1))
    np.testing.assert_allclose(found, x + 0.001 * 1.5 * kernel[:, 0], atol=1e-6)


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_budget_for_an_integer_input_is_refused(as_dict):
    def pack(*values):
        return dict(zip(("amount", "count"), values)) if as_dict else list(values)

    amount, count = keras.Input((1,), name="amount"), keras.Input((1,), dtype="int32", name="count")
    model = keras.Model(pack(amount, count), layers.Dense(2)(amount + ops.cast(count, "float32")))
    x, y = pack(np.zeros((4, 1), "float32"), np.ones((4, 1), "int32")), np.ones(4, int)
    with pytest.raises(ValueError, match=r"names the input .*int32"):
        ka.evaluate(model, x, y, attack=ka.FGSM(pack(0.1, 3)))
    attack = ka.FGSM(pack(0.1, 0))
    assert "stayed fixed" in ka.evaluate(model, x, y, attack=attack).notes[0]
    assert np.isfinite(wrap(model, attack).train_on_batch(x, y))


def test_the_curve_scales_budgets_by_feature_and_step_sizes():
    (model, kernel), (x, _) = linear(units=2), table(100)
    logits, budget = numpy(model(x)), np.array([0, 0, 0.02, 0.04, 0.06, 0])
    needed = np.abs(logits @ [1, -1]) / (np.abs(kernel @ [1, -1]) @ budget)
    attack = ka.FGSM(budget, step_size=budget)
    curve = ka.robustness_curve(model, x, logits.argmax(1), attack=attack, epsilons=[0.5, 1, 3])
    assert curve == {factor: np.mean(needed > factor) for factor in (0.5, 1, 3)}


def test_a_bound_attack_is_a_transfer_attack():
    (target, x, y, _), source = linear_case(), linear(units=4, seed=1)[0]
    by_hand, attack = ka.FGSM(0.05).generate(source, x, y), ka.FGSM(0.05, model=source)
    report = ka.evaluate(target, x, y, attack=attack)
    np.testing.assert_array_equal(report.robust, numpy(target(by_hand)).argmax(1) == y)
    np.testing.assert_array_equal(attack.generate(target, x, y), by_hand)
    assert report.attack == f"FGSM transferred from {source.name}" and not report.findings


def test_attacks_must_agree_on_the_outputs():
    attacks = [ka.FGSM(0.1, outputs=each) for each in ("logits", "probabilities")]
    with pytest.raises(ValueError, match="agree on `outputs`"):
        ka.evaluate(mlp(), *table(), attack=attacks)


def test_a_targeted_dlr_attack_reaches_every_class():
    model, x, y, _ = linear_case(6, count=32)
    model.set_weights([np.eye(6), np.zeros(6)])
    found = ka.APGD(1.0, targeted=True, loss="dlr", steps=10).generate(model, x, y)
    np.testing.assert_array_equal(numpy(model(found)).argmax(1), y)


def test_fab_finds_the_nearest_class_and_leaves_wrong_examples_alone():
    model, x, y, needed = linear_case(10, count=64)
    y[:8], needed[:8] = (y[:8] + 1) % 10, 0
    distances = np.abs(ka.FAB(0.19, steps=40).generate(model, x, y) - x).max(1)
    np.testing.assert_allclose(
        distances[needed < 0.18], needed[needed < 0.18], rtol=0.015, atol=1e-6
    )


def test_a_regression_is_never_attacked_as_a_classifier():
    model, (x, _) = linear(units=1)[0], table()
    model.set_weights([np.ones((6, 1)), np.ones(1)])
    for run in (ka.FGSM(0.1).generate, ka.PGD(0.1, loss="mse").generate):
        with pytest.raises(ValueError, match="pass `y` and name its loss"):
            run(model, x)
    several = linear()[0]
    several.compile("sgd", "mse")
    for run in (ka.FGSM(0.1).generate, ka.FGSM(0.1).perturb):
        with pytest.raises(ValueError, match="compiled with a regression"):
            run(several, x)
    assert np.abs(ka.RandomNoise(0.1).generate(several, x) - x).min() > 0.09


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_a_multi_label_attack_is_near_the_optimum(activation):
    (model, kernel), (x, _) = linear(units=4, activation=activation), table(200)
    logits = (x - 0.5) @ kernel
    y = logits > 0
    # A fine grid of the box holds the optimum, or nearly.
    moves = 0.06 * np.array(list(itertools.product((-1, -0.3, 0.3, 1), repeat=6))) @ kernel
    best = ((logits[:, None] + moves > 0) == y[:, None]).mean(2).min(1)
    right = ((ka.PGD(0.06, seed=0).generate(model, x, y) - 0.5) @ kernel > 0) == y
    assert right.mean() < best.mean() + 0.05 and right.all(1).mean() < np.mean(best == 1) + 0.05


def test_columns_of_many_scales_are_no_negligible_budget():
    (model, x, y, _), scales = linear_case(2), np.logspace(-3, 4, 6).astype("float32")
    scaled = keras.Sequential([keras.Input((6,)), layers.Rescaling(1 / scales), model])
    assert not ka.evaluate(
        scaled, x * scales, y, attack=ka.FGSM(1e-4, norm=2, bounds=None)
    ).findings
    report = ka.evaluate(scaled, x * scales, y, attack=ka.FGSM(1e-8, norm=2, bounds=None))
    assert codes(report) == {"negligible_budget"}
    far = ka.evaluate(model, x.astype("float64") + 1e9, y, attack=ka.FGSM(0.5, bounds=None))
    assert "budget_below_float32" in codes(far)
