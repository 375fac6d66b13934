"""Real KerasHub tasks, whose `predict` preprocesses and whose call does not. No download."""

import json

import keras
import numpy as np
import pytest
from helpers import SPARSE, fit

import keras_adv as ka
from keras_adv import cli

pytestmark = pytest.mark.download  # CI runs these with the `hub` extra


@pytest.fixture
def task():
    import keras_hub

    backbone = keras_hub.models.VGGBackbone([1], [4], image_shape=(14, 14, 1))
    converter = keras_hub.layers.VGGImageConverter(image_size=(14, 14), scale=1 / 64, offset=-1.0)
    preprocessor = keras_hub.models.VGGImageClassifierPreprocessor(converter)
    task = keras_hub.models.VGGImageClassifier(backbone, 10, preprocessor, "flatten", 32, "softmax")
    task.compile(keras.optimizers.Adam(0.01), SPARSE, metrics=["accuracy"])
    return task


def test_training_verdicts_and_the_command_see_what_predict_sees(task, fashion, tmp_path):
    x, y = 255 * fashion[0], fashion[1]
    attack = ka.FGSM(4, bounds=(0, 255))
    model = ka.AdversarialModel(task, attack=attack)
    logs = fit(model, x, y, epochs=3, validation_data=(x, y))
    accuracy = np.mean(task.predict(x, verbose=0).argmax(1) == y)
    assert accuracy > 0.6 and logs["val_accuracy"] == pytest.approx(accuracy, abs=0.002)
    report = ka.evaluate(task, x, y, attack=attack)
    assert report.clean_accuracy == pytest.approx(accuracy, abs=0.002) and not report.findings
    under_attack = task.predict(report.adversarial, verbose=0).argmax(1) == y
    assert np.mean(under_attack != report.robust) <= 0.002 and report.robust_accuracy < accuracy
    task.save(tmp_path / "task.keras")
    flags = ["--input-range", "0", "255", "--attack", "fgsm", "--json", str(tmp_path / "out.json")]
    assert cli.main(["evaluate", str(tmp_path / "task.keras"), *flags]) == 0
    stored = json.loads((tmp_path / "out.json").read_text())
    assert stored["clean_accuracy"] == pytest.approx(accuracy, abs=0.002)
