"""The batch that a step trains on: which of its rows are clean and which are attacked."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable

from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Key, Tensor, Tree, backend, internals, patching
from keras_adv.scores.activations import Activations
from keras_adv.threats.inputs import as_floats

type Perturb = Callable[[Tree, Tree], Tree]
ALL = slice(None)


@dataclasses.dataclass
class Batch:
    """`clean` and `attacked` pick rows by slice or by index, and are `None` if there are none."""

    data: tuple[Tree, Tree, Tree]  # x, y, sample_weight
    clean: slice | Tensor | None
    attacked: slice | Tensor | None
    is_paired: bool = False
    activations: Activations = dataclasses.field(default_factory=Activations)


@dataclasses.dataclass
class Step:
    """What the step now being traced has done. Each replica's thread has its own."""

    trains: bool = False
    batch: Batch | None = None
    perturbed: list[Tensor] = dataclasses.field(default_factory=list)


current_step: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


def in_step() -> contextlib.AbstractContextManager[Step]:
    return patching.holding(current_step, current_step.get() or Step())


def pick(data: Tree, which: slice | Tensor) -> Tree:
    if which is ALL:
        return data

    def cut(whole: Tensor) -> Tensor:
        part = whole[which] if isinstance(which, slice) else ops.take(whole, which, axis=0)
        if (mask := internals.get_keras_mask(whole)) is not None:
            internals.set_keras_mask(part, cut(mask))
        return part

    return rows.each(cut, data)


def paired(data: Tree, perturb: Perturb) -> Batch:
    """The clean rows and then their attacked twins, so that one forward pass serves both."""
    x, y, weight = data
    twins, count = perturb(x, y), rows.count(x)
    both = rows.join((as_floats(x), y, weight), (as_floats(twins), y, weight))
    return Batch(both, slice(count), slice(count, None), is_paired=True)


def mixed(
    data: Tree, perturb: Perturb, ratio: float, key: Callable[[], Key], is_warm: bool
) -> Batch:
    """The batch, in its own order, with a random `ratio` of its rows (one at least) attacked.

    A warm attack runs on the other rows too, or it would meet new ones for many epochs.
    """
    x, y, weight = data
    if ratio == 0:
        return Batch(data, ALL, None)
    count = rows.count(x)
    if ratio == 1:
        return Batch((perturb(x, y), y, weight), None, ALL)
    if isinstance(count, int):
        chosen = min(max(int(ratio * count + 0.5), 1), count)
    else:
        chosen = ops.cast(ratio * ops.cast(count, "float32") + 0.5, "int32")
        chosen = ops.minimum(ops.maximum(chosen, 1), count)
    order = ops.argsort(backend.uniform(key(), (count,)))
    attacked, clean = order[:chosen], order[chosen:]
    moved = rows.take(perturb(x, y), attacked) if is_warm else perturb(*rows.take((x, y), attacked))
    shuffled = rows.join(as_floats(moved), as_floats(rows.take(x, clean)))
    return Batch((rows.take(shuffled, ops.argsort(order)), y, weight), clean, attacked)
