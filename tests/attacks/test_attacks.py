"""Attacks against closed forms and the peers' results."""

import gc
import importlib
import weakref

import keras
import numpy as np
import pytest
from helpers import (
    REFERENCE,
    Function,
    codes,
    compiled,
    linear,
    linear_case,
    linear_fgsm,
    mlp,
    numpy,
    only_on,
    reference_model,
    table,
)
from keras import layers, ops

import keras_adv as ka
from keras_adv.attacks.fab import to_boundary
from keras_adv.attacks.iterative import Feedback
from keras_adv.backend import backend
from keras_adv.scores import losses

DUAL = {"inf": 1, 2: 2, 1: np.inf}


@pytest.mark.parametrize("norm", ["inf", 2, 1])
@pytest.mark.parametrize(
    ("kind", "options"), [(ka.FGSM, {}), (ka.PGD, {"steps": 40, "step_size": 0.1})]
)
def test_reaches_the_optimum_of_a_linear_model(kind, options, norm):
    model, kernel = linear(units=2)
    x, y = table(classes=2)
    found = kind(0.1, norm=norm, **options).generate(model, x, y)
    slope = kernel[:, 0] - kernel[:, 1]
    gain = (found - x) @ slope * (2 * y - 1)
    np.testing.assert_allclose(gain, 0.1 * np.linalg.norm(slope, DUAL[norm]), rtol=1e-3)


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize(
    ("kind", "options", "slack"),
    [
        (ka.APGD, {"steps": 20}, 0),
        (ka.FAB, {"steps": 20}, 0.06),
        (ka.Square, {"queries": 400}, 0.1),
    ],
)
def test_breaks_what_can_be_broken_in_a_linear_model(kind, options, slack, norm):
    model, kernel = linear(units=2)
    x, _ = table(64)
    logits = numpy(model(x))
    needed = np.abs(logits[:, 0] - logits[:, 1]) / np.linalg.norm(kernel @ [1, -1], DUAL[norm])
    epsilon = float(np.median(needed))
    found = kind(epsilon, norm=norm, bounds=None, seed=0, **options).generate(model, x)
    broken = numpy(model(found)).argmax(1) != logits.argmax(1)
    assert broken[needed < epsilon * (0.999 - slack)].all()
    assert not broken[needed > epsilon].any()


def test_l1_fills_the_steepest_features_up_to_their_bounds():
    model, _ = linear(3, 1)
    model.set_weights([np.array([[3.0], [-2.0], [1.0]]), np.array([-9.0])])
    x = np.array([[0.9, 0.3, 0.5]], "float32")
    for attack in (ka.FGSM(0.5, norm=1), ka.PGD(0.5, norm=1, steps=50, step_size=0.25)):
        np.testing.assert_allclose(attack.generate(model, x, [0]), [[1, 0, 0.6]], atol=1e-3)


def test_l1_projection_is_the_nearest_point():
    from scipy.optimize import minimize

    random = np.random.default_rng(0)
    offset, room = random.normal(size=(1, 8)), random.uniform(0.1, 1, (1, 8))
    (ball,) = ka.Threat(1.0, 1, (-room[0], room[0])).around(ops.zeros((1, 8))).balls
    nearest = minimize(
        lambda size: np.sum((size - np.abs(offset[0])) ** 2),
        np.zeros(8),
        bounds=[(0, each) for each in room[0]],
        constraints={"type": "ineq", "fun": lambda size: 1 - size.sum()},
    )
    np.testing.assert_allclose(
        numpy(ball.project(ops.array(offset, "float32"))),
        np.sign(offset) * nearest.x[None],
        atol=1e-3,
    )


def test_fab_projection_is_the_shortest_move_in_the_box():
    slope, room = ops.array([[4.0, -2.0, 1.0]]), ops.array([[0.1, 1.0, 1.0]])
    gap = ops.array([[1.0]])
    np.testing.assert_allclose(
        numpy(to_boundary(slope, gap, room, room, True)), [[0.1, -0.2, 0.2]], 1e-5
    )
    np.testing.assert_allclose(
        numpy(to_boundary(slope, gap, room, room, False)), [[0.1, -0.24, 0.12]], 1e-5
    )


