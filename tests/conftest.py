import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
gc.set_threshold(50_000)  # tracing makes many objects, and collecting slows it

import keras
import pytest

from keras_adv import data


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")


@pytest.fixture(scope="session")
def fashion():
    """The first 1,000 Fashion-MNIST test images, and their labels."""
    test = data.load("sample").test
    return test.images(), test.labels
