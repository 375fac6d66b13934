"""Runs an iterative attack on NumPy data, in compiled pieces and batches of one shape."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_adv import backend, batches, internals, traces, xla
from keras_adv.attacks.problem import Problem, State
from keras_adv.backend import Tensor, Tree
from keras_adv.scores import Victim
from keras_adv.threat import Region
from keras_adv.verdicts import class_count, own_labels

STEPS_IN_A_CALL = 50  # so that the progress bar moves, and Ctrl-C is heard
_KEPT = ("worst", "loss", "fooled", "had_gradient", "had_nan")


class Outcome(NamedTuple):
    """For each example, the most harmful point found and what is known of it."""

    worst: list[np.ndarray]
    loss: np.ndarray
    fooled: np.ndarray
    had_gradient: np.ndarray
    had_nan: np.ndarray

    def absorb(self, rows: np.ndarray, new: "Outcome") -> None:
        """Takes in more runs on these rows. A row may come several times."""
        chosen = batches.first_of_each(rows, np.lexsort((new.loss, new.fooled))[::-1])
        fooled, was_fooled = new.fooled[chosen], self.fooled[rows[chosen]]
        is_higher = new.loss[chosen] > self.loss[rows[chosen]]
        chosen = chosen[np.where(fooled == was_fooled, is_higher, fooled)]
        batches.put(self[:3], rows[chosen], batches.take(new[:3], chosen))
        np.logical_or.at(self.had_gradient, rows, new.had_gradient)
        np.logical_or.at(self.had_nan, rows, new.had_nan)


class Pieces:
    """An attack's compiled functions, which serve any epsilon, seed and number of steps."""

    def __init__(self, attack: Any, model: Any, draws: int, is_long: bool) -> None:
        victim = Victim(model, draws=draws, keep_worst=True)
        victim.may_use_lasting_memory = is_long

        def problem(batch: Tree, numbers: Tree) -> Problem:
            (x, y), (limits, settings) = batch, numbers
            region = Region(x, attack.norm, limits)
            return Problem(attack, victim, region, y, settings, True, strict=True)

        def start(batch: Tree, numbers: Tree, rank: Tensor, key: Tensor) -> State:
            return attack.start(problem(batch, numbers), backend.fold(key, -1), rank)

        def advance(batch: Tree, numbers: Tree, state: State, span: Tensor) -> State:
            count = 1 if self.single_steps else span[1]
            return attack.advance(problem(batch, numbers), state, span[0], count, span[2])

        def finish(batch: Tree, numbers: Tree, state: State, key: Tensor) -> State:
            state = attack.finish(problem(batch, numbers), state, backend.fold(key, -2))
            return {name: state[name] for name in _KEPT}

        def whole(batch: Tree, numbers: Tree, rank: Tensor, span: Tensor) -> State:
            def run() -> State:
                state = advance(batch, numbers, start(batch, numbers, rank, span[2]), span)
                return finish(batch, numbers, state, span[2])

            return attack.fused(victim, batch[0], run)

        self.single_steps = xla.is_slow_in_loop(model)
        self.start, self.advance, self.finish, self.whole = (
            traces.compiled(model, each) for each in (start, advance, finish, whole)
        )


