"""Small operations on batches, whose first axis runs over examples."""

import math
from collections.abc import Callable

import keras
from keras import ops

from keras_adv.backend import Tensor, Tree, backend


def count(batch: Tree) -> int | Tensor:
    return ops.shape(next(each for each in keras.tree.flatten(batch) if each is not None))[0]


def zeros(batch: Tree) -> Tensor:
    """A float32 zero for each example, whatever Keras's `floatx` is."""
    return ops.zeros((count(batch),), "float32")


def feature_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(x.shape)))


def total(x: Tensor, keepdims: bool = False) -> Tensor:
    return ops.sum(x, feature_axes(x), keepdims=keepdims) if len(x.shape) > 1 else x


def largest(x: Tensor, keepdims: bool = False) -> Tensor:
    return ops.max(x, feature_axes(x), keepdims=keepdims) if len(x.shape) > 1 else x


def any_of(x: Tensor) -> Tensor:
    return ops.any(x, feature_axes(x)) if len(x.shape) > 1 else x


def flatten(x: Tensor) -> Tensor:
    shape = ops.shape(x)
    return ops.reshape(x, (shape[0], math.prod(shape[1:])))


def spread(values: Tensor, like: Tensor) -> Tensor:
    """One value for each example, shaped to broadcast against `like`."""
    return values[(slice(None), *[None] * (len(like.shape) - 1))]


def where(chosen: Tensor, first: Tree, second: Tree) -> Tree:
    """The chosen rows of `first` and the other rows of `second`."""
    return keras.tree.map_structure(lambda a, b: backend.select_rows(chosen, a, b), first, second)


def each(function: Callable[..., Tensor], *batches: Tree) -> Tree:
    """Maps over the tensors of a batch, and passes over what is absent (labels, weights)."""
    flat = zip(*map(keras.tree.flatten, batches))
    mapped = [None if leaves[0] is None else function(*leaves) for leaves in flat]
    return keras.tree.pack_sequence_as(batches[0], mapped)


def without_gradient(batch: Tree) -> Tree:
    return each(lambda x: ops.stop_gradient(x) if ops.is_tensor(x) else x, batch)


def take(batch: Tree, indices: Tensor) -> Tree:
    return each(lambda x: ops.take(x, indices, axis=0), batch)


def join(first: Tree, second: Tree) -> Tree:
    return each(lambda a, b: ops.concatenate([a, b]), first, second)
