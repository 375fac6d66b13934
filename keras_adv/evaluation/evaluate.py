"""`evaluate` and `robustness_curve`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_adv import batches, rows
from keras_adv.attacks.base import check_for_true_labels
from keras_adv.attacks.contest import Contest, Judge
from keras_adv.attacks.ensembles import Ensemble
from keras_adv.backend import Tree
from keras_adv.evaluation import findings
from keras_adv.evaluation.report import Example, Report
from keras_adv.evaluation.sources import Source
from keras_adv.threat import attacked, with_attacked
from keras_adv.verdicts import check_task

KEPT_EXAMPLES = 6


class Evaluation:
    """A model and its data, checked and ready for attacks."""

    def __init__(self, model: Any, x: Any, y: Tree, attack: Any, batch_size: int | None) -> None:
        self.attacks = list(attack) if isinstance(attack, list | tuple) else [attack]
        if not self.attacks:
            raise ValueError("Expected at least one attack. Received: an empty list.")
        for each in self.attacks:
            if not isinstance(each, Ensemble):
                check_for_true_labels(each, "attack", judges=True)
        self.source = Source(x, y, batch_size)
        (x, y), size = self.source.first, self.source.batch_size
        outputs = next((each.outputs for each in self.attacks if each.outputs), None)
        self.attacks[0].threat.check(x)
        self.judge = Judge(model, x, outputs, size, self.attacks[0].seed)
        self.judge.labels(y)
        check_task(model, x, None, None, outputs, size)

    def contests(self, verbose: bool | str, total: int | None = None) -> Iterator[Contest]:
        with batches.progress(total or self.source.total, "Evaluating", verbose) as bar:
            for x, y in self.source:
                for attack in self.attacks:
                    attack.threat.check(x)
                yield Contest(self.judge, x, y, bar)
                batches.advance(bar, batches.length(x))

    def report(
        self,
        verbose: bool | str = False,
        keep_adversarial: bool = False,
        probe: bool = True,
        total: int | None = None,
    ) -> Report:
        threat, kept = self.attacks[0].threat, []
        verdicts: list[tuple[np.ndarray, ...]] = []
        examples: list[Example] = []
        found = list(findings.of_budget(threat, self.source.first[0]))
        for contest in self.contests(verbose, total):
            play(contest, self.attacks)
            if probe and not verdicts:
                found += findings.of_huge_budget(contest, threat)
            verdicts.append((contest.y, contest.predicted, contest.robust))
            examples += _examples(contest, KEPT_EXAMPLES - len(examples))
            if keep_adversarial:
                kept.append(with_attacked(contest.x, contest.worst))
        labels, predicted, robust = map(np.concatenate, zip(*verdicts))
        stages, left = [], np.sum(labels == predicted)
        for name, stage in self.judge.stages.items():
            left -= stage.broke
            stages.append({"attack": name, "robust_accuracy": float(left / len(labels))})
            if stage.threat and stage.threat != threat.describe():
                stages[-1]["threat"] = stage.threat
        return Report(
            attack=", ".join(each.label for each in self.attacks),
            threat=threat,
            labels=labels,
            correct=labels == predicted,
            robust=robust,
            adversarial=rows.each(lambda *parts: np.concatenate(parts), *kept) if kept else None,
            findings=[
                *findings.of_stages(self.judge),
                *findings.of_predictions(labels, predicted, self.judge.classes),
                *found,
            ],
            stages=stages,
            notes=list(self.judge.notes),
            examples=examples,
        )

    def curve(
        self, epsilons: Sequence[float], verbose: bool | str, total: int | None = None
    ) -> dict[float, float]:
        attacks = {
            epsilon: [each.replace(epsilon=epsilon) for each in self.attacks]
            for epsilon in sorted(map(float, epsilons))
        }
        robust, seen = dict.fromkeys(attacks, 0), 0
        for contest in self.contests(verbose, total):
            seen += len(contest.y)
            for epsilon in attacks:
                if epsilon > 0:
                    play(contest, attacks[epsilon])
                robust[epsilon] += len(contest.survivors)
        return {epsilon: count / seen for epsilon, count in robust.items()}


def play(contest: Contest, attacks: list[Any]) -> None:
    labels = [each.label for each in attacks]
    for index, attack in enumerate(attacks):
        if isinstance(attack, Ensemble):
            attack.play(contest)
        else:
            is_repeat = attack.label in labels[:index]
            contest.run(attack, label=f"{attack.label} ({index + 1})" if is_repeat else None)
    contest.settle()


def _examples(contest: Contest, count: int) -> list[Example]:
    clean, predicted = attacked(contest.x)[0], contest.predicted_under_attack
    return [
        Example(clean[row].copy(), contest.worst[0][row].copy(), contest.y[row], predicted[row])
        for row in np.flatnonzero(contest.correct & (predicted != contest.y))[:count]
    ]


def evaluate(
    model: Any,
    x: Any,
    y: Tree = None,
    *,
    attack: Any,
    batch_size: int | None = None,
    verbose: bool | str = "auto",
    keep_adversarial: bool = True,
) -> Report:
    """Measures a classifier's clean and robust accuracy.

    Args:
        model: Any Keras classifier with one label for each example.
        x: Arrays, or a dataset of `(x, y)` batches as `fit` takes it.
        y: The labels of the arrays: indices or one-hot.
        attack: An attack or ensemble, or a list of them. The worst case of each example counts.
        batch_size: Chosen from the size of the input by default.
        verbose: Whether to show a progress bar; by default only on long work in a terminal.
        keep_adversarial: False keeps memory flat however large the data is.
    """
    return Evaluation(model, x, y, attack, batch_size).report(verbose, keep_adversarial)


def robustness_curve(
    model: Any,
    x: Any,
    y: Tree = None,
    *,
    attack: Any,
    epsilons: Sequence[float],
    batch_size: int | None = None,
    verbose: bool | str = "auto",
) -> dict[float, float]:
    """Robust accuracy at each epsilon, in rising order. Other arguments are those of `evaluate`.

    A break at one budget holds at every larger one, so the curve never rises.
    """
    evaluation = Evaluation(model, x, y, attack, batch_size)
    curve = evaluation.curve(epsilons, verbose)
    findings.warn(findings.of_stages(evaluation.judge), "Some points of the curve")
    return curve
