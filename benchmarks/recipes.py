"""What each training method reaches on the full Fashion-MNIST, and how soon.

    python benchmarks/recipes.py --data FASHION_MNIST_FOLDER [methods] [race] [collapse]

Times are of the whole `train.py` process, without the final evaluation. Every model is scored at
a budget of 0.1, whatever it was trained at.
"""

import argparse
import functools
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from speed import heading, row

import keras_adv as ka
from keras_adv import data as datasets
from keras_adv.runs import architectures

SHORT = "--epochs 5"
# The flags of each run, and the test images that judge it.
METHODS = {
    "--epochs 36 --steps 7 --epsilon 0.12": 10000,
    "": 10000,
    f"{SHORT} --attack none": 2000,
    f"{SHORT} --attack fgsm": 2000,
    f"{SHORT} --attack nfgsm": 2000,
    f"{SHORT} --steps 5": 2000,
    f"{SHORT} --steps 5 --awp": 2000,
    f"{SHORT} --steps 5 --objective additive": 2000,
    f"{SHORT} --steps 5 --objective trades": 2000,
    f"{SHORT} --steps 5 --objective mart": 2000,
}
QUICK = "--epochs 2 --steps 2"


def timed(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def train(args, flags):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--data", args.data, "--out", folder, "--limit", "0", *shlex.split(flags)]
        seconds = timed(Path(__file__).parents[1] / "train.py", *options)
        return keras.saving.load_model(Path(folder, "model.keras")), seconds


@functools.cache
def scored_network():
    """One network takes each model's weights in turn, so that `Cascade` compiles once."""
    return architectures.build("small-cnn", (28, 28, 1), 10)


def figures(model, test, count):
    scored_network().set_weights(model.get_weights())
    x, y = test.images(slice(count)), test.labels[:count]
    report = ka.evaluate(scored_network(), x, y, attack=ka.Cascade(0.1, seed=0))
    doubt = "".join(f", {each.code}" for each in report.findings)
    return f"{report.clean_accuracy:.1%}", f"{report.robust_accuracy:.1%}{doubt}"


def usual_recipe(data, path):
    """PGD-10 for 10 epochs at a rate of 0.001, with CleverHans in `tf.function`."""
    from contenders import cleverhans_step

    keras.utils.set_random_seed(0)
    model = architectures.build("small-cnn", data.image_shape, 10)
    step = cleverhans_step("fit", model, 10, rate=1e-3)
    x, y = data.train.images(), data.train.labels.astype("int32")
    for _ in range(10):
        for rows in np.random.permutation(len(x))[: len(x) // 128 * 128].reshape(-1, 128):
            step(x[rows], y[rows])
    model.save(path)


def collapse(data, count):
    """FGSM with no random start, which ends in catastrophic overfitting unless it is guarded."""
    x, y = data.train.images(), data.train.labels
    keras.utils.set_random_seed(0)
    base = architectures.build("small-cnn", data.image_shape, 10)
    model = ka.AdversarialModel(base, attack=ka.FGSM(0.1), objective=ka.Mix(1.0))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    guard = ka.CollapseGuard((x[:512], y[:512]))
    history = model.fit(x[512:], y[512:], 128, 12, verbose=0, callbacks=[guard]).history
    heading("Guard's figure by epoch", "Epochs undone", "Clean", "Cascade")
    by_epoch = " ".join(f"{100 * each:.0f}" for each in history["guard_accuracy"])
    row(by_epoch, [epoch + 1 for epoch in guard.collapses], *figures(base, data.test, count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["methods", "race", "collapse"])
    parser.add_argument("--data", required=True)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    data = datasets.load(args.data)
    if args.peer:
        return usual_recipe(data, args.peer)
    if "methods" in args.parts:
        heading("Flags", "Test images", "Clean", "Cascade", "Seconds")
        for flags, count in METHODS.items():
            model, seconds = train(args, flags)
            row(
                f"`{flags}`" if flags else "none",
                f"{count:,}",
                *figures(model, data.test, count),
                f"{seconds:.0f}",
            )
    if "race" in args.parts:
        heading("Run", "Clean", "Cascade", "Seconds")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "peer.keras")
            seconds = timed(__file__, "--data", args.data, "--peer", path)
            row(
                "CleverHans, usual recipe",
                *figures(keras.saving.load_model(path), data.test, 2000),
                f"{seconds:.0f}",
            )
        model, seconds = train(args, QUICK)
        row(f"`train.py {QUICK}`", *figures(model, data.test, 2000), f"{seconds:.0f}")
    if "collapse" in args.parts:
        collapse(data, 1000)


if __name__ == "__main__":
    main()
