"""The protocol of an iterative attack: a start and a step."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Unpack

import keras
from keras import ops

from keras_adv import arguments, columns
from keras_adv.arrays import batches
from keras_adv.attacks import fusion, loop
from keras_adv.attacks.base import Attack, Shared
from keras_adv.attacks.problem import Problem, Trial
from keras_adv.attacks.search import Search
from keras_adv.backend import Key, Tensor, Tree, backend, internals
from keras_adv.scores import heads, padding, prediction, tasks
from keras_adv.scores.outputs import Loss
from keras_adv.scores.view import Model, ModelView
from keras_adv.threats.balls import Ball
from keras_adv.threats.inputs import Point, perturbable, with_perturbed
from keras_adv.threats.threat import ByFeature

# These reach a search's graph as tensors, or not at all, so a new value compiles nothing.
_NOT_TRACED = {"epsilon", "bounds", "mask", "seed", "steps", "queries", "step_size", "restarts"}


class Iterate(NamedTuple):
    """The state of an attack that has no memory."""

    x: Tensor


class Feedback(NamedTuple):
    """What a step is told: how the model fared at `state.x`, and where the run stands."""

    gradient: Tensor  # of the loss, with no NaN; `None` unless the attack `uses_gradients`
    loss: Tensor  # to be raised: a value for each example
    fooled: Tensor
    index: Tensor
    key: Key
    setting: Tree


class IterativeAttack[State: Any](Attack):
    """The base of attacks that write `start` and `step`, for one input of the model at a time.

    A state is a named tuple of tensors with a row for each example. Its `x` is the point to try.

    Args:
        epsilon: The budget, in the units of the model's input.
        steps: Steps in each run.
        restarts: Runs for each target. The worst counts.
        targets: If not 0, aims at this many of the likeliest wrong classes in turn.
        **shared: The keywords of `Attack`.

    Example:
        >>> class BIM(ka.IterativeAttack):
        ...     def step(self, ball, state, feedback):
        ...         x = state.x + ball.ascent(state.x, feedback.gradient, 1 / self.steps)
        ...         return state._replace(x=ball.project(x))
        >>> x_adv = BIM(0.1, steps=3).generate(model, x, y)
    """

    default_loss = "margin"
    uses_gradients = True
    returns_last = False  # true of attacks that only climb, whose `perturb` need not look back
    seeks_nearest = False  # true of attacks for which one break may be better than another
    rows_in_a_pass = 1  # that each example takes in a batch
    length = property(lambda self: self.steps)  # of a run from a fresh start

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        steps: int = 10,
        restarts: int = 1,
        targets: int = 0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(epsilon, **shared)
        self.steps = arguments.check_count("steps", steps)
        self.restarts = arguments.check_count("restarts", restarts)
        self.targets = targets and arguments.check_count("targets", targets)
        if targets and (self.targeted or self.loss not in (None, "dlr", "margin")):
            raise ValueError(
                'With `targets`, expected `targeted=False` and the loss "dlr" or "margin". '
                f"Received: targeted={self.targeted}, loss={self.loss!r}"
            )

    def start(self, ball: Ball, key: Key) -> State:
        """The first state; by default the clean input."""
        state: Any = Iterate(ball.center)
        return state

    def step(self, ball: Ball, state: State, feedback: Feedback) -> State:
        """The next state."""
        raise NotImplementedError(f"{type(self).__name__} must implement `step`.")

    def settings(self, x: Tree) -> list[Tree]:
        """For each input, the numbers that a step gets as `feedback.setting`."""
        return [() for _ in perturbable(x)]

    def advance(
        self, problem: Problem, states: list[State], index: Tensor, key: Key
    ) -> tuple[list[State], Trial]:
        """Tries the states' point, and steps from it. Returns the next states, and that trial."""
        trial_key, step_key = backend.split(key, 2)
        trial = self.attempt(problem, [each.x for each in states], trial_key)
        given = states, trial, problem.settings, index, step_key
        return fusion.on_balls(problem, self.fusion_key, self.step_all, *given), trial

    def attempt(self, problem: Problem, point: Point, key: Key) -> Trial:
        attempt = problem.attempt_with_gradient if self.uses_gradients else problem.attempt
        return attempt(point, key)

    def step_all(
        self, balls: list[Ball], states: list[State], trial: Trial, settings: Tree, *when: Tensor
    ) -> list[State]:
        index, keys = when[0], backend.split(when[1], len(balls))
        # A NaN says nothing of the way to go.
        gradient = list(map(backend.without_nan, trial.gradient)) or [None] * len(balls)
        return [
            self.step(ball, state, Feedback(slope, trial.loss, trial.fooled, index, key, setting))
            for ball, state, slope, key, setting in zip(balls, states, gradient, keys, settings)
        ]

    def judge(self, problem: Problem, point: Point, key: Key) -> Trial:
        """The trial of a run's last point."""
        return problem.attempt(point, key)

    def loss_on(self, view: ModelView) -> Loss:
        if self.loss is None and view.loss is not None:
            return view.loss
        names = getattr(view.model, "output_names", None)
        if self.targeted and self.loss == "dlr":
            # DLR is level while the target stands third, so only its numerator leads there.
            return heads.named("margin", names)
        counts_labels = self.loss is None and self.kind != "one step" and not self.targeted
        return heads.named(self.loss or self.default_loss, names, counts_labels)

    @property
    def trace_key(self) -> tuple[Any, ...]:
        """Equal for attacks of this package that can share a search's compiled functions."""
        names = sorted(self._settings - _NOT_TRACED) if internals.is_stock(self) else ["loss"]
        return type(self), self.kind, *(getattr(self, name, None) for name in names)

    @property
    def fusion_key(self) -> Hashable:
        """`trace_key`, unless a step gains nothing by XLA or holds an object, such as a model."""
        is_plain = all(isinstance(each, str | float | int | None) for each in self.trace_key[1:])
        return self.trace_key if is_plain and internals.is_stock(self) else None

    @property
    def has_own_perturb(self) -> bool:
        return type(self).perturb is not IterativeAttack.perturb

    @property
    def kind(self) -> str:  # type: ignore[override]
        if self.has_own_perturb or not self.uses_gradients:
            return "other" if self.has_own_perturb else "black box"
        return "one step" if self.length == 1 else "gradient"

    @backend.as_written
    def perturb(self, model: Model, x: Tree, y: Tree = None) -> Tree:
        if (attack := self.for_columns(columns.names_of(x))) is not self:
            return attack.perturb(model, batches.as_tensors(x), y)
        x, y = batches.as_tensors((x, y))
        if isinstance(model, ModelView):  # whoever made it keeps watch on the data
            return with_perturbed(x, self._solve(model, x, y)[0])
        view = ModelView(self.model or model)
        prediction.build(view.model, x)
        if self.steps:
            tasks.check_batch(view.model, x, y, self.loss, self.outputs)
        return with_perturbed(
            x, self._solve(view, self.threat.guarded(x, padding.values(view.model)), y)[0]
        )

    def solve(self, view: ModelView, x: Tree, y: Tree, *more: Tree) -> tuple[Point, Tensor | None]:
        return super().solve(view, x, y) if self.has_own_perturb else self._solve(view, x, y, *more)

    def _solve(self, view: ModelView, *batch: Tree) -> tuple[Point, Tensor | None]:
        tasks.check_target(self.targeted, batch[1])
        prediction.build(view.model, batch[0])
        key = backend.next_key(self.seed_generator) if view.key is None else view.key

        def work(batch: Tree, key: Key) -> tuple[Point, Tensor]:
            x, y, *more = batch
            problem = Problem(self, view, self.threat.around(x), y, self.settings(x), False)
            return keras.tree.map_structure(ops.stop_gradient, self.run(problem, key, *more))

        point, had_gradient = fusion.planned(self, view, batch, key, work)
        return point, ops.any(had_gradient) if self.uses_gradients else None

    def run(self, problem: Problem, key: Key, *more: Any) -> tuple[Point, Tensor]:
        """`more` is what was given to `solve` besides, for the problem's rows."""
        return loop.solve(problem, key)

    def for_blocks(self, model: Any, batch_size: int) -> batches.BlockAttack:
        if self.has_own_perturb:
            return super().for_blocks(model, batch_size)
        return Search(self, model, batch_size).generate
