"""Attacks and verdicts see the model that the user runs, as it is now."""

import gc
import os
import weakref

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    SPARSE,
    Function,
    fit,
    linear,
    linear_case,
    mlp,
    numpy,
    only_on,
    softmax,
    table,
    wrap,
)
from keras import layers, ops

import keras_adv as ka
from keras_adv import scores
from keras_adv.scores import traces
from keras_adv.scores.view import ModelView


def robust(model, x, y, attack):
    return ka.evaluate(model, x, y, attack=attack).robust


# What `predict` computes


class Task(Function):
    """Like a KerasHub task: `predict` preprocesses, and a call does not."""

    def __init__(self, inner):
        super().__init__(inner, lambda z: z)

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return keras.utils.pack_x_y_sample_weight(x / 255, y, sample_weight)

    def predict(self, x, **kwargs):
        return super().predict(self.preprocess_samples(x), **kwargs)


class OwnStep(Function):
    def predict_step(self, *arguments):
        *state, x = arguments
        return super().predict_step(*state, x / 255)


@pytest.mark.parametrize("make", [Task, lambda inner: OwnStep(inner, lambda z: z)])
def test_verdicts_are_on_what_predict_sees_and_in_the_users_units(make):
    inner, x, y, needed = linear_case(2)
    model, attack = make(inner), ka.FGSM(0.05 * 255, bounds=(0, 255))
    np.testing.assert_array_equal(robust(model, 255 * x, y, attack), needed > 0.05)
    found = attack.generate(model, 255 * x, y)
    np.testing.assert_array_equal(model.predict(found, verbose=0).argmax(1) == y, needed > 0.05)


@pytest.mark.slow
def test_a_wrapped_task_trains_like_its_network_on_preprocessed_data():
    (x, y), bare, inner = table(), mlp(), mlp()
    task = Task(inner)
    task(x)
    models = wrap(bare, objective=ka.Mix(1)), wrap(task, ka.FGSM(25.5, bounds=(0, 255)), ka.Mix(1))
    plain, scaled = (fit(m, d, y, validation_data=(d, y)) for m, d in zip(models, (x, 255 * x)))
    assert scaled == pytest.approx(plain, rel=1e-4)
    np.testing.assert_allclose(models[1].predict(255 * x, verbose=0), numpy(bare(x)), atol=1e-5)
    with pytest.raises(ValueError, match="Text cannot be attacked"):
        fit(models[1], ["good", "bad"], np.array([1, 0]))


class Mirrored(Function):
    def predict(self, x):
        return super().predict(1 - x, verbose=0)


class PicksAClass(Function):
    sign = 1

    def predict_step(self, *arguments):
        result = super().predict_step(*arguments)
        if BACKEND == "jax":
            return ops.argmax(self.sign * result[0], 1), result[1]
        return ops.argmax(self.sign * result, 1)


def test_a_predict_that_cannot_be_followed_is_refused():
    inner, x, y, needed = linear_case(2)
    picker = PicksAClass(inner, ops.softmax)
    np.testing.assert_array_equal(robust(picker, x, y, ka.FGSM(0.05)), needed > 0.05)
    picker = PicksAClass(inner, ops.softmax)
    picker.sign = -1
    for model in (Mirrored(inner, ops.softmax), Mirrored(linear(units=1)[0], ops.sigmoid), picker):
        with pytest.raises(ValueError, match="answers otherwise than a call"):
            robust(model, x, y, ka.FGSM(0.05))


# A model that changes

SIGN = {"value": 1.0}


def changing_models(tmp_path):
    scale, factor = layers.Rescaling(1.0), [1.0]
    yield scale, lambda: setattr(scale, "scale", -1.0)
    yield layers.Lambda(lambda x: factor[0] * x), lambda: factor.insert(0, -1.0)
    yield layers.Lambda(lambda x: SIGN["value"] * x), lambda: SIGN.update(value=-SIGN["value"])
    norms = [layers.Normalization() for _ in range(2)]
    holders = [keras.Sequential([keras.Input((6,)), each]) for each in norms]
    norms[1].adapt(table()[0] * np.arange(1, 7))
    holders[1].save_weights(tmp_path / "other.weights.h5")
    yield holders[0], lambda: holders[0].load_weights(tmp_path / "other.weights.h5")


@only_on("tensorflow", "jax")
def test_a_changed_model_is_traced_again(tmp_path):
    inner, x, y, _ = linear_case(2)
    for first, change in changing_models(tmp_path):
        model, attack = keras.Sequential([keras.Input((6,)), first, inner]), ka.FGSM(0.05)
        attack.generate(model, x, y)
        change()
        np.testing.assert_allclose(
            attack.generate(model, x, y), numpy(attack.perturb(model, x, y)), atol=1e-6
        )


@only_on("tensorflow", "jax")
def test_evaluation_checks_an_old_trace_against_the_model(monkeypatch):
    inner, x, y, _ = linear_case(2)
    model = Function(inner, lambda z: z * float(os.environ["SIGN_OF_THE_LOGITS"]))
    for sign, accuracy in (("1", 1), ("-1", 0)):
        monkeypatch.setenv("SIGN_OF_THE_LOGITS", sign)
        assert ka.evaluate(model, x, y, attack=ka.RandomNoise(0.0)).clean_accuracy == accuracy


