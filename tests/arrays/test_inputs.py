"""Input as Keras takes it: frames, padding, batches of any length, and datasets."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import SPARSE, fit, linear, linear_case, numpy, table, wrap
from keras import layers, ops

import keras_adv as ka

NAMES = list("abcdef")


def test_a_frame_of_floats_integers_and_flags():
    columns = {
        "size": np.float32([0.2, 0.9]),
        "count": pd.array([0, 1], "Int64"),
        "kind": ["a", "b"],
    }
    frame, model = pd.get_dummies(pd.DataFrame(columns)), linear(4, 2, "softmax")[0]
    y, attack = pd.Series([0, 1]), ka.FGSM(0.1)
    expected = attack.generate(model, frame.to_numpy("float32"), y)
    np.testing.assert_allclose(attack.generate(model, frame, y), expected, atol=1e-6)
    np.testing.assert_allclose(numpy(attack.perturb(model, frame, y)), expected, atol=1e-6)
    assert np.isfinite(fit(wrap(model), frame, y, validation_data=(frame, y))["val_loss"])
    with pytest.raises(ValueError, match="column 'kind'"):
        attack.generate(model, pd.DataFrame(columns), y)


def test_series_are_matched_by_name_and_saved(tmp_path):
    base, (x, y) = linear(activation="softmax")[0], table()
    frame, sizes = pd.DataFrame(x, columns=NAMES), np.linspace(0, 0.1, 6)
    backward = frame[NAMES[::-1]]
    attack = ka.FGSM(pd.Series(sizes, NAMES)[::-1], bounds=(backward.min(), backward.max()))
    expected = ka.FGSM(sizes, bounds=(x.min(0), x.max(0))).generate(base, x, y)
    np.testing.assert_allclose(attack.generate(base, frame, y), expected, atol=1e-6)
    assert "by position" in ka.evaluate(base, x[:, ::-1], y, attack=attack).notes[0]
    report = ka.evaluate(base, Flow(frame, y), attack=attack)
    assert (
        not (report.adversarial - x)[:, 0].any()
        and report.to_dict()["threat"]["epsilon"]["f"] == 0.1
    )
    model = wrap(base, attack, optimizer=keras.optimizers.SGD(0.0))
    fit(model, frame, y, validation_split=0.5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.attack.generate(base, x, y), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"Missing: \['z'\]. Unknown: \['a'\]"):
        attack.generate(base, frame.rename(columns={"a": "z"}), y)


def test_a_series_names_the_inputs_of_a_dict():
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    model = keras.Model(inputs, layers.Dense(2)(layers.Concatenate()(list(inputs.values()))))
    x = {name: np.zeros((2, 1), "float32") for name in "ab"}
    sizes = pd.Series({"b": 2.0, "a": 1.0})
    found = ka.FGSM(sizes, bounds=(-sizes, sizes)).generate(model, x)
    assert {name: np.abs(each).max() for name, each in found.items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize("library", ["torch", "tensorflow", "jax.numpy"])
def test_tensors_of_any_library_as_settings(library):
    module = pytest.importorskip(library)
    tensor = getattr(module, "asarray", None) or module.constant
    model, (x, y), sizes = linear()[0], table(), np.linspace(0, 0.1, 6, dtype="float32")
    attack = ka.FGSM(tensor(sizes), bounds=(tensor(0.0), tensor(np.ones(6, "float32"))))
    attack = keras.layers.deserialize(keras.layers.serialize(attack))
    np.testing.assert_allclose(np.abs(numpy(attack.perturb(model, x, y)) - x) - sizes, 0, atol=1e-6)


def padded(value=0.0):
    x = np.random.default_rng(0).uniform(0.3, 0.7, (8, 6, 2)).astype("float32")
    is_real = np.arange(6) < 1 + np.arange(8)[:, None] % 6
    x[~is_real] = value
    return x, is_real


def pooling_head(hidden):
    return layers.Dense(2)(layers.GlobalAveragePooling1D()(hidden))


@pytest.mark.parametrize("value", [0.0, -9.0])
def test_padding_takes_no_budget(value):
    (x, is_real), inputs = padded(value), keras.Input((6, 2))
    model = keras.Model(inputs, pooling_head(layers.Masking(value)(inputs)))
    logits, slope = numpy(model(x)), model.get_weights()[0] @ [1, -1]
    needed = np.abs(logits @ [1, -1]) / np.linalg.norm(slope) * np.sqrt(is_real.sum(1))
    epsilon = float(np.median(needed))
    attack = ka.PGD(epsilon, norm=2, bounds=(-5, 5), steps=20)
    report = ka.evaluate(model, x, logits.argmax(1), attack=attack)
    np.testing.assert_array_equal(report.robust, needed > epsilon)
    np.testing.assert_array_equal(report.adversarial[~is_real], value)
    assert "Padded steps" in report.notes[0] and not report.findings


class Push(ka.Attack):
    def perturb(self, m, x, y=None):
        return x + self.epsilon


@pytest.mark.parametrize("attack", [ka.FGSM(0.1, random_start=True), Push(0.1)])
def test_training_leaves_padding_alone(attack):
    (x, is_real), y = padded(-1.0), np.arange(8) % 2
    parts = [layers.Masking(-1.0), layers.SimpleRNN(3), layers.Dense(2, "softmax")]
    model = wrap(keras.Sequential([keras.Input((6, 2)), *parts]), attack)
    assert np.isfinite(fit(model, x, y)["loss"])
    for found in (numpy(model.perturb(x, y)), attack.generate(model.base, x, y)):
        np.testing.assert_array_equal((found != x).any(-1), is_real)


def test_a_mask_from_token_ids_holds_only_the_input_that_it_masks():
    (x, is_real), ids = padded(0.5), keras.Input((6,), dtype="int32")
    beside, apart = keras.Input((6, 2)), keras.Input((6, 2))
    words = layers.Embedding(2, 2, mask_zero=True)(ids)
    pooled = layers.GlobalAveragePooling1D()(words + beside, mask=ops.not_equal(ids, 0))
    model = keras.Model([ids, beside, apart], layers.Dense(2)(pooled) + pooling_head(apart))
    found = ka.RandomNoise(0.1).generate(model, [is_real.astype("int32"), x, x])
    np.testing.assert_array_equal((found[1] != x).any(-1), is_real)
    assert (found[2] != x).all()


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_mask_that_no_layer_heeds_fixes_nothing():
    model = keras.Sequential(
        [keras.Input((6, 2)), layers.Masking(), layers.Flatten(), layers.Dense(2)]
    )
    assert (ka.RandomNoise(0.1, bounds=None).generate(model, padded()[0]) != padded()[0]).all()


def test_batches_of_different_lengths_keep_their_order():
    inputs = keras.Input((None, 2))
    model, random = keras.Model(inputs, pooling_head(inputs)), np.random.default_rng(0)
    xs = [random.uniform(-1, 1, (3, length, 2)).astype("float32") for length in (2, 5, 2)]
    logits = np.concatenate([numpy(model(each)) for each in xs])
    needed = np.abs(logits @ [1, -1]) / np.abs(model.get_weights()[0] @ [1, -1]).sum()
    attack = ka.FGSM(float(np.sort(needed)[3:5].mean()), bounds=None)
    report = ka.evaluate(model, zip(xs, logits.argmax(1).reshape(3, 3)), attack=attack)
    np.testing.assert_array_equal(report.robust, needed > attack.epsilon)
    found = attack.generate(model, iter(xs))
    for ours, kept, clean in zip(found, report.adversarial, itertools.chain(*xs), strict=True):
        np.testing.assert_allclose(np.abs(ours - clean), attack.epsilon, atol=1e-6)
        np.testing.assert_allclose(ours, kept)


class Flow(keras.utils.PyDataset):
    """Like `ImageDataGenerator.flow`: it has a length, and starts again when it is iterated."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 8

    def __getitem__(self, index):
        return self.x[8 * index :][:8], self.y[8 * index :][:8]

    def __iter__(self):
        return itertools.cycle(self[index] for index in range(len(self)))


