import json

import keras
import numpy as np
import pytest
from helpers import (
    Function,
    Round,
    codes,
    linear,
    linear_case,
    numpy,
    reference_model,
    reference_verdicts,
    table,
)
from keras import layers, ops

import keras_adv as ka
from keras_adv.arrays import batches
from keras_adv.evaluation.report import wilson_interval


@pytest.mark.parametrize(("name", "epsilon"), [("pgd_cnn", 0.1), ("natural_cnn", 0.03)])
def test_cascade_gives_the_authors_verdicts(fashion, name, epsilon):
    (x, y), model = (each[:256] for each in fashion), reference_model(name)
    report = ka.evaluate(model, x, y, attack=ka.Cascade(epsilon, seed=0))
    assert np.sum(report.robust & ~reference_verdicts(f"{name}.Linf")[:256]) <= 1
    assert report.findings == []
    assert np.abs(report.adversarial - x).max() <= epsilon + 1e-6
    np.testing.assert_array_equal(numpy(model(report.adversarial)).argmax(1) == y, report.robust)


@pytest.mark.slow
def test_cascade_gives_the_authors_verdicts_in_l2(fashion):
    x, y = (each[:128] for each in fashion)
    report = ka.evaluate(reference_model("pgd_cnn"), x, y, attack=ka.Cascade(1.0, norm=2, seed=0))
    theirs = reference_verdicts("pgd_cnn.L2")[:128]
    assert np.sum(report.robust & ~theirs) <= 1 and np.sum(theirs & ~report.robust) <= 3
    assert np.linalg.norm((report.adversarial - x).reshape(128, -1), axis=1).max() < 1.0001


@pytest.mark.slow
def test_autoattack_gives_the_authors_verdicts(fashion):
    x, y = (each[:32] for each in fashion)
    report = ka.evaluate(reference_model("natural_cnn"), x, y, attack=ka.AutoAttack(0.03, seed=0))
    np.testing.assert_array_equal(report.robust, reference_verdicts("natural_cnn.Linf")[:32])
    assert [each["attack"] for each in report.stages] == ["APGD-CE", "APGD-T", "FAB-T", "Square"]


def test_scale_of_logits_and_of_pixels_changes_nothing(fashion):
    (x, y), model = (each[:128] for each in fashion), reference_model("natural_cnn")
    plain = ka.evaluate(model, x, y, attack=ka.PGD(8 / 255, seed=0))
    twin = Function(
        keras.Sequential([layers.Rescaling(1 / 255), model]), lambda z: ops.softmax(1000 * z)
    )
    scaled = ka.evaluate(twin, 255 * x, y, attack=ka.PGD(8, bounds=(0, 255), seed=0))
    assert np.sum(plain.robust != scaled.robust) <= 1 and plain.robust_accuracy < 0.45
    assert plain.findings == scaled.findings == []


@pytest.mark.parametrize(
    ("kind", "classes"), [(ka.Cascade, 2), (ka.Cascade, 5), (ka.AutoAttack, 3)]
)
def test_ensembles_are_exact_on_a_linear_model(kind, classes):
    model, x, y, needed = linear_case(classes)
    report = ka.evaluate(model, x, np.eye(classes)[y], attack=kind(0.05))
    np.testing.assert_array_equal(report.robust, needed > 0.05)
    assert report.findings == []
    assert ("margin" in " ".join(report.notes)) == (classes < 4)


def test_a_model_with_no_gradient_is_broken_all_the_same():
    model, x, y, needed = linear_case()
    rounding = keras.Sequential([keras.Input((6,)), Round(), model])
    report = ka.evaluate(rounding, x, y, attack=ka.Cascade(0.05))
    assert not report.robust[needed < 0.045].any()
    assert "zero_gradients" in codes(report)
    assert "zero_gradients" in codes(ka.evaluate(rounding, x, y, attack=ka.PGD(0.05)))


class Misleading(layers.Layer):
    """The identity, with its gradient reversed."""

    def call(self, x):
        return ops.stop_gradient(2 * x) - x