@pytest.mark.slow
def test_the_wrappers_evaluate_sees_a_change_too():
    (inner, x, y, _), scale = linear_case(2), layers.Rescaling(1.0)
    base = keras.Sequential([keras.Input((6,)), inner, scale, layers.Softmax()])
    model = wrap(base, metrics=["accuracy"])
    assert model.evaluate(x, y, verbose=0)[1] == 1
    scale.scale = -1.0
    assert model.evaluate(x, y, verbose=0)[1] == 0
    scale.scale = 1.0
    model.reset_metrics()
    assert model.test_on_batch(x, y)[1] == 1


def test_training_and_saving_make_no_trace_stale(tmp_path):
    model, (x, y) = mlp(layers.BatchNormalization(), layers.Dropout(0.5)), table()
    model.compile("adam", SPARSE, metrics=["accuracy"])
    model(x)
    before = traces.Snapshot(model)
    fit(model, x, y, validation_data=(x, y))
    model.predict(x, verbose=0)
    model.save(tmp_path / "model.keras")
    assert BACKEND == "torch" or traces.Snapshot(model) == before


def test_an_evaluated_model_can_be_freed():
    convolution = layers.Conv2D(2, 3)
    model = keras.Sequential(
        [keras.Input((16, 16, 1)), convolution, layers.Flatten(), layers.Dense(2)]
    )
    x = np.random.default_rng(0).random((4, 16, 16, 1), "float32")
    robust(model, x, numpy(model(x)).argmax(1), ka.PGD(0.001, steps=2))
    alive = weakref.ref(convolution.kernel)
    del model, convolution
    gc.collect()
    assert alive() is None


@pytest.mark.slow
@only_on("tensorflow")
def test_evaluated_models_leave_no_memory_behind(fashion):
    from psutil import Process

    x, sizes = fashion[0][:16], []
    for _ in range(9):
        model = keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(10)])
        robust(model, x, numpy(model(x)).argmax(1), ka.PGD(0.001))
        gc.collect()
        sizes.append(Process().memory_info().rss / 2**20)
    assert (sizes[-1] - sizes[2]) / 6 < 5


# Odd models and odd settings of Keras


def test_a_mask_ahead_of_batch_normalisation_drops_no_layer():
    norm = layers.BatchNormalization(gamma_initializer=keras.initializers.Constant(-1))
    parts = [layers.Masking(-1.0), layers.Conv2D(2, 3), norm, layers.Flatten(), layers.Dense(2)]
    x = np.random.default_rng(0).uniform(0.3, 0.7, (8, 8, 8, 1)).astype("float32")
    with pytest.warns(UserWarning, match="does not support masking"):
        model = keras.Sequential([keras.Input((8, 8, 1)), *parts])
        assert not robust(model, x, numpy(model(x)).argmax(1), ka.FGSM(0.3)).any()


def test_an_activation_set_to_none():
    model, x, y, needed = linear_case(2)
    model.layers[-1].activation = None
    np.testing.assert_array_equal(robust(model, x, y, ka.FGSM(0.05)), needed > 0.05)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_one_network_at_two_sizes_in_either_layout(layout):
    keras.config.set_image_data_format(layout)
    model = keras.Sequential(
        [layers.Conv2D(4, 3, padding="same"), layers.GlobalAveragePooling2D(), layers.Dense(2)]
    )
    for side in (16, 20):
        shape = (side, side, 1) if layout == "channels_last" else (1, side, side)
        x = np.full((2, *shape), 0.5, "float32")
        if BACKEND == "tensorflow" and layout == "channels_first":
            try:
                model(x)
            except Exception:
                pytest.skip("plain Keras cannot run it on this CPU")
        for found in (ka.FGSM(0.1).generate(model, x), numpy(wrap(model).perturb(x, np.zeros(2)))):
            np.testing.assert_allclose(np.abs(found - x), 0.1, atol=1e-6)


@pytest.mark.slow
@only_on("tensorflow", "torch")  # JAX has no float64 unless the whole process is set to it
@pytest.mark.filterwarnings("error:.*too high")
@pytest.mark.parametrize("floatx", ["float64", pytest.param("float16", marks=pytest.mark.slow)])
def test_another_floatx(floatx):
    plain, x, y, needed = linear_case(2, count=16)
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(floatx)
    model = keras.Sequential([keras.Input((6,)), layers.Dense(2, "softmax")])
    model.set_weights(plain.get_weights())
    np.testing.assert_array_equal(robust(model, x, y, ka.FGSM(0.05)), needed > 0.05)
    for attack in (
        ka.PGD(0.05, norm=1, steps=2),
        ka.APGD(0.05, steps=2, targets=1),
        ka.FAB(0.05, norm=2, steps=2),
        ka.Square(0.05, queries=2),
        ka.Square(0.05, norm=2, queries=2),
        ka.OptimizedNoise(0.05, steps=2),
    ):
        found = numpy(attack.perturb(model, x, y))
        assert found.dtype == "float32" and np.abs(found - x).max() <= 0.05 + 1e-6
    for objective in (ka.Mix(0.5), ka.TRADES()):
        wrapper = wrap(model, ka.FGSM(0.05, random_start=True), objective)
        assert np.isfinite(fit(wrapper, x, y, validation_data=(x, y))["val_loss"])


