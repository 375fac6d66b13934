"""`evaluate` and `robustness_curve`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_adv import backend, batches, columns, padding, verdicts
from keras_adv.attacks.base import check_for_true_labels
from keras_adv.attacks.contest import Contest, Judge
from keras_adv.attacks.ensembles import Ensemble
from keras_adv.backend import Tree
from keras_adv.evaluation import findings
from keras_adv.evaluation.report import Example, Report
from keras_adv.sources import Source, in_order
from keras_adv.threat import attacked, can_be_attacked, with_attacked

KEPT_EXAMPLES = 6
TESTED_EXAMPLES = 64  # whose gradient is tested, unless the attack does that itself
_PADDING = "Padded steps, which the model skips, stayed fixed and took none of the budget."


class Evaluation:
    """A model and its data, checked and ready for attacks."""

    @backend.without_tf32()
    def __init__(
        self,
        model: Any,
        x: Any,
        y: Tree,
        attack: Any,
        batch_size: int | None,
        steps: int | None = None,
    ) -> None:
        attacks = list(attack) if isinstance(attack, list | tuple) else [attack]
        if not attacks:
            raise ValueError("Expected at least one attack. Received: an empty list.")
        for each in attacks:
            if not isinstance(each, Ensemble):
                check_for_true_labels(each, "attack", judges=True)
        outputs, *others = {each.outputs for each in attacks if each.outputs} or [None]
        if others:
            raise ValueError("Expected the attacks to agree on `outputs`. Received: both kinds.")
        self.source = Source(x, y, batch_size, steps)
        if self.source.first is None:
            raise ValueError("There are no examples to evaluate.")
        x, y, _ = self.source.first
        if y is None:
            raise ValueError(
                "Expected labels: pass `y`, or a dataset of `(x, y)` batches. A list is taken for "
                "several inputs, so pass a list of batches as `iter(batches)`."
            )
        self.attacks = [each.for_columns(self.source.column_names) for each in attacks]
        self._padding, size = padding.values(model), self.source.batch_size(x)
        self._check(x)
        seeds = [each.seed for each in attacks if each.seed is not None]
        self.judge = Judge(model, x, outputs, size, seeds or None)
        self.judge.labels(y)
        verdicts.check_task(model, x, y, None, outputs, size)

    def _check(self, x: Tree) -> None:
        for attack in self.attacks:
            attack.threat.check(x, self._padding)

    def contests(
        self, verbose: bool | str, total: int | None = None
    ) -> Iterator[tuple[Contest, np.ndarray]]:
        """Each block's contest, and where its examples stand in the data."""
        with batches.progress(total or self.source.total, "Evaluating", verbose) as bar:
            for x, y, places in self.source.blocks(self._check):
                self.judge.batch_size = self.source.batch_size(x)
                yield Contest(self.judge, x, y, bar), places
                batches.advance(bar, len(places))

    @backend.without_tf32()
    def report(
        self,
        verbose: bool | str = False,
        keep_adversarial: bool = False,
        probe: bool = True,
        total: int | None = None,
    ) -> Report:
        threat, kept, places = self.attacks[0].threat, [], []
        results: list[tuple[np.ndarray, ...]] = []
        examples: list[Example] = []
        found: list[findings.Finding] = []
        is_direct = not all(map(self.judge.is_transfer, self.attacks))
        for contest, rows in self.contests(verbose, total):
            play(contest, self.attacks)
            self._take_notes(contest.x)
            if not results:
                found += findings.of_budget(threat, contest.x)
                found += findings.of_huge_budget(contest, threat) if probe and is_direct else []
            results.append((contest.y, contest.predicted, contest.robust))
            places.append(rows)
            examples += _examples(contest, examples)
            if keep_adversarial:
                kept.append(with_attacked(contest.x, contest.worst))
        labels, predicted, robust = in_order(results, places)
        stages, left = [], np.sum(labels == predicted)
        for name, stage in self.judge.stages.items():
            left -= stage.broke
            stages.append({"attack": name, "robust_accuracy": float(left / len(labels))})
            if stage.threat and stage.threat != threat.describe():
                stages[-1]["threat"] = stage.threat
        return Report(
            attack=", ".join(_label(self.judge, each) for each in self.attacks),
            threat=threat,
            labels=labels,
            correct=labels == predicted,
            robust=robust,
            adversarial=in_order(kept, places) if kept else None,
            findings=[
                *findings.of_stages(self.judge),
                *findings.of_predictions(labels, predicted, self.judge.classes),
                *found,
            ],
            stages=stages,
            notes=list(self.judge.notes),
            examples=examples,
        )

    def _take_notes(self, x: Tree) -> None:
        """What the figure leaves out, which the reader might take it to cover."""
        judge = self.judge
        if _PADDING not in judge.notes and verdicts.has_padding(judge.model, x, judge.batch_size):
            judge.note(_PADDING)
        for path, each in keras.tree.flatten_with_path(x):
            if not can_be_attacked(each):
                name = "/".join(map(str, path))
                judge.note(f"The input {name} stayed fixed, since its type is {each.dtype}.")
        threats = keras.tree.flatten([list(vars(each.threat).values()) for each in self.attacks])
        is_named = any(isinstance(each, columns.ByName) for each in threats)
        if is_named and self.source.column_names is None and not isinstance(x, Mapping):
            judge.note("The data has no column names, so a Series was matched by position.")
        if self.source.has_weights:
            judge.note("Each example counts once, whatever its sample weight.")
        if all(map(judge.is_transfer, self.attacks)):
            judge.note("The examples were made on another model. A direct attack may go lower.")

    @backend.without_tf32()
    def curve(
        self, epsilons: Sequence[float], verbose: bool | str, total: int | None = None
    ) -> dict[float, float]:
        if len({each.threat.is_uniform for each in self.attacks}) > 1:
            raise ValueError(
                "Expected every attack to have one epsilon, or every attack one for each feature: "
                "`epsilons` are budgets for the first kind, and factors for the second."
            )
        attacks = {
            epsilon: [each.at_budget(epsilon) for each in self.attacks]
            for epsilon in sorted(map(float, epsilons))
        }
        robust, seen = dict.fromkeys(attacks, 0), 0
        for contest, _ in self.contests(verbose, total):
            seen += len(contest.y)
            for epsilon in attacks:
                if epsilon > 0:
                    play(contest, attacks[epsilon])
                robust[epsilon] += len(contest.survivors)
        return {epsilon: count / seen for epsilon, count in robust.items()}