def test_apgd_halves_its_step_at_each_checkpoint_where_it_stalls():
    attack = ka.APGD(0.1)
    (ball,) = attack.threat.around(0.5 * ops.ones((2, 3))).balls
    state, (setting,) = attack.start(ball, backend.key(0)), attack.settings(ball.center)
    halved = [[], []]
    for index in range(100):
        loss = ops.array([1.0 * index, 0.0])  # one rises at every step, and one never
        given = ops.array(index, "int32"), None, ops.array(setting)
        after = attack.step(ball, state, Feedback(ops.ones((2, 3)), loss, None, *given))
        for row in np.flatnonzero(numpy(after.size) == numpy(state.size) / 2):
            halved[row].append(index)
        state = after
    assert halved == [[], [22, 41, 57, 70, 80, 87, 93, 99]]


def test_an_attack_of_a_start_and_a_step_gets_targets_masks_and_checks():
    class Ascend(ka.IterativeAttack):
        def step(self, ball, state, feedback):
            return state._replace(x=ball.project(state.x + ball.ascent(state.x, feedback[0], 0.5)))

    model, x, y, needed = linear_case()
    report = ka.evaluate(model, x, y, attack=Ascend(0.05, steps=2, targets=3))
    np.testing.assert_array_equal(report.robust, needed > 0.05)
    moves = Ascend(0.05, mask=np.arange(6) < 2).generate(model, x, y) - x
    assert moves[:, :2].all() and not moves[:, 2:].any()
    blind = ka.evaluate(Function(model, ops.stop_gradient), x, y, attack=Ascend(0.05))
    assert "zero_gradients" in codes(blind)


@pytest.mark.slow
def test_matches_cleverhans_and_foolbox(fashion):
    peers, model = np.load(REFERENCE / "peers.npz"), reference_model("pgd_cnn")
    x, y = (each[: len(peers["fgsm_inf"])] for each in fashion)
    for norm, epsilon in (("inf", 0.1), (2, 1.0)):
        found = ka.FGSM(epsilon, norm=norm, loss="crossentropy").generate(model, x, y)
        assert np.mean(np.abs(found - peers[f"fgsm_{norm}"]) > 1e-4) < 1e-3
    theirs = peers["sparse_l1_robust"]
    x, y = (each[: len(theirs)] for each in fashion)
    assert (
        ka.evaluate(model, x, y, attack=ka.PGD(10, norm=1, steps=40, seed=0)).robust.sum()
        <= theirs.sum()
    )


ANY_ATTACK = [
    *[(ka.FGSM, {"random_start": True}, norm) for norm in ("inf", 2, 1)],
    *[(ka.PGD, {"steps": 3, "restarts": 2}, norm) for norm in ("inf", 2, 1)],
    *[
        (kind, options, norm)
        for kind, options in [
            (ka.APGD, {"steps": 4, "targets": 2}),
            (ka.FAB, {"steps": 4, "targets": 1}),
            (ka.Square, {"queries": 6}),
            (ka.RandomNoise, {}),
            (ka.OptimizedNoise, {"steps": 3}),
        ]
        for norm in ("inf", 2)
    ],
]


@pytest.mark.parametrize("case", range(len(ANY_ATTACK)))
@pytest.mark.parametrize("round_", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_stays_within_budget_bounds_and_mask(case, round_):
    kind, options, norm = ANY_ATTACK[case]
    random = np.random.default_rng([case, round_])
    shape = tuple(map(int, random.integers(1, 6, size=1 + (case + 2 * round_) % 4)))
    low = random.normal(size=shape).astype("float32")
    high = low + random.uniform(0.1, 2, shape).astype("float32")
    x = np.clip(random.uniform(low - 0.3, high + 0.3, (5, *shape)).astype("float32"), low, high)
    mask = random.random(shape) < 0.7
    mask.flat[0] = True
    epsilon = random.uniform(0.5, 1.5, shape if norm == "inf" else ())
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(4)])
    attack = kind(epsilon, norm=norm, bounds=(low, high), mask=mask, **options)
    found = numpy(attack.perturb(model, x)) if (case + round_) % 2 else attack.generate(model, x)
    assert found.shape == x.shape and np.all((low <= found) & (found <= high))
    np.testing.assert_array_equal(found[:, ~mask], x[:, ~mask])
    sizes = np.linalg.norm(((found - x) / epsilon).reshape(5, -1), float(norm), axis=1)
    assert sizes.max() <= 1 + 1e-4
    assert sizes.max() > 0 or kind is ka.FAB


def test_nfgsm_leaves_the_ball_by_design():
    x, y = table(200)
    found = numpy(ka.NFGSM(0.01).perturb(linear()[0], x, y))
    assert 0.029 < np.abs(found - x).max() <= 0.03 + 1e-6


