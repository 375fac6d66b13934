"""A block of examples against one attack after another, with every break checked."""

import collections
import copy
import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import batches, gradient_test, losses, verdicts
from keras_adv.attacks.base import Attack
from keras_adv.attacks.search import Outcome, Search
from keras_adv.backend import Tree
from keras_adv.threat import Threat, attacked, with_attacked

DRAWS = 8  # runs of a random model that each gradient averages
REPEATS = 9  # runs of a random model behind each verdict


@dataclasses.dataclass
class Stage:
    """What one attack did, over all blocks."""

    kind: str  # "one step", "gradient", "black box", "estimate" or "other"
    threat: dict[str, Any]
    tried: int = 0
    broke: int = 0
    blind: int = 0  # examples with no gradient at any step
    had_nan: int = 0
    strayed: int = 0  # results outside the threat model


class Judge:
    """Asks the user's own model, and keeps the record of a whole evaluation."""

    def __init__(
        self, model: Any, x: Tree, outputs: str | None, batch_size: int, seed: Any
    ) -> None:
        self.model, self.outputs, self.batch_size = model, outputs, batch_size
        self.random = batches.random_stream(seed)
        self.stages: dict[str, Stage] = {}
        self.notes: dict[str, None] = {}  # a set that keeps its order
        self.tested = self.misled = 0  # examples whose gradient was tested, and those that failed
        verdicts.drop_stale_traces(model, x, outputs, batch_size)
        self.output = self._read(batches.take(x, slice(batch_size)))[0]
        self.classes = max(self.output.shape[-1], 2)
        seed = int(self.random.integers(2**30))
        self.is_random = verdicts.is_random(model, x, outputs, batch_size, seed)
        if not self.is_random:
            verdicts.check_predict(model, x, outputs, batch_size)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def is_transfer(self, attack: Any) -> bool:
        """Whether an attack makes its examples on another model."""
        return attack.model is not None and attack.model is not self.model

    def apart(self) -> "Judge":
        """The same judge with a record of its own, for probes that do not count."""
        other = copy.copy(self)
        other.stages = {}
        return other

    def _read(self, x: Tree) -> tuple[np.ndarray, np.ndarray]:
        seed = int(self.random.integers(2**30))
        reading = verdicts.read(self.model, x, self.outputs, self.batch_size, seed)
        outputs, logits = keras.tree.flatten(reading.outputs), keras.tree.flatten(reading.logits)
        if len(outputs) > 1 or outputs[0].ndim > 2:
            raise ValueError(
                "Expected a classifier with one label for each example. Received: outputs of "
                f"shape {[each.shape[1:] for each in outputs]}. Evaluate one head at a time, or "
                "use `AdversarialModel.evaluate` with your own metrics."
            )
        return outputs[0].reshape(len(outputs[0]), -1), logits[0].reshape(len(logits[0]), -1)

    def labels(self, y: Tree) -> np.ndarray:
        """Class indices from sparse, column or one-hot labels."""
        y = keras.tree.flatten(y)[0]
        verdicts.check_labels(y, self.output)
        if y.size == len(y):
            return y.reshape(-1).astype("int32")
        if y.shape[1:] != self.output.shape[1:] or not np.allclose(y.sum(1), 1, atol=0.01):
            raise ValueError(
                "Expected one label for each example, as an index or one-hot. Received: labels of "
                f"shape {y.shape[1:]} that are neither. Multi-label models cannot be scored here."
            )
        return y.argmax(1).astype("int32")

    def answers(self, x: Tree) -> tuple[np.ndarray, np.ndarray]:
        """The classes given in each run (-1 for a non-finite output), and the mean logits."""
        answers, all_logits = [], []
        for _ in range(REPEATS if self.is_random else 1):
            outputs, logits = self._read(x)
            if logits.shape[1] == 1:
                logits = np.concatenate([np.zeros_like(logits), logits], axis=1)
            chosen = (outputs if outputs.shape[1] > 1 else logits).argmax(1)
            answers.append(np.where(np.isfinite(outputs).all(1), chosen, -1))
            all_logits.append(logits)
        return np.array(answers), np.mean(all_logits, axis=0)


def _most_common(answers: np.ndarray) -> np.ndarray:
    if len(answers) == 1:
        return answers[0]
    return np.array([collections.Counter(each).most_common(1)[0][0] for each in answers.T])


