"""The parts of an attack that are compiled in a way of their own on a CPU, for speed alone."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import keras
from keras import ops

from keras_adv.arrays import rows
from keras_adv.attacks.problem import Problem
from keras_adv.backend import Key, Tensor, Tree, backend, internals
from keras_adv.scores import xla
from keras_adv.scores.heads import HeadLoss
from keras_adv.scores.view import ModelView
from keras_adv.threats.balls import Region
from keras_adv.threats.inputs import Point, perturbable

MOST_UNROLLED_STEPS = 50  # past this, compiling costs more than the speed gives back
LEAST_FEATURES = 256  # below which fusing a step saves less than its call costs

type Work = Callable[[Tree, Key], Tree]
_shared: dict[Hashable, Callable[..., Tree]] = {}


def repeat(problem: Problem, count: Tensor, step: Callable[..., Tree], state: Tree) -> Tree:
    model = problem.view.model
    is_short = isinstance(count, int) and count <= MOST_UNROLLED_STEPS
    # Within a loop's own graph, TensorFlow often misses oneDNN's gradient of max-pooling.
    step = backend.apart(step) if xla.may_pool(model) else step
    return backend.repeat(count, step, state, unroll=is_short and xla.is_slow_in_loop(model))


def planned(attack: Any, view: ModelView, batch: Tree, key: Key, work: Work) -> Tree:
    """`work(batch, key)`, which keeps its rows apart, in the way that TensorFlow runs fastest.

    `batch` starts with the inputs. A user's own code might not compile, or take part of a batch.
    """
    loss, model = attack.loss_on(view), view.model
    is_stock = internals.is_stock(attack) and getattr(loss, "is_stock", False)
    may = is_stock and view.is_lasting and not view.training and backend.leaves_cores_idle()
    if may and _size(perturbable(batch[0])) and xla.repays_on_cpu(model):
        return backend.fused(lambda: work(batch, key))()
    if may and isinstance(loss, HeadLoss) and xla.is_stock_graph(model):
        return _in_halves(batch, key, work)
    return work(batch, key)


def _in_halves(batch: Tree, key: Key, work: Work) -> Tree:
    """Two branches, each with kernels of its own. They share an odd row, so neither is empty."""
    count = rows.count(batch)
    first = work(rows.each(lambda x: x[: (count + 1) // 2], batch), backend.fold_in(key, 0))
    second = work(rows.each(lambda x: x[count // 2 :], batch), backend.fold_in(key, 1))
    return rows.join(rows.each(lambda x: x[: count // 2], first), second)


def on_balls(problem: Problem, name: Hashable, function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(balls, *args)`. XLA compiles it, once for a `name` and all models."""
    region, norm = problem.region, problem.region.norm

    def apart(center: Point, limits: Tree, *args: Tree) -> Tree:
        return function(Region(center, norm, limits).balls, *args)

    fused = backend.fused(apart) if name and _size(region.center) >= LEAST_FEATURES else apart
    if fused is apart:
        return function(region.balls, *args)
    limits = keras.tree.map_structure(ops.convert_to_tensor, [b.limits for b in region.balls])
    return _shared.setdefault((name, norm), fused)(region.center, limits, *args)


def _size(point: Point) -> int:
    """The features of an example, or 0 if they vary, since XLA would compile each number anew."""
    shapes = [tuple(each.shape)[1:] for each in point]
    return 0 if any(None in each for each in shapes) else sum(map(math.prod, shapes))