# Logits


class Ensemble(keras.Model):
    def __init__(self, members, combine):
        super().__init__()
        self.members, self.combine = members, combine

    def call(self, x):
        return self.combine([each(x) for each in self.members])


def members(activation, gaps):
    """Each is sure of class 0 at the origin, and doubts along its own axis."""
    found = [
        keras.Sequential(
            [keras.Input((2,)), layers.Dense(1 + (activation == "softmax"), activation)]
        )
        for _ in gaps
    ]
    for axis, (member, gap) in enumerate(zip(found, gaps)):
        units = member.output_shape[-1]
        member.set_weights([np.outer(np.eye(2)[axis], np.eye(units)[-1]), -gap * np.eye(units)[-1]])
    return found


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("gaps", [(7, 9), (9, 7), (500, 501)])
@pytest.mark.parametrize("share", [0.5, 0.2])
def test_a_confident_ensemble_is_attacked_as_its_mean(activation, gaps, share):
    combine = layers.Average() if share == 0.5 else lambda p: share * p[0] + (1 - share) * p[1]
    model, x = Ensemble(members(activation, gaps), combine), np.zeros((1, 2), "float32")
    doubt = np.array([share, 1 - share]) * softmax(-np.array(gaps, float))
    found = numpy(ka.FGSM(1.0, norm=2, bounds=None).perturb(model, x, np.zeros(1, int)))
    np.testing.assert_allclose(found[0], doubt / np.linalg.norm(doubt), atol=2e-3)


def test_logits_that_look_like_probabilities_stay_logits():
    model = Function(linear(2, 2)[0], lambda z: z)
    model.inner.set_weights([np.eye(2), np.zeros(2)])
    x = np.array([[0.3, 0.7]], "float32")
    np.testing.assert_allclose(numpy(scores.logits(model, ops.array(x))), x)


def test_a_gate_that_equals_the_output_is_not_taken_for_its_head():
    (gate, _), (head, _) = linear(units=1), linear(units=1, seed=1)
    model = Ensemble(
        [head, gate], lambda z: (ops.sigmoid(z[0] + 50) + 0 * ops.sigmoid(z[1] + 90))[:, 0]
    )
    x = ops.array(table()[0])
    np.testing.assert_allclose(numpy(scores.logits(model, x)), numpy(head(x))[:, 0] + 50, rtol=1e-5)


def test_trades_finds_the_logits_of_a_sliced_sigmoid():
    (x, y), losses = table(classes=2), []
    for after in (ops.sigmoid, lambda z: ops.sigmoid(z)[:, 0]):
        attack = ka.FGSM(0.1, random_start=True, seed=0)
        model = wrap(
            Function(linear(units=1)[0], after), attack, ka.TRADES(), "binary_crossentropy"
        )
        losses.append(fit(model, x, y)["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


class Coin(layers.Layer):
    """Shifts the whole batch, or does not."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + 0.01 * ops.round(keras.random.uniform((), seed=self.seeds))


def test_randomness_is_seen_behind_a_saturated_softmax():
    inner, x, y, needed = linear_case(2)
    model = keras.Sequential(
        [keras.Input((6,)), Coin(), inner, layers.Rescaling(1e4), layers.Softmax()]
    )
    x, y = x[needed > 0.05][:8], y[needed > 0.05][:8]
    for seed in range(10):
        report = ka.evaluate(model, x, y, attack=ka.RandomNoise(0.01, seed=seed))
        assert "random_model" in {each.code for each in report.findings}


# Reduced precision


def test_bfloat16_is_obeyed_and_a_break_that_only_it_shows_is_none():
    first, last = layers.Dense(1), layers.Dense(2)
    model = keras.Sequential([keras.Input((1,)), first, last])
    model.set_weights([np.ones((1, 1)), np.zeros(1), np.array([[0, 1.0]]), np.array([0.5035, 0])])
    x, y = np.full((8, 1), 0.5021, "float32"), np.zeros(8, int)  # bfloat16 makes it 0.5039
    lowered = ModelView(Function(model, lambda z: z + 0.0)).for_gradients("bfloat16")
    assert numpy(lowered(ops.array(x))).argmax(1).all() and not numpy(model(x)).argmax(1).any()
    # Rows that seem broken would leave after five steps, when eight are needed.
    attack = ka.PGD(0.01, steps=12, step_size=2e-4, random_start=False, precision="bfloat16")
    assert not robust(model, x, y, attack).any()
    with pytest.raises(ValueError, match="Leave `precision` out"):
        attack.generate(lambda x: model(x), x, y)
