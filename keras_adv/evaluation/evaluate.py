"""`evaluate` and `robustness_curve`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_adv import columns
from keras_adv.arrays import batches
from keras_adv.arrays.sources import Data, Source, in_order
from keras_adv.attacks.base import Attack, check_for_true_labels
from keras_adv.backend import Tree, backend
from keras_adv.evaluation import findings
from keras_adv.evaluation.ensembles import Ensemble
from keras_adv.evaluation.predictor import Predictor
from keras_adv.evaluation.report import Example, Report
from keras_adv.evaluation.verdicts import Log, Verdicts
from keras_adv.scores import padding, reading, tasks
from keras_adv.scores.view import Model
from keras_adv.threats.inputs import is_perturbable, perturbable, with_perturbed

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
            check_for_true_labels(each, "attack", judges=True, in_graph=False)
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
        self.predictor = Predictor(model, x, outputs, size, seeds or None)
        self.predictor.labels(y)
        self.log = Log()
        tasks.check_task(model, x, y, None, outputs, size)

    def _check(self, x: Tree) -> None:
        for attack in self.attacks:
            attack.threat.check(x, self._padding)

    def blocks(
        self, verbose: bool | str, total: int | None = None
    ) -> Iterator[tuple[Verdicts, np.ndarray]]:
        """Each block's verdicts, and where its examples stand in the data."""
        with batches.progress(total or self.source.total, "Evaluating", verbose) as bar:
            for x, y, places in self.source.blocks(self._check):
                self.predictor.batch_size = self.source.batch_size(x)
                yield Verdicts(self.predictor, self.log, x, y, bar), places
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
        is_direct = not all(map(self.predictor.is_transfer, self.attacks))
        for verdicts, rows in self.blocks(verbose, total):
            play(verdicts, self.attacks)
            self.log.notes |= dict.fromkeys(self._notes(verdicts.x))
            if not results:
                found += findings.of_budget(threat, verdicts.x)
                found += findings.of_huge_budget(verdicts, threat) if probe and is_direct else []
            results.append((verdicts.y, verdicts.predicted, verdicts.robust))
            places.append(rows)
            examples += _examples(verdicts, examples)
            if keep_adversarial:
                kept.append(with_perturbed(verdicts.x, verdicts.worst.point))
        labels, predicted, robust = in_order(results, places)
        stages, left = [], np.sum(labels == predicted)
        for name, stage in self.log.stages.items():
            left -= stage.broke
            stages.append({"attack": name, "robust_accuracy": float(left / len(labels))})
            if stage.threat and stage.threat != threat.describe():
                stages[-1]["threat"] = stage.threat
        return Report(
            attack=", ".join(_label(self.predictor, each) for each in self.attacks),
            threat=threat,
            labels=labels,
            correct=labels == predicted,
            robust=robust,
            adversarial=in_order(kept, places) if kept else None,
            findings=[
                *self.doubts(),
                *findings.of_predictions(labels, predicted, self.predictor.classes),
                *found,
            ],
            stages=stages,
            notes=list(self.log.notes),
            examples=examples,
        )

    def doubts(self) -> Iterator[findings.Finding]:
        """About the attacks that have run."""
        return findings.of_stages(self.log, self.predictor.is_random)

    def _notes(self, x: Tree) -> Iterator[str]:
        """What the figure leaves out, which the reader might take it to cover."""
        predictor = self.predictor
        if _PADDING not in self.log.notes and reading.has_padding(
            predictor.model, x, predictor.batch_size
        ):
            yield _PADDING
        for path, each in keras.tree.flatten_with_path(x):
            if not is_perturbable(each):
                name = "/".join(map(str, path))
                yield f"The input {name} stayed fixed, since its type is {each.dtype}."
        threats = keras.tree.flatten([list(vars(each.threat).values()) for each in self.attacks])
        is_named = any(isinstance(each, columns.ByName) for each in threats)
        if is_named and self.source.column_names is None and not isinstance(x, Mapping):
            yield "The data has no column names, so a Series was matched by position."
        if self.source.has_weights:
            yield "Each example counts once, whatever its sample weight."
        if all(map(predictor.is_transfer, self.attacks)):
            yield "The examples were made on another model. A direct attack may go lower."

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
        for verdicts, _ in self.blocks(verbose, total):
            seen += len(verdicts.y)
            for epsilon in attacks:
                if epsilon > 0:
                    play(verdicts, attacks[epsilon])
                robust[epsilon] += len(verdicts.survivors)
        return {epsilon: count / seen for epsilon, count in robust.items()}


def _label(predictor: Predictor, attack: Any) -> str:
    if predictor.is_transfer(attack):
        return f"{attack.label} transferred from {attack.model.name}"
    return str(attack.label)


def play(verdicts: Verdicts, attacks: list[Any]) -> None:
    predictor = verdicts.predictor
    labels = [_label(predictor, each) for each in attacks]
    for index, (attack, label) in enumerate(zip(attacks, labels)):
        if attack.trusts_gradient and not predictor.is_transfer(attack):
            untested = max(TESTED_EXAMPLES - verdicts.log.tested, 0)
            rows = verdicts.survivors
            verdicts.test_gradient(attack.threat, predictor.random.permutation(rows)[:untested])
        if isinstance(attack, Ensemble):
            attack.play(verdicts)
        else:
            verdicts.run(
                attack, label=f"{label} ({index + 1})" if label in labels[:index] else label
            )
    verdicts.settle()


def _examples(verdicts: Verdicts, earlier: list[Example]) -> list[Example]:
    """More broken examples for one picture, so all of one shape."""
    clean, predicted = perturbable(verdicts.x)[0], verdicts.worst.predicted
    fits = all(each.clean.shape == clean.shape[1:] for each in earlier)
    count = (KEPT_EXAMPLES - len(earlier)) * fits
    return [
        Example(
            clean[row].copy(), verdicts.worst.point[0][row].copy(), verdicts.y[row], predicted[row]
        )
        for row in np.flatnonzero(verdicts.correct & (predicted != verdicts.y))[:count]
    ]


def evaluate(
    model: Model,
    x: Data,
    y: Tree = None,
    *,
    attack: Attack | Sequence[Attack],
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

    Returns:
        The figures, and any reasons to doubt them.

    Example:
        >>> report = ka.evaluate(model, x, y, attack=ka.PGD(0.1))
    """
    return Evaluation(model, x, y, attack, batch_size, steps).report(verbose, keep_adversarial)


def robustness_curve(
    model: Model,
    x: Data,
    y: Tree = None,
    *,
    attack: Attack | Sequence[Attack],
    epsilons: Sequence[float],
    batch_size: int | None = None,
    verbose: bool | str = "auto",
    steps: int | None = None,
) -> dict[float, float]:
    """Robust accuracy by budget. A break holds at every larger one, so the curve never rises.

    Args:
        model, x, y, attack, batch_size, verbose, steps: As for `evaluate`.
        epsilons: The budgets or, if the attack has one for each feature or input, multiples of it.

    Returns:
        `{epsilon: robust accuracy}`, in rising order of epsilon.

    Example:
        >>> curve = ka.robustness_curve(model, x, y, attack=ka.PGD(0.1), epsilons=[0, 0.05, 0.1])
    """
    evaluation = Evaluation(model, x, y, attack, batch_size, steps)
    curve = evaluation.curve(epsilons, verbose)
    findings.warn(evaluation.doubts(), "Some points of the curve")
    return curve
