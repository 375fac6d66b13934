"""Regression: training attacks the compiled loss, and `evaluate` reports each metric twice."""

import keras
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import keras_adv as ka

data = load_diabetes()
x_train, x_test, y_train, y_test = train_test_split(
    scale(data.data), scale(data.target), random_state=0
)

# Standardised features have no bounds. Age and sex are known exactly.
attack = ka.PGD(
    0.2, steps=5, bounds=None, mask=[name not in ("age", "sex") for name in data.feature_names]
)

results = {}
for name, share in {"plain": 0.0, "adversarial": 1.0}.items():
    keras.utils.set_random_seed(0)
    base = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    model = ka.AdversarialModel(base, attack=attack, objective=ka.Mix(share))
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
    model.fit(x_train, y_train, epochs=20, verbose=0)
    results[name] = model.evaluate(x_test, y_test, verbose=0, return_dict=True)
    print("{}: error {mae:.2f} clean, {adv_mae:.2f} attacked".format(name, **results[name]))