@pytest.mark.slow
def test_misleading_gradients_are_found_out():
    model, x, y, needed = linear_case()
    liar = keras.Sequential([keras.Input((6,)), Misleading(), model])
    report = ka.evaluate(liar, x, y, attack=ka.Cascade(0.05))
    assert "black_box_beats_gradients" in codes(report)
    assert not report.robust[needed < 0.049].any()


def test_findings_on_weak_or_broken_gradients():
    model, x, y, _ = linear_case()
    timid = ka.PGD(0.05, step_size=1e-6, random_start=False)
    assert codes(ka.evaluate(model, x, y, attack=[timid, ka.FGSM(0.05)])) == {"one_step_beats_many"}
    poisoned = Function(model, lambda z: z + ops.sqrt(z - ops.stop_gradient(z)))
    assert "non_finite_gradients" in codes(ka.evaluate(poisoned, x, y, attack=ka.FGSM(0.05)))


class AlwaysNoise(layers.GaussianNoise):
    def call(self, x):
        return super().call(x, training=True)


def test_a_random_model_is_found_out():
    model, x, y, needed = linear_case()
    noisy = keras.Sequential([keras.Input((6,)), AlwaysNoise(0.02), model])
    report = ka.evaluate(noisy, x, y, attack=ka.PGD(0.05, steps=5))
    assert codes(report) == {"random_model"}
    assert 0 < report.robust.sum() <= np.sum(needed > 0.05)


def test_findings_on_senseless_figures():
    model, x, y, _ = linear_case()
    constant = Function(model, lambda z: 1e-3 * z + ops.array([9.0, 0, 0, 0]))
    found = codes(ka.evaluate(constant, x, y, attack=ka.FGSM(0.05)))
    assert {"constant_predictions", "robust_at_any_budget"} <= found
    assert "chance_accuracy" in codes(ka.evaluate(model, x, y[::-1], attack=ka.FGSM(0.05)))
    assert codes(ka.evaluate(model, x, y, attack=ka.FGSM(8 / 255, bounds=(0, 255)))) == {
        "negligible_budget"
    }
    broken = ka.evaluate(Function(model, lambda z: z * np.nan), x, 0 * y, attack=ka.FGSM(0.05))
    assert broken.clean_accuracy == broken.robust_accuracy == 0
    assert "non_finite_outputs" in codes(broken)


class Push(ka.Attack):
    def __init__(self, epsilon, *, by, **kwargs):
        super().__init__(epsilon, **kwargs)
        self.by = by

    def perturb(self, m, x, y=None):
        return x + self.by


def test_the_worst_case_of_each_example_counts_and_only_within_budget():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2)])
    model.set_weights([np.array([[0, 1.0]]), np.array([0.5, 0])])
    x, y = np.array([[0.45], [0.55]] * 4, "float32"), np.array([0, 1] * 4)
    report = ka.evaluate(model, x, y, attack=[Push(0.1, by=0.1), Push(0.1, by=-0.1)])
    assert [each["robust_accuracy"] for each in report.stages] == [0.5, 0]
    cheat = ka.evaluate(model, x, y, attack=Push(0.01, by=0.1))
    assert cheat.robust_accuracy == 1 and "attack_left_budget" in codes(cheat)


def test_a_stream_in_many_blocks_gives_the_same_verdicts(monkeypatch):
    model, x, y, needed = linear_case()
    monkeypatch.setattr(batches, "BLOCK_VALUES", 100)
    stream = ((x[i : i + 7], y[i : i + 7]) for i in range(0, 100, 7))
    attack = ka.APGD(0.05, steps=10, targets=3)
    report = ka.evaluate(model, stream, attack=attack, batch_size=8, keep_adversarial=False)
    np.testing.assert_array_equal(report.robust, needed > 0.05)
    assert report.adversarial is None


