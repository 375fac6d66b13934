"""The parts of an attack that are compiled in a way of their own on a CPU, for speed alone."""

import math
from collections.abc import Callable, Hashable
from typing import Any

from keras_adv.attacks.problem import Problem
from keras_adv.backend import Tensor, Tree, backend, internals
from keras_adv.scores import xla
from keras_adv.scores.view import ModelView
from keras_adv.threats.balls import Region
from keras_adv.threats.inputs import Point, perturbable

MOST_UNROLLED_STEPS = 50  # past this, compiling costs more than the speed gives back

_shared: dict[Hashable, Callable[..., Tree]] = {}


def unrolls(problem: Problem, count: Tensor) -> bool:
    is_short = isinstance(count, int) and count <= MOST_UNROLLED_STEPS
    return is_short and xla.is_slow_in_loop(problem.view.model)


def whole(attack: Any, view: ModelView, x: Tree, work: Callable[[], Tree]) -> Tree:
    """`work()`, under XLA where that is faster. A user's own code might not compile."""
    is_stock = internals.is_stock(attack) and getattr(attack.loss_on(view), "is_stock", False)
    may = is_stock and _is_large(perturbable(x)) and view.is_lasting and not view.training
    return backend.fused(work)() if may and xla.repays_on_cpu(view.model) else work()


def on_balls(problem: Problem, name: Hashable, function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(balls, *args)`. In a search XLA compiles it, once for a `name` and all models."""
    region, norm = problem.region, problem.region.norm

    def apart(center: Point, limits: Tree, *args: Tree) -> Tree:
        return function(Region(center, norm, limits).balls, *args)

    fused = (
        backend.fused(apart) if name and problem.is_strict and _is_large(region.center) else apart
    )
    if fused is apart:
        return function(region.balls, *args)
    limits = [ball.limits for ball in region.balls]
    return _shared.setdefault((name, norm), fused)(region.center, limits, *args)


def _is_large(point: Point) -> bool:
    shapes = [tuple(each.shape)[1:] for each in point]
    return all(None not in each for each in shapes) and sum(map(math.prod, shapes)) >= 256
