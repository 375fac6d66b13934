"""What every reader returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

Shape = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images that become floats only when asked for, so subsets copy no pixels.

    `read` turns `rows`, the examples' positions in the source, into images.
    """

    labels: np.ndarray
    rows: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, indices: ArrayLike | slice = slice(None)) -> np.ndarray:
        """Float32 images of shape `(n, height, width, channels)` in [0, 1]."""
        return self.read(self.subset(indices).rows)

    def subset(self, indices: ArrayLike | slice) -> Split:
        chosen = indices if isinstance(indices, slice) else np.asarray(indices)
        if isinstance(chosen, np.ndarray) and chosen.size == 0:
            chosen = slice(0)  # NumPy makes an empty list an array of floats
        return Split(self.labels[chosen], self.rows[chosen], self.read)

    def batches(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(self), batch_size):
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
