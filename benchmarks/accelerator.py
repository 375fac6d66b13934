"""Checks `fit`, every attack and `ka.evaluate` along the accelerator path, on any backend.

    python benchmarks/accelerator.py                # on a GPU
    python benchmarks/accelerator.py --simulated    # the same path on a CPU, as CI runs it

It needs no data or package beyond a clone and one backend, and exits with 1 if a check fails.
"""

import argparse
import contextlib
import json
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import keras  # noqa: E402
import numpy as np  # noqa: E402
from keras import layers, ops  # noqa: E402

import keras_adv as ka  # noqa: E402
from keras_adv.backend import backend  # noqa: E402
from keras_adv.data import load  # noqa: E402

REFERENCE = ROOT / "tests" / "reference"
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@contextlib.contextmanager
def simulated():
    """Keras and this package both take the CPU for an accelerator: XLA on, CPU shortcuts off."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backend, "on_cpu", lambda: False))
        if backend.NAME == "tensorflow":
            config = sys.modules["tensorflow"].config
            stock, card = config.list_physical_devices, config.PhysicalDevice("/gpu:0", "GPU")
            with_card = lambda kind=None: stock(kind) + [card] * (kind is None)  # noqa: E731
            stack.enter_context(mock.patch.object(config, "list_physical_devices", with_card))
        yield


class Witness(layers.Layer):
    """Notes how each pass through it was set up."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def call(self, x):
        if backend.NAME == "torch" or backend.is_traced():
            self.seen.add((backend.under_xla(), backend.uses_tf32()))
        return x

    def compute_output_shape(self, shape):
        return shape


def linear(*first):
    """A linear model of small images, data, and the least L-infinity change that breaks each."""
    # Centred, so that the least change is under 0.2 and never meets the bounds.
    head = [layers.Rescaling(1.0, offset=-0.5), layers.Flatten(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4, 4, 1)), *first, *head])
    x = np.random.default_rng(0).uniform(0.3, 0.7, (32, 4, 4, 1)).astype("float32")
    with backend.without_tf32():
        points = np.concatenate([x, x[:1] + np.eye(16, dtype="float32").reshape(16, 4, 4, 1)])
        gaps = ops.convert_to_numpy(model(points, training=False)) @ [-1, 1]
    needed = np.abs(gaps[:32]) / np.abs(gaps[32:] - gaps[0]).sum()
    return model, x, (gaps[:32] > 0).astype(int), needed


def between(needed):
    """A budget in the widest gap near the middle, so that no example is a near thing."""
    middle = np.sort(needed)[8:24]
    return float(middle[np.diff(middle).argmax() :][:2].mean())


def check_fit(_):
    train = load("sample").train
    x, y, losses = train.images(range(64)), train.labels[:64], []
    for jit_compile in ("auto", False):
        keras.utils.set_random_seed(0)
        images = keras.Input((28, 28, 1))
        stem = layers.MaxPooling2D()(layers.Conv2D(4, 3, 2, activation="relu")(images))
        branch = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(stem))
        base = keras.Model(images, layers.Dense(10)(layers.Flatten()(stem + branch)))
        attack = ka.PGD(1.0, norm=2, steps=2, random_start=False)
        model = ka.AdversarialModel(base, attack=attack, objective=ka.Additive(1.0))
        model.compile("sgd", LOSS, metrics=["accuracy"], jit_compile=jit_compile)
        assert model.jit_compile == (jit_compile == "auto" and backend.NAME != "torch")
        validation = (x, y) if jit_compile else None
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*did not predict")  # as TF32's rounding would cause
            logs = model.fit(x, y, shuffle=False, validation_data=validation, verbose=0).history
        assert not validation or logs["val_adv_accuracy"] <= logs["val_accuracy"]
        losses.append(logs["loss"][0])
    np.testing.assert_allclose(*losses, rtol=5e-3)


