"""Tests a gradient: what it predicts for a small step, against what the model then does."""

import contextlib
from typing import Any

import numpy as np
from keras import ops

from keras_adv.arrays import batches, rows
from keras_adv.backend import Key, Tensor, Tree, backend, internals
from keras_adv.scores import padding, traces
from keras_adv.scores.view import ModelView
from keras_adv.threats.balls import TINY, Limits, Region
from keras_adv.threats.inputs import Point
from keras_adv.threats.threat import Threat

# A step is as short as rounding allows, since a longer one crosses the kinks of a sound network.
ROUNDING = 1e-6  # how far float32 may move a margin, as a share of the logits' size
HALF_ROUNDING = 1e-2
CLEARANCE = 100  # the change that a step aims for, in those roundings
STEPS = (0.001, 0.02)  # its least and greatest length, in epsilons
MOST_BEND = 0.15  # the relative error that kinks may explain
MOST_ERROR = 0.03
TRIALS = 7
MOST_FAILING = 0.05  # the share of examples on which a sound gradient may fail
CAUSE = (
    "the gradient did not predict what the model does, so gradient attacks go astray. Look for a "
    "ReLU, a clip, rounding or `stop_gradient` near the input."
)


def errors(view: ModelView, region: Region, outputs: str | None, key: Key) -> Tensor:
    """For each example, the relative error of one trial: near 0 if sound, near 1 if dead.

    A trial starts at a random point, since a clean input often lies on kinks of a sound network,
    such as the ties of max-pooling on a flat background.
    """
    view = view.for_gradients("float32")
    has_half_weights = any("16" in each.dtype for each in internals.layers_of(view.model))
    # TensorFlow reads its TF32 setting when a graph runs, so a traced step cannot turn it off.
    keeps_tf32 = backend.NAME == "tensorflow" and backend.uses_tf32()
    rounding = HALF_ROUNDING if has_half_weights or keeps_tf32 else ROUNDING
    with contextlib.nullcontext() if keeps_tf32 else backend.without_tf32():
        return _errors(view, padding.excluded(view, region), outputs, key, rounding)


def _errors(
    view: ModelView, region: Region, outputs: str | None, key: Key, rounding: float
) -> Tensor:
    keys = backend.split(key, 4)

    def margin(point: Point) -> tuple[Tensor, Tensor]:
        scores = view.scores(region.inputs(point), outputs, keys[0])
        return scores.blend(keys[1]), scores.size()

    def slopes(point: Point) -> tuple[Tensor, Tensor, Point]:
        value, size, gradient = backend.gradient(margin, point)
        return value, size, [ops.where(ops.isfinite(each), each, 0.0) for each in gradient]

    count = len(region.balls)
    start = [ball.random(k) for ball, k in zip(region.balls, backend.split(keys[2], count))]
    before, size, gradient = slopes(start)
    direction = [
        ball.noise(k, True) for ball, k in zip(region.balls, backend.split(keys[3], count))
    ]

    def end_of(length: Tensor) -> Point:
        parts = zip(region.balls, start, direction)
        return [ball.clip(x + rows.spread(length, x) * each) for ball, x, each in parts]

    def error(end: Point, after: Tensor, bend: Point | None = None) -> Tensor:
        move = [b - a for a, b in zip(start, end)]
        predicted = sum(rows.total(slope * each) for slope, each in zip(gradient, move))
        scale = ops.maximum(ops.maximum(_usual(gradient, move), ops.abs(after - before)), TINY)
        excused = 0.0 if bend is None else ops.minimum(_usual(bend, move) / scale, MOST_BEND)
        return ops.relu((ops.abs(after - before - predicted) - rounding * size) / scale - excused)

    step = CLEARANCE * rounding * size / ops.maximum(_usual(gradient, direction), TINY)
    near, far = (end_of(factor * ops.clip(step, *STEPS)) for factor in (1, 10))
    after, _, later = slopes(near)
    # A deep network has kinks within any step, and they show as a change of its gradient. One that
    # is dead right on a bound has no such excuse: that is where attacks stay.
    bend = [
        ops.where(((x > ball.floor) & (x < ball.ceiling)) | (a != 0), b - a, 0.0)
        for ball, x, a, b in zip(region.balls, start, gradient, later)
    ]
    # The longer step is for a model whose rounding is coarser than its outputs let on.
    found = ops.minimum(error(near, after, bend), error(far, margin(far)[0]))
    # A level stretch, as behind a saturated output, predicts well and leads nowhere.
    has_slope = sum(rows.total(ops.abs(each * way)) for each, way in zip(gradient, direction)) > 0
    may_move = sum(rows.total(ops.abs(each)) for each in direction) > 0
    return ops.where(may_move & ~has_slope, 1.0, found)


def _usual(gradient: Point, move: Point) -> Tensor:
    """The size of a prediction over random signs: a single one may be near zero by chance."""
    return ops.sqrt(sum(rows.total((slope * each) ** 2) for slope, each in zip(gradient, move)))


def failures(
    model: Any, x: Tree, threat: Threat, outputs: str | None, size: int, random: np.random.Generator
) -> np.ndarray:
    """Whether each example fails most of its trials. One that passes the first gets no more."""

    def trial(x: Tree, seeds: Tensor, limits: list[Limits]) -> Tensor:
        view, region = ModelView(model, is_lasting=False), Region(x, threat.norm, limits)
        return errors(view, region, outputs, backend.key(seeds[0]))

    def errors_on(x: Tree) -> np.ndarray:
        seeds = random.integers(2**31, size=batches.length(x))
        return batches.map_batches(lambda *batch: run(*batch, limits), (x, seeds), size)

    if not batches.length(x):
        return np.zeros(0, bool)
    signature, limits = (
        ("gradient test", threat.norm, outputs),
        batches.as_tensors(threat.limits(x)),
    )
    run = traces.cached(model, signature, lambda: traces.compiled(model, trial))
    failed = errors_on(x) > MOST_ERROR
    if failed.any():
        again = errors_on(batches.take(x, np.repeat(np.flatnonzero(failed), TRIALS)))
        failed[failed] = np.median(again.reshape(-1, TRIALS), axis=1) > MOST_ERROR
    return failed
