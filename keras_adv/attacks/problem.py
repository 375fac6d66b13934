"""One batch under attack: how the model fares at a point, and which of two points is worse."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import keras
from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Key, Tensor, Tree, backend, internals
from keras_adv.scores import heads, losses, padding
from keras_adv.scores.outputs import Loss, Scores, class_targets, classes_last, predicted_labels
from keras_adv.scores.view import ModelView
from keras_adv.threats.balls import Region
from keras_adv.threats.inputs import Point


class Trial(NamedTuple):
    """How the model fared at a point."""

    point: Point
    loss: Tensor
    fooled: Tensor
    gradient: Point | tuple[()] = ()


# `Tried` is a named tuple with `loss` and `fooled`.
def keep_worst[Tried: Any](
    old: Tried, new: Tried, where: Callable[..., Tree] = rows.where
) -> Tried:
    """For each example the more harmful: a point that fools the model, and then a higher loss."""
    is_worse = (new.fooled & ~old.fooled) | ((new.fooled == old.fooled) & (new.loss >= old.loss))
    return where(is_worse, new, old)


class Problem:
    """The model, the region and the labels.

    `settings` are the attack's numbers for each input. A search `is_strict`: it needs a gradient
    for each input, where a model in training may ignore some.
    """

    def __init__(
        self, attack: Any, view: ModelView, region: Region, y: Tree, settings: Tree, is_strict: bool
    ) -> None:
        self.attack, self.exact, self.is_strict = attack, view, is_strict
        self.view, self.region = (
            view.for_gradients(attack.precision),
            padding.excluded(view, region),
        )
        self.settings = keras.tree.map_structure(ops.convert_to_tensor, settings)
        self.keeps_worst = view.judges or attack.restarts > 1 or not attack.returns_last
        self.loss: Loss = attack.loss_on(view)
        self.y = predicted_labels(self.scores(region.center, view=view)) if y is None else y
        self.target: Tensor = None  # the wrong class that each example aims at
        self._in_float16 = any(
            e.compute_dtype == "float16" for e in internals.layers_of(view.model)
        )

    def toward(self, target: Tensor) -> Self:
        other = copy.copy(self)
        other.target = target if self.attack.targets else None
        return other

    def take(self, indices: Tensor) -> Self:
        """A problem that scores points of these rows. Its balls are not for moving them."""
        other, region = copy.copy(self), copy.copy(self.region)
        other.y, other.target, region.x = rows.take((self.y, self.target, region.x), indices)
        other.region = region
        return other

    def scores(self, point: Point, key: Key = None, view: ModelView | None = None) -> Scores:
        return (view or self.view).scores(self.region.inputs(point), self.attack.outputs, key)

    def classes(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """Logits and class shares, each of shape (examples, classes)."""
        logits = scores.logits()
        if len(logits.shape) > 2:
            raise ValueError(
                "This attack needs a classifier with one label for each example. "
                f"Received: outputs of shape {tuple(logits.shape)}"
            )
        return classes_last(logits), class_targets(keras.tree.flatten(self.y)[0], logits)

    def wrong_classes(self) -> Tensor:
        """For each example, the likeliest first."""
        logits, labels = self.classes(self.scores(self.region.center))
        return ops.cast(ops.argsort(losses.FAR * labels - logits, axis=1)[:, :-1], "int32")

    def attempt(self, point: Point, key: Key) -> Trial:
        return Trial(point, *self._judge(self.scores(point, key)))

    def attempt_with_gradient(self, point: Point, key: Key) -> Trial:
        def objective(point: Point) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            loss, fooled = self._judge(self.scores(point, key))
            if not self._in_float16:
                return loss, (loss, fooled)
            # Float16 would flush a small loss's gradient to zero; its length does not matter.
            return 16 * loss / ops.stop_gradient(ops.clip(abs(loss), 1e-6, 1.0)) ** 0.5, (
                loss,
                fooled,
            )

        _, (loss, fooled), gradient = backend.gradient(objective, point)
        return Trial(point, loss, fooled, gradient)

    def confirmed(self, worst: Trial, key: Key) -> Trial:
        """A break that only the reduced precision shows is none, and its row goes on."""
        if self.attack.precision is None:
            return worst
        _, fooled = self._judge(self.scores(worst.point, key, self.exact))
        return worst._replace(fooled=worst.fooled & fooled)

    def _judge(self, scores: Scores) -> tuple[Tensor, Tensor]:
        attack = self.attack
        if self.target is None:
            loss = self.loss(self.y, scores)
        else:
            is_dlr = (attack.loss or attack.default_loss) == "dlr"
            loss = (losses.targeted_dlr if is_dlr else losses.lead)(
                *self.classes(scores), self.target
            )
        if self.keeps_worst and isinstance(self.loss, heads.HeadLoss):
            fooled = self.loss.fooled(self.y, scores, attack.targeted)
        else:
            fooled = ops.zeros_like(loss, "bool")
        return (-loss if attack.targeted else loss), fooled
