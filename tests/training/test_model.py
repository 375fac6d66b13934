"""Whatever trains with `fit` trains adversarially, and no attack fails in silence."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    SPARSE,
    Function,
    Net,
    Round,
    assert_same_weights,
    fit,
    linear,
    linear_fgsm,
    mlp,
    numpy,
    only_on,
    softmax,
    table,
    wrap,
)
from keras import layers, ops

import keras_adv as ka
from keras_adv.backend import backend


def test_metrics_equal_numpy_and_keep_clean_and_attacked_apart():
    base, kernel = linear(activation="softmax")
    (x, _), bias = table(64), base.get_weights()[1]
    y, weights = (x @ kernel + bias).argmax(1), np.linspace(0, 1, 64)
    clean, attacked = (
        softmax(e @ kernel + bias) for e in (x, linear_fgsm(x, y, kernel, bias, 0.05))
    )
    losses = [-np.log(each[np.arange(64), y]) for each in (clean, attacked)]
    metric = keras.metrics.SparseCategoricalCrossentropy(name="entropy")
    model = wrap(base, ka.FGSM(0.05), metrics=["mse"])
    model.compile("sgd", SPARSE, metrics=["accuracy"], weighted_metrics=[metric])
    expected = {
        "loss": np.mean(weights * losses),
        "accuracy": 1,
        "entropy": np.average(losses[0], weights=weights),
        "adv_accuracy": np.mean(attacked.argmax(1) == y),
        "adv_entropy": np.average(losses[1], weights=weights),
    }
    assert 0 < expected["adv_accuracy"] < 1
    logs = model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True)
    assert logs == pytest.approx(expected, rel=1e-4)
    assert model.evaluate(x, y, 32, 0, weights) == pytest.approx(list(expected.values()), rel=1e-4)
    np.testing.assert_allclose(model.predict(x, verbose=0), clean, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ratio", "batch_size", "names"),
    [(0, 8, {"acc"}), (1, 8, {"adv_acc"}), (0.5, 8, {"acc", "adv_acc"}), (0.5, 1, {"adv_acc"})],
)
def test_a_figure_that_was_not_computed_is_left_out(ratio, batch_size, names):
    model = wrap(mlp(), objective=ka.Mix(ratio), metrics=["acc"])
    assert set(fit(model, *table(17), batch_size=batch_size)) == {"loss", *names}


def test_validation_is_pgd_whatever_the_training_attack():
    attack = ka.NFGSM(0.2, norm=2, bounds=None)
    validation = ka.AdversarialModel(mlp(), attack=attack).validation_attack
    assert (type(validation), validation.steps, validation.threat) == (ka.PGD, 10, attack.threat)


def test_a_compiled_base_needs_no_second_compile():
    base = mlp()
    base.compile(keras.optimizers.Adam(0.5), SPARSE, metrics=["accuracy"])
    model = ka.AdversarialModel(base, attack=ka.FGSM(0.1))
    assert set(fit(model, *table())) == {"loss", "accuracy", "adv_accuracy"}
    assert float(model.optimizer.learning_rate) == 0.5
    assert model.get_layer(index=0) is base.layers[0]


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def as_source(kind, x, y):
    batches = [(x[i : i + 8], y[i : i + 8]) for i in range(0, len(x), 8)]
    if kind == "tf.data":
        return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((x, y)).batch(8)
    if kind == "torch":
        torch = pytest.importorskip("torch")
        return torch.utils.data.DataLoader(list(zip(x, y)), batch_size=8)
    return Batches(batches) if kind == "PyDataset" else (each for each in batches)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out of data", "ignore:.*shuffle")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("tf.data", {}),
        ("PyDataset", {}),
        ("generator", {}),
        pytest.param("torch", {}, marks=only_on("torch")),
        ("PyDataset", {"steps_per_execution": 2}),
        ("PyDataset", {"run_eagerly": True}),
        pytest.param("PyDataset", {"jit_compile": True}, marks=only_on("tensorflow", "jax")),
    ],
)
def test_every_source_and_mode_gives_the_same_weights(source, options):
    (x, y), base = table(17), linear(activation="softmax")[0]
    kernel, bias = base.get_weights()
    for rows in (slice(8), slice(8, 16), slice(16, 17)):
        found = linear_fgsm(x[rows], y[rows], kernel, bias, 0.1)
        error = (softmax(found @ kernel + bias) - np.eye(3)[y[rows]]) / len(found)
        kernel, bias = kernel - 0.01 * found.T @ error, bias - 0.01 * error.sum(0)
    fit(wrap(base, objective=ka.Mix(1.0), **options), as_source(source, x, y))
    np.testing.assert_allclose(base.get_weights()[0], kernel, atol=1e-5)


def train_a_cnn_under_xla():
    x = np.random.default_rng(0).random((9, 16, 16, 1), "float32")
    weights = []
    for jit_compile in (False, True):
        keras.utils.set_random_seed(0)
        base = keras.Sequential(
            [
                keras.Input((16, 16, 1)),
                layers.Conv2D(4, 3),
                layers.MaxPooling2D(),
                layers.Flatten(),
                layers.Dense(3, "softmax"),
            ]
        )
        attack = ka.PGD(0.5, norm=2, steps=3, random_start=False)
        model = wrap(base, attack, ka.Additive(1.0), jit_compile=jit_compile)
        fit(model, x, np.arange(9) % 3, batch_size=9)
        assert model.jit_compile == jit_compile
        weights.append(base)
    assert_same_weights(*weights, atol=1e-3)


@pytest.mark.slow
@only_on("tensorflow")
def test_xla_trains_a_cnn_like_the_plain_graph():
    train_a_cnn_under_xla()


@pytest.mark.skipif(BACKEND != "tensorflow" or backend.on_cpu(), reason="needs a GPU in TensorFlow")
def test_on_a_gpu_the_default_step_is_xla():
    assert wrap(mlp()).jit_compile
    train_a_cnn_under_xla()


def test_gradient_accumulation_ema_and_frozen_layers_are_plain_keras():
    models = [mlp(layers.Dense(4, trainable=False, kernel_initializer="ones")) for _ in range(2)]
    options = {"gradient_accumulation_steps": 2, "use_ema": True}
    models[0].compile(keras.optimizers.Adam(0.1, **options), SPARSE)
    adversarial = wrap(models[1], ka.FGSM(0.0), optimizer=keras.optimizers.Adam(0.1, **options))
    for model in (models[0], adversarial):
        fit(model, *table(), batch_size=8)
    assert_same_weights(*models)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    base, (x, _) = linear(activation="softmax")[0], table()
    base.set_weights([30 * each for each in base.get_weights()])
    keras.config.set_dtype_policy("float32")
    y = numpy(ops.argmax(base(x), 1))
    model = wrap(base, ka.FGSM(1e-4))
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (
        policy == "mixed_float16"
    )
    assert np.isfinite(fit(model, x, y)["loss"])
    found = numpy(model.perturb(x, y))
    assert found.dtype == "float32"
    np.testing.assert_allclose(np.abs(found - x).max(1), 1e-4, rtol=1e-2)


@pytest.mark.parametrize("as_dicts", [False, True])
def test_two_inputs_and_two_weighted_heads(as_dicts):
    inputs = [keras.Input((6,), name=name) for name in "ba"]
    (first, w1), (second, w2) = linear(units=1), linear(units=1, seed=1)
    total = inputs[0] + inputs[1]
    heads = [layers.Identity(name=name)(m(total)) for name, m in (("v", first), ("u", second))]
    x, y = table()[0], np.full(32, 99.0)
    pack = (
        (lambda keys, values: dict(zip(keys, values))) if as_dicts else (lambda _, values: values)
    )
    options = {"loss_weights": pack("vu", [1.0, 3.0]), "metrics": pack("vu", [["mse"], ["mse"]])}
    attack = ka.FGSM(pack("ba", [0.1, 0.05]))
    model = wrap(keras.Model(inputs, heads), attack, loss=pack("vu", ["mae", "mae"]), **options)
    data = pack("ba", [x, x]), pack("vu", [y, -y])
    found = model.perturb(*data)
    for key, epsilon in zip("ba" if as_dicts else (0, 1), (0.1, 0.05)):
        np.testing.assert_allclose(
            numpy(found[key]), x + epsilon * np.sign(3 * w2 - w1).T, atol=1e-6
        )
    logs = fit(model, *data, validation_data=data)
    assert logs["val_adv_u_mse"] > logs["val_u_mse"] and "adv_v_mse" in logs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "activation", "loss", "labels"),
    [
        pytest.param(
            *(3, "softmax", keras.losses.SparseCategoricalCrossentropy(ignore_class=2), (4, 4)),
            marks=only_on("tensorflow", "jax"),  # on torch, Keras's own loss fails going backward
        ),
        (3, "softmax", "categorical_crossentropy", (4, 4, 3)),
        (1, "sigmoid", "binary_crossentropy", (4, 4, 1)),
        (
            3,
            None,
            keras.losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2),
            (4, 4, 3),
        ),
        (3, "sigmoid", keras.losses.BinaryFocalCrossentropy(), (4, 4, 3)),
    ],
)
def test_per_pixel_losses_are_attacked_along_their_own_gradient(units, activation, loss, labels):
    base = keras.Sequential(
        [keras.Input((None, None, 2)), layers.Conv2D(units, 3, 1, "same", activation=activation)]
    )
    random = np.random.default_rng(0)
    x = random.uniform(0.2, 0.8, (4, 4, 4, 2)).astype("float32")
    y = random.integers(5 - len(labels), size=(4, *labels)).astype("float32")
    y = np.eye(3, dtype="float32")[y.argmax(-1)] if loss == "categorical_crossentropy" else y
    loss_of = keras.losses.get(loss)
    slope = backend.gradient(lambda p: (ops.sum(loss_of(y, base(p[0]))), ()), [ops.array(x)])[2][0]
    model = wrap(base, loss=loss)
    np.testing.assert_allclose(
        numpy(model.perturb(x, y)), x + 0.1 * np.sign(numpy(slope)), atol=1e-6
    )
    assert np.isfinite(fit(model, x, y, validation_data=(x, y))["val_loss"])


def test_uint8_with_preprocessing_and_augmentation_inside():
    inner = [layers.Rescaling(1 / 255), layers.RandomFlip(), layers.RandomTranslation(0.1, 0.1)]
    base = keras.Sequential([*inner, layers.Flatten(), layers.Dense(3, "softmax")])  # not built
    x = np.random.default_rng(0).integers(9, 240, (8, 4, 4, 3), "uint8")
    model, y = wrap(base, ka.FGSM(8, bounds=(0, 255)), metrics=[SPARSE]), np.arange(8) % 3
    logs = fit(model, x, y, validation_data=(x, y))
    assert logs[f"val_adv_{SPARSE}"] > logs[f"val_{SPARSE}"]
    np.testing.assert_array_equal(np.abs(numpy(model.perturb(x, y)) - x), 8)


@pytest.mark.slow
def test_keras_applications():
    base = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=3)
    x, y = (
        np.random.default_rng(0).uniform(-1, 1, (4, 32, 32, 3)).astype("float32"),
        np.arange(4) % 3,
    )
    model = wrap(base, ka.FGSM(0.01, bounds=(-1, 1)))
    assert np.isfinite(fit(model, x, y)["loss"])
    np.testing.assert_allclose(
        np.abs(numpy(model.perturb(x, y)) - x).max((1, 2, 3)), 0.01, atol=1e-6
    )


@pytest.mark.parametrize("subclassed", [False, True])
def test_a_saturated_softmax_is_attacked_in_training(subclassed):
    plain, (x, _) = linear()[0], table()
    model = (
        Net(attack=ka.FGSM(0.3), objective=ka.Mix(1))
        if subclassed
        else wrap(linear(activation="softmax")[0], ka.FGSM(0.3), ka.Mix(1))
    )
    model(x)
    model.set_weights([1e4 * each for each in plain.get_weights()])
    model.compile("sgd", SPARSE, metrics=["accuracy"])
    y = numpy(plain(x)).argmax(1)
    expected = np.mean(numpy(plain(ka.FGSM(0.3).perturb(plain, x, y))).argmax(1) == y)
    assert fit(model, x, y)["adv_accuracy"] == expected < 0.1


class OwnLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner, self.tracker = linear(units=1)[0], keras.metrics.Mean(name="gap")

    def call(self, x):
        return self.inner(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        gap = ops.mean(y_pred)
        self.tracker.update_state(gap)
        return 2 * gap + (
            super().compute_loss(x, y, y_pred, sample_weight) if self._compile_loss else 0
        )


@pytest.mark.parametrize("loss", [None, "mae"])
def test_the_base_keeps_its_own_loss(loss):
    base, (x, _) = OwnLoss(), table()
    gap = float(ops.mean(base(x))) + 0.1 * np.abs(linear(units=1)[1]).sum()
    logs = fit(wrap(base, objective=ka.Mix(1), loss=loss), x, np.full(32, -9.0))
    assert logs == pytest.approx({"gap": gap, "loss": 2 * gap + (gap + 9 if loss else 0)}, rel=1e-4)


def test_steps_that_would_skip_the_attack_are_refused():
    class OwnStep(Function):
        def train_step(self, *arguments):
            return {}

    class Lazy(Net):
        def train_step(self, *arguments):
            return keras.Model.train_step(self, *arguments)

    with pytest.raises(ValueError, match="own `train_step`"):
        wrap(OwnStep(mlp(), ops.relu))
    model = Lazy(attack=ka.FGSM(0.1))
    model.compile("sgd", SPARSE)
    with pytest.raises(ValueError, match="never attacks"):
        fit(model, *table())
    assert np.isfinite(model.get_weights()[0]).all()  # JAX would have lost them
    with pytest.raises(ValueError, match="targeted"):
        wrap(mlp(), ka.FGSM(0.1, targeted=True))
    with pytest.raises(TypeError, match="ensembles"):
        ka.AdversarialModel(mlp(), attack=ka.Cascade(0.1))


XLA = {"jit_compile": BACKEND != "torch"}


@pytest.mark.slow
def test_no_gradient_stops_training_and_evaluate():
    model = wrap(mlp(Round()), ka.PGD(0.1, steps=2), metrics=["accuracy"], **XLA)
    for run in (model.fit, model.evaluate):
        with pytest.raises(ValueError, match="no gradient"):
            run(*table(), verbose=0)


@only_on("tensorflow", "torch")
def test_a_test_step_cannot_pass_clean_figures_off_as_adversarial():
    class FromTheGuide(Net):
        def test_step(self, data):
            for metric in self.metrics[1:]:
                metric.update_state(data[1], self(data[0]))
            return {metric.name: metric.result() for metric in self.metrics}

    model = FromTheGuide(attack=ka.FGSM(0.1))
    model.compile("sgd", SPARSE, metrics=["accuracy"])
    with pytest.raises(ValueError, match="clean rows"):
        model.evaluate(*table(), verbose=0)


def test_a_head_that_starts_at_zero_is_no_fault():
    base = keras.Sequential(
        [keras.Input((6,)), layers.Dense(3, "softmax", kernel_initializer="zeros")]
    )
    assert fit(wrap(base), *table(), epochs=3)["loss"] < np.log(3) + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("bad_batch", [0, 2])
def test_streamed_data_outside_the_bounds_stops_training(bad_batch):
    x, y = table()
    x[8 * bad_batch] = [-2, 7, 0, 0, 0, 0]
    model = wrap(mlp(), **XLA)
    with pytest.raises(ValueError, match="from -2 to 7"):
        fit(model, as_source("PyDataset", x, y), epochs=2)
    assert int(model.optimizer.iterations) == (4 if bad_batch else 1)
    with pytest.raises(ValueError, match="from -2 to 7"):
        model.train_on_batch(x, y)


def test_nothing_to_perturb_stops_training():
    base = keras.Sequential(
        [keras.Input((2,), dtype="int32"), layers.Embedding(3, 3), layers.GlobalAveragePooling1D()]
    )
    with pytest.raises(ValueError, match="nothing to perturb"):
        fit(wrap(base), np.ones((4, 2), "int32"), np.ones(4))


@pytest.mark.slow
def test_assigning_an_attack_takes_effect():
    model, (x, y) = (
        wrap(mlp(), ka.FGSM(0.0), ka.Mix(1), optimizer=keras.optimizers.SGD(0.0)),
        table(),
    )
    clean = fit(model, x, y)["loss"]
    model.attack = ka.FGSM(0.2)
    assert fit(model, x, y)["loss"] > clean + 0.05


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*from_logits")
@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        (None, "categorical_hinge"),
        ("softmax", "mse"),
        ("softmax", "categorical_focal_crossentropy"),
        ("softmax", keras.losses.CategoricalCrossentropy(from_logits=True)),
    ],
)
def test_validation_is_not_fooled_by_a_loss_that_is_flat_on_confident_examples(activation, loss):
    plain, base, (x, _) = linear()[0], linear(activation=activation)[0], table()
    base.set_weights([1e4 * each for each in plain.get_weights()])
    y = np.eye(3)[numpy(plain(x)).argmax(1)]
    model = wrap(base, ka.FGSM(0.3), loss=loss, metrics=["accuracy"])
    assert (
        model.evaluate(x, y, verbose=0)[2]
        == ka.evaluate(plain, x, y, attack=ka.FGSM(0.3)).robust_accuracy
    )


def test_padding_counts_in_no_metric():
    base = keras.Sequential([keras.Input((4, 2)), layers.Masking(), layers.Dense(2, "softmax")])
    x = np.random.default_rng(0).random((8, 4, 2), "float32")
    x[:, 2:] = 0
    y = numpy(base(x)).argmax(-1)
    y[:, 2:] = 1 - y[:, 2:]
    model = wrap(base, ka.FGSM(0.0), optimizer=keras.optimizers.SGD(0.0), metrics=["accuracy"])
    logs = fit(model, x, y, validation_data=(x, y))
    # On JAX, plain Keras too loses the mask in training.
    prefix = "val_" if BACKEND == "jax" else ""
    figures = [value for name, value in logs.items() if name.startswith(prefix) and "acc" in name]
    assert len(figures) >= 2 and figures == pytest.approx([1] * len(figures))