def test_optimized_noise_follows_its_optimizer():
    model, kernel = linear(units=1)
    x, _ = table()
    y = numpy(model(x))[:, 0] - 1
    sgd = keras.optimizers.SGD(0.001, momentum=0.5)
    found = ka.OptimizedNoise(0.1, optimizer=sgd, steps=2, loss="mae").generate(model, x, y)
    np.testing.assert_allclose(found, x + 0.001 * 2.5 * kernel[:, 0], atol=1e-6)
    assert not sgd.built


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_logistic_regression(shape):
    model, kernel = linear(units=1, activation="sigmoid")
    x, y = table(classes=2)
    found = ka.FGSM(0.1).generate(model, x, y.reshape(shape))
    np.testing.assert_allclose(found, x - 0.1 * (2 * y[:, None] - 1) * np.sign(kernel.T), atol=1e-6)


def test_label_forms_give_identical_examples():
    model, (x, y) = mlp(), table()
    attack = ka.PGD(0.1, steps=3, seed=1)
    found = [attack.generate(model, x, each) for each in (y, y[:, None], np.eye(3)[y], list(y))]
    for each in found[1:]:
        np.testing.assert_array_equal(each, found[0])


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_every_label_of_a_multi_label_model_is_attacked(activation):
    model, kernel = linear(activation=activation)
    x, _ = table()
    y = np.random.default_rng(0).integers(2, size=(len(x), 3))
    found = ka.FGSM(0.1).generate(model, x, y)
    np.testing.assert_allclose(found, x + 0.1 * np.sign((1 - 2 * y) @ kernel.T), atol=1e-6)


def test_regression_needs_its_loss_named():
    model, kernel = linear(units=1)
    x, _ = table()
    y = numpy(model(x))[:, 0] + 0.3
    with pytest.raises(ValueError, match="name its loss"):
        ka.FGSM(0.1).generate(model, x, y)
    residual = y - numpy(model(ka.FGSM(0.1, loss="mse").generate(model, x, y)))[:, 0]
    np.testing.assert_allclose(residual, 0.3 + 0.1 * np.abs(kernel).sum(), rtol=1e-5)


def test_targeted_attack_reaches_its_class():
    model, (x, y) = linear()[0], table()
    found = ka.PGD(1.0, targeted=True, steps=20).generate(model, x, y)
    np.testing.assert_array_equal(numpy(model(found)).argmax(1), y)


HEADS = {
    "fused": lambda m: linear(activation="softmax")[0],
    "layer": lambda m: keras.Sequential([keras.Input((6,)), m, layers.Softmax()]),
    "subclass": lambda m: Function(m, ops.softmax),
    "reshaped": lambda m: Function(m, lambda z: ops.reshape(ops.softmax(z[:, None]), (-1, 3))),
    "logits": lambda m: m,
}


@pytest.mark.parametrize("head", HEADS)
def test_a_saturated_softmax_is_attacked_like_its_logits(head):
    plain, (x, _) = linear()[0], table()
    model = HEADS[head](linear()[0])
    model(x)
    model.set_weights([1e4 * each for each in plain.get_weights()])
    y = numpy(plain(x)).argmax(1)
    expected = numpy(ka.FGSM(0.1).perturb(plain, x, y))
    for loss in (None, "crossentropy"):
        np.testing.assert_allclose(
            numpy(ka.FGSM(0.1, loss=loss).perturb(model, x, y)), expected, atol=1e-6
        )


def test_probabilities_made_by_hand_are_recognised():
    plain, kernel = linear()
    x, y = table()
    model = Function(plain, lambda z: ops.exp(z) / ops.sum(ops.exp(z), -1, keepdims=True))
    found = ka.FGSM(0.1, loss="crossentropy").generate(model, x, y)
    np.testing.assert_allclose(
        found, linear_fgsm(x, y, kernel, plain.get_weights()[1], 0.1), atol=1e-6
    )


def test_an_ambiguous_single_output_is_refused():
    model = Function(linear(units=1)[0], lambda z: 1 / (1 + ops.exp(-z)))
    x, y = table(classes=2)
    with pytest.raises(ValueError, match="logit or a probability"):
        ka.evaluate(model, x, y, attack=ka.FGSM(0.0))
    report = ka.evaluate(model, x, y, attack=ka.FGSM(0.0, outputs="probabilities"))
    assert report.clean_accuracy == np.mean((numpy(model(x))[:, 0] > 0.5) == y)


