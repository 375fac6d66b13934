"""Attacks made of a start and a repeated step, which run whole in a graph or in pieces."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import backend, batches, columns, internals, losses, padding, prediction, rows, xla
from keras_adv.attacks.base import Attack
from keras_adv.attacks.problem import OnLogits, Problem, State, Trial, is_large
from keras_adv.attacks.search import Search
from keras_adv.backend import Tensor, Tree
from keras_adv.scores import Loss, Victim
from keras_adv.threat import Point, Region, attacked, with_attacked
from keras_adv.verdicts import check_compiled_task, check_task

LONG_JOB = 5000  # steps, over all the examples of a block

_shared_moves: dict[Any, Callable[..., State]] = {}


class IterativeAttack(Attack):
    """A subclass writes `start` and `move`; restarts, batching and compiling are done here."""

    steps: int
    restarts = 1
    targets = 0  # how many wrong classes to aim at in turn
    default_loss = "margin"
    uses_gradients = True
    last_iterate_will_do = False  # true of attacks that climb, with no need to look back
    seeks_nearest = False  # true of attacks for which one break may be better than another
    moves_have_state = False  # variables, which keep moves from being compiled for all models
    rows_in_a_pass = 1  # that each example takes in a batch
    traced_options: tuple[str, ...] = ()  # the attributes that shape the graph

    @property
    def slides(self) -> bool:
        """Whether it takes a run of steps. A single step is the steepest one, as published."""
        return True

    def settings(self, x: Tree) -> dict[str, Any]:
        """Numbers that reach the graph as tensors, so that changing them compiles nothing."""
        return {"steps": self.steps}

    def start(self, problem: Problem, key: Tensor, rank: Tensor) -> State:
        """`rank` picks each example's wrong class to aim at, if the attack has `targets`."""
        raise NotImplementedError

    def aim(self, state: State) -> OnLogits | None:
        """A loss on logits to take the place of the problem's own: the lead of a `rival`."""
        return functools.partial(losses.lead, rival=state["rival"]) if self.targets else None

    def move(
        self, problem: Problem, state: State, trial: Trial, index: Tensor, key: Tensor
    ) -> State:
        """The next state, given how the model fared at `state["point"]`."""
        raise NotImplementedError

    def attempt(self, problem: Problem, state: State, key: Tensor) -> Trial:
        attempt = problem.attempt_with_gradient if self.uses_gradients else problem.attempt
        return attempt(state["point"], key, self.aim(state))

    def step(self, problem: Problem, state: State, index: Tensor, key: Tensor) -> State:
        trial = self.attempt(problem, state, key)
        is_shared = problem.strict and internals.is_stock(self) and not self.moves_have_state
        if not (is_shared and backend.can_fuse() and is_large(trial.point)):
            return self.move(problem, *problem.digest(state, trial), index, key)
        region = problem.region
        move = self._shared_move(problem)
        return move(region.center, region.limits, problem.settings, state, trial, index, key)

    def _shared_move(self, problem: Problem) -> Callable[..., State]:
        """`move`, compiled apart from the model: once for all models, as XLA's code stays."""
        bare, attack = problem.for_moves(), self.replace(model=None) if self.model else self

        def move(
            center: Point, limits: Tree, settings: Tree, state: State, trial: Trial, *rest: Tensor
        ) -> State:
            bare.region, bare.settings = Region(center, attack.norm, limits), settings
            return attack.move(bare, *bare.digest(state, trial), *rest)

        signature = (type(self), self.norm, *(getattr(self, n) for n in self.traced_options))
        return _shared_moves.setdefault(signature, backend.fused(move))

    def finish(self, problem: Problem, state: State, key: Tensor) -> State:
        """Tries the point that the last step led to."""
        last = problem.attempt(state["point"], key, self.aim(state))
        return problem.confirm(problem.record(state, last), key)

    def advance(
        self, problem: Problem, state: State, first: Tensor, count: Tensor, key: Tensor
    ) -> State:
        def body(index: Tensor, state: State) -> State:
            return self.step(problem, state, first + index, backend.fold(key, first + index))

        unroll = xla.is_slow_in_loop(problem.victim.model)
        return problem.confirm(backend.repeat(count, body, state, unroll), key)

    def loss_on(self, victim: Victim) -> Loss:
        if self.loss is None and victim.loss is not None:
            return victim.loss
        names = getattr(victim.model, "output_names", None)
        if self.targeted and self.loss == "dlr":
            # DLR is level while the target stands third, so only its numerator leads there.
            return losses.named("margin", names)
        counts_labels = self.loss is None and self.slides and not self.targeted
        return losses.named(self.loss or self.default_loss, names, counts_labels)

    def fused(self, victim: Victim, x: Tree, work: Callable[[], Tree]) -> Tree:
        """`work()`, under XLA where that is faster. A user's own code might not compile."""
        is_stock = internals.is_stock(self) and getattr(self.loss_on(victim), "is_stock", False)
        may_fuse = is_stock and is_large(attacked(x)) and victim.may_use_lasting_memory
        may_fuse = may_fuse and not victim.training
        gains = may_fuse and backend.can_fuse() and xla.repays_on_cpu(victim.model)
        return backend.fused(work)() if gains else work()

    def perturb(self, m: Any, x: Tree, y: Tree = None) -> Tree:
        if (attack := self.for_columns(columns.names_of(x))) is not self:
            return attack.perturb(m, batches.as_tensors(x), y)
        x, y = batches.as_tensors((x, y))
        if self.targeted and y is None:
            raise ValueError("A targeted attack needs `y`, the classes to reach.")
        victim = Victim.of(m if self.model is None or isinstance(m, Victim) else self.model)
        if isinstance(victim.model, keras.Layer) and not victim.model.built:
            prediction.called(victim.model, x)
        if not isinstance(m, Victim):  # `AdversarialModel` keeps its own watch
            x = self._checked(victim.model, x, y)
        keep_worst = victim.keep_worst or self.restarts > 1 or not self.last_iterate_will_do
        key = backend.next_key(self.seed_generator) if victim.key is None else victim.key

        def solve() -> tuple[Point, Tensor]:
            problem = Problem(self, victim, self.threat.around(x), y, self.settings(x), keep_worst)
            record = self._solve(problem, key)
            point = record["worst" if keep_worst else "point"]
            return [ops.stop_gradient(each) for each in point], ops.any(record["had_gradient"])

        point, had_gradient = self.fused(victim, x, solve)
        if self.uses_gradients:
            victim.had_gradient = had_gradient
        return with_attacked(x, point)

    def _checked(self, m: Any, x: Tree, y: Tree) -> Tree:
        if self.needs_labels:
            check_compiled_task(m, y, self.loss, self.outputs)
        if not backend.is_concrete(x):
            advice = (
                "The data is outside the `bounds` of the attack. Its least and greatest values are"
            )
            guard = backend.refusal(*self.threat.outside(x, padding.values(m)), message=advice)
            return with_attacked(x, [ops.cast(each, "float32") + guard for each in attacked(x)])
        self.threat.check(x, padding.values(m))
        labels = [ops.convert_to_numpy(each) for each in keras.tree.flatten(y) if each is not None]
        may_be_regression = any(np.any(each % 1) for each in labels)  # or soft labels
        if self.needs_labels and self.loss is None and may_be_regression:
            x_array, y_array = batches.as_arrays(x, y)
            check_task(m, x_array, y_array, None, self.outputs, 1)
        return x

    def _solve(self, problem: Problem, key: Tensor) -> State:
        ranks = 1
        if self.targets:
            logits, _ = problem.classes(problem.scores(problem.region.center))
            ranks = min(self.targets, logits.shape[-1] - 1)
        count = rows.count(problem.region.center)

        def run(number: Tensor, record: State) -> State:
            run_key = backend.fold(key, number)
            rank = ops.zeros((count,), "int32") + number % ranks
            state = self.start(problem, backend.fold(run_key, -1), rank)
            state = self.advance(problem, state, 0, self.steps, run_key)
            if problem.keep_worst:
                state = self.finish(problem, state, backend.fold(run_key, -2))
                record = problem.record(
                    record, Trial(state["worst"], state["loss"], state["fooled"])
                )
                return record | {"had_gradient": record["had_gradient"] | state["had_gradient"]}
            return record | {
                "point": state["point"],
                "had_gradient": problem.has(state["gradient"]),
            }

        return backend.repeat(ranks * self.restarts, run, problem.begin(problem.region.center))

    @property
    def runs_in_pieces(self) -> bool:  # type: ignore[override]
        """False for a subclass with a `perturb` of its own, which must not be passed over."""
        return type(self).perturb is IterativeAttack.perturb

    @property
    def kind(self) -> str:  # type: ignore[override]
        if not self.runs_in_pieces:
            return "other"
        if self.uses_gradients:
            return "one step" if self.steps == 1 else "gradient"
        return "black box"

    @property
    def trusts_gradient(self) -> bool:  # type: ignore[override]
        return self.uses_gradients

    def block_attack(self, m: Any, batch_size: int) -> batches.BlockAttack:
        if not self.runs_in_pieces:
            return super().block_attack(m, batch_size)
        search: Search | None = None

        def attack_block(x: Tree, y: Tree, bar: Any) -> Point:
            nonlocal search
            is_long = backend.NAME == "tensorflow" and batches.length(x) * self.steps >= LONG_JOB
            search = search or Search(self, m, batch_size, is_long=is_long)
            outcome = search.run(x, y, bar=bar)
            search.warn_if_blind(outcome)
            return outcome.worst

        return attack_block
