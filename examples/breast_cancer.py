"""Binary tabular data: a budget for each column, and columns that may not change."""

import keras
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import keras_adv as ka

data = load_breast_cancer()
x_train, x_test, y_train, y_test = train_test_split(data.data, data.target, random_state=0)

# A measurement may be off by 0.3 standard deviations but never below zero. Radii are exact.
threat = {
    "epsilon": 0.3 * x_train.std(axis=0),
    "bounds": (0, None),
    "mask": np.array(["radius" not in name for name in data.feature_names]),
}

reports = {}
for name, share in {"plain": 0.0, "adversarial": 1.0}.items():
    keras.utils.set_random_seed(0)
    standardise = keras.layers.Normalization(mean=x_train.mean(0), variance=x_train.var(0))
    base = keras.Sequential(
        [standardise, keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
    )
    model = ka.AdversarialModel(base, attack=ka.PGD(**threat, steps=5), objective=ka.Mix(share))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    model.fit(x_train, y_train, epochs=15, verbose=0)
    reports[name] = ka.evaluate(base, x_test, y_test, attack=ka.Cascade(**threat))
    print(f"{name}: {reports[name]}")