def check_every_attack(_):
    witness = Witness()
    model, x, y, needed = linear(witness)
    epsilon = between(needed)
    for attack in (
        ka.FGSM(epsilon),
        ka.PGD(epsilon),
        ka.OptimizedNoise(epsilon),
        ka.APGD(epsilon, steps=10),
        ka.FAB(epsilon, steps=20),
        ka.Square(epsilon, queries=500),
        ka.Cascade(epsilon),
    ):
        report = ka.evaluate(model, x, y, attack=attack)
        assert np.array_equal(report.robust, needed > epsilon) and not report.findings, report
    assert witness.seen == {(backend.NAME != "torch", False)}, "expected XLA, and no TF32"
    for attack, length in (
        (ka.RandomNoise(0.1, norm=2), 2),
        (ka.PGD(0.1, norm=1, steps=3), 1),
        (ka.NFGSM(0.1, noise=0.0), np.inf),
    ):
        moves = (attack.generate(model, x, y) - x).reshape(len(x), -1)
        np.testing.assert_allclose(np.linalg.norm(moves, length, axis=1), 0.1, rtol=1e-3)


def check_a_false_gradient(_):
    model, x, y, needed = linear(layers.Lambda(lambda x: ops.stop_gradient(2 * x) - x))
    report = ka.evaluate(model, x, y, attack=ka.Cascade(between(needed)))
    assert np.array_equal(report.robust, needed > between(needed))
    assert "false_gradients" in {each.code for each in report.findings}


def check_models_that_xla_declines(_):
    for first in (layers.Resizing(8, 8, "nearest"), layers.RandomRotation(0.1)):
        witness = Witness()
        base, x, y, needed = linear(first, witness)
        report = ka.evaluate(base, x, y, attack=ka.FGSM(between(needed)))
        assert np.array_equal(report.robust, needed > between(needed))
        assert backend.NAME == "torch" or (True, False) in witness.seen
        model = ka.AdversarialModel(base, attack=ka.FGSM(0.1))
        model.compile("sgd", LOSS)
        with warnings.catch_warnings(action="ignore"):
            assert np.isfinite(model.fit(x, y, verbose=0).history["loss"][0])
        assert model.jit_compile == (backend.NAME == "jax")
    witness = Witness()
    base, x, y, _ = linear(witness)
    base.compile("sgd", LOSS, jit_compile=False)
    ka.FGSM(0.1).generate(base, x, y)
    assert backend.NAME == "torch" or not any(under_xla for under_xla, _ in witness.seen)


def check_the_reference_verdicts(count):
    """Against the AutoAttack authors' code."""
    test, had_tf32 = load("sample").test, backend.uses_tf32()
    x, y = test.images(range(count)), test.labels[:count]
    model = keras.saving.load_model(REFERENCE / "pgd_cnn.keras", compile=False)
    stored = json.loads((REFERENCE / "pgd_cnn.Linf.json").read_text())["robust"][:count]
    for kind in (ka.Cascade, ka.AutoAttack) if count > 100 else (ka.Cascade,):
        report = ka.evaluate(model, x, y, attack=kind(0.1, seed=0))
        print(f"  {report}")
        assert report.robust.sum() <= stored.count("1") + count // 500 and not report.findings
    assert backend.uses_tf32() == had_tf32, "the setting of TF32 was not put back"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulated", action="store_true", help="run on a CPU, on less data")
    is_simulated, failed = parser.parse_args().simulated, False
    if backend.on_cpu() and not is_simulated:
        parser.error(f"{backend.NAME} sees no GPU. Set KERAS_BACKEND, or pass --simulated")
    checks = [each for name, each in globals().items() if name.startswith("check_")]
    with simulated() if is_simulated else contextlib.nullcontext():
        for check in checks:
            keras.utils.set_random_seed(0)
            start, outcome = time.perf_counter(), "ok"
            try:
                check(8 if is_simulated else 1000)
            except Exception:
                traceback.print_exc()
                failed, outcome = True, "FAILED"
            print(f"{check.__name__}: {outcome}, {time.perf_counter() - start:.0f} s", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
