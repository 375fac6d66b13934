"""The plans that make TensorFlow faster on a CPU change no result."""

import keras
import numpy as np
import pytest
from helpers import SPARSE, assert_same_weights, only_on, table
from keras import layers

import keras_adv as ka

pytestmark = only_on("tensorflow")


def trained(*first, y=None, callbacks=(), **options):
    """67 rows in batches of 6 leave a last one of a single row."""
    keras.utils.set_random_seed(0)
    parts = [*first, layers.Dense(80, "tanh"), layers.Dense(3, "softmax")]
    attack = ka.PGD(0.3, norm=2, steps=2, random_start=False)
    model = ka.AdversarialModel(
        keras.Sequential([keras.Input((6,)), *parts]), attack=attack, objective=ka.Mix(1.0)
    )
    model.compile("sgd", SPARSE, **options)
    x, labels = table(67)
    model.fit(x, labels if y is None else y, 6, 2, 0, list(callbacks), shuffle=False)
    return model


@pytest.mark.slow
def test_a_light_network_trains_alike_at_any_pace():
    seen = []
    each_batch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: seen.append(n))
    predicts = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(len(predicts.model.predict(table(99)[0], verbose=0)))
    )
    models = (
        trained(jit_compile=False),
        trained(callbacks=[predicts]),
        trained(callbacks=[each_batch]),
    )
    assert [each._own.pace for each in models] == [0, 8, 1]
    assert seen == [99, 99, *range(12), *range(12)]
    for model in models[1:]:
        assert_same_weights(model, models[0])
        assert model.optimizer.iterations == 24 and model.steps_per_execution == 1


def test_a_label_outside_the_classes_is_still_named():
    with pytest.raises(Exception, match="label value of 3"):
        trained(y=np.full(67, 3))


@pytest.mark.slow
def test_two_branches_give_what_one_does():
    def convolution(*last):
        keras.utils.set_random_seed(0)
        return [layers.Reshape((6, 1)), layers.Conv1D(2, 3), layers.Flatten(), *last]

    # Code of the user's own keeps the batch whole.
    assert_same_weights(trained(*convolution()), trained(*convolution(layers.Lambda(lambda x: x))))
