import csv

import keras
import numpy as np
import pytest
from helpers import SPARSE, assert_same_weights, fit, linear, mlp, numpy, table, wrap
from keras import callbacks, layers

import keras_adv as ka


def learnable(count=256):
    base, _ = linear(activation="softmax")
    x, _ = table(count)
    return base, x, numpy(base(x)).argmax(1)


def test_stock_callbacks_watch_adversarial_accuracy(tmp_path):
    base, x, y = learnable(32)
    model, watch = (
        wrap(base, optimizer=keras.optimizers.SGD(1e-9), metrics=["accuracy"]),
        "val_adv_accuracy",
    )
    stopping = callbacks.EarlyStopping(watch, patience=2, restore_best_weights=True)
    all_stock = [
        stopping,
        callbacks.ModelCheckpoint(tmp_path / "best.keras", watch, save_best_only=True),
        callbacks.ReduceLROnPlateau(watch, patience=1),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.TensorBoard(tmp_path / "board"),
    ]
    logs = fit(model, x, y, validation_data=(x, y), epochs=9, callbacks=all_stock)
    assert stopping.monitor_op(1, 0) and stopping.stopped_epoch == 2
    assert logs["learning_rate"] == pytest.approx(1e-10)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert float(rows[-1][watch]) == pytest.approx(logs[watch])
    assert keras.saving.load_model(tmp_path / "best.keras").attack.threat == model.attack.threat


def test_backup_and_restore(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise RuntimeError("crash")

    whole, first, second = (wrap(mlp(), objective=ka.Mix(1), optimizer="adam") for _ in range(3))
    fit(whole, *table(), epochs=4)
    with pytest.raises(RuntimeError, match="crash"):
        crashing = callbacks.LambdaCallback(on_epoch_begin=crash)
        fit(first, *table(), epochs=4, callbacks=[callbacks.BackupAndRestore(tmp_path), crashing])
    fit(second, *table(), epochs=4, callbacks=[callbacks.BackupAndRestore(tmp_path)])
    assert_same_weights(whole, second)


def test_adversarial_accuracy_on_a_plain_model():
    model, x, y = learnable()
    model.compile(keras.optimizers.SGD(1.0), SPARSE)
    logs = fit(model, x, y, epochs=2, callbacks=[ka.AdversarialAccuracy((x, y), ka.FGSM(0.02))])
    assert logs["clean_accuracy"] == np.mean(numpy(model(x)).argmax(1) == y)
    found = ka.FGSM(0.02).perturb(model, x, y)
    assert (
        logs["robust_accuracy"]
        == np.mean(numpy(model(found)).argmax(1) == y)
        < logs["clean_accuracy"]
    )


def test_the_ramp_scales_only_training_and_never_retraces():
    traces = []

    def size(y, output):
        traces.append(1)
        return output[:, 0]

    # The output is the input, and the attack raises it, so `adv_size` is the epsilon in use.
    base = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    model = wrap(base, ka.FGSM(0.8), ka.Mix(1), "mae", keras.optimizers.SGD(0.0), metrics=[size])
    data, counts = (np.zeros((4, 1), "float32"), np.full(4, -1.0)), []
    counter = callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(len(traces)))
    history = model.fit(
        *data, 2, 3, verbose=0, validation_data=data, callbacks=[ka.EpsilonRamp(2), counter]
    ).history
    assert history["adv_size"] == pytest.approx([0.3, 0.7, 0.8])
    assert history["val_adv_size"] == pytest.approx([0.8] * 3)
    assert len(set(counts)) == 1 or keras.backend.backend() == "torch"
    fit(model, *data, batch_size=2, callbacks=[ka.EpsilonRamp(9)])
    assert numpy(model.perturb(*data)) == pytest.approx(0.8) and model.attack.epsilon == 0.8


def test_fit_warns_when_validation_is_far_below_training():
    base, x, y = learnable(32)
    model = wrap(base, ka.FGSM(0.001), metrics=["accuracy"])
    model.validation_attack = ka.FGSM(0.2)
    with pytest.warns(UserWarning, match="far less robust"):
        fit(model, x, y, validation_data=(x, y))


@pytest.mark.filterwarnings("ignore:The attack no longer")
def test_the_guard_restores_weights_and_optimizer_and_strengthens_the_attack():
    class Wreck(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            variables = [*self.model.weights, *self.model.optimizer.variables[2:]]
            states.append([numpy(each).copy() for each in variables])
            if epoch == 1:
                self.model.set_weights([np.zeros((6, 3)), np.array([9.0, 0, 0])])

    (base, x, y), states = learnable(), []
    model = wrap(base, ka.FGSM(0.01), ka.Mix(1), optimizer=keras.optimizers.Adam(1e-5))
    guard = ka.CollapseGuard((x, y), tolerance=0.1)
    with pytest.warns(UserWarning, match="collapsed in epoch 2.*PGD-4"):
        history = model.fit(x, y, 128, 3, verbose=0, callbacks=[guard, Wreck()]).history
    assert history["collapsed"] == [0, 1, 0] and guard.collapses == [1]
    for before, after in zip(states[1], states[2]):
        np.testing.assert_array_equal(before, after)
    assert (model.attack.steps, model.attack.epsilon) == (4, 0.01)
    assert history["guard_accuracy"][2] > 0.8


def test_example_grid(tmp_path):
    from PIL import Image

    x, y = np.random.default_rng(0).random((2, 4, 4, 3), "float32"), np.arange(2)
    model = wrap(
        keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(2, "softmax")])
    )
    fit(
        model,
        x,
        y,
        epochs=2,
        callbacks=[ka.ExampleGrid((x, y), folder=tmp_path, class_names=["a", "b"])],
    )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["epoch_001.png", "epoch_002.png"]
    assert np.asarray(Image.open(tmp_path / "epoch_002.png")).std() > 10
