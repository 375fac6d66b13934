"""An ordinary Keras script on 8x8 digits with pixels from 0 to 16, and one line more."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_adv as ka

x_train, x_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.layers.Rescaling(1 / 16),
        keras.layers.Dense(128, "relu"),
        keras.layers.Dense(10, "softmax"),
    ]
)
model = ka.AdversarialModel(model, attack=ka.PGD(2, bounds=(0, 16)))  # the one line
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x_train, y_train, epochs=10, validation_split=0.1, verbose=2)

attack = ka.Cascade(2, bounds=(0, 16))
report = ka.evaluate(model, x_test, y_test, attack=attack)
print(report)
print(ka.robustness_curve(model, x_test, y_test, attack=attack, epsilons=[0, 1, 2, 3, 4]))