def test_a_recurrent_layer_does_not_pass_for_the_head():
    model = keras.Sequential([keras.Input((3, 2)), layers.LSTM(3), layers.Dense(3)])
    x, y = table()
    found = ka.FGSM(0.1).generate(model, x.reshape(-1, 3, 2), y)
    np.testing.assert_allclose(np.abs(found.reshape(x.shape) - x), 0.1, atol=1e-6)


@pytest.mark.parametrize("scale", [255, -3])
def test_data_outside_the_bounds_is_named(scale):
    model, (x, y) = linear()[0], table()
    for run in (ka.FGSM(0.1).generate, ka.FGSM(0.1).perturb):
        with pytest.raises(
            ValueError, match=f"from {(x * scale).min():.4g} to {(x * scale).max():.4g}"
        ):
            run(model, x * scale, y)


def test_epsilon_zero_returns_the_input_exactly():
    x = np.random.default_rng(0).uniform(-0.005, 1.005, (64, 6))
    for norm in ("inf", 2, 1):
        np.testing.assert_array_equal(ka.PGD(0.0, norm=norm, steps=2).generate(linear()[0], x), x)


def test_uint8_is_attacked_as_numbers():
    x, y = table()
    x = (255 * x).astype("uint8")
    found = ka.FGSM(8, bounds=(0, 255)).generate(linear()[0], x, y)
    np.testing.assert_array_equal(np.abs(found - x), 8)


@pytest.mark.parametrize("norm", ["inf", 2, 1])
def test_bad_gradients_give_finite_results(norm):
    x, y = table()
    x[:, 0] = 0
    plain = linear()[0]
    for model in (lambda x: plain(ops.sqrt(x) * ops.sqrt(x)), lambda x: 0 * plain(x)):
        found = numpy(ka.FGSM(0.1, norm=norm).perturb(model, x, y))
        assert np.linalg.norm(found - x, float(norm), axis=1).max() <= 0.1 + 1e-6


def test_generate_says_when_it_has_no_gradient():
    with pytest.warns(UserWarning, match="no gradient"):
        ka.FGSM(0.1).generate(Function(linear()[0], ops.round), *table())


def test_a_masked_l2_step_on_a_tiny_loss_keeps_its_length():
    x, y = table()
    mask = np.arange(6) < 2
    attack = ka.FGSM(0.1, norm=2, mask=mask, loss=lambda y, z: 1e-25 * z[:, 0])
    found = attack.generate(linear()[0], x, y)
    np.testing.assert_allclose(np.linalg.norm((found - x)[:, mask], axis=1), 0.1, rtol=1e-4)


def test_an_attack_leaves_the_model_alone_and_ignores_the_batch():
    model, (x, y) = mlp(layers.BatchNormalization(), layers.Dropout(0.5)), table()
    before = [numpy(each).copy() for each in model.variables]
    whole = numpy(ka.FGSM(0.1, norm=2).perturb(model, x, y))
    np.testing.assert_allclose(
        numpy(ka.FGSM(0.1, norm=2).perturb(model, x[:1], y[:1])), whole[:1], atol=1e-6
    )
    for variable, value in zip(model.variables, before):
        np.testing.assert_array_equal(numpy(variable), value)


def test_token_ids_stay_fixed_and_each_input_has_its_budget():
    inputs = {
        "ids": keras.Input((2,), dtype="int32"),
        "b": keras.Input((6,)),
        "a": keras.Input((6,)),
    }
    words = layers.Flatten()(layers.Embedding(3, 2)(inputs["ids"]))
    model = keras.Model(
        inputs, layers.Dense(3)(layers.Concatenate()([words, inputs["a"], inputs["b"]]))
    )
    x, y = table()
    data = {"ids": np.stack([y, y], 1), "b": 10 * x, "a": x}
    attack = ka.FGSM({"a": 0.1, "b": 0.5}, bounds={"a": (0, 1), "b": None})
    found = attack.generate(model, data, y)
    np.testing.assert_array_equal(found["ids"], data["ids"])
    np.testing.assert_allclose(np.abs(found["a"] - x), 0.1, atol=1e-6)
    np.testing.assert_allclose(np.abs(found["b"] - 10 * x), 0.5, atol=1e-6)
    with pytest.raises(ValueError, match="token ids"):
        ka.FGSM(0.1).generate(model, data["ids"], y)


