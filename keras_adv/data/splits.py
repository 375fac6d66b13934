"""What every reader returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from keras_adv.arguments import check_count

type Shape = tuple[int, int, int]
type OpenShape = tuple[int | None, int | None, int | None]  # `None` leaves that size to the images
ANY_SHAPE: OpenShape = (None, None, None)


def open_shape(name: str, shape: Sequence[int | None] | None) -> OpenShape:
    if shape is None:
        return ANY_SHAPE
    if not isinstance(shape, Sized) or len(shape) != 3:
        raise ValueError(f"Expected `{name}` as (height, width, channels). Received: {shape!r}")
    height, width, channels = (None if size is None else check_count(name, size) for size in shape)
    return height, width, channels


def completed(shape: OpenShape, own: Sequence[int]) -> Shape:
    height, width, channels = (size or other for size, other in zip(shape, own))
    return height, width, channels


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images that become floats only when asked for, so subsets copy no pixels.

    `read` turns `rows`, the examples' positions in the source, into images.
    """

    labels: np.ndarray
    rows: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]
    decodes_files: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, indices: ArrayLike | slice = slice(None)) -> np.ndarray:
        """Float32 images of shape `(n, height, width, channels)` in [0, 1]."""
        return self.read(self.subset(indices).rows)

    def subset(self, indices: ArrayLike | slice) -> Split:
        chosen = indices if isinstance(indices, slice) else np.asarray(indices)
        if isinstance(chosen, np.ndarray) and chosen.size == 0:
            chosen = slice(0)  # NumPy makes an empty list an array of floats
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen])

    def batches(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(self), check_count("batch_size", batch_size)):
            batch = slice(start, start + batch_size)
            yield self.images(batch), self.labels[batch]


@dataclass(frozen=True)
class ImageData:
    """A classification data set. `load(name)` finds it again from any working directory."""

    name: str
    class_names: list[str]
    image_shape: Shape
    train: Split | None
    test: Split | None
    has_own_order: bool = True  # false for folders, whose labels only follow from their names
    has_unlabelled_test: bool = False
