"""AutoAttack and Cascade beside the AutoAttack authors' code: verdicts and time.

    python benchmarks/verdicts.py --data FASHION_MNIST_FOLDER [CASE ...]

The authors' verdicts on the reference models are stored with them. Other models, and the verdicts
on those, are kept in `--work`, so only the first run is slow. With `--time` the authors' code runs
again, so that all times come from one run. `--memory` runs `evaluate.py` on 1,000 to 10,000 images.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_adv as ka
from keras_adv import data as datasets
from keras_adv.runs import architectures

REFERENCE = Path(__file__).parents[1] / "tests" / "reference"
CASES = {
    "pgd": ("pgd_cnn", "inf", 0.1),
    "pgd-l2": ("pgd_cnn", "2", 1.0),
    "natural": ("natural_cnn", "inf", 0.03),
    "batchnorm": ("batchnorm", "inf", 0.1),
    "trades": ("trades", "inf", 0.1),
    "fgsm": ("fgsm", "inf", 0.1),
    "pooled": ("pooled", "inf", 0.05),
    "dense": ("dense", "inf", 0.05),
    "scaled": ("natural_cnn", "inf", 0.03),
    "rounded": ("natural_cnn", "inf", 0.03),
    "relu": ("natural_cnn", "inf", 0.03),
}
# These hide the gradients of a model and keep its answers, so the original's verdicts still hold.
DISGUISES = {
    "scaled": lambda model: [model, layers.Rescaling(1000.0), layers.Softmax()],
    "rounded": lambda model: [layers.Lambda(lambda x: keras.ops.round(x * 255) / 255), model],
    "relu": lambda model: [layers.ReLU(), model],
}


def train(name: str, split: datasets.Split) -> keras.Model:
    keras.utils.set_random_seed(0)
    base = architectures.build("small-cnn", (28, 28, 1), 10)
    attack, objective, epochs = ka.PGD(0.1, steps=3), ka.Mix(1.0), 2
    if name == "batchnorm":
        base = keras.Sequential([keras.Input((28, 28, 1))])
        for filters in (16, 32):
            base.add(layers.Conv2D(filters, 3, 2, "same", use_bias=False))
            base.add(layers.BatchNormalization(momentum=0.9))
            base.add(layers.Activation("silu"))
        base.add(layers.Flatten())
        base.add(layers.Dense(10))
    elif name == "pooled":
        base, objective = keras.Sequential([keras.Input((28, 28, 1))]), ka.MART()
        for filters in (8, 16):
            base.add(layers.Conv2D(filters, 3, activation="relu"))
            base.add(layers.MaxPooling2D())
        base.add(layers.Flatten())
        base.add(layers.Dense(10))
    elif name == "dense":
        hidden = [layers.Dense(units, activation="gelu") for units in (256, 128)]
        base = keras.Sequential(
            [keras.Input((28, 28, 1)), layers.Flatten(), *hidden, layers.Dense(10)]
        )
    elif name == "trades":
        objective = ka.TRADES()
    else:
        attack, epochs = ka.FGSM(0.1), 12  # long enough to overfit the single step
    model = ka.AdversarialModel(base, attack=attack, objective=objective)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(split.images(), split.labels, batch_size=128, epochs=epochs, verbose=0)
    return base


def authors(model: keras.Model, x: np.ndarray, y: np.ndarray, norm: str, epsilon: float) -> dict:
    import torch
    from pyautoattack import AutoAttack
    from torch_twin import Twin, describe

    twin = Twin(describe(model)).eval().requires_grad_(False)
    images, labels = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(y).long()
    np.testing.assert_allclose(twin(images), keras.ops.convert_to_numpy(model(x)), atol=1e-3)
    start = time.perf_counter()
    attack = AutoAttack(twin, norm=f"L{norm}", eps=epsilon, seed=0)
    found, _ = attack.run_standard_evaluation(images, labels)
    return {
        "seconds": time.perf_counter() - start,
        "robust": (twin(found).argmax(1) == labels).tolist(),
    }


def run_one(args: argparse.Namespace) -> None:
    """Each measurement has a process to itself, so that it pays for all of its own compiling."""
    name, norm, epsilon = CASES[args.cases[0]]
    data = datasets.load(args.data)
    path = (REFERENCE if name.endswith("_cnn") else args.work) / f"{name}.keras"
    if not path.exists():
        train(name, data.train).save(path)
    model = keras.saving.load_model(path)
    if disguise := DISGUISES.get(args.cases[0]):
        model = keras.Sequential([keras.Input((28, 28, 1)), *disguise(model)])
    x, y = data.test.images(slice(1000)), data.test.labels[:1000]
    if args.only == "authors":
        result = authors(model, x, y, norm, epsilon)
    else:
        start = time.perf_counter()
        report = ka.evaluate(model, x, y, attack=getattr(ka, args.only)(epsilon, norm=norm, seed=0))
        result = {"seconds": time.perf_counter() - start, "robust": report.robust.tolist()}
        result["findings"] = [each.code for each in report.findings]
    (args.work / f"{args.cases[0]}.{args.only}.json").write_text(json.dumps(result))


def measure(args: argparse.Namespace, case: str, who: str, again: bool = True) -> dict:
    path = args.work / f"{case}.{who}.json"
    if again or not path.exists():
        flags = ["--data", args.data, "--work", args.work, "--only", who]
        subprocess.run([sys.executable, __file__, case, *flags], check=True)
    return json.loads(path.read_text())


def authors_verdicts(args: argparse.Namespace, case: str) -> dict:
    name, norm, _ = CASES[case]
    stored = REFERENCE / f"{name}.L{norm}.json"
    if stored.exists() and (case in DISGUISES or not args.time):
        return {"robust": [each == "1" for each in json.loads(stored.read_text())["robust"]]}
    return measure(args, case, "authors", again=args.time)


def whole_command(args: argparse.Namespace, *flags: str) -> tuple[float, float]:
    """The seconds and the peak MiB of `evaluate.py` on the first case."""
    script, model = Path(__file__).parents[1] / "evaluate.py", REFERENCE / "pgd_cnn.keras"
    flags = ("--data", args.data, "--json", str(args.work / "command.json"), *flags)
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, script, model, *flags], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--data", required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/verdicts"))
    parser.add_argument("--ours", nargs="*", default=["Cascade", "AutoAttack"])
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    if args.only:
        return run_one(args)
    if args.memory:
        for count in (1000, 2500, 10000):
            seconds, peak = whole_command(args, "--limit", str(count))
            print(f"evaluate.py on {count:,} images: {seconds:.1f} s, {peak:,.0f} MiB")
        return
    for case in args.cases:
        reference = authors_verdicts(args, case)
        theirs, is_timed = np.array(reference["robust"]), args.time and "seconds" in reference
        took = f", {reference['seconds']:.0f} s" if is_timed else ""
        print(f"{case}: authors {theirs.sum()} robust{took}", flush=True)
        for who in args.ours:
            result = measure(args, case, who)
            ours, seconds = np.array(result["robust"]), result["seconds"]
            speed = f", {reference['seconds'] / seconds:.1f}x" if is_timed else ""
            print(
                f"{case}: {who} {ours.sum()} robust, missed {np.sum(ours & ~theirs)}, broke "
                f"{np.sum(theirs & ~ours)} more, {seconds:.1f} s{speed}",
                *result["findings"],
                flush=True,
            )


if __name__ == "__main__":
    main()
