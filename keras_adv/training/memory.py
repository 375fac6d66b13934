"""The perturbations that `WarmPGD` resumes from: their table, its size, and why it may not help."""

import contextlib
import contextvars
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_adv.arrays import rows
from keras_adv.attacks.warm import Recalled, WarmPGD
from keras_adv.backend import Tensor, Tree, backend, patching
from keras_adv.scores.view import ModelView
from keras_adv.threats.balls import TINY
from keras_adv.threats.inputs import Point, perturbable
from keras_adv.training.monitor import step_variable
from keras_adv.training.row_table import MOST_ROWS, RowTable

FIRST_BYTES = 2**26  # for data of unknown length
BYTES_TO_FIND_A_ROW = 12
EPOCHS_FOR_A_SHORT_START = 5


class Frame(NamedTuple):
    """An augmentation within the step, which perturbations follow."""

    original: Tensor  # the batch before it, by which rows are known
    forward: Callable[[Tensor], Tensor]
    back: Callable[[Tensor, Tensor], Tensor]  # the second fills what went out of sight


_frame: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("frame", default=None)


def following(frame: Frame) -> contextlib.AbstractContextManager[Frame]:
    return patching.holding(_frame, frame)


def storage(processes: int) -> str:
    """TensorFlow sends a new variable to each of its processes, and cannot send bytes."""
    return "float16" if backend.NAME == "tensorflow" and processes > 1 else "int8"


def most_rows(attack: WarmPGD, width: int, processes: int) -> int:
    size = width * np.dtype(storage(processes)).itemsize + BYTES_TO_FIND_A_ROW
    return min(attack.max_bytes // size, MOST_ROWS)


class Memory:
    """`stored` may be set to the values of an earlier `variables`, for the next table."""

    def __init__(self) -> None:
        self.table: RowTable | None = None
        self.stored: list[np.ndarray] = []
        # All batches and rows since the last review, and those that were new.
        self.counts = step_variable("warm_starts", [0, 0, 0, 0], "sum")
        self.will_return = step_variable("rows_will_return", [0], "mean")
        self._new_rows, self._cold_epochs, self._warned = 0, 0, False

    @property
    def variables(self) -> list[Any]:
        return [self.counts, self.will_return, *(self.table.variables if self.table else ())]

    def attack(self, attack: WarmPGD, view: ModelView, x: Tree, y: Tree) -> tuple[Point, Any]:
        table, frame = self.table, _frame.get()
        shapes = [tuple(each.shape)[1:] for each in perturbable(x)]
        if table is None or table.width != _width(x):
            self._warn(attack, "its rows have no fixed size, or do not fit in `max_bytes`.")
            return attack.solve(view, x, y)
        place = table.find((frame.original if frame else x, y))
        ends, flat = np.cumsum([0, *map(math.prod, shapes)]).tolist(), table.read(place)
        old = [
            ops.reshape(ops.cast(flat[:, first:last], "float32"), (-1, *shape))
            for first, last, shape in zip(ends, ends[1:], shapes)
        ]
        directions = [frame.forward(old[0])] if frame else old
        will_return = ops.ones_like(place.known) & (self.will_return[0] > 0)
        recalled = Recalled(place.known, directions, will_return)
        point, had_gradient = attack.solve(view, x, y, recalled)
        region = attack.threat.around(x)
        new = backend.fused(_directions)(point, region.center, [b.epsilon for b in region.balls])
        if frame:
            new = [frame.back(new[0], rows.where(place.known, old[0], 0 * old[0]))]
        table.write(place, ops.concatenate(list(map(rows.flatten, new)), axis=1))
        is_new = ops.cast(~place.known, "float32")
        seen = [ops.ones((), "float32"), ops.max(is_new), ops.sum(is_new * 0 + 1), ops.sum(is_new)]
        self.counts.assign_add(ops.stack(seen))
        return point, had_gradient

    def reserve(self, model: Any, x: Tree, count: int | None) -> None:
        """Makes room for `count` rows like those of `x`."""
        if width := _width(x):
            is_same = self.table is not None and self.table.width == width
            if count is not None or not is_same:
                self._resize(model, count or FIRST_BYTES // (width + BYTES_TO_FIND_A_ROW), width)

    def expect(self, count: int = 0, epochs: int = 0) -> None:
        """For the rest of this epoch: `count` rows will be seen, unchanged, in so many epochs."""
        has_room = self.table is not None and count <= self.table.capacity
        self.will_return.assign([float(has_room and epochs >= EPOCHS_FOR_A_SHORT_START)])

    def _resize(self, model: Any, count: int, width: int) -> bool:
        """A new table starts empty. Returns whether one was made."""
        processes = backend.processes(model)
        table, most = self.table, most_rows(model.attack, width, processes)
        if not most or (
            table and table.width == width and min(count, most) <= table.capacity <= most
        ):
            return False
        self.table = table = None  # lets go of the old one first
        strategy = getattr(model, "distribute_strategy", None)
        with strategy.scope() if strategy else contextlib.nullcontext():
            # The margin is for rows that a crowded bucket forgets, and stores again.
            self.table = RowTable(min(count + count // 16, most), width, storage(processes))
        self._new_rows = 0
        if [each.shape for each in self.stored] == [tuple(v.shape) for v in self.table.variables]:
            for variable, value in zip(self.table.variables, self.stored):
                variable.assign(value)
        self.stored = []
        model._trace_again()
        return True

    def grow(self, model: Any, is_whole_pass: bool = False) -> bool:
        """Makes more room if rows were forgotten. Returns whether most batches were cold."""
        batches, cold, seen, new = ops.convert_to_numpy(self.counts).tolist()
        self.counts.assign(ops.zeros(4))
        self._new_rows += int(new)
        table, needed = self.table, int(seen) if is_whole_pass else self._new_rows
        if table and needed > table.capacity and cold > batches / 2:
            if self._resize(model, needed if is_whole_pass else 4 * needed, table.width):
                return not is_whole_pass
            reason = f"`max_bytes` has room for only {table.capacity:,} of its rows."
            self._warn(model.attack, reason)
        return cold > batches / 2

    def review(self, model: Any, is_whole_pass: bool) -> None:
        """After an epoch. One that fills the table is cold, but the next should not be."""
        self.expect()
        self._cold_epochs = self._cold_epochs + 1 if self.grow(model, is_whole_pass) else 0
        if self._cold_epochs > 1:
            self._warn(
                model.attack,
                "its rows have not come back unchanged. If the data is augmented before `fit`, "
                "make that a layer of the model.",
            )

    def _warn(self, attack: WarmPGD, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"WarmPGD is as robust as PGD-{attack.cold_steps} on this data, but no faster: "
                f"{reason}",
                stacklevel=2,
            )


def _width(x: Tree) -> int | None:
    shapes = [tuple(each.shape)[1:] for each in perturbable(x)]
    return None if any(None in each for each in shapes) else sum(map(math.prod, shapes))


def _directions(point: Point, center: Point, epsilons: list[Tensor]) -> Point:
    """Each perturbation in epsilons, scaled to fill a byte."""
    offsets = [(x - c) / ops.maximum(e, TINY) for x, c, e in zip(point, center, epsilons)]
    peaks = [ops.maximum(rows.largest(ops.abs(each), keepdims=True), TINY) for each in offsets]
    return [ops.round(127 * (each / peak)) for each, peak in zip(offsets, peaks)]
