"""Findings about how a figure was asked for, where the others are about the model."""

from collections.abc import Iterator
from typing import Any

from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.pgd import PGD
from keras_adv.attacks.square import Square
from keras_adv.evaluation.findings import Finding

# Outside L-infinity, a step must also find out which pixels to spend the budget on.
LEAST_STEPS = {"inf": 10, "2": 50, "1": 50}

UNFINISHED_RUN = Finding(
    "unfinished_run",
    "The run has not finished, so this is not the model that it will end with.",
    "Finish it with `train --resume`, and evaluate again.",
)


def findings_against(attack: Any, epsilon: float, norm: str) -> Iterator[Finding]:
    """Why this attack's figure, though fine for a quick look, must not pass a gate."""
    if epsilon == 0:
        yield Finding(
            "zero_budget",
            "Epsilon is 0, so nothing was attacked and the robust figure is the clean one.",
            "Give --epsilon the budget that the model must withstand.",
        )
    is_short = isinstance(attack, PGD | APGD) and attack.steps < LEAST_STEPS[norm]
    if is_short or isinstance(attack, Square):
        why = f"takes fewer than {LEAST_STEPS[norm]} steps" if is_short else "uses no gradients"
        yield Finding(
            "weak_attack",
            f"{attack.label} {why}, so it can pass a model that a stronger attack breaks.",
            "Leave out --attack and --steps when you use --fail-under.",
        )
