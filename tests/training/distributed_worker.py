"""Trains on two devices, or as one of two processes, for `test_distributed` to compare."""

import json
import os
import sys

import keras
import numpy as np
from helpers import BACKEND, mlp, numpy, table, wrap

import keras_adv as ka
from keras_adv import data
from keras_adv.runs import cluster, feed


def results(devices):
    x, y = table()
    batches = feed.Feed(data.Split(y, np.arange(32), x.__getitem__), 16, share=devices.share)
    found = {}
    for name, objective in {"mix": ka.Mix(1.0), "mart": ka.MART(weight_perturbation=0.05)}.items():
        with devices.scope():
            attack = ka.PGD(0.1, steps=2, random_start=False)
            model = wrap(
                mlp(kernel_regularizer="l2"),
                attack,
                objective,
                optimizer="adam",
                metrics=["accuracy"],
            )
            options = {"validation_data": batches, "epochs": 2, "shuffle": False, "verbose": 0}
            history = model.fit(batches, callbacks=[ka.EpsilonRamp(1)], **options).history
        found[name] = {
            **history,
            "weights": [v for w in model.get_weights() for v in w.ravel().tolist()],
        }
    return found


def noise_on_each_replica(devices):
    """The mean and mean square of the noise on a batch of two rows, one on each replica."""
    zeros = data.Split(np.zeros(2, int), np.arange(2), np.zeros((2, 1), "float32").__getitem__)
    with devices.scope():
        base = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        attack = ka.FGSM(1.0, bounds=None, random_start=True, step_size=0.0, seed=0)
        model = wrap(base, attack, ka.Mix(1.0), "mae", keras.optimizers.SGD(0.0), metrics=["mse"])
        logs = model.fit(feed.Feed(zeros, 2, share=devices.share), verbose=0).history
    return logs["loss"][0], logs["adv_mse"][0]


def new_rows_by_epoch(devices):
    """Rows change their replica from one epoch to the next, and must be known there too."""
    (x, y), found = table(), []
    split = data.Split(y, np.arange(32), x.__getitem__)
    batches = feed.Feed(split, 16, range(2), seed=0, share=devices.share)
    with devices.scope():
        model = wrap(mlp(), ka.WarmPGD(0.1), ka.Mix(1.0))
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: found.append(int(numpy(model.memory.table.next_slot)[0]))
        )
        model.fit(batches, epochs=2, steps_per_epoch=2, shuffle=False, verbose=0, callbacks=[note])
    return found


if __name__ == "__main__":
    if BACKEND == "tensorflow" and "TF_CONFIG" not in os.environ:
        import tensorflow as tf

        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], halves
        )
        devices = cluster.Cluster(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), 2)
    else:
        devices = cluster.join()
    assert devices.replicas == 2
    assert new_rows_by_epoch(devices) == [32, 32]
    with open(sys.argv[1], "w") as file:
        json.dump([results(devices), noise_on_each_replica(devices)], file)
