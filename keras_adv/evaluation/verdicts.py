"""The verdicts on a block of examples as one attack follows another, with every break checked."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_adv.arrays import batches
from keras_adv.attacks.base import Attack
from keras_adv.attacks.problem import keep_worst
from keras_adv.attacks.search import Search
from keras_adv.backend import Tree
from keras_adv.evaluation.predictor import Predictor
from keras_adv.scores import gradient_test, losses, reading
from keras_adv.threats.inputs import perturbable, with_perturbed
from keras_adv.threats.threat import Threat

DRAWS = 8  # runs of a random model that each gradient averages


@dataclasses.dataclass
class Stage:
    """What one attack did, over all blocks."""

    kind: str
    threat: dict[str, Any]
    tried: int = 0
    broke: int = 0
    blind: int = 0  # examples with no gradient at any step
    had_nan: int = 0
    strayed: int = 0  # results outside the threat model


@dataclasses.dataclass
class Log:
    """What a report is made from. Attacks write to it, and never read it."""

    stages: dict[str, Stage] = dataclasses.field(default_factory=dict)
    notes: dict[str, None] = dataclasses.field(default_factory=dict)  # a set that keeps its order
    tested: int = 0  # examples whose gradient was tested
    misled: int = 0  # those that failed


class Verdict(NamedTuple):
    """What the model itself says at a point."""

    point: list[np.ndarray]
    loss: np.ndarray  # the margin
    fooled: np.ndarray
    predicted: np.ndarray


class Outcome(NamedTuple):
    broke: int  # examples that were robust until now
    nearer: np.ndarray  # for each row, how much its worst margin rose
    result: Any = None  # the search's own, if there was one


class Verdicts:
    """`worst` only ever gets worse."""

    def __init__(self, predictor: Predictor, log: Log, x: Tree, y: Tree, bar: Any = None) -> None:
        self.predictor, self.log, self.x, self.bar = predictor, log, x, bar
        self.predicted, self.logits = predictor.predict(x)
        self.y = np.maximum(self.predicted, 0) if y is None else predictor.labels(y)
        self.given_y = self.y if y is None else y
        self.correct = self.predicted == self.y
        clean, lowest = batches.float_copies(perturbable(x)), np.full(len(self.y), -np.inf)
        self.worst = Verdict(clean, lowest, ~self.correct, self.predicted.copy())

    robust = property(lambda self: ~self.worst.fooled)
    survivors = property(lambda self: np.flatnonzero(self.robust))

    def run(
        self,
        attack: Any,
        rows: np.ndarray | None = None,
        rank: np.ndarray | None = None,
        label: str | None = None,
    ) -> Outcome:
        """Attacks `rows` (all survivors by default); with `rank`, once, toward those classes."""
        predictor, label, result = self.predictor, label or attack.label, None
        model, size = predictor.model, predictor.batch_size
        rows = self.survivors if rows is None else rows
        kind = "other" if predictor.is_transfer(attack) else attack.kind
        stage = self.log.stages.setdefault(label, Stage(kind, attack.threat.describe()))
        if not len(rows):
            return Outcome(0, np.zeros(0))
        is_keras_loss = attack.loss is not None and attack.loss not in losses.ON_LOGITS
        x, y = batches.take((self.x, self.given_y if is_keras_loss else self.y), rows)
        if attack.outputs is None and predictor.outputs is not None:
            attack = attack.replace(outputs=predictor.outputs)
        if kind == "other":
            point = attack.for_blocks(attack.model or model, size)(x, y, None)
            point = reading.with_padding(model, x, point, size) if attack.model else point
        else:
            draws = DRAWS if predictor.is_random else 1
            search = Search(attack, model, size, True, draws, predictor.random)
            is_shown = self.bar is not None and not self.bar.disable
            with batches.progress(len(rows), label, is_shown and "auto") as bar:
                result = search.run(x, y, bar) if rank is None else search.once(x, y, rank, bar)
            point = result.worst.point
            if attack.uses_gradients:
                stage.blind += int(np.sum(~result.had_gradient & ~result.worst.fooled))
                stage.had_nan += int(np.sum(result.had_nan & ~result.worst.fooled))
        before, margins = len(self.survivors), self.worst.loss[rows]
        verdict = self._judged(x, self.y[rows], self._confined(stage, attack, x, point))
        batches.absorb(self.worst, rows, verdict, keep_worst)
        broke = before - len(self.survivors)
        stage.tried, stage.broke = stage.tried + len(rows), stage.broke + broke
        with np.errstate(invalid="ignore"):
            return Outcome(broke, self.worst.loss[rows] - margins, result)

    def _confined(self, stage: Stage, attack: Attack, x: Tree, point: Tree) -> list[np.ndarray]:
        if (allowed := attack.threat.allows(x, point)).all():
            return point
        stage.strayed += int(np.sum(~allowed))
        region = attack.threat.around(batches.as_tensors(x))
        point = region.project(batches.as_tensors([np.nan_to_num(each) for each in point]))
        return [ops.convert_to_numpy(each) for each in point]

    def _judged(self, x: Tree, y: np.ndarray, point: list[np.ndarray]) -> Verdict:
        predicted, logits = self.predictor.predict(with_perturbed(x, point))
        is_label = np.arange(logits.shape[1]) == y[:, None]
        with np.errstate(invalid="ignore"):
            margin = np.where(is_label, -np.inf, logits).max(1) - logits[is_label]
        return Verdict(point, margin, predicted != y, predicted)

    def test_gradient(self, threat: Threat, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` on which the gradient does not predict what the model does."""
        by, x = self.predictor, batches.take(self.x, rows)
        failed = gradient_test.failures(by.model, x, threat, by.outputs, by.batch_size, by.random)
        self.log.tested += len(rows)
        self.log.misled += int(failed.sum())
        return rows[failed]

    def settle(self) -> None:
        """A random model must be right in every repeat at the worst input, not just in most."""
        if self.predictor.is_random and len(rows := self.survivors):
            x = batches.take(with_perturbed(self.x, self.worst.point), rows)
            wrong = (self.predictor.runs(x)[0] != self.y[rows]).any(axis=0)
            self.worst.fooled[rows[wrong]] = True
            stage = self.log.stages.setdefault("Repeated verdicts", Stage("other", {}))
            stage.tried, stage.broke = stage.tried + len(rows), stage.broke + int(wrong.sum())