def test_generate_keeps_the_worst_iterate():
    # Steps of 0.3 pass through the only misclassified stretch, round 0.8, and end beyond it.
    def model(x):
        return ops.concatenate([0 * x, ops.where(ops.abs(x - 0.8) < 0.05, 1 + x, x - 9)], 1)

    attack = ka.PGD(0.5, steps=3, step_size=0.3, random_start=False)
    x = np.full((1, 1), 0.5, "float32")
    assert attack.generate(model, x, [0]) == pytest.approx(0.8)
    assert numpy(attack.perturb(model, x, np.zeros(1))) == pytest.approx(1.0)


def test_compiled_random_starts_differ_and_seeds_repeat():
    model, (x, y) = linear()[0], table()
    draws = []
    for _ in range(2):
        attack = ka.RandomNoise(0.1, seed=3)
        run = compiled(lambda x, y, a=attack: a.perturb(model, x, y))
        if backend.NAME == "jax":
            run = importlib.import_module("jax").jit(lambda x, y, a=attack: a.perturb(model, x, y))
        draws.append([numpy(run(ops.array(x), ops.array(y))) for _ in range(2)])
    np.testing.assert_array_equal(*draws)
    assert not np.array_equal(*draws[0])


@only_on("tensorflow", "jax")
def test_changing_epsilon_traces_nothing_and_the_cache_dies_with_the_model():
    traces, (x, y) = [], table()
    model = Function(linear()[0], lambda z: traces.append(1) or z)
    ka.PGD(0.1).generate(model, x, y)
    traced = len(traces)
    for steps, epsilon in enumerate(np.linspace(0.01, 0.1, 40), start=2):
        found = ka.PGD(epsilon, steps=steps).generate(model, x, y)
        assert np.abs(found - x).max() == pytest.approx(epsilon, abs=1e-6)
    assert len(traces) == traced
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_generate_sees_new_weights():
    (model, kernel), (x, y) = linear(units=1), table(classes=2)
    attack = ka.FGSM(0.1, outputs="logits")
    first = attack.generate(model, x, y)
    model.set_weights([-kernel, np.zeros(1)])
    np.testing.assert_allclose(attack.generate(model, x, y) - x, x - first, atol=1e-6)


def test_a_bound_attack_is_a_layer_that_leaves_training_mode_on():
    model, (x, _) = linear()[0], table()
    inputs = keras.Input((6,))
    attacked = ka.FGSM(0.1, model=model)(inputs)
    graph = keras.Model(inputs, [attacked, layers.Dropout(0.5)(attacked)])
    np.testing.assert_array_equal(numpy(graph(x)[0]), x)
    moved, dropped = map(numpy, graph(x, training=True))
    np.testing.assert_allclose(np.abs(moved - x), 0.1, atol=1e-6)
    assert (dropped == 0).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ka.PGD(-1), "epsilon"),
        (lambda: ka.PGD("8/255"), "epsilon"),
        (lambda: ka.PGD(0.1, norm=3), "norm"),
        (lambda: ka.Square(0.1, norm=1), "norm"),
        (lambda: ka.PGD(0.1, steps=0), "steps"),
        (lambda: ka.PGD(0.1, loss="nope"), "loss"),
        (lambda: ka.PGD(0.1, outputs="nope"), "outputs"),
        (lambda: ka.PGD(0.1, bounds=(1, 0)), "low <= high"),
        (lambda: ka.PGD(0.1, mask=[0] * 6), "nothing to perturb"),
        (lambda: ka.PGD(0.1, mask=[1] * 5), "broadcast"),
        (lambda: ka.PGD([0.1] * 6, norm=2), "each feature"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make().generate(linear()[0], *table())


def test_perturb_refuses_what_generate_refuses():
    model, (x, _) = linear(units=1)[0], table()
    with pytest.raises(ValueError, match="needs `y`"):
        ka.FGSM(0.1, targeted=True).perturb(model, x)
    with pytest.raises(ValueError, match="name its loss"):
        ka.FGSM(0.1).perturb(model, x, 3 * x[:, 0])
    inputs = keras.Input((6,))
    graph = keras.Model(inputs, model(ka.FGSM(0.1, model=model)(inputs)))
    graph.compile("sgd", "mse", jit_compile="auto" if backend.NAME == "jax" else False)
    with pytest.raises(Exception, match=r"outside the .*bounds"):
        float(graph.train_on_batch(255 * x, x[:, 0]))


def test_crossentropy_ranks_confident_examples():
    logits = ops.array([[gap, 0.0] for gap in (5, 20, 200, 2000)])
    values = numpy(losses.crossentropy(logits, ops.array([[1.0, 0.0]] * 4)))
    assert values[0] == pytest.approx(np.log1p(np.exp(-5))) and np.all(np.diff(values) < 0)
