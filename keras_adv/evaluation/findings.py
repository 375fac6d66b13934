"""Reasons to doubt a robustness figure. A sound model, soundly measured, has none."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_adv.arrays import batches
from keras_adv.attacks.apgd import APGD
from keras_adv.backend import Tree
from keras_adv.evaluation.ensembles import TARGETS
from keras_adv.evaluation.predictor import REPEATS
from keras_adv.evaluation.verdicts import DRAWS, Log, Verdicts
from keras_adv.scores import gradient_test
from keras_adv.threats.inputs import perturbable, with_perturbed
from keras_adv.threats.threat import Threat

NEGLIGIBLE_BUDGET = 2.5e-4  # of the range, for each feature: a sixteenth of a grey level
USE_CASCADE = "Trust the figure only from `Cascade` or `AutoAttack`, and as an upper bound."


@dataclasses.dataclass(frozen=True)
class Finding:
    """`code` is stable, for programs; `cause` and `advice` are for people.

    Example:
        >>> codes = [each.code for each in report.findings]
    """

    code: str
    cause: str
    advice: str

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}"


def of_stages(log: Log, is_random: bool) -> Iterator[Finding]:
    stages = log.stages
    with_gradients = [s for s in stages.values() if s.kind in ("gradient", "one step") and s.tried]
    if blind := [s for s in with_gradients if s.blind > 0.01 * s.tried]:
        yield Finding(
            "zero_gradients",
            f"The gradient was zero in {blind[0].blind / blind[0].tried:.0%} of the attack runs, "
            "so gradient attacks were blind there. The model may round or threshold its input, or "
            "hide saturated probabilities.",
            f"Also evaluate it without that step. {USE_CASCADE}",
        )
    if any(stage.had_nan for stage in with_gradients):
        yield Finding(
            "non_finite_gradients",
            "The gradient held NaN, which hides the way to an attack.",
            f"Look for a root, logarithm or division at zero in the model. {USE_CASCADE}",
        )
    if log.misled > gradient_test.MOST_FAILING * log.tested and not blind:
        yield Finding(
            "false_gradients",
            f"On {log.misled} of {log.tested} examples that were tested, {gradient_test.CAUSE}",
            "Trust the figure only from `Cascade`, which then uses finite differences, and as an "
            "upper bound.",
        )
    for code, kind, name in (
        ("black_box_beats_gradients", "black box", "An attack with no gradients"),
        ("one_step_beats_many", "one step", "A single step"),
    ):
        after_gradients, broke, tried = False, 0, 0
        for stage in stages.values():
            if after_gradients and stage.kind == kind:
                broke, tried = broke + stage.broke, max(tried, stage.tried)
            after_gradients |= stage.kind == "gradient"
        if broke >= max(3, 0.01 * tried) and not blind:
            yield Finding(
                code,
                f"{name} broke {broke} examples that withstood many gradient steps: the model's "
                "gradients mislead (gradient masking).",
                "An attack made for this model may go lower still.",
            )
    if strays := [label for label, stage in stages.items() if stage.strayed]:
        yield Finding(
            "attack_left_budget",
            f"{strays[0]} returned inputs outside its budget, bounds or mask. They were projected "
            "back before they were judged.",
            "End its `perturb` with `self.threat.around(x).project(...)`.",
        )
    if is_random:
        yield Finding(
            "random_model",
            f"The model is random at inference. Gradients were averaged over {DRAWS} runs, and an "
            f"example counts as robust only if it was right in all of {REPEATS}.",
            "If that is not meant, look for a layer called with `training=True`.",
        )


def of_predictions(y: np.ndarray, predicted: np.ndarray, classes: int) -> Iterator[Finding]:
    if broken := int(np.sum(predicted < 0)):
        yield Finding(
            "non_finite_outputs",
            f"The model gave NaN or infinity on {broken} clean examples, which count as wrong.",
            "Check its weights and the range of its input.",
        )
    if len(y) < 20:
        return
    commonest = np.bincount(predicted + 1).argmax() - 1
    if np.mean(predicted == commonest) >= 0.99 > np.mean(y == commonest) + 0.02:
        yield Finding(
            "constant_predictions",
            "The model gives nearly every input the same class, so its robustness means nothing.",
            "Check whether training collapsed, and the range of input that it expects.",
        )
    accuracy, chance = np.mean(predicted == y), 1 / classes
    if accuracy < chance + 0.2 * (1 - chance):
        yield Finding(
            "chance_accuracy",
            f"Clean accuracy is {accuracy:.1%}, near chance ({chance:.1%}).",
            "Check the order of the classes, and the range of input that the model expects "
            "(0 to 1, or 0 to 255).",
        )


def of_budget(threat: Threat, x: Tree) -> Iterator[Finding]:
    shares = []
    for data, limits in zip(perturbable(x), threat.limits(x)):
        features = math.prod(data.shape[1:]) ** (1 / float(threat.norm))
        # With no bounds, each column or channel has the range that the data gives it.
        seen = np.ptp(data.reshape(-1, data.shape[-1] if data.ndim > 1 else 1), axis=0)
        width = np.where(np.isfinite(limits.high - limits.low), limits.high - limits.low, seen)
        budget, width = np.broadcast_arrays(limits.epsilon * limits.mask / features, width)
        if np.any(counts := (budget > 0) & (width > 0)):
            # The corners of a flattened image barely vary, and should not decide.
            shares.append(np.quantile(budget[counts] / width[counts], 0.98, method="higher"))
        spacing = np.spacing(np.abs(data).astype("float32"))
        whole = limits.epsilon * limits.mask
        if data.dtype == "float64" and np.any((whole > 0) & (whole < spacing / 2)):
            yield Finding(
                "budget_below_float32",
                "Some values are so large that float32, in which attacks work, cannot change them "
                "by as little as their budget.",
                "Centre those features, and add the offset back in the model.",
            )
    if 0 < max(shares, default=0) < NEGLIGIBLE_BUDGET:
        yield Finding(
            "negligible_budget",
            f"The budget is a negligible share of the input's range ({max(shares):.1g}).",
            "Epsilon is in the units of the input: for pixels from 0 to 255, write 8, not 8/255.",
        )


def of_huge_budget(verdicts: Verdicts, threat: Threat) -> Iterator[Finding]:
    """With the whole range to play with, a gradient attack should break every example."""
    predictor, rows = (
        verdicts.predictor,
        verdicts.survivors[: min(32, verdicts.predictor.batch_size)],
    )
    x = batches.take(verdicts.x, rows)
    limits = threat.limits(x)
    all_may_move = all(np.all(each.mask * each.epsilon > 0) for each in limits)
    if len(rows) < 4 or not all_may_move or len(limits) < len(keras.tree.flatten(x)):
        return
    norm = 2 if threat.norm == 2 else "inf"
    epsilons = []
    for data, each in zip(perturbable(verdicts.x), limits):
        width = np.max(each.high - each.low)
        width = width if np.isfinite(width) else 10 * max(np.ptp(data), np.max(each.epsilon))
        epsilons.append(float(width * math.prod(data.shape[1:]) ** (1 / float(norm))))
    attack = APGD(
        with_perturbed(x, epsilons),
        norm=norm,
        bounds=threat.bounds,
        outputs=predictor.outputs,
        steps=20,
        targets=TARGETS,
        loss="margin",
    )
    probe = Verdicts(predictor, Log(), x, verdicts.y[rows])
    probe.run(attack)
    if len(probe.survivors) > max(1, 0.1 * len(rows)):
        yield Finding(
            "robust_at_any_budget",
            f"{len(probe.survivors)} of {len(rows)} examples withstood a gradient attack free "
            "to change the input at will. No real classifier does: the attack is failing.",
            USE_CASCADE,
        )


def warn(findings: Iterable[Finding], subject: str) -> None:
    """For results that are bare numbers, with no report to carry a finding."""
    for finding in findings:
        warnings.warn(f"{subject} may be too high. {finding}", stacklevel=3)
