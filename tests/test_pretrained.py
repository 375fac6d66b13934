import sys

import keras
import numpy as np
import pytest
from keras import ops

from keras_adv import pretrained

FAMILIES = [
    "convnext", "densenet", "efficientnet", "efficientnet_v2", "inception_resnet_v2",
    "inception_v3", "mobilenet", "mobilenet_v2", "mobilenet_v3", "nasnet", "resnet", "resnet_v2",
    "vgg16", "vgg19", "xception",
]  # fmt: skip
PRESET = "hf://timm/resnet50.a1_in1k"


def random_images(side):
    return np.random.default_rng(0).random((2, side, side, 3), np.float32)


@pytest.mark.parametrize("family", FAMILIES)
def test_network_sees_what_its_family_would_give_it(family):
    preprocess_input = getattr(keras.applications, family).preprocess_input
    x = random_images(4)
    model = pretrained.with_preprocessing(keras.layers.Identity(), preprocess_input, (4, 4))
    expected = preprocess_input(x * 255)
    np.testing.assert_allclose(
        ops.convert_to_numpy(model(x)), expected, atol=1e-6 * np.abs(expected).max()
    )


@pytest.mark.parametrize("function", [np.sqrt, lambda x: x - x.mean(), lambda x: x[..., [1, 0, 2]]])
def test_preprocessing_that_the_layers_cannot_copy_is_refused(function):
    with pytest.raises(ValueError, match="scale and shift"):
        pretrained.with_preprocessing(keras.layers.Identity(), function, (4, 4))


def test_preprocessing_is_saved_with_the_model(tmp_path):
    preprocess_input = keras.applications.resnet.preprocess_input
    x = random_images(4)
    model = pretrained.with_preprocessing(keras.layers.Identity(), preprocess_input, (4, 4))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(
        ops.convert_to_numpy(loaded(x)), preprocess_input(x * 255), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family"),
    [("resnet50", "resnet"), ("NASNetMobile", "nasnet"), ("MobileNetV3Small", "mobilenet_v3")],
)
def test_application_predicts_as_keras_does(name, family):
    classifier = pretrained.application(name, weights=None)
    network = classifier.model.layers[-1]
    x = random_images(224)[:1]
    expected = getattr(keras.applications, family).preprocess_input(x * 255)
    # Random weights give nearly flat predictions, so the network's input is compared too.
    seen = classifier.model.layers[-2].output
    prepared, predicted = keras.Model(classifier.model.input, [seen, classifier.model.output])(x)
    np.testing.assert_allclose(ops.convert_to_numpy(prepared), expected, atol=1e-4)
    np.testing.assert_allclose(
        *map(ops.convert_to_numpy, (predicted, network(expected))), atol=1e-3
    )
    assert len(classifier.class_names) == 1000


def test_classes_are_found_by_name_or_index():
    find = pretrained.Classifier(None, pretrained.imagenet_names()).class_index
    assert [find(name) for name in ("tench", "Egyptian_Cat", "967", 999)] == [0, 285, 967, 999]
    assert (find("Cardigan"), find("cardigan")) == (264, 474)
    with pytest.raises(ValueError, match=r"\[134, 517\]"):
        find("crane")
    with pytest.raises(ValueError, match="Closest: espresso"):
        find("expresso")
    for index in (-1, 1000):
        with pytest.raises(ValueError, match="0 to 999"):
            find(index)


def test_models_that_cannot_be_had(monkeypatch):
    with pytest.raises(ValueError, match="Closest: ResNet50"):
        pretrained.load("Resnet5O")

    def offline(weights):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.applications, "ResNet50", offline)
    with pytest.raises(OSError, match=r"URL fetch failure.*\.keras/models"):
        pretrained.load("ResNet50")
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(ValueError, match="hub extra"):
        pretrained.load(PRESET)


@pytest.mark.download
def test_preset_predicts_as_keras_hub_does():
    import keras_hub
    from skimage import data, transform

    x = transform.resize(data.coffee(), (224, 224)).astype(np.float32)[None]
    task = keras_hub.models.ImageClassifier.from_preset(PRESET)
    expected = ops.convert_to_numpy(task(task.preprocessor(x * 255)))
    classifier = pretrained.load(PRESET)
    np.testing.assert_allclose(ops.convert_to_numpy(classifier.model(x)), expected, atol=1e-3)
    assert classifier.class_names[expected.argmax()] == "espresso"
