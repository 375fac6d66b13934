"""The forms of stored model that the commands open, or say how to convert."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import numpy, reference_model
from keras import layers

from keras_adv import cli, photo
from keras_adv.runs import folders


@pytest.mark.parametrize("name", ["model.h5", "model.hdf5"])
def test_an_h5_file_is_read(tmp_path, name):
    model = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(3)])
    model.save(tmp_path / name)
    x = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
    opened = photo.open_classifier(str(tmp_path / name), (0, 255)).model
    np.testing.assert_allclose(numpy(opened(x)), numpy(model(x * 255)), rtol=1e-4)


@pytest.mark.parametrize("name", ["code.keras", "code.h5"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_code_in_a_file_never_runs(tmp_path, monkeypatch, name, is_nested):
    monkeypatch.chdir(tmp_path)
    code = layers.Lambda(lambda x: (open("ran", "w").close(), x)[1])
    model = keras.Sequential([keras.Input((4,)), keras.Sequential([code]) if is_nested else code])
    model(np.ones((1, 4)))
    model.save(name)
    Path("ran").unlink()
    with pytest.raises(ValueError, match=r"`Lambda`.*keras_adv\.evaluate"):
        folders.open_model(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("contents", "opened", "advice"),
    [
        ("my_model/saved_model.pb", "my_model", r'model\.save\("model\.keras"\)'),
        ("my_model/saved_model.pb", "my_model/saved_model.pb", "SavedModel"),
        ("m/saved_model.pb m/keras_metadata.pb", "m", "pip install tf-keras .* m model.h5"),
        ("old.keras", "old.keras", r"end in \.h5"),
        ("broken.h5", "broken.h5", "Cannot load broken.h5"),
    ],
)
def test_other_forms_come_with_a_way_forward(tmp_path, monkeypatch, contents, opened, advice):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, contents.split()):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"\x89HDF")
    for open_it in (folders.open_model, photo.open_classifier):
        with pytest.raises(ValueError, match=advice):
            open_it(opened)


def test_a_channels_first_model_under_a_channels_first_keras(fashion, tmp_path):
    inner = reference_model("natural_cnn")
    model = keras.Sequential([keras.Input((1, 28, 28)), keras.layers.Permute((2, 3, 1)), inner])
    model.save(tmp_path / "first.keras")
    keras.config.set_image_data_format("channels_first")
    flags = ["--attack", "fgsm", "--limit", "32", "--json", str(tmp_path / "out.json")]
    assert cli.main(["evaluate", str(tmp_path / "first.keras"), *flags]) == 0
    right = inner.predict(fashion[0][:32], verbose=0).argmax(1) == fashion[1][:32]
    assert json.loads((tmp_path / "out.json").read_text())["clean_accuracy"] == right.mean()
    assert keras.config.image_data_format() == "channels_first"
