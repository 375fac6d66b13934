"""The parts of a data set, and batches that depend on nothing but the seed and the step."""

import dataclasses
import hashlib
import math
from typing import NamedTuple

import keras
import numpy as np

from keras_adv.data import ImageData, Split

MOST_VALIDATION = 1000
MOST_DECODED_BYTES = 2 * 2**30


class Parts(NamedTuple):
    train: Split
    validation: Split
    test: Split


def divide(data: ImageData) -> Parts:
    """Validation comes out of the training data, and so does a test part if there is none.

    The division ignores the run's seed, so that all runs on one data set share a test part.
    """
    if data.train is None or len(data.train) < 10:
        count = 0 if data.train is None else len(data.train)
        raise ValueError(f"Expected at least 10 training images in {data.name}. Received: {count}")
    # RandomState's stream is frozen, so an old run finds its test part under any NumPy.
    rest, test = data.train.subset(np.random.RandomState(0).permutation(len(data.train))), data.test
    if test is None:
        count = math.ceil(len(rest) / 5)
        test, rest = rest.subset(slice(count)), rest.subset(slice(count, None))
    count = min(math.ceil(len(rest) / 10), MOST_VALIDATION)
    return Parts(rest.subset(slice(count, None)), rest.subset(slice(count)), test)


def fingerprint(data: ImageData) -> str | None:
    """Knows a run's training data again after it has been moved or copied."""
    if data.train is None:
        return None
    return hashlib.sha256(data.train.labels.astype("<i8").tobytes()).hexdigest()[:16]


def limited(split: Split, count: int | None) -> Split:
    """The first `count` examples or, if they are sorted by class, an even spread."""
    if count is None or count >= len(split):
        return split
    if np.count_nonzero(np.diff(split.labels)) < len(np.unique(split.labels)):
        return split.subset(np.linspace(0, len(split) - 1, count).astype(int))
    return split.subset(slice(count))


def decoded_once(split: Split) -> Split:
    """Keeps the images of files as they are read, while there is room, and in 8 bits if exact."""
    kept: dict[int, np.ndarray] = {}
    room, white = MOST_DECODED_BYTES, np.float32(255)

    def read(rows: np.ndarray) -> np.ndarray:
        nonlocal room
        missing = [row for row in rows.tolist() if row not in kept]
        new = dict(zip(missing, split.read(np.array(missing, int))))
        for row, image in new.items() if room > 0 else ():
            levels = np.rint(image * white).astype("uint8")
            kept[row] = levels if np.array_equal(levels / white, image) else image.copy()
            room -= kept[row].nbytes
        images = [new[row] if row in new else kept[row] for row in rows.tolist()]
        scales = np.array([white if each.dtype == "uint8" else 1 for each in images], "float32")
        return np.array(images, "float32") / scales[:, None, None, None]

    return dataclasses.replace(split, read=read) if split.decodes_files else split


class Feed(keras.utils.PyDataset):
    """Whole batches for `epochs` in a row. With no `seed` they come in order.

    `share` is `(index, count)` where each of several processes feeds a part of every batch.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        epochs: range = range(1),
        seed: int | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        super().__init__()
        self.split, self.batch_size, self.epochs = decoded_once(split), batch_size, epochs
        self.seed, self.share = seed, share
        self.steps = len(split) // batch_size
        self._order = (-1, np.arange(len(split)))

    def __len__(self) -> int:
        return self.steps * len(self.epochs)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, step = self.epochs[index // self.steps], index % self.steps
        ordered, order = self._order
        if self.seed is not None and ordered != epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.split))
            self._order = (epoch, order)
        rows = order[step * self.batch_size :][: self.batch_size]
        images = self.split.images(rows)
        mine = slice(self.share[0], None, self.share[1])
        return images[mine], self.split.labels[rows][mine].astype("int32")