class Search:
    """With `stop_early`, an example leaves the work as soon as it is fooled.

    A job that `is_long` repays code that TensorFlow is slow to compile and never frees.
    """

    def __init__(
        self,
        attack: Any,
        model: Any,
        batch_size: int,
        stop_early: bool = False,
        draws: int = 1,
        random: np.random.Generator | None = None,
        is_long: bool = False,
    ) -> None:
        self.attack, self.model = attack, model
        self.batch_size = max(batch_size // attack.rows_in_a_pass, 1)
        self.stop_early = stop_early
        self.random = random or batches.random_stream(attack.seed)
        options = ("norm", "targeted", "loss", "outputs", "precision", *attack.traced_options)
        signature = (type(attack), draws, is_long, *(getattr(attack, name) for name in options))
        self.pieces = traces.cached(
            model,
            signature,
            lambda: Pieces(attack, model, draws, is_long),
            # A user's own code may read what is unknown here.
            reads=[each for each in (attack, attack.loss) if not internals.is_stock(each)],
        )

    def run(self, x: Tree, y: Tree, bar: Any = None) -> Outcome:
        """All of the attack's restarts and targets, each on the examples not yet fooled."""
        attack, ranks = self.attack, 1
        if y is None:
            if attack.targeted:
                raise ValueError("A targeted attack needs `y`, the classes to reach.")
            y = own_labels(self.model, x, attack.outputs, self.batch_size)
        if attack.targets:
            ranks = min(
                attack.targets, class_count(self.model, x, attack.outputs, self.batch_size) - 1
            )
        runs, total = ranks * attack.restarts, batches.length(x)
        best = self.once(x, y, np.zeros(total, "int32"), bar, 1 / runs)
        # Rows that would leave a batch part empty wait for the next run, and share its batches.
        width = self.batch_size
        rows, rank = np.zeros((2, 0), "int32")
        for number in range(1, runs):
            left = np.flatnonzero(~best.fooled | (attack.seeks_nearest and not self.stop_early))
            batches.advance(bar, (total - len(left)) / runs)
            rows = np.concatenate([rows, left])
            rank = np.concatenate([rank, np.full(len(left), number % ranks, "int32")])
            count = len(rows) if number == runs - 1 else len(rows) // width * width
            if count:
                some_x, some_y = batches.take((x, y), rows[:count])
                new = self.once(some_x, some_y, rank[:count], bar, 1 / runs)
                best.absorb(rows[:count], new)
                rows, rank = rows[count:], rank[count:]
        return best

    def once(
        self, x: Tree, y: Tree, rank: np.ndarray, bar: Any = None, worth: float = 1.0
    ) -> Outcome:
        """One run from a fresh start. Each example counts for `worth` on the progress bar."""
        attack, pieces, size = self.attack, self.pieces, self.batch_size
        numbers = batches.as_tensors((attack.threat.limits(x), attack.settings(x)))
        alive = np.arange(len(rank))
        data = batches.split((x, y), size)
        if not (self.stop_early or pieces.single_steps) and attack.steps <= STEPS_IN_A_CALL:
            return self._at_one_go(data, numbers, rank, bar, worth)
        states = [
            pieces.start(batch, numbers, ranks, self._key())
            for batch, ranks in zip(data, batches.split(rank, size))
        ]
        kept = [{name: state[name] for name in _KEPT} for state in states]
        result = batches.merge(kept, len(rank)) if self.stop_early else None
        done = 0
        while done < attack.steps and len(alive):
            # Most examples fall early, so look often at first.
            count = min(
                attack.steps - done, max(5, done // 2) if self.stop_early else STEPS_IN_A_CALL, 250
            )
            states = [self._advance(numbers, done, count, *each) for each in zip(data, states)]
            done += count
            batches.advance(bar, worth * len(alive) * count / attack.steps)
            if not self.stop_early or done == attack.steps:
                continue
            fooled = batches.merge([state["fooled"] for state in states], len(alive))
            if -(-np.sum(~fooled) // size) < len(states):  # the survivors fit in fewer batches
                state = batches.merge(states, len(alive))
                batches.put(result, alive, {name: state[name] for name in _KEPT})
                batches.advance(bar, worth * fooled.sum() * (1 - done / attack.steps))
                alive = alive[~fooled]
                data = batches.split(batches.take((x, y), alive), size)
                states = batches.split(batches.take(state, ~fooled), size)
        if len(alive):
            kept = [pieces.finish(b, numbers, s, self._key()) for b, s in zip(data, states)]
            if result is None:
                result = batches.merge(kept, len(alive))
            else:
                batches.put(result, alive, batches.merge(kept, len(alive)))
        assert result is not None
        return Outcome(*(result[name] for name in _KEPT))

    def warn_if_blind(self, outcome: Outcome) -> None:
        if self.attack.uses_gradients and not outcome.had_gradient.any():
            warnings.warn(
                f"{self.attack.label} found no gradient on any example, so it could not attack. "
                "Use `Cascade` or `Square`, which can do without.",
                stacklevel=4,
            )

    def _at_one_go(
        self, data: list[Tree], numbers: Tree, rank: np.ndarray, bar: Any, worth: float
    ) -> Outcome:
        def run(batch: Tree, ranks: Tensor) -> State:
            key = self.random.integers(2**31)
            span = ops.convert_to_tensor(np.array([0, self.attack.steps, key], "int32"))
            return self.pieces.whole(batch, numbers, ranks, span)

        kept = list(map(run, data, batches.split(rank, self.batch_size)))
        batches.advance(bar, worth * len(rank))
        return Outcome(*map(batches.merge(kept, len(rank)).get, _KEPT))

    def _advance(self, numbers: Tree, first: int, count: int, batch: Tree, state: State) -> State:
        key = self.random.integers(2**31)
        for index in range(first, first + count) if self.pieces.single_steps else [first]:
            span = np.array([index, count, key], "int32")
            state = self.pieces.advance(batch, numbers, state, ops.convert_to_tensor(span))
        return state

    def _key(self) -> Tensor:
        return ops.convert_to_tensor(self.random.integers(2**31, dtype="int32"))