class Contest:
    """The verdicts on one block. `robust` only ever loses members."""

    def __init__(self, judge: Judge, x: Tree, y: Tree, bar: Any = None) -> None:
        self.judge, self.x, self.bar = judge, x, bar
        answers, self.logits = judge.answers(x)
        self.predicted = _most_common(answers)
        self.y = np.maximum(self.predicted, 0) if y is None else judge.labels(y)
        self.given_y = self.y if y is None else y
        self.margin = np.full(len(self.y), -np.inf)  # at `worst`
        self.correct = self.predicted == self.y
        self.robust = self.correct.copy()
        self.worst = batches.float_copies(attacked(x))
        self.predicted_under_attack = self.predicted.copy()

    @property
    def survivors(self) -> np.ndarray:
        return np.flatnonzero(self.robust)

    def run(
        self,
        attack: Any,
        rows: np.ndarray | None = None,
        rank: np.ndarray | None = None,
        label: str | None = None,
    ) -> Outcome | None:
        """Attacks `rows` (all survivors by default); with `rank`, once, toward those classes."""
        judge, label = self.judge, label or attack.label
        rows = self.survivors if rows is None else rows
        kind = "other" if judge.is_transfer(attack) else attack.kind
        stage = judge.stages.setdefault(label, Stage(kind, attack.threat.describe()))
        if not len(rows):
            return None
        x, y, outcome = batches.take(self.x, rows), self.y[rows], None
        if attack.loss is not None and attack.loss not in losses.ON_LOGITS:
            y = batches.take(self.given_y, rows)  # a Keras loss wants labels in its own form
        if attack.outputs is None and judge.outputs is not None:
            attack = attack.replace(outputs=judge.outputs)
        if judge.is_transfer(attack):
            point = attack.block_attack(attack.model, judge.batch_size)(x, y, None)
            point = verdicts.with_padding(judge.model, x, point, judge.batch_size)
        elif attack.runs_in_pieces:
            random = judge.random if attack.seed is None else None
            draws = DRAWS if judge.is_random else 1
            search = Search(attack, judge.model, judge.batch_size, True, draws, random)
            is_shown = self.bar is not None and not self.bar.disable
            with batches.progress(len(rows), label, is_shown and "auto") as bar:
                outcome = search.run(x, y, bar) if rank is None else search.once(x, y, rank, bar)
            point = outcome.worst
            if attack.uses_gradients:
                stage.blind += int(np.sum(~outcome.had_gradient & ~outcome.fooled))
                stage.had_nan += int(np.sum(outcome.had_nan & ~outcome.fooled))
        else:
            point = attack.block_attack(judge.model, judge.batch_size)(x, y, None)
        stage.tried += len(rows)
        self._verify(stage, attack, rows, x, point)
        return outcome

    def test_gradient(self, threat: Threat, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` on which the gradient does not predict what the model does."""
        judge = self.judge
        x = batches.take(self.x, rows)
        failed = gradient_test.failures(
            judge.model, x, threat, judge.outputs, judge.batch_size, judge.random
        )
        judge.tested, judge.misled = judge.tested + len(rows), judge.misled + int(failed.sum())
        return rows[failed]

    def _verify(
        self, stage: Stage, attack: Attack, rows: np.ndarray, x: Tree, point: list[np.ndarray]
    ) -> None:
        if not (allowed := attack.threat.allows(x, point)).all():
            stage.strayed += int(np.sum(~allowed))
            region = attack.threat.around(batches.as_tensors(x))
            point = region.project(batches.as_tensors([np.nan_to_num(each) for each in point]))
            point = [ops.convert_to_numpy(each) for each in point]
        answers, logits = self.judge.answers(with_attacked(x, point))
        predicted, is_right_class = (
            _most_common(answers),
            np.arange(logits.shape[1]) == self.y[rows, None],
        )
        wrong, before = predicted != self.y[rows], self.robust.sum()
        with np.errstate(invalid="ignore"):
            margin = np.where(is_right_class, -np.inf, logits).max(1) - logits[is_right_class]
        margin = np.where(wrong, np.inf, margin)
        # An example may come several times, once for each target: keep its worst.
        chosen = batches.first_of_each(rows, np.argsort(-margin))
        chosen = chosen[margin[chosen] > self.margin[rows[chosen]]]
        batches.put(self.worst, rows[chosen], batches.take(point, chosen))
        self.margin[rows[chosen]] = margin[chosen]
        self.predicted_under_attack[rows[chosen]] = predicted[chosen]
        self.robust[rows[wrong]] = False
        stage.broke += int(before - self.robust.sum())

    def settle(self) -> None:
        """A random model must be right in every repeat at the worst input, not just in most."""
        if self.judge.is_random and len(rows := self.survivors):
            x = with_attacked(batches.take(self.x, rows), batches.take(self.worst, rows))
            wrong = (self.judge.answers(x)[0] != self.y[rows]).any(axis=0)
            self.robust[rows[wrong]] = False
            stage = self.judge.stages.setdefault("Repeated verdicts", Stage("other", {}))
            stage.tried += len(rows)
            stage.broke += int(wrong.sum())
