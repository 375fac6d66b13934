"""The loop of every iterative attack: its runs, their steps, and the record of what they found."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_adv.arrays import rows
from keras_adv.attacks import fusion
from keras_adv.attacks.problem import Problem, Trial, keep_worst
from keras_adv.backend import Key, Tensor, backend
from keras_adv.scores.losses import FAR
from keras_adv.threats.balls import Ball
from keras_adv.threats.inputs import Point


class Result(NamedTuple):
    """For each example, the most harmful point that was tried, and what its gradients were like."""

    worst: Trial
    had_gradient: Tensor
    had_nan: Tensor

    @classmethod
    def blank(cls, center: Point) -> "Result":
        zeros = rows.zeros(center)
        return cls(Trial(center, zeros - FAR, zeros > 0), zeros > 0, zeros > 0)

    def merged(self, new: "Result", where: Callable[..., Tensor] = rows.where) -> "Result":
        worst = keep_worst(self.worst, new.worst, where)
        return Result(worst, self.had_gradient | new.had_gradient, self.had_nan | new.had_nan)


class Run(NamedTuple):
    """An attack under way. Every tensor has a row for each example, so rows can be regrouped."""

    states: list[Any]  # the attack's own, for each input
    target: Tensor
    result: Result


def schedule(attack: Any, wrong_classes: Callable[[], int]) -> np.ndarray:
    """For each run in turn, the wrong class to aim at: 0 is the likeliest."""
    ranks = min(attack.targets, wrong_classes()) if attack.targets else 1
    return np.tile(np.arange(ranks, dtype="int32"), attack.restarts)


def begin(problem: Problem, rank: Tensor, key: Key) -> Run:
    attack, target = problem.attack, rank
    if attack.targets:
        target = ops.take_along_axis(problem.wrong_classes(), rank[:, None], axis=1)[:, 0]
    balls = problem.region.balls
    states = list(map(attack.start, balls, backend.split(key, len(balls))))
    return Run(states, target, Result.blank(problem.region.center))


def proceed(problem: Problem, run: Run, first: Tensor, count: Tensor, key: Key) -> Run:
    aimed, attack = problem.toward(run.target), problem.attack

    def step(number: Tensor, run: Run) -> Run:
        index = first + number
        states, trial = attack.advance(aimed, run.states, index, backend.fold_in(key, index))
        if attack.kind == "one step":  # the step is always taken, unless the start fools the model
            trial = trial._replace(loss=ops.where(trial.fooled, trial.loss, -FAR))
        return Run(states, run.target, _noted(problem, run.result, trial))

    run = fusion.repeat(problem, count, step, run)
    worst = problem.confirmed(run.result.worst, key)
    return run._replace(result=run.result._replace(worst=worst))


def finish(problem: Problem, run: Run, key: Key) -> Result:
    """Tries the point that the last step led to."""
    last = problem.attack.judge(problem.toward(run.target), [each.x for each in run.states], key)
    result = _noted(problem, run.result, last)
    return result._replace(worst=problem.confirmed(result.worst, key))


def one_run(problem: Problem, rank: Tensor, steps: Tensor, key: Key) -> Result:
    keys = backend.split(key, 3)
    return finish(
        problem, proceed(problem, begin(problem, rank, keys[0]), 0, steps, keys[1]), keys[2]
    )


def solve(problem: Problem, key: Key) -> tuple[Point, Tensor]:
    """The whole attack within one graph: its point, and which examples had a gradient."""
    attack, center = problem.attack, problem.region.center
    zeros = ops.zeros((rows.count(center),), "int32")
    if not problem.keeps_worst:
        keys = backend.split(key, 2)
        return climb(problem, begin(problem, zeros, keys[0]).states, attack.length, keys[1])
    ranks = schedule(attack, lambda: problem.wrong_classes().shape[1])

    def run(number: Tensor, result: Result) -> Result:
        rank, run_key = zeros + ops.take(ranks, number), backend.fold_in(key, number)
        return result.merged(one_run(problem, rank, attack.length, run_key))

    result = backend.repeat(len(ranks), run, Result.blank(center))
    return result.worst.point, result.had_gradient


def climb(problem: Problem, states: list[Any], steps: Tensor, key: Key) -> tuple[Point, Tensor]:
    """An attack that only climbs needs no record, and its last gradient stands for them all."""

    def step(index: Tensor, before: tuple[list[Any], Point]) -> tuple[list[Any], Point]:
        states, trial = problem.attack.advance(
            problem, before[0], index, backend.fold_in(key, index)
        )
        return states, trial.gradient or before[1]

    first = states, problem.region.center
    states, gradient = fusion.repeat(problem, steps, step, first)
    return [each.x for each in states], fusion.on_balls(problem, "has", _has, gradient)


def _noted(problem: Problem, result: Result, trial: Trial) -> Result:
    note = functools.partial(_note, problem.is_strict)
    return fusion.on_balls(
        problem, problem.attack.fusion_key and ("note", problem.is_strict), note, result, trial
    )


def _note(is_strict: bool, balls: list[Ball], result: Result, trial: Trial) -> Result:
    if not trial.gradient:
        return result._replace(worst=keep_worst(result.worst, trial))
    had_nan = ops.isnan(sum(map(rows.total, trial.gradient)))
    had_gradient = _has(balls, list(trial.gradient), is_strict)
    return result.merged(Result(trial._replace(gradient=()), had_gradient, had_nan))


def _has(balls: list[Ball], gradient: Point, in_each_input: bool = False) -> Tensor:
    """Whether each example has a gradient on features that may change."""
    sizes = (ops.abs(backend.without_nan(each)) for each in gradient)
    has = [rows.total(size * ball.mask) > 0 for size, ball in zip(sizes, balls)]
    if in_each_input:  # an input with no budget needs none
        has = [each | ~ball.has_room for each, ball in zip(has, balls)]
    return (ops.all if in_each_input else ops.any)(ops.stack(has), axis=0)
