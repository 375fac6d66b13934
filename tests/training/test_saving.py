import importlib.util

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    SPARSE,
    Net,
    assert_same_weights,
    finish,
    fit,
    mlp,
    only_on,
    spawn,
    table,
    wrap,
)

import keras_adv as ka


def trained_models():
    attack = ka.FGSM(np.linspace(0.05, 0.1, 6), bounds=(0, None), mask=np.arange(6) > 0)
    wrapped = wrap(mlp(), attack, ka.Additive(0.3), optimizer="adam", metrics=["accuracy"])
    subclassed = Net(4, attack=ka.PGD(0.2, norm=2, steps=2, random_start=False))
    subclassed.batch_statistics, subclassed.objective = True, ka.Additive(2.0)
    inputs, inner = keras.Input((6,)), mlp()
    graph = keras.Model(inputs, inner(ka.FGSM(0.1, model=inner)(inputs)))
    for model in (subclassed, graph):
        model.compile("adam", SPARSE)
    models = {"wrapped": wrapped, "subclassed": subclassed, "graph": graph}
    for model in models.values():
        fit(model, *table())
    return models


LOAD_AND_TRAIN = """
import sys, keras, numpy as np, helpers
for name in sys.argv[1:]:
    model = keras.saving.load_model(f"{name}.keras")
    helpers.fit(model, *helpers.table())
    np.savez(name, *model.get_weights())
"""


@pytest.mark.slow
@pytest.mark.parametrize("same_backend", [True, False])
def test_training_goes_on_alike_in_a_new_process(tmp_path, same_backend):
    other = {"tensorflow": "jax", "jax": "torch", "torch": "tensorflow"}[BACKEND]
    if not same_backend and not importlib.util.find_spec(other):
        pytest.skip(f"needs {other}")
    models = trained_models()
    if BACKEND == "torch" and not same_backend:
        del models["graph"]  # a plain Keras model, whose torch optimizer runs nowhere else
    for name, model in models.items():
        model.save(tmp_path / f"{name}.keras")
    backend = BACKEND if same_backend else other
    finish(spawn("-c", LOAD_AND_TRAIN, *models, cwd=tmp_path, KERAS_BACKEND=backend))
    for name, model in models.items():
        fit(model, *table())
        stored = np.load(tmp_path / f"{name}.npz").values()
        for ours, theirs in zip(model.get_weights(), stored, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_an_attack_bound_to_the_base_survives_a_file(tmp_path):
    base = mlp()
    ka.AdversarialModel(base, attack=ka.FGSM(0.1, model=base)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.attack.model is loaded.base
    assert_same_weights(loaded.base, base, atol=0)


def test_weights_files_fit_any_attack_and_the_base_is_plain(tmp_path):
    model = wrap(mlp(), optimizer="adam", metrics=["accuracy"])
    fit(model, *table())
    model.save_weights(tmp_path / "model.weights.h5")
    other = ka.AdversarialModel(mlp(), attack=ka.OptimizedNoise(0.1), objective=ka.MART())
    other.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(other, model.base, atol=0)
    assert "keras_adv" not in model.base.to_json()


@pytest.mark.parametrize(
    "attack",
    [
        ka.PGD({"a": 0.1, "b": [0.2, 0.3]}, bounds={"a": None, "b": (0, 9)}, restarts=2, seed=1),
        ka.FGSM(0.1, loss=keras.losses.Huber(2.0)),
        ka.NFGSM(0.1, noise=1),
        ka.OptimizedNoise(0.1, optimizer=keras.optimizers.SGD(10.0)),
        ka.APGD(0.1, targets=3),
        ka.FAB(0.1, norm=2),
        ka.Square(0.1, queries=9),
        ka.RandomNoise(0.1),
    ],
    ids=lambda attack: attack.label,
)
def test_attacks_serialise(attack):
    copy = keras.layers.deserialize(keras.layers.serialize(attack))
    assert (type(copy), copy.threat, copy.steps) == (type(attack), attack.threat, attack.steps)
    assert type(copy.loss) is type(attack.loss) and copy.seed == attack.seed
    for name in ("noise", "targets", "restarts", "queries"):
        assert getattr(copy, name, None) == getattr(attack, name, None)


def test_the_optimizer_of_an_attack_serialises():
    attack = ka.OptimizedNoise(1.0, optimizer=keras.optimizers.SGD(0.01, momentum=0.5), steps=2)
    copy, model = keras.layers.deserialize(keras.layers.serialize(attack)), mlp()
    found = [
        each.generate(model, *table()) for each in (attack, copy, copy.replace(optimizer=None))
    ]
    np.testing.assert_array_equal(found[0], found[1])
    assert not np.allclose(found[0], found[2], atol=0.01)


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("subclassed", [False, True])
def test_export_serves_the_plain_model(tmp_path, subclassed):
    import tensorflow as tf

    x, y = table()
    model = Net(attack=ka.FGSM(0.1)) if subclassed else wrap(mlp())
    model.compile("sgd", SPARSE)
    fit(model, x, y)
    model.export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(x[:5]), model.predict(x[:5], verbose=0), atol=1e-6)