def _label(judge: Judge, attack: Any) -> str:
    if judge.is_transfer(attack):
        return f"{attack.label} transferred from {attack.model.name}"
    return str(attack.label)


def play(contest: Contest, attacks: list[Any]) -> None:
    judge = contest.judge
    labels = [_label(judge, each) for each in attacks]
    for index, (attack, label) in enumerate(zip(attacks, labels)):
        if attack.trusts_gradient and not judge.is_transfer(attack):
            untested = max(TESTED_EXAMPLES - judge.tested, 0)
            rows = contest.survivors
            contest.test_gradient(attack.threat, judge.random.permutation(rows)[:untested])
        if isinstance(attack, Ensemble):
            attack.play(contest)
        else:
            contest.run(
                attack, label=f"{label} ({index + 1})" if label in labels[:index] else label
            )
    contest.settle()


def _examples(contest: Contest, earlier: list[Example]) -> list[Example]:
    """More broken examples for one picture, so all of one shape."""
    clean, predicted = attacked(contest.x)[0], contest.predicted_under_attack
    fits = all(each.clean.shape == clean.shape[1:] for each in earlier)
    count = (KEPT_EXAMPLES - len(earlier)) * fits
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
    steps: int | None = None,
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
        steps: How many batches to read, as in Keras. A dataset that never ends needs it.
    """
    return Evaluation(model, x, y, attack, batch_size, steps).report(verbose, keep_adversarial)


def robustness_curve(
    model: Any,
    x: Any,
    y: Tree = None,
    *,
    attack: Any,
    epsilons: Sequence[float],
    batch_size: int | None = None,
    verbose: bool | str = "auto",
    steps: int | None = None,
) -> dict[float, float]:
    """Robust accuracy at each epsilon, in rising order. Other arguments are those of `evaluate`.

    A break at one budget holds at every larger one, so the curve never rises. If the attack has
    a budget for each feature or input, `epsilons` are multiples of it.
    """
    evaluation = Evaluation(model, x, y, attack, batch_size, steps)
    curve = evaluation.curve(epsilons, verbose)
    findings.warn(findings.of_stages(evaluation.judge), "Some points of the curve")
    return curve