def test_targets_that_share_a_batch_each_count():
    model, x, y, needed = linear_case(classes=10, count=400)
    likeliest = ka.evaluate(model, x, y, attack=ka.APGD(0.05, steps=10, targets=1, loss="margin"))
    only_by_others = np.flatnonzero(likeliest.robust & (needed < 0.05))[:5]
    rows = np.concatenate([only_by_others, np.flatnonzero(needed > 0.05)[:4]])
    attack = ka.APGD(0.05, steps=10, targets=9, loss="margin")
    report = ka.evaluate(model, x[rows], y[rows], attack=attack)
    assert report.robust.tolist() == [False] * 5 + [True] * 4


def test_the_curve_is_exact_and_never_rises():
    model, x, y, needed = linear_case(2)
    curve = ka.robustness_curve(model, x, y, attack=ka.FGSM(0.1), epsilons=[0.1, 0, 0.02])
    assert list(curve.items()) == [(each, np.mean(needed > each)) for each in (0, 0.02, 0.1)]
    noisy = ka.robustness_curve(
        model, x, y, attack=ka.RandomNoise(0.1), epsilons=np.linspace(0.1, 0.11, 9)
    )
    assert np.all(np.diff(list(noisy.values())) <= 0)


def test_report_files(tmp_path):
    model, x, y, needed = linear_case(2)
    report = ka.evaluate(model, x, y, attack=ka.FGSM(0.05, bounds=(0, np.inf)))
    report.class_names = ["<script>", "b"]
    report.to_json(tmp_path / "report.json")
    report.to_html(tmp_path / "report.html")
    stored = json.loads((tmp_path / "report.json").read_text())
    assert (stored["clean_accuracy"], stored["robust_accuracy"]) == (1, np.mean(needed > 0.05))
    assert stored["per_class"][1]["robust_accuracy"] == np.mean(needed[y == 1] > 0.05)
    assert stored["threat"] == {"epsilon": 0.05, "norm": "inf", "bounds": [0, "inf"], "mask": None}
    assert "&lt;script&gt;" in (tmp_path / "report.html").read_text()


def test_the_interval_matches_scipy():
    from scipy.stats import binomtest

    for robust in (0, 712, 1000):
        expected = binomtest(robust, 1000).proportion_ci(method="wilson")
        assert wilson_interval(robust / 1000, 1000) == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack": ka.NFGSM(0.1)}, "training only"),
        ({"attack": ka.PGD(0.1, targeted=True)}, "targeted"),
        ({"attack": []}, "at least one"),
        ({"y": None}, "Expected labels"),
        ({"y": np.full(32, 3)}, "from 0 to 2"),
        ({"y": np.full(32, 0.5)}, "regression"),
        ({"y": np.ones((32, 3))}, "Multi-label"),
        ({"y": np.zeros(31)}, "a row for each"),
        ({"x": np.full((32, 6), np.nan)}, "NaN"),
        ({"x": np.zeros((0, 6)), "y": np.zeros(0)}, "no examples"),
    ],
)
def test_refusals(changes, message):
    x, y = table()
    with pytest.raises(ValueError, match=message):
        ka.evaluate(linear()[0], **{"x": x, "y": y, "attack": ka.FGSM(0.1), **changes})


def test_a_weak_attack_after_a_strong_one_does_not_replace_its_inputs():
    model, x, y, _ = linear_case(2)
    report = ka.evaluate(model, x, np.eye(2)[y], attack=[ka.FGSM(0.05), ka.PGD(0.01, loss="mse")])
    np.testing.assert_allclose(np.abs(report.adversarial - x), 0.05, atol=1e-6)


def test_one_blind_input_of_two_is_a_finding():
    model, x, y, _ = linear_case()
    inputs = [keras.Input((6,)), keras.Input((6,))]
    two = keras.Model(inputs, model((inputs[0] + Round()(inputs[1])) / 2))
    assert "zero_gradients" in codes(ka.evaluate(two, [x, x], y, attack=ka.FGSM(0.05)))
    assert "zero_gradients" not in codes(ka.evaluate(two, [x, x], y, attack=ka.FGSM([0.05, 0])))
