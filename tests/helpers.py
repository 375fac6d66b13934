"""Small models and data with known answers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_adv as ka
from keras_adv.backend import backend

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"
BACKEND = keras.backend.backend()
SPARSE = "sparse_categorical_crossentropy"
numpy = ops.convert_to_numpy


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"for {' and '.join(backends)}")


def compiled(function):
    return backend.compiled(function, [], [], True)


def reference_model(name):
    return keras.saving.load_model(REFERENCE / f"{name}.keras")


def reference_verdicts(name):
    """What the AutoAttack authors' code left robust."""
    return np.array(list(json.loads((REFERENCE / f"{name}.json").read_text())["robust"])) == "1"


def table(count=32, features=6, classes=3):
    random = np.random.default_rng(0)
    x = random.uniform(0.2, 0.8, (count, features)).astype("float32")
    return x, random.integers(classes, size=count)


def linear(features=6, units=3, activation=None, seed=0):
    """A linear model and its kernel."""
    model = keras.Sequential([keras.Input((features,)), layers.Dense(units, activation)])
    kernel = np.random.default_rng(seed).normal(size=(features, units)).astype("float32")
    model.set_weights([kernel, -0.5 * kernel.sum(0)])
    return model, kernel


def linear_case(classes=4, count=100, norm="inf"):
    """A linear model, its own labels, and the least change that breaks each."""
    (model, kernel), (x, _) = linear(units=classes), table(count)
    logits = numpy(model(x))
    y = logits.argmax(1)
    gaps = logits.max(1, keepdims=True) - logits
    slopes = np.linalg.norm(kernel.T[None] - kernel.T[y][:, None], 1 if norm == "inf" else 2, -1)
    return model, x, y, np.where(slopes > 0, gaps / np.maximum(slopes, 1e-9), np.inf).min(1)


def codes(report):
    return {each.code for each in report.findings}


def mlp(*middle, features=6, units=3, activation="softmax", **dense):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((features,)),
            layers.Dense(8, "tanh", **dense),
            *middle,
            layers.Dense(units, activation),
        ]
    )


def wrap(base, attack=None, objective=None, loss=SPARSE, optimizer="sgd", **options):
    """Validation takes a single step here, which compiles faster."""
    attack = attack or ka.FGSM(0.1)
    validation = ka.FGSM(loss=attack.loss, **attack.shared_keywords())
    model = ka.AdversarialModel(
        base, attack=attack, objective=objective, validation_attack=validation
    )
    model.compile(optimizer, loss, **options)
    return model


def fit(model, *data, **options):
    """The last epoch's logs."""
    history = model.fit(*data, **{"verbose": 0, "shuffle": False, **options}).history
    return {name: values[-1] for name, values in history.items()}


def softmax(logits):
    shifted = np.exp(logits - logits.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True)


def linear_fgsm(x, y, kernel, bias, epsilon):
    """FGSM on the cross-entropy of a linear softmax model."""
    slope = (softmax(x @ kernel + bias) - np.eye(kernel.shape[1])[y]) @ kernel.T
    return x + epsilon * np.sign(slope)


def assert_same_weights(first, second, atol=1e-5):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=atol)


def spawn(*arguments, cwd=None, **variables):
    """Another Python process that sees this checkout and this Keras."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        outputs = [each.communicate(timeout=300)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes] == [0] * len(processes), "\n".join(outputs)
    return outputs


@keras.saving.register_keras_serializable("tests")
class Round(layers.Layer):
    def call(self, x):
        return ops.round(x * 255) / 255


@keras.saving.register_keras_serializable("tests")
class Net(ka.AdversarialModel):
    def __init__(self, units=3, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(units)

    def call(self, x, training=False):
        return ops.softmax(self.dense(x))


class Function(keras.Model):
    """A subclassed model that applies `after` to the output of `inner`."""

    def __init__(self, inner, after):
        super().__init__()
        self.inner, self.after = inner, after

    def call(self, x):
        return self.after(self.inner(x))
