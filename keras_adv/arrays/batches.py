"""NumPy data on its way through compiled functions, in batches of one shape."""

import math
import random
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from tqdm.auto import tqdm

from keras_adv import arguments, columns
from keras_adv.arrays import rows
from keras_adv.backend import Tensor, Tree, backend

type BlockAttack = Callable[[Tree, Tree, Any], list[np.ndarray]]

# Input values in a block. Attacks hold state for one block at a time, so memory stays flat.
BLOCK_VALUES = 2**21
_NARROW = {np.dtype("float64"): "float32", np.dtype("int64"): "int32"}


def as_arrays(x: Tree, y: Tree = None) -> tuple[Tree, Tree]:
    """Tensors, data frames and lists of numbers as NumPy arrays of one length."""

    def convert(data: Tree) -> Tree:
        if isinstance(data, list | tuple) and all(map(np.isscalar, keras.tree.flatten(data))):
            return np.asarray(data)
        return rows.each(_as_array, data)

    x, y = convert(x), convert(y)
    shapes = [each.shape for each in keras.tree.flatten((x, y)) if each is not None]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(f"Expected arrays with a row for each example. Received: shapes {shapes}")
    return x, y


def _as_array(data: Any) -> np.ndarray:
    is_dense_tensor = ops.is_tensor(data) and not hasattr(data, "row_splits")
    return ops.convert_to_numpy(data) if is_dense_tensor else columns.as_array(data)


def float_copies(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [each.astype("float64" if each.dtype == "float64" else "float32") for each in arrays]


def length(data: Tree) -> int:
    return len(next(each for each in keras.tree.flatten(data) if each is not None))


def values_in_example(x: Tree) -> int:
    return sum(math.prod(each.shape[1:]) for each in keras.tree.flatten(x) if each is not None)


def batch_size(asked: int | None, x: Tree, total: int | None = None) -> int:
    """A size that suits the input, and that does not pad a handful of examples into a crowd."""
    if asked is None:
        room = 2**17 if backend.on_cpu() else 2**22
        asked = 2 ** int(math.log2(np.clip(room // values_in_example(x), 4, 512)))
    enough = 2 ** math.ceil(math.log2(max(length(x) if total is None else total, 1)))
    return min(arguments.check_count("batch_size", asked), enough)


def block_size(x: Tree, batch_size: int) -> int:
    return batch_size * int(np.clip(BLOCK_VALUES // (batch_size * values_in_example(x)), 2, 64))


def take(data: Tree, index: Any) -> Tree:
    return rows.each(lambda each: each[index], data)


def absorb(best: Tree, rows: np.ndarray, new: Tree, merged: Callable[..., Tree]) -> None:
    """Puts `merged(old, new, where)` in these rows of `best`. A row may come several times."""
    left = np.arange(len(rows))
    while len(left):
        first = np.unique(rows[left], return_index=True)[1]
        now, left = left[first], np.delete(left, first)
        result = merged(take(best, rows[now]), take(new, now), _where)
        for whole, part in zip(keras.tree.flatten(best), keras.tree.flatten(result)):
            whole[rows[now]] = part


def _where(chosen: np.ndarray, first: Tree, second: Tree) -> Tree:
    return rows.each(lambda a, b: np.where(rows.spread(chosen, a), a, b), first, second)


def as_tensors(data: Tree) -> Tree:
    def convert(each: Any) -> Tensor:
        if ops.is_tensor(each):
            return each
        each = columns.as_array(each)
        if each.dtype.kind in "USO" and backend.NAME != "tensorflow":
            raise ValueError(
                f"The {backend.NAME} backend has no tensors of text. Pass token ids instead."
            )
        is_wide = each.dtype == "int64" and np.abs(each).max(initial=0) >= 2**31  # hashed ids
        return ops.convert_to_tensor(each, None if is_wide else _NARROW.get(each.dtype))

    return rows.each(convert, data)


def split(data: Tree, size: int) -> list[Tree]:
    """Batches of tensors. The last is filled up with repeats, so that nothing compiles again."""
    total = length(data)
    return [
        as_tensors(take(data, np.arange(first, first + size) % total))
        for first in range(0, total, size)
    ]


def merge(parts: list[Tree], total: int) -> Tree:
    """Undoes `split`."""
    return rows.each(lambda *each: np.concatenate([*map(_to_numpy, each)])[:total], *parts)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(tensor) if backend.NAME == "torch" else np.asarray(tensor)


def map_batches(function: Callable[..., Tree], data: Tree, size: int, bar: Any = None) -> Tree:
    results = []
    for batch in split(data, size):
        results.append(function(*batch))
        advance(bar, min(size, length(data) - size * (len(results) - 1)))
    return merge(results, length(data))


def random_stream(seed: int | list[int] | None) -> np.random.Generator:
    """With no seed it follows `keras.utils.set_random_seed`."""
    return np.random.default_rng(random.getrandbits(32) if seed is None else seed)


def progress(total: int | None, label: str, verbose: bool | str) -> tqdm:
    """A bar that, when `verbose` is `"auto"`, shows only on long work in a terminal or notebook."""
    return tqdm(
        total=total,
        desc=label,
        disable=None if verbose == "auto" else not verbose,
        delay=0.5 if verbose == "auto" else 0,
        leave=False,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}: {n:.0f} examples",
    )


def advance(bar: tqdm | None, amount: float) -> None:
    if bar is not None:
        bar.update(min(amount, bar.total - bar.n) if bar.total else amount)