def test_datasets_that_never_end():
    model, x, y, needed = linear_case(2, count=32)
    attack, flow = ka.FGSM(0.05), Flow(x, y)
    np.testing.assert_array_equal(ka.evaluate(model, flow, attack=attack).robust, needed > 0.05)
    np.testing.assert_array_equal(attack.generate(model, flow), attack.generate(model, x, y))
    endless = (each for each in flow)
    report = ka.evaluate(model, endless, attack=attack, steps=3)
    np.testing.assert_array_equal(report.robust, needed[:24] > 0.05)
    np.testing.assert_array_equal(next(endless)[0], x[24:])
    assert len(attack.generate(model, endless, steps=5)) == 40
    assert len(ka.evaluate(model, x, y, attack=attack, steps=2, batch_size=8).robust) == 16
    model.compile("sgd", SPARSE)
    callback = ka.AdversarialAccuracy(endless, attack, steps=1)
    assert "robust_accuracy" in fit(model, x, y, callbacks=[callback])


def test_tf_data():
    tf = pytest.importorskip("tensorflow")
    model, x, y, needed = linear_case(2, count=32)
    data, attack = tf.data.Dataset.from_tensor_slices((x, y, 0 * y + 1)).batch(8), ka.FGSM(0.05)
    with pytest.raises(ValueError, match="Pass `steps`"):
        ka.evaluate(model, data.repeat(), attack=attack)
    report = ka.evaluate(model, data.repeat(), attack=attack, steps=4)
    np.testing.assert_array_equal(report.robust, needed > 0.05)
    assert "sample weight" in report.notes[0]
    with pytest.raises(ValueError, match="ragged tensor"):
        attack.generate(model, tf.ragged.constant([[0.1], [0.2, 0.3]]))
