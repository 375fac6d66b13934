"""What each training method reaches on the full Fashion-MNIST, and how soon.

    python benchmarks/recipes.py --data FASHION_MNIST_FOLDER [PART ...]

A part is one of warm, race, methods, collapse and commands. The default is all.

Times are of the whole `train.py` process, without the final evaluation. Every model is scored at
a budget of 0.1, whatever it was trained at.
"""

import argparse
import functools
import itertools
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from PIL import Image
from speed import heading, row

import keras_adv as ka
from keras_adv import data as datasets
from keras_adv.runs import architectures

TRAIN = Path(__file__).resolve().parents[1] / "train.py"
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
WARM = {"WarmPGD": 2, "WarmPGD, 1 step": 1}
QUICK, PEER_EPOCHS = "--attack warm-pgd --epochs 20", 30


def timed(*arguments, check=True):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=check, stdout=sys.stderr)
    return time.perf_counter() - start


def train(args, flags):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--data", args.data, "--out", folder, "--limit", "0", *shlex.split(flags)]
        seconds = timed(TRAIN, *options)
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


def optimizer(steps, decay):
    """Adam through one cycle that peaks at 0.005, as `train.py` has it."""
    rising = int(0.3 * steps)
    rate = keras.optimizers.schedules.CosineDecay(
        2e-4, steps - rising, warmup_target=5e-3, warmup_steps=rising
    )
    return keras.optimizers.Adam(rate, weight_decay=decay)


def trained_by(who, x, y, seed, epochs=10):
    """The same network, optimizer and batches for the peer's PGD-10 and for `WarmPGD`."""
    from contenders import cleverhans_step, crossentropy

    keras.utils.set_random_seed(seed)
    base, start = architectures.build("small-cnn", x.shape[1:], 10), time.perf_counter()
    adam = optimizer(epochs * len(x) // 128, decay=0.1)
    if who in WARM:
        model = ka.AdversarialModel(
            base, attack=ka.WarmPGD(0.1, steps=WARM[who]), objective=ka.Mix(1.0)
        )
        model.compile(adam, crossentropy())
        model.fit(x, y, 128, epochs=epochs, verbose=0)
    else:
        step = cleverhans_step("fit", base, 10, adam)
        for _ in range(epochs):
            for rows in np.random.permutation(len(x)).reshape(-1, 128):
                step(x[rows], y[rows])
    return base, time.perf_counter() - start


def whole_batches(data, count):
    rows = slice(min(count, len(data.train)) // 128 * 128)
    return data.train.images(rows), data.train.labels[rows].astype("int32")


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


def commands():
    """The start of `train.py`, and its epochs on image files beside the same images in memory."""
    heading("`--help`, s", "A mistyped flag, s", "Files to memory, from the second epoch")
    starts = [min(timed(TRAIN, flag, check=False) for _ in range(3)) for flag in ("-h", "--epocs")]
    sample, milliseconds = datasets.load("sample").train, []
    pixels = np.rint(255 * sample.images()[..., 0]).astype("uint8")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "images.npz"), x=pixels, y=sample.labels)
        for index, (image, label) in enumerate(zip(pixels, sample.labels)):
            Path(folder, "images", str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(Path(folder, "images", str(label), f"{index}.png"))
        for source in ("images.npz", "images"):
            flags = ["--data", source, "--attack", "warm-pgd", "--epochs", "8", "--limit", "0"]
            log = subprocess.check_output([sys.executable, TRAIN, *flags], cwd=folder, text=True)
            milliseconds.append(np.median(np.array(re.findall(r"(\d+)ms/step", log)[1:], float)))
    row(*(f"{each:.2f}" for each in (*starts, milliseconds[0] / milliseconds[1])))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["warm", "race", "methods", "collapse", "commands"]
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", type=int, default=60000, help="to train on, for warm")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for warm")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    data = datasets.load(args.data)
    if args.peer:
        return trained_by("CleverHans", *whole_batches(data, 60000), 0, PEER_EPOCHS)[0].save(
            args.peer
        )
    if "warm" in args.parts:
        heading("Seed", "Attack", "Clean", "Cascade", "Seconds")
        for seed, who in itertools.product(args.seeds, ("CleverHans", *WARM)):
            model, seconds = trained_by(who, *whole_batches(data, args.images), seed)
            row(seed, who, *figures(model, data.test, 2000), f"{seconds:.0f}")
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
        model, seconds = train(args, QUICK)
        row(f"`train.py {QUICK}`", *figures(model, data.test, 10000), f"{seconds:.0f}")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "peer.keras")
            seconds = timed(__file__, "--data", args.data, "--peer", path)
            scores = figures(keras.saving.load_model(path), data.test, 10000)
            row(f"CleverHans, PGD-10 for {PEER_EPOCHS} epochs", *scores, f"{seconds:.0f}")
    if "commands" in args.parts:
        commands()
    if "collapse" in args.parts:
        collapse(data, 1000)


if __name__ == "__main__":
    main()
