"""The flags of each command. Only the standard library is imported, so `--help` needs no Keras."""

import argparse
import itertools
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

NETWORKS = ("small-cnn", "wide-cnn", "preact-resnet18", "wide-resnet")
OBJECTIVES = ("mix", "additive", "trades", "mart")
TRAINING_ATTACKS = ("warm-pgd", "pgd", "fgsm", "nfgsm", "none")
EVALUATION_ATTACKS = ("cascade", "autoattack", "pgd", "fgsm", "apgd", "fab", "square")
PHOTO_ATTACKS = ("pgd", "fgsm", "optimized-noise", "random-noise")
PHOTO_STEPS = 40


def parse(argv: Sequence[str], version: str) -> argparse.Namespace:
    parser = Parser("keras-adv", description="Adversarial training and evaluation for Keras 3.")
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags in {"train": _train, "evaluate": _evaluate, "attack": _attack}.items():
        add_flags(commands.add_parser(name, help=add_flags.__doc__, description=add_flags.__doc__))
    # An unset shell variable must not bring in a default.
    for before, word in itertools.pairwise(argv):
        if not word or re.fullmatch(r"--[\w-]+=", word):
            parser.error(f"expected a value after {word or before}, got an empty one")
    return parser.parse_args(argv)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See --help.")  # one line, with no page of usage before it


def fraction(text: str) -> float:
    """A number that is not negative, such as `0.1` or `8/255`."""
    top, slash, bottom = text.partition("/")
    try:
        value = float(Fraction(top) / Fraction(bottom if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        value = -1.0
    if value < 0:
        raise argparse.ArgumentTypeError(f"expected a number such as 0.1 or 8/255, got {text!r}")
    return value


def whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not whole(text):
        raise argparse.ArgumentTypeError("expected 1 or more, got 0")
    return int(text)


def add_threat(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument
    add("--epsilon", type=fraction, help=f"the budget, a share of the pixel range ({default})")
    add("--norm", choices=("inf", "2", "1"), help="default: inf, or the run's")
    add_input_range(parser)


def add_input_range(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="the pixel range that a model file of your own expects (default: 0 1)",
    )


def _share(text: str) -> float:
    value = fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if value > 1:
        raise argparse.ArgumentTypeError(f"expected a share such as 0.7 or 70%, got {text!r}")
    return value


def _train(parser: argparse.ArgumentParser) -> None:
    """Train an image classifier adversarially, and write a run folder."""
    parser.epilog = "Defaults suit the data and the network, and are printed at the start."
    add = parser.add_argument
    add("--data", help="sample (default), a TFDS name, an IDX or image folder, or an .npz file")
    add("--model", help=f"{', '.join(NETWORKS)}, or a .keras or .h5 file")
    add("--attack", choices=TRAINING_ATTACKS, type=str.lower, help="none trains the baseline")
    add_threat(parser, "0.3 for MNIST, 0.1 for other grey images, 8/255 for colour")
    add("--steps", type=positive, help="of pgd, or of warm-pgd from its last perturbation")
    add("--objective", choices=OBJECTIVES, type=str.lower, help="default: mix")
    add("--ratio", type=fraction, help="for mix: the share of rows attacked (default: 1)")
    add("--multiplier", type=fraction, help="for additive (default: 1)")
    add("--beta", type=fraction, help="for trades and mart (default: 6)")
    add("--awp", type=fraction, nargs="?", const=0.005, help="perturb the weights too (0.005)")
    add("--batch-statistics", action="store_true", default=None, help="attack in training mode")
    add("--epochs", type=positive)
    add("--batch-size", type=positive, help="over all devices")
    add("--learning-rate", type=fraction, help="the peak of the cycle")
    add("--weight-decay", type=fraction)
    add("--augment", action=argparse.BooleanOptionalAction, help="crop and flip (colour images)")
    add("--precision", choices=("float32", "mixed_bfloat16", "mixed_float16"))
    add("--seed", type=whole, help="default: 0")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--resume", nargs="?", const="", metavar="RUN", help="go on with RUN, or with --out")
    add("--distribute", action="store_true", help="use every device, and every machine named")
    add("--limit", type=whole, help="test images for the final figure (1000)")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    """Measure the robustness of run folders or saved classifiers."""
    add = parser.add_argument
    add("models", nargs="+", metavar="RUN_OR_MODEL", help="run folders, .keras or .h5 files")
    add("--data", help="as for train (default: the run's, or sample)")
    add("--attack", choices=EVALUATION_ATTACKS, type=str.lower, help="default: cascade")
    add_threat(parser, "default: the run's, or the usual one for the data")
    add("--steps", type=positive, help="for pgd (50) and apgd (100)")
    add("--restarts", type=positive, help="for pgd and apgd (1)")
    add("--limit", type=positive, metavar="N", help="use only N test images")
    add("--batch-size", type=positive)
    add("--seed", type=whole, default=0, help="default: 0")
    add("--json", type=Path, metavar="FILE", help="default: a new evaluation.json")
    add("--html", type=Path, metavar="FILE", help="a page with a curve and example images")
    add(
        "--fail-under",
        type=_share,
        metavar="SHARE",
        help="exit with 1 if a robust accuracy is below this, or has a finding against it",
    )


def _attack(parser: argparse.ArgumentParser) -> None:
    """Fool a classifier with an image file, and save the result with pictures of it."""
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="image files")
    add(
        "--model",
        required=True,
        help="a keras.applications name such as ResNet50, a KerasHub preset such as "
        "hf://timm/resnet50.a1_in1k, a .keras or .h5 file or a run folder",
    )
    add("--attack", choices=PHOTO_ATTACKS, type=str.lower, default="pgd", help="default: pgd")
    add(
        "--epsilon",
        nargs="+",
        type=fraction,
        action="extend",
        metavar="E",
        help="one or more budgets, as shares of the pixel range (default: 5/255)",
    )
    add("--label", metavar="CLASS", help="the true class, by name or index (default: predicted)")
    add("--target", metavar="CLASS", help="the class to reach, by name or index")
    add(
        "--steps",
        type=positive,
        metavar="N",
        help=f"for pgd and optimized-noise (default: {PHOTO_STEPS})",
    )
    add("--loss", choices=("crossentropy", "margin"), help="what the attack maximises")
    add("--optimizer", metavar="NAME", help="a Keras optimizer for optimized-noise, such as sgd")
    add("--learning-rate", type=fraction, metavar="R", help="its rate, on pixels in [0, 1]")
    add_input_range(parser)
    add("--seed", type=whole, default=0, metavar="N", help="default: 0")
    add(
        "--out",
        default="attacks_out",
        metavar="DIR",
        help="gets a new sub-folder per image (default: attacks_out)",
    )
