"""A table of bytes that a compiled step reads and writes by the contents of a row."""

import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Tensor, Tree, backend

# Whole numbers are kept in float32, since TensorFlow keeps no int32 variable on a GPU.
MOST_ROWS = 2**24
WAYS = 32  # the rows that a bucket can list; it lists half as many on average


class Place(NamedTuple):
    """Where each row of a batch belongs, and whether it is there."""

    bucket: Tensor
    key: Tensor
    slot: Tensor
    known: Tensor


class RowTable:
    """New rows take the slots in turn, so a full table forgets its oldest.

    One hash picks a bucket, which lists slots. Another is stored with the slot as its key, so that
    a collision is a miss. Every replica holds the whole table.
    """

    def __init__(self, capacity: int, width: int, dtype: str = "int8") -> None:
        self.capacity, self.width, self._buckets = capacity, width, -(-2 * capacity // WAYS)
        self.values = _variable("values", (capacity, width), dtype)
        self.keys = _variable("keys", (capacity,))
        # Each bucket's slots and then its next way, and one more bucket for idle writes.
        self.index = _variable("index", ((self._buckets + 1) * (WAYS + 1),))
        self.next_slot = _variable("next_slot", (1,))
        self.variables = [self.values, self.keys, self.index, self.next_slot]

    def find(self, batch: Tree) -> Place:
        first, key = backend.fused(_hashes)(_numbers(batch))
        bucket = first % self._buckets
        ways = bucket[:, None] * (WAYS + 1) + ops.arange(WAYS, dtype="int32")
        slots = ops.cast(backend.read_rows(self.index, ways), "int32")
        matches = ops.cast(backend.read_rows(self.keys, slots), "int32") == key[:, None]
        slot = ops.max(ops.where(matches, slots, 0), axis=1)
        return Place(bucket, key, slot, ops.any(matches, axis=1))

    def read(self, place: Place) -> Tensor:
        return backend.read_rows(self.values, place.slot)

    def write(self, place: Place, values: Tensor) -> None:
        (bucket, key, slot, known), values = backend.from_all_replicas((place, values))
        is_new = ops.cast(~known, "int32")
        first_free = ops.cast(self.next_slot.value, "int32")
        slot = ops.where(known, slot, (first_free + ops.cumsum(is_new) - 1) % self.capacity)
        self.next_slot.assign(ops.cast((first_free + ops.sum(is_new)) % self.capacity, "float32"))
        start = ops.where(known, self._buckets, bucket) * (WAYS + 1)
        turn, count = _turns(start)
        way = ops.cast(backend.read_rows(self.index, start + WAYS), "int32")
        cells = ops.concatenate([start + (way + turn) % WAYS, start + WAYS])
        entries = ops.concatenate([slot * is_new, (way + count) % WAYS])
        backend.write_rows(self.index, cells, ops.cast(entries, "float32"))
        backend.write_rows(self.keys, slot, ops.cast(key, "float32"))
        backend.write_rows(self.values, slot, ops.cast(values, self.values.dtype))


def _variable(name: str, shape: tuple[int, ...], dtype: str = "float32") -> keras.Variable:
    own = {"aggregation": "only_first_replica", "synchronization": "on_read"}
    return keras.Variable("zeros", shape, dtype, False, False, name=f"table_{name}", **own)


def _numbers(batch: Tree) -> list[Tensor]:
    """The tensors that can be hashed. A row is known by those alone."""
    return [
        each
        for each in keras.tree.flatten(batch)
        if each is not None
        and "string" not in str(each.dtype)
        and None not in tuple(each.shape)[1:]
    ]


def _hashes(tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Two for each row, the second never 0. Integer sums are the same in any batch and order."""
    random, first, second = np.random.RandomState(0), 0, 0
    for each in tensors:
        is_float = "float" in str(each.dtype)
        words = rows.flatten(
            backend.bits(ops.cast(each, "float32")) if is_float else ops.cast(each, "int32")
        )
        salts = random.randint(2**31, size=(3, math.prod(each.shape[1:])), dtype="int32") | 1
        for salt in map(ops.convert_to_tensor, salts):
            words = (ops.bitwise_xor(words, ops.right_shift(words, 15)) + salt) * salt
        first += ops.sum(ops.bitwise_xor(words, ops.right_shift(words, 16)), axis=1)
        second += ops.sum(words * ops.right_shift(words, 13), axis=1)
    return ops.bitwise_and(first, 2**31 - 1), ops.bitwise_and(second, 2**23 - 1) + 1


def _turns(groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each entry, its number among those that are equal to it, and how many those are."""
    order, size = ops.argsort(groups), rows.count(groups)
    ordered, places = ops.take(groups, order), ops.arange(size, dtype="int32")
    run = ops.cumsum(ops.cast((ordered != ops.roll(ordered, 1, 0)) & (places > 0), "int32"))
    last = ops.take(ops.segment_max(places, run, size), run)
    count = ops.take(ops.segment_sum(ops.ones_like(places), run, size), run)
    return rows.take(
        (ops.cast(last, "int32") - places, ops.cast(count, "int32")), ops.argsort(order)
    )
