"""What users stored, and the programs that they wrote, with release 0.3.0."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import REFERENCE, SPARSE, fit, mlp, only_on, table

import keras_adv as ka
from keras_adv.cli import main

STORED = REFERENCE / "stored"
PREDICTIONS = np.load(STORED / "predictions.npz")
SETTINGS = {
    "fgsm": (ka.FGSM, {"steps": 1}, ka.Additive, {"multiplier": 0.3}),
    "pgd": (
        ka.PGD,
        {"norm": 2, "step_size": 0.1, "restarts": 2, "seed": 1},
        ka.TRADES,
        {"beta": 2},
    ),
    "nfgsm": (ka.NFGSM, {"noise": 1.5, "bounds": None}, ka.Mix, {"weight_perturbation": 0.01}),
    "apgd": (ka.APGD, {"steps": 3, "targets": 2}, ka.MART, {"beta": 3}),
    "fab": (ka.FAB, {"steps": 3, "targets": 2}, ka.Mix, {"ratio": 1}),
    "square": (ka.Square, {"queries": 4, "first_share": 0.5}, ka.Mix, {}),
    "random_noise": (ka.RandomNoise, {"norm": 2}, ka.Mix, {}),
    "optimized_noise": (ka.OptimizedNoise, {"steps": 2}, ka.Mix, {}),
    "subclassed": (ka.PGD, {"random_start": False}, ka.Additive, {"multiplier": 2}),
}


def predicts(model, name):
    found = model.predict(table()[0], verbose=0)
    return np.allclose(found, PREDICTIONS[name], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SETTINGS, "graph"])
def test_a_model_file_opens_whole_and_trains_on(name):
    model = keras.saving.load_model(STORED / f"{name}.keras")
    assert predicts(model, name) and int(model.optimizer.iterations) == 1
    if name in SETTINGS:
        for found, kind, settings in zip(
            (model.attack, model.objective), SETTINGS[name][::2], SETTINGS[name][1::2]
        ):
            assert type(found) is kind
            assert {key: getattr(found, key) for key in settings} == settings
    assert np.isfinite(fit(model, *table())["loss"]) and not predicts(model, name)
    if (later := f"{name} a step later") in PREDICTIONS:  # which takes the optimizer's own state
        assert predicts(model, later)


def test_a_weights_file_brings_its_optimizer_state():
    attack = ka.FGSM(np.linspace(0.05, 0.1, 6), mask=np.arange(6) > 0)
    model = ka.AdversarialModel(mlp(), attack=attack, objective=ka.Additive(0.3))
    model.compile("adam", SPARSE)
    model.optimizer.build(model.trainable_variables)
    model.load_weights(STORED / "fgsm.weights.h5")
    assert predicts(model, "fgsm")
    fit(model, *table())
    assert predicts(model, "fgsm a step later")


def report_of(path):
    return json.loads(Path(path).read_text())


def test_a_finished_run_is_scored_as_it_was(tmp_path):
    run, data = shutil.copytree(STORED / "finished_run", tmp_path / "run"), STORED / "small.npz"
    assert main(["evaluate", str(run), "--data", str(data)]) == 0
    then, now = report_of(run / "report.json"), report_of(run / "evaluation.json")
    assert set(then) <= set(now)
    for field in ("format", "threat", "robust", "per_class"):
        assert now[field] == then[field]


@pytest.mark.slow
@only_on("tensorflow")  # a checkpoint holds the seeds of the backend that wrote it
def test_an_unfinished_run_resumes(tmp_path):
    run = shutil.copytree(STORED / "unfinished_run", tmp_path / "run")
    assert main(["train", "--resume", str(run), "--data", str(STORED / "small.npz")]) == 0
    ours, theirs = (
        np.genfromtxt(each / "history.csv", delimiter=",", names=True)
        for each in (run, STORED / "finished_run")
    )
    np.testing.assert_array_equal(ours[:2], theirs[:2])
    assert ours["loss"][2] == pytest.approx(theirs["loss"][2], abs=0.02)
    assert report_of(run / "run.json")["finished"]


@pytest.mark.slow
@only_on("tensorflow")
@pytest.mark.parametrize("page", sorted(STORED.glob("snippets/*.txt")), ids=lambda page: page.stem)
def test_the_snippets_of_its_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(page.read_text(), page.name, "exec"), {"__name__": "snippets"})
