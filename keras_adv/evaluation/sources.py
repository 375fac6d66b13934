"""Labelled arrays or a labelled dataset, as blocks of one size."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import batches, internals, rows
from keras_adv.backend import Tree


class Source:
    def __init__(self, x: Any, y: Tree, batch_size: int | None) -> None:
        self.total: int | None = None
        leaves = keras.tree.flatten(x)
        if all(ops.is_tensor(a) or hasattr(a, "__array__") or np.isscalar(a) for a in leaves):
            if y is None:
                raise ValueError("Expected labels: pass `y`, or a dataset of `(x, y)` batches.")
            arrays = batches.as_arrays(x, y)
            self.total, self._batches = batches.length(arrays), iter([arrays])
        else:
            self._batches = _labelled_batches(x, y)
        self._waiting = [next(self._batches, None)]
        if self._waiting[0] is None or not batches.length(self._waiting[0]):
            raise ValueError("There are no examples to evaluate.")
        x = self._waiting[0][0]
        size = batches.batch_size(batch_size, x, total=2**30)
        self._block = batches.block_size(x, size)
        self.first = self._next_block()
        self.batch_size = batches.batch_size(size, self.first[0])

    def _next_block(self) -> Tree:
        count = sum(map(batches.length, self._waiting))
        while count < self._block and (batch := next(self._batches, None)) is not None:
            self._waiting.append(batch)
            count += batches.length(batch)
        data = self._waiting[0]
        if len(self._waiting) > 1:
            data = rows.each(lambda *parts: np.concatenate(parts), *self._waiting)
        self._waiting = [batches.take(data, slice(self._block, None))]
        return batches.take(data, slice(self._block))

    def __iter__(self) -> Iterator[Tree]:
        block = self.first
        while batches.length(block):
            yield block
            block = self._next_block()


def _labelled_batches(dataset: Any, y: Tree) -> Iterator[Tree]:
    if y is not None:
        raise ValueError("A dataset brings its own labels, so expected `y=None`.")
    endless = hasattr(dataset, "cardinality") and int(dataset.cardinality()) == -1
    if endless or (isinstance(dataset, keras.utils.PyDataset) and dataset.num_batches is None):
        raise ValueError("The dataset never ends. Evaluate on a finite part of it.")
    for batch in internals.get_data_adapter(dataset).get_numpy_iterator():
        x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
        if y is None:
            raise ValueError("Expected a dataset of `(x, y)` batches. Received: no labels.")
        yield batches.as_arrays(x, y)
