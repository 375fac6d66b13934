"""Runs an iterative attack on NumPy data, in compiled pieces and batches of one shape."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_adv.arrays import batches
from keras_adv.arrays.sources import in_order
from keras_adv.attacks import fusion, loop
from keras_adv.attacks.loop import Result
from keras_adv.attacks.problem import Problem
from keras_adv.backend import Key, Tensor, Tree, backend, internals
from keras_adv.scores import reading, tasks, traces
from keras_adv.scores.view import ModelView
from keras_adv.threats.balls import Region

STEPS_IN_A_CALL = 50  # so that the progress bar moves, and Ctrl-C is heard
LONG_JOB = 5000  # steps, over all the examples of a block


class Pieces:
    """The loop's functions, compiled to serve any epsilon, seed and number of steps."""

    def __init__(self, attack: Any, view: ModelView) -> None:
        def piece(function: Any) -> Callable[..., Tree]:
            def run(batch: Tree, limits: Tree, settings: Tree, seed: Tensor, *counts: Tree) -> Tree:
                def work(batch: Tree, key: Key) -> Tree:
                    x, y, progress = batch
                    problem = Problem(
                        attack, view, Region(x, attack.norm, limits), y, settings, True
                    )
                    return function(problem, progress, *counts, key=key)

                return fusion.planned(attack, view, batch, backend.key(seed), work)

            return traces.compiled(view.model, run)

        steps = loop.begin, loop.proceed, loop.finish, loop.one_run
        self.begin, self.proceed, self.finish, self.one_run = map(piece, steps)


@dataclasses.dataclass
class Search:
    """With `stop_early`, an example leaves the work as soon as it is fooled."""

    attack: Any
    model: Any
    batch_size: int
    stop_early: bool = False
    draws: int = 1
    random: Any = None  # a NumPy stream, for an attack with no seed

    def __post_init__(self) -> None:
        self.batch_size = max(self.batch_size // self.attack.rows_in_a_pass, 1)
        if self.random is None or self.attack.seed is not None:
            self.random = batches.random_stream(self.attack.seed)
        self._pieces: Pieces | None = None

    def pieces(self, examples: int) -> Pieces:
        """A long `generate` repays code that TensorFlow is slow to compile and never frees."""
        if self._pieces is None:
            attack, is_long = self.attack, examples * self.attack.length >= LONG_JOB
            is_lasting = is_long and not self.stop_early and backend.NAME == "tensorflow"
            view = ModelView(self.model, draws=self.draws, judges=True, is_lasting=is_lasting)
            # A user's own code may read what is unknown here.
            own = [each for each in (attack, attack.loss) if not internals.is_stock(each)]
            signature = attack.trace_key, self.draws, is_lasting
            self._pieces = traces.cached(self.model, signature, lambda: Pieces(attack, view), own)
        return self._pieces

    def generate(self, x: Tree, y: Tree, bar: Any) -> list[np.ndarray]:
        result = self.run(x, y, bar)
        if self.attack.uses_gradients and not result.had_gradient.any():
            warnings.warn(
                f"{self.attack.label} found no gradient on any example, so it could not attack. "
                "Use `Cascade` or `Square`, which can do without.",
                stacklevel=3,
            )
        return result.worst.point

    def run(self, x: Tree, y: Tree, bar: Any = None) -> Result:
        """The attack's whole schedule, each run on the examples that are not yet fooled."""
        attack, size, total = self.attack, self.batch_size, batches.length(x)
        tasks.check_target(attack.targeted, y)
        y = reading.read(self.model, x, attack.outputs, size).labels if y is None else y
        ranks = loop.schedule(
            attack, lambda: reading.class_count(self.model, x, attack.outputs, size) - 1
        )
        best = self.once(x, y, np.full(total, ranks[0]), bar, 1 / len(ranks))
        # Rows that would leave a batch part empty wait for the next run, and share its batches.
        waiting = np.zeros((2, 0), "int32")
        for number, rank in enumerate(ranks[1:], start=2):
            left = np.flatnonzero(
                ~best.worst.fooled | (attack.seeks_nearest and not self.stop_early)
            )
            batches.advance(bar, (total - len(left)) / len(ranks))
            waiting = np.hstack([waiting, [left, np.full(len(left), rank)]])
            count = waiting.shape[1] if number == len(ranks) else waiting.shape[1] // size * size
            (rows, rank), waiting = np.hsplit(waiting, [count])
            if count:
                new = self.once(
                    batches.take(x, rows), batches.take(y, rows), rank, bar, 1 / len(ranks)
                )
                batches.absorb(best, rows, new, Result.merged)
        return best

    def once(self, x: Tree, y: Tree, rank: np.ndarray, bar: Any = None, worth: float = 1) -> Result:
        """One run from a fresh start. Each example counts for `worth` on the progress bar."""
        steps, pieces, size = self.attack.length, self.pieces(len(rank)), self.batch_size
        numbers = batches.as_tensors((self.attack.threat.limits(x), self.attack.settings(x)))
        data, alive = batches.split((x, y), size), np.arange(len(rank))

        def on_batches(piece: Callable[..., Tree], parts: list[Tree], *counts: int) -> list[Tree]:
            seeds = batches.as_tensors(list(self.random.integers(2**31, size=len(data))))
            shared = batches.as_tensors(counts)
            return [
                piece((*b, part), *numbers, seed, *shared)
                for b, seed, part in zip(data, seeds, parts)
            ]

        if not self.stop_early and steps <= STEPS_IN_A_CALL:
            results = on_batches(pieces.one_run, batches.split(rank, size), steps)
            batches.advance(bar, worth * len(rank))
            return batches.merge(results, len(rank))
        runs, done, results, places = on_batches(pieces.begin, batches.split(rank, size)), 0, [], []
        while done < steps and len(alive):
            # Most examples fall early, so look often at first.
            count = min(
                steps - done, max(5, done // 2) if self.stop_early else STEPS_IN_A_CALL, 250
            )
            runs = on_batches(pieces.proceed, runs, done, count)
            done += count
            batches.advance(bar, worth * len(alive) * count / steps)
            if not self.stop_early or done == steps:
                continue
            fooled = batches.merge([run.result.worst.fooled for run in runs], len(alive))
            if -(-np.sum(~fooled) // size) < len(runs):  # the survivors fit in fewer batches
                batches.advance(bar, worth * fooled.sum() * (1 - done / steps))
                run = batches.merge(runs, len(alive))
                results.append(batches.take(run.result, fooled))
                places.append(alive[fooled])
                alive = alive[~fooled]
                data = batches.split(batches.take((x, y), alive), size)
                runs = batches.split(batches.take(run, ~fooled), size)
        if len(alive):
            results.append(batches.merge(on_batches(pieces.finish, runs), len(alive)))
            places.append(alive)
        return in_order(results, places)
