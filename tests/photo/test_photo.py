import json
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_adv as ka
from keras_adv import photo
from keras_adv.cli import main
from keras_adv.pretrained import Classifier

NAMES = ["cat", "[bold]dog", "$x$"]
PRESET = "hf://timm/resnet50.a1_in1k"


def linear(shape=(6, 6, 3), white=1):
    """Says 0 for mid-grey; 1 once the top half is 3.5 levels brighter; 2 for the bottom, at 4.5."""
    count = int(np.prod(shape))
    kernel = np.zeros((count, 3))
    kernel[: count // 2, 1] = kernel[count // 2 :, 2] = 255 / white / (count // 2)
    layers = [keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential(layers)
    model.set_weights([kernel, np.array([0, -131.5, -132.5])])
    return model


def levels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (20, 10), (128, 128, 128)).save("my photo.png")
    return "my photo.png"


@pytest.fixture
def command(image):
    linear().save("model.keras")
    return ["attack", image, "--model", "model.keras"]


def reported(folder="attacks_out/my photo"):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.mark.parametrize("channels", [1, 3])
def test_verdict_is_that_of_a_png_within_budget(image, channels):
    classifier = Classifier(linear((6, 6, channels)), NAMES)
    # 3.9 levels would fool the model, and so would the 4 that they round to.
    report = photo.attack_photo(classifier, image, [ka.FGSM(3.9 / 255), ka.FGSM(4 / 255)])
    weak, strong = report.outcomes
    original = levels(report.folder / "original.png")
    assert [np.abs(levels(o.file) - original).max() for o in report.outcomes] == [3, 4]
    assert (weak.succeeded, strong.succeeded) == (False, True)
    assert [name for name, _ in strong.prediction.top[:2]] == ["[bold]dog", "cat"]
    assert report.before.loss == pytest.approx(np.log(1 + np.exp(-3.5) + np.exp(-4.5)), abs=1e-4)
    assert strong.prediction == photo.predict(
        classifier, photo.read_photo(strong.file, classifier), report.label
    )
    pictures = {"comparison", "epsilons", "gradient", "visibility"}
    assert pictures <= {path.stem for path in report.folder.glob("*.png")}


def test_gradient_survives_a_saturated_softmax():
    gradient = photo.loss_gradient(linear(), np.zeros((6, 6, 3), np.float32), label=0)
    assert (gradient > 0).all()


def test_one_sigmoid_output_is_two_classes(image):
    layers = [keras.Input((1, 1, 1)), keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.set_weights([np.array([[255.0]]), np.array([-130.0])])
    report = photo.attack_photo(Classifier(model, ["no", "yes"]), image, ka.FGSM(4 / 255))
    assert (str(report.before), str(report.outcomes[0].prediction)) == ("no (88.1%)", "yes (88.1%)")


@pytest.mark.parametrize(
    ("kind", "keywords", "cause"),
    [
        (ka.FGSM, {"norm": 2}, "L-infinity"),
        (ka.FGSM, {"targeted": True}, "expected a `target`"),
        (ka.FGSM, {"bounds": (0, 255)}, "photo's range"),
        (ka.FGSM, {"bounds": None}, "photo's range"),
        (ka.NFGSM, {}, "leaves its budget"),
    ],
)
def test_attacks_that_a_photo_cannot_obey(image, kind, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        photo.attack_photo(Classifier(linear(), NAMES), image, kind(0.1, **keywords))


def test_labels_and_names_must_be_the_models():
    model, grey = linear(), np.full((6, 6, 3), 0.5, np.float32)
    with pytest.raises(ValueError, match="from 0 to 2"):
        photo.predict(Classifier(model, NAMES), grey, label=-1)
    with pytest.raises(ValueError, match="from 0 to 2"):
        photo.loss_gradient(model, grey, label=3)
    with pytest.raises(ValueError, match="3 classes"):
        photo.predict(Classifier(model, [*NAMES, "extra"]), grey)


@pytest.mark.parametrize(
    ("flags", "verdict", "predicted"),
    [
        ("--target 2", "Target reached", 2),
        ("--attack optimized-noise --epsilon 4/255", "Fooled", 1),
        ("--attack random-noise", "Not fooled", 0),
        ("--attack fgsm --label 2", "Still wrong", 0),
        (
            "--attack optimized-noise --optimizer sgd --learning-rate 0.01 --loss crossentropy "
            "--epsilon 4/255",
            "Fooled",
            1,
        ),
    ],
)
def test_command(command, capsys, flags, verdict, predicted):
    assert main([*command, *flags.split()]) == 0
    assert f"{verdict}: attacks_out" in capsys.readouterr().out
    assert reported()["outcomes"][0]["prediction"]["index"] == predicted


def test_tiny_budget_is_saved_as_an_array_and_nothing_is_overwritten(command, capsys):
    mine = Path("attacks_out/my photo/original.png")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert main([*command, "--attack", "fgsm", "--epsilon", "0.001"]) == 0
    assert "cannot survive 8 bits" in capsys.readouterr().out
    assert mine.read_text() == "mine"
    array = np.load("attacks_out/my photo-2/adversarial-0.001.npy")
    assert np.abs(array - 128 / 255).max() == pytest.approx(0.001, abs=1e-6)


def test_foreign_model_of_0_to_255_pixels_without_a_channel_axis(image):
    linear((6, 6), white=255).save("model.keras")
    classifier = photo.open_classifier("model.keras", input_range=(0, 255))
    prediction = photo.predict(classifier, photo.read_photo(image, classifier))
    assert [name for name, _ in prediction.top] == ["0", "1", "2"]
    assert prediction.loss == pytest.approx(np.log(1 + np.exp(-3.5) + np.exp(-4.5)), abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--target 3", "index from 0 to 2"),
        ("--target 0", "own label"),
        ("--epsilon 5", "5/255"),
        ("--attack random-noise --target 1", "--target does not apply"),
        ("--attack optimized-noise --optimizer sgd", "--learning-rate"),
        ("--model missing.keras", "missing.keras"),
        ("--model ResNet50 --input-range 0 255", "model files only"),
    ],
)
def test_bad_flags_write_nothing(command, capsys, flags, cause):
    assert main([*command, *flags.split()]) != 0
    assert cause in capsys.readouterr().err
    assert not Path("attacks_out").exists()


def test_repair_example(image, monkeypatch, capsys):
    # One example does make a linear model robust at that point, so this one has a hidden layer.
    dense = [keras.layers.Dense(256, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), *dense])
    hidden, head = np.split(np.random.default_rng(0).normal(0, 0.2, (778, 256)), [768])
    model.set_weights([hidden - hidden.mean(axis=0), np.zeros(256), head.T, np.eye(10)[0]])
    model.save("model.keras")
    flags = ["--model", "model.keras"]
    monkeypatch.setattr(sys, "argv", ["repair.py", image, *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/repair.py"), run_name="__main__")
    lines = [line for line in capsys.readouterr().out.splitlines() if ":" in line]
    assert [line.split()[-2] == "0" for line in lines] == [True, False, True, True, False]


@pytest.fixture(scope="module")
def resnet():
    return photo.open_classifier(PRESET)


@pytest.mark.download
@pytest.mark.parametrize("target", [None, "toaster"])
@pytest.mark.parametrize(("name", "label"), [("coffee", "espresso"), ("chelsea", "Egyptian cat")])
def test_real_resnet_is_fooled_by_the_saved_png(resnet, tmp_path, name, label, target):
    import skimage.data

    Image.fromarray(getattr(skimage.data, name)()).save(tmp_path / "photo.png")
    attack = ka.PGD(5 / 255, steps=40, seed=0)
    report = photo.attack_photo(resnet, tmp_path / "photo.png", attack, target=target, out=tmp_path)
    pair = np.stack([levels(report.folder / "original.png"), levels(report.outcomes[0].file)])
    before, after = (resnet.class_names[i] for i in resnet.model.predict(pair / 255).argmax(1))
    assert np.abs(pair[1] - pair[0]).max() <= 5
    assert before == label
    assert after == target if target else after != label
