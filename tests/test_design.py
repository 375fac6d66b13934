"""The shape of the package, and what its public names promise."""

import ast
import doctest
import inspect
import re

import keras
import numpy as np
import pytest
from helpers import ROOT, finish, only_on, spawn
from PIL import Image

import keras_adv as ka

ROOMS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/development.md").read_text(), re.MULTILINE)
SOURCES = sorted((ROOT / "keras_adv").glob("*/**/*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_imports_point_down():
    assert len(list((ROOT / "keras_adv").glob("*.py"))) <= 8
    for path in SOURCES:
        room = path.relative_to(ROOT).parts[1]
        used = {name.split(".")[1] for name in imports(path) if name.startswith("keras_adv.")}
        assert not used & set(ROOMS[: ROOMS.index(room)]), path


def test_private_parts_are_imported_in_one_place():
    for path in SOURCES:
        private = [n for n in imports(path) if re.match(r"keras\.src|tensorflow\.python|jax\._", n)]
        assert not private or path.parent.name == "internals", path


WITHOUT_HINTS = """
import keras, tensorflow as tf
del tf.__internal__.get_enclosing_xla_context, keras.src.trainers.trainer.model_supports_jit
import keras_adv as ka, helpers
x, y = helpers.table()
assert abs(ka.FGSM(0.1).generate(helpers.mlp(), x, y) - x).min() > 0.09
"""


@pytest.mark.slow
@only_on("tensorflow")
def test_missing_speed_hints_break_nothing():
    finish(spawn("-c", WITHOUT_HINTS))


def test_completion_shows_only_public_names():
    assert dir(ka) == sorted(ka.__all__) and {"plots", "photo", "data"} <= set(dir(ka))


def test_an_attack_shows_its_settings():
    assert re.fullmatch(
        r"PGD\(epsilon=0.1, steps=3, .*norm=2, .*\)", repr(ka.PGD(0.1, steps=3, norm=2))
    )


def public():
    found = [getattr(ka, name) for name in ka.__all__]
    found += [getattr(room, name) for room in (ka.plots, ka.photo) for name in room.__all__]
    found += [ka.data.load, ka.data.read_image, ka.scores.logits, ka.backend.gradient]
    found += [ka.Attack.perturb, ka.Attack.generate, ka.Attack.replace, ka.AdversarialModel.perturb]
    return [each for each in found if callable(each) and each is not ka.photo.PhotoReport]


@pytest.fixture(scope="module")
def names(fashion, tmp_path_factory):
    """What the examples take for granted, and a folder with their files."""
    x, y = (each[:4] for each in fashion)
    layers = [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
    model, folder = keras.Sequential(layers), tmp_path_factory.mktemp("examples")
    model.save(folder / "model.keras")
    Image.fromarray(np.uint8(255 * x[0, ..., 0])).save(folder / "photo.png")
    report = ka.evaluate(model, x, y, attack=ka.FGSM(0.1))
    classifier = ka.photo.open_classifier(str(folder / "model.keras"))
    return {"ka": ka, "keras": keras, "ops": keras.ops, "np": np, **locals()}


@pytest.mark.parametrize(
    "thing",
    [*public(), pytest.param(ka.pretrained.load, marks=pytest.mark.download)],
    ids=lambda each: each.__qualname__,
)
def test_each_public_callable_names_its_arguments_and_has_an_example_that_runs(
    thing, names, monkeypatch
):
    is_class, text = inspect.isclass(thing), inspect.getdoc(thing)
    if thing not in (ka.Report, ka.Finding):  # these are only ever returned
        parameters = inspect.signature(thing.__init__ if is_class else thing).parameters
        assert all(
            each.annotation is not each.empty for each in parameters.values() if each.name != "self"
        )
        assert "Args:" in text and (is_class or "Returns:" in text)
        assert "shared" not in parameters
    monkeypatch.chdir(names["folder"])
    examples, scope = doctest.DocTestParser().get_examples(text), dict(names)
    assert examples
    for example in examples:
        exec(example.source, scope)
