"""Fool a classifier with an image file, and save the result with pictures of it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from keras_adv.cli.flags import PHOTO_STEPS

if TYPE_CHECKING:
    from keras_adv.attacks.base import Attack
    from keras_adv.photo import PhotoReport

# Each attack's class, and the flags beyond --epsilon and --seed that mean something to it.
_ATTACKS = {
    "pgd": ("PGD", {"target", "loss", "steps"}),
    "fgsm": ("FGSM", {"target", "loss"}),
    "optimized-noise": (
        "OptimizedNoise",
        {"target", "loss", "steps", "optimizer", "learning_rate"},
    ),
    "random-noise": ("RandomNoise", set()),
}


def run(args: argparse.Namespace) -> int:
    from keras_adv import photo
    from keras_adv.data import read_image

    attacks = _attacks(args)
    for path in args.images:
        read_image(path)  # names a bad file before any download
    classifier = photo.open_classifier(args.model, args.input_range and tuple(args.input_range))
    console = Console(markup=False, emoji=False, highlight=False)
    for path in args.images:
        with console.status("Attacking"):
            report = photo.attack_photo(
                classifier, path, attacks, label=args.label, target=args.target, out=args.out
            )
        _show(report, classifier.class_names, console)
    return 0


def _attacks(args: argparse.Namespace) -> list[Attack]:
    import keras

    import keras_adv

    class_name, flags = _ATTACKS[args.attack]
    for flag in sorted(_ATTACKS["optimized-noise"][1] - flags):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag.replace('_', '-')} does not apply to {args.attack}.")
    if (args.optimizer is None) != (args.learning_rate is None):
        raise ValueError("Give --optimizer and --learning-rate together.")
    options: dict[str, Any] = {"seed": args.seed, "loss": args.loss}
    if "steps" in flags:
        options["steps"] = PHOTO_STEPS if args.steps is None else args.steps
    if args.optimizer:
        options["optimizer"] = keras.optimizers.get(args.optimizer)
        options["optimizer"].learning_rate = args.learning_rate
    epsilons = sorted(set(args.epsilon or [5 / 255]))
    return [getattr(keras_adv, class_name)(epsilon, **options) for epsilon in epsilons]


def _show(report: PhotoReport, class_names: Sequence[str], console: Console) -> None:
    from keras_adv.plots.images import format_epsilon

    def say(text: str) -> None:
        console.print(text, soft_wrap=True)

    goal = "" if report.target is None else f", target {class_names[report.target]}"
    say(f"{report.photo}: label {class_names[report.label]}{goal}")
    already_wrong = report.before.index != report.label
    if already_wrong:
        say(f"The model is wrong before any attack: it says {report.before}.")
    for outcome in report.outcomes:
        before, after = report.before, outcome.prediction
        epsilon = format_epsilon(outcome.epsilon)
        table = Table("Before", "Confidence", f"After, epsilon {epsilon}", "Confidence")
        for (old, was), (new, now) in zip(before.top, after.top):
            table.add_row(old, f"{was:.1%}", new, f"{now:.1%}")
        table.add_section()
        table.add_row("Loss", f"{before.loss:.3f}", "Loss", f"{after.loss:.3f}")
        table.columns[1].justify = table.columns[3].justify = "right"
        console.print(table)
        if report.target is not None:
            verdict = "Target reached" if outcome.succeeded else "Target not reached"
        elif outcome.succeeded:
            verdict = "Still wrong" if already_wrong else "Fooled"
        else:
            verdict = "Not fooled"
        change = format_epsilon(outcome.largest_change)
        say(f"{verdict}: {outcome.file} is classified as {after}. Largest change: {change}.")
        if outcome.file.suffix == ".npy":
            say("A budget under one grey level, 1/255, cannot survive 8 bits, so that is an array.")
    say(f"Pictures and report.json are in {report.folder}")
