"""Wrote the files in this folder. It is for commit 5032d79 (0.3.0); never renew them with another.

git archive --prefix=old/ 5032d79 | tar -x && PYTHONPATH=old:tests python make.py FOLDER
"""

import re
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
from helpers import SPARSE, Net, fit, mlp, table
from keras_adv.training.keeper import Keeper

import keras_adv as ka
from keras_adv import cli, data

assert ka.__version__ == "0.3.0"
OLD, FOLDER = Path(ka.__file__).parents[1], Path(sys.argv[1]).resolve()


def models():
    pairs = {
        "fgsm": (ka.FGSM(np.linspace(0.05, 0.1, 6), mask=np.arange(6) > 0), ka.Additive(0.3)),
        "pgd": (ka.PGD(0.2, norm=2, steps=3, step_size=0.1, restarts=2, seed=1), ka.TRADES(2.0)),
        "nfgsm": (ka.NFGSM(0.1, noise=1.5, bounds=None), ka.Mix(0.25, weight_perturbation=0.01)),
        "apgd": (ka.APGD(0.1, steps=3, targets=2), ka.MART(3.0)),
        "fab": (ka.FAB(0.1, steps=3, targets=2), ka.Mix(1.0)),
        "square": (ka.Square(0.1, queries=4, first_share=0.5), ka.Mix(1.0)),
        "random_noise": (ka.RandomNoise(0.1, norm=2), ka.Mix(1.0)),
        "optimized_noise": (ka.OptimizedNoise(0.1, optimizer="rmsprop", steps=2), ka.Mix(1.0)),
    }
    for name, (attack, objective) in pairs.items():
        yield name, ka.AdversarialModel(mlp(), attack=attack, objective=objective)
    subclassed = Net(4, attack=ka.PGD(0.2, steps=2, random_start=False))
    subclassed.batch_statistics, subclassed.objective = True, ka.Additive(2.0)
    yield "subclassed", subclassed
    inputs, inner = keras.Input((6,)), mlp()
    yield "graph", keras.Model(inputs, inner(ka.FGSM(0.1, model=inner)(inputs)))


expected = {}
for name, model in models():
    model.compile("adam", SPARSE, metrics=["accuracy"])
    fit(model, *table())
    model.save(FOLDER / f"{name}.keras")
    expected[name] = model.predict(table()[0], verbose=0)
    if name == "fgsm":
        model.save_weights(FOLDER / "fgsm.weights.h5")
    if name in ("fgsm", "subclassed", "graph"):  # nothing is random in these
        fit(model, *table())
        expected[f"{name} a step later"] = model.predict(table()[0], verbose=0)
np.savez_compressed(FOLDER / "predictions.npz", **expected)

train, small = data.load("sample").train, Path("/tmp/small.npz")
np.savez_compressed(
    small, x=np.uint8(255 * train.images(slice(400))[:, 2::4, 2::4]), y=train.labels[:400]
)
shutil.copy(small, FOLDER)
keras.Sequential([keras.Input((7, 7, 1)), keras.layers.Flatten(), keras.layers.Dense(10)]).save(
    "/tmp/own.keras"
)
flags = ["--data", str(small), "--model", "/tmp/own.keras", "--epochs", "3", "--steps", "2"]
flags += ["--batch-size", "32", "--learning-rate", "0.05", "--epsilon", "0.05"]
assert cli.main(["train", *flags, "--out", str(FOLDER / "finished_run")]) == 0


def interrupt(self, epoch, logs=None):
    if epoch == 2:
        raise KeyboardInterrupt


Keeper.on_epoch_begin = interrupt
assert cli.main(["train", *flags, "--out", str(FOLDER / "unfinished_run")]) == 130

(FOLDER / "snippets").mkdir(exist_ok=True)
for page in (
    "README",
    *(f"docs/{n}" for n in ("attacks", "data", "evaluation", "extending", "training")),
):
    found = re.findall(r"```python\n(.*?)```", (OLD / f"{page}.md").read_text(), re.DOTALL)
    (FOLDER / "snippets" / f"{Path(page).name.lower()}.txt").write_text("\n".join(found))
