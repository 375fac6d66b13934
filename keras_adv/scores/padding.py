"""The steps of a sequence that a model skips. They are no data, so no attack may move them."""

from typing import Any

import keras
from keras import layers, ops

from keras_adv.backend import Tensor, Tree, backend, internals, patching
from keras_adv.scores.view import ModelView
from keras_adv.threats.balls import Region
from keras_adv.threats.inputs import Point, perturbable, with_perturbed

# The stock layers that skip what a mask leaves out.
_MASK_READERS = (
    layers.Attention,
    layers.GlobalAveragePooling1D,
    layers.GroupQueryAttention,
    layers.MultiHeadAttention,
    layers.RNN,
)


def values(model: Any) -> list[float]:
    """The numbers that mark padding, which need not lie within an attack's bounds."""
    return [e.mask_value for e in internals.layers_of(model) if isinstance(e, layers.Masking)]


def is_possible(model: Any) -> bool:
    return any(
        isinstance(each, (*_MASK_READERS, layers.Masking))
        or getattr(each, "mask_zero", False)
        or not internals.is_stock(type(each).compute_mask)
        for each in internals.layers_of(model)
    )


def of(view: ModelView, x: Tree) -> list[Tensor | None]:
    """For each attacked input, where it is padding, shaped to broadcast; `None` with no mask.

    A step is padding if a mask that is put to use leaves it out, and the outputs have no gradient
    there. The gradient tells which input a mask is for, and whether the step is read all the same.
    """
    center = [ops.stop_gradient(ops.cast(each, "float32")) for each in perturbable(x)]
    masks = _masks(view, with_perturbed(x, center)) if is_possible(view.model) else []
    fitting = [[mask for mask in masks if _fits(mask, each)] for each in center]
    if not any(fitting):
        return [None] * len(center)

    def blend(point: Point) -> tuple[Tensor, tuple[()]]:
        scores = view.scores(with_perturbed(x, point))
        return scores.blend(backend.key(0)), ()

    found: list[Tensor | None] = []
    for slope, candidates in zip(backend.gradient(blend, center)[2], fitting):
        skipped = None
        for mask in candidates:
            within = tuple(range(len(mask.shape), len(slope.shape)))
            is_unread = ops.all(slope == 0, within, keepdims=True) if within else slope == 0
            left_out = ~ops.cast(mask, "bool")[(..., *[None] * len(within))] & is_unread
            skipped = left_out if skipped is None else skipped | left_out
        found.append(skipped)
    return found


def excluded(view: ModelView, region: Region) -> Region:
    """`region`, with its padding held still."""
    found = of(view, region.x)
    if all(each is None for each in found):
        return region
    limits = [
        ball.limits._replace(mask=ball.mask * (1.0 if more is None else ops.cast(~more, "float32")))
        for ball, more in zip(region.balls, found)
    ]
    return Region(region.x, region.norm, limits)


def restored(view: ModelView, x: Tree, point: Point) -> Point:
    """`point` with the padding of `x`, for an attack that knows nothing of it."""
    return [
        new if skipped is None else ops.where(skipped, ops.cast(old, new.dtype), new)
        for skipped, old, new in zip(of(view, x), perturbable(x), point)
    ]


def _masks(view: ModelView, x: Tree) -> list[Tensor]:
    """The masks that reach a layer which heeds them, or the outputs, in a forward pass."""
    heard: dict[int, Tensor] = {}

    def note(tensors: Tree, given: Tree = None) -> None:
        carried = map(internals.get_keras_mask, filter(ops.is_tensor, keras.tree.flatten(tensors)))
        for mask in filter(ops.is_tensor, keras.tree.flatten([given, list(carried)])):
            heard[id(mask)] = mask

    def overhear(call: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Tree:
        if isinstance(layer, _MASK_READERS) or not internals.is_stock(layer):
            note([args, kwargs], [each for name, each in kwargs.items() if name.endswith("mask")])
        return call(layer, *args, **kwargs)

    with patching.intercept(keras.Layer, "__call__", overhear):
        note(outputs := view(x))
    output = keras.tree.flatten(outputs)[0]
    # Attention takes its mask of steps with an axis for the queries.
    masks = [each for each in heard.values() if backend.same_graph(each, output)]
    return masks + [ops.any(each, axis=1) for each in masks if len(each.shape) == 3]


def _fits(mask: Tensor, x: Tensor) -> bool:
    return len(mask.shape) > 1 and tuple(mask.shape)[1:] == tuple(x.shape)[1 : len(mask.shape)]
