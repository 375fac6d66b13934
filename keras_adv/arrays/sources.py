"""Arrays or a dataset, as Keras takes them, in blocks of examples of one shape."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adv import arguments, columns
from keras_adv.arrays import batches, rows
from keras_adv.backend import Tree, internals

type Data = Tree | Iterable[Tree]  # arrays, frames, or a dataset of batches as `fit` takes it
KERAS_BATCH_SIZE = 32  # what `steps` counts in arrays, by default
MOST_WAITING_BLOCKS = 4  # the examples that wait for others of their shape


class Block(NamedTuple):
    x: Tree
    y: Tree
    rows: np.ndarray  # where each example stood in the data


class Source:
    """Reads its data once. `first` is the first block, or `None` if there are no examples."""

    def __init__(self, x: Any, y: Tree, batch_size: int | None, steps: int | None = None) -> None:
        self._asked = batch_size
        self._batch_sizes: dict[Any, int] = {}
        self.total: int | None = None
        self.arrays: Tree = None  # all of `x`, unless it is a dataset
        self.column_names: Any = None
        self.has_weights = False
        steps = None if steps is None else arguments.check_count("steps", steps)
        if _is_arrays(x):
            data = self._converted(x, y)
            if steps is not None:
                data = batches.take(data, slice(steps * (batch_size or KERAS_BATCH_SIZE)))
            self.arrays, self.total = data[0], batches.length(data)
            self._blocks = self._in_blocks([data])
        elif y is not None:
            raise ValueError("A dataset brings its own labels, so expected `y=None`.")
        else:
            unpacked = map(keras.utils.unpack_x_y_sample_weight, _batches_of(x, steps))
            self._blocks = self._in_blocks(itertools.starmap(self._converted, unpacked))
        self.first = next(self._blocks, None)

    def _converted(self, x: Tree, y: Tree, weights: Tree = None) -> tuple[Tree, Tree]:
        self.column_names = self.column_names or columns.names_of(x)
        self.has_weights |= weights is not None
        return batches.as_arrays(x, y)

    def batch_size(self, x: Tree) -> int:
        """One size for each shape of example, so that each shape compiles once."""
        return self._batch_sizes.setdefault(_shape(x), batches.batch_size(self._asked, x))

    def blocks(self, check: Callable[[Tree], None]) -> Iterator[Block]:
        """`check` sees every input before it is handed on, and arrays before any are."""
        if self.arrays is not None:
            check(self.arrays)
        for block in itertools.chain([self.first] if self.first else [], self._blocks):
            if self.arrays is None:
                check(block.x)
            yield block

    def _in_blocks(self, data: Iterable[tuple[Tree, Tree]]) -> Iterator[Block]:
        waiting: dict[Any, list[Block]] = {}
        seen = 0
        for x, y in data:
            if not (count := batches.length(x)):
                continue
            shape = (_shape(x), _shape(y))
            waiting.setdefault(shape, []).append(Block(x, y, np.arange(seen, seen + count)))
            seen += count
            size = batches.block_size(x, batches.batch_size(self._asked, x, total=2**30))
            if sum(len(each.rows) for each in waiting[shape]) >= size:
                rest = _joined(waiting.pop(shape))
                while len(rest.rows) >= size:
                    yield batches.take(rest, slice(size))
                    rest = batches.take(rest, slice(size, None))
                waiting |= {shape: [rest]} if len(rest.rows) else {}
            if len(waiting) > 1:
                values = {key: sum(map(_values, each)) for key, each in waiting.items()}
                if sum(values.values()) > MOST_WAITING_BLOCKS * batches.BLOCK_VALUES:
                    yield _joined(waiting.pop(max(values, key=values.__getitem__)))
        yield from map(_joined, waiting.values())


def glimpse(x: Any, steps: int | None) -> tuple[Any, Tree, int | None]:
    """Data as `fit` takes it, with nothing used up; some of its inputs; its rows, if known."""
    if _is_arrays(x):
        return x, x, batches.length(x)
    # A look at a `tf.data` pipeline of unknown length might use up a generator within it.
    if hasattr(x, "element_spec") and int(getattr(x, "cardinality", lambda: -2)()) == -2:
        specs = keras.tree.map_structure(internals.local_spec, x.element_spec)
        return x, keras.utils.unpack_x_y_sample_weight(specs)[0], None
    if (batch := next(iter(_batches_of(x, 1)), None)) is None:
        raise ValueError("The dataset has no examples.")
    first = keras.utils.unpack_x_y_sample_weight(batch)[0]
    if isinstance(x, Iterator) and not isinstance(x, Sized):
        x = (each for each in itertools.chain([batch], x))
    with contextlib.suppress(TypeError, NotImplementedError):
        steps = steps or len(x)
    return x, first, steps and (steps + 1) * batches.length(first)


def in_order(parts: list[Tree], places: list[np.ndarray]) -> Tree:
    """The results of all blocks. Examples of different shapes come in an array of arrays."""
    order = np.concatenate(places)

    def gather(*arrays: np.ndarray) -> np.ndarray:
        if len({each.shape[1:] for each in arrays}) == 1:
            result = np.empty((len(order), *arrays[0].shape[1:]), np.result_type(*arrays))
            for place, array in zip(places, arrays):
                result[place] = array
            return result
        result = np.empty(len(order), object)
        for place, example in zip(order, itertools.chain(*arrays)):
            result[place] = example
        return result

    return rows.each(gather, *parts)


def _is_arrays(x: Any) -> bool:
    return all(
        ops.is_tensor(each) or np.isscalar(each) or hasattr(each, "shape")
        for each in keras.tree.flatten(x)
    ) or hasattr(x, "__array__")


def _batches_of(dataset: Any, steps: int | None) -> Iterable[Tree]:
    count: int | None = None
    if isinstance(dataset, keras.utils.PyDataset):
        endless, count = dataset.num_batches is None, dataset.num_batches
        dataset = map(dataset.__getitem__, itertools.count())
    elif hasattr(dataset, "cardinality"):
        endless = int(dataset.cardinality()) == -1
    elif isinstance(dataset, Iterable):
        endless = isinstance(dataset, itertools.cycle)
        # An iterator with a length starts again where it should stop.
        count = (
            len(dataset) if isinstance(dataset, Iterator) and isinstance(dataset, Sized) else None
        )
    else:
        raise ValueError(f"Expected arrays or a dataset of batches. Received: {type(dataset)}")
    if endless and steps is None:
        raise ValueError("The dataset never ends. Pass `steps`, the number of batches to read.")
    return itertools.islice(
        dataset, min((n for n in (steps, count) if n is not None), default=None)
    )


def _shape(data: Tree) -> tuple[Any, ...]:
    return tuple(each.shape[1:] for each in keras.tree.flatten(data) if each is not None)


def _values(block: Block) -> int:
    return len(block.rows) * batches.values_in_example(block.x)


def _joined(parts: list[Block]) -> Block:
    return rows.each(lambda *each: np.concatenate(each), *parts) if parts[1:] else parts[0]
