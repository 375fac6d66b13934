"""One batch under attack, and the record of the worst point that has been tried on it."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_adv import backend, internals, losses, padding, rows
from keras_adv.backend import Tensor, Tree
from keras_adv.scores import Scores, Victim, class_targets, classes_last, predicted_labels
from keras_adv.threat import Point, Region

# An attack's progress. Every tensor has a row for each example, so that rows can be regrouped.
State = dict[str, Any]
OnLogits = Callable[[Tensor, Tensor], Tensor]


class Trial(NamedTuple):
    """How the model fared at a point."""

    point: Point
    loss: Tensor
    fooled: Tensor
    gradient: Point | None = None


class Problem:
    """The model, the region and the labels, and the numbers that change with no new trace."""

    def __init__(
        self,
        attack: Any,
        victim: Victim,
        region: Region,
        y: Tree,
        settings: dict[str, Any],
        keep_worst: bool,
        strict: bool = False,
    ) -> None:
        # In a verdict each input needs a gradient; a model in training may ignore some.
        self.strict = strict
        self.victim = victim.for_gradients(attack.precision)
        self._exact = victim if attack.precision else None
        self.region, self.keep_worst = padding.excluded(victim, region), keep_worst
        self.settings = keras.tree.map_structure(ops.convert_to_tensor, settings)
        self.targeted, self.outputs = attack.targeted, attack.outputs
        clean = region.inputs(region.center)
        self.y = predicted_labels(victim.scores(clean, self.outputs)) if y is None else y
        self.loss = attack.loss_on(victim)
        layers = internals.layers_of(victim.model)
        self._in_float16 = any(layer.compute_dtype == "float16" for layer in layers)

    def take(self, indices: Tensor) -> "Problem":
        """A problem that scores points of these rows. Its balls are not for moving them."""
        other = copy.copy(self)
        other.y, other.region = rows.take(self.y, indices), copy.copy(self.region)
        other.region.x = rows.take(self.region.x, indices)
        return other

    def confirm(self, state: State, key: Tensor) -> State:
        """A break that only the reduced precision shows is none, and its row goes on."""
        if self._exact is None or not self.keep_worst:
            return state
        scores = self._exact.scores(self.region.inputs(state["worst"]), self.outputs, key)
        return state | {"fooled": state["fooled"] & self._judge(scores, None)[1]}

    def scores(self, point: Point, key: Tensor | None = None) -> Scores:
        return self.victim.scores(self.region.inputs(point), self.outputs, key)

    def classes(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """Logits and class shares, each of shape (examples, classes)."""
        logits = scores.logits()
        if len(logits.shape) > 2:
            raise ValueError(
                "This attack needs a classifier with one label for each example. "
                f"Received: outputs of shape {tuple(logits.shape)}"
            )
        return classes_last(logits), class_targets(keras.tree.flatten(self.y)[0], logits)

    def rival(self, rank: Tensor) -> Tensor:
        """For each example, the wrong class that comes `rank` places after the likeliest."""
        logits, targets = self.classes(self.scores(self.region.center))
        order = ops.argsort(losses.FAR * targets - logits, axis=1)
        return ops.cast(ops.take_along_axis(order, rank[:, None], axis=1)[:, 0], "int32")

    def attempt(self, point: Point, key: Tensor, loss: OnLogits | None = None) -> Trial:
        return Trial(point, *self._judge(self.scores(point, key), loss))

    def attempt_with_gradient(
        self, point: Point, key: Tensor, loss: OnLogits | None = None
    ) -> Trial:
        def objective(point: Point) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            scores = self.scores(point, key)
            value, fooled = self._judge(scores, loss)
            return value * self._loss_scale(value), (value, fooled)

        _, (value, fooled), gradient = backend.gradient(objective, point)
        return Trial(point, value, fooled, gradient)

    def _loss_scale(self, value: Tensor) -> Tensor:
        """Float16 would flush a small loss's gradient to zero; its length does not matter."""
        if not self._in_float16:
            return 1.0
        return ops.stop_gradient(1 / ops.clip(ops.abs(value), 1e-6, 1.0)) ** 0.5 * 16

    def _judge(self, scores: Scores, loss: OnLogits | None) -> tuple[Tensor, Tensor]:
        value = self.loss(self.y, scores) if loss is None else loss(*self.classes(scores))
        if self.keep_worst and isinstance(self.loss, losses.HeadLoss):
            fooled = self.loss.fooled(self.y, scores, self.targeted)
        else:
            fooled = ops.zeros_like(value, "bool")
        return (-value if self.targeted else value), fooled

    def begin(self, point: Point, **others: Tree) -> State:
        zeros = rows.zeros(point)
        state = {"point": point, "had_gradient": zeros > 0, **others}
        if self.keep_worst:
            state |= {"worst": self.region.center, "loss": zeros - losses.FAR, "fooled": zeros > 0}
            state["had_nan"] = zeros > 0
        else:
            state["gradient"] = point
        return state

    def record(self, state: State, trial: Trial) -> State:
        """Keeps the more harmful of the trial and the record: a fooling point, then a high loss."""
        if not self.keep_worst:
            return state
        worse = ops.where(
            trial.fooled == state["fooled"], trial.loss >= state["loss"], trial.fooled
        )
        new = {"worst": trial.point, "loss": trial.loss, "fooled": trial.fooled}
        return state | rows.where(worse, new, {name: state[name] for name in new})

    def digest(self, state: State, trial: Trial) -> tuple[State, Trial]:
        """Notes what was wrong with the trial's gradient, and makes it fit to follow."""
        if trial.gradient is None:
            return state, trial
        # A NaN says nothing of the way to go; an overflow still has a sign.
        gradient = [ops.where(each == each, each, 0.0) for each in trial.gradient]
        if not self.region.balls[0].is_box or self.keep_worst:
            gradient = [ops.clip(each, -1e30, 1e30) for each in gradient]
        if self.keep_worst:
            had_nan = ops.isnan(sum(rows.total(each) for each in trial.gradient))
            seen = {"had_gradient": self.has(gradient), "had_nan": had_nan}
            state = state | {name: state[name] | seen[name] for name in seen}
        else:
            state = state | {"gradient": gradient}  # training looks only at the last
        return state, trial._replace(gradient=gradient)

    def has(self, gradient: Point) -> Tensor:
        """Whether each example has a gradient on features that may change."""
        balls = self.region.balls
        has = [rows.any_of((each != 0) & (ball.mask > 0)) for each, ball in zip(gradient, balls)]
        if self.strict:  # an input with no budget needs none
            has = [each | ~rows.any_of(ball.high > ball.low) for each, ball in zip(has, balls)]
        return (ops.all if self.strict else ops.any)(ops.stack(has), axis=0)

    def for_moves(self) -> "Problem":
        """A copy with no model and no tensor, to be given a region and settings."""
        other = Problem.__new__(Problem)
        other.strict, other.keep_worst = self.strict, self.keep_worst
        return other


def is_large(point: Point) -> bool:
    shapes = [tuple(each.shape)[1:] for each in point]
    return all(None not in each for each in shapes) and sum(map(math.prod, shapes)) >= 256
