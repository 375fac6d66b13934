"""The parts of a data set, and batches that depend on nothing but the seed and the step."""

import hashlib
import math
from typing import NamedTuple

import keras
import numpy as np

from keras_adv.data import ImageData, Split

MOST_VALIDATION = 1000
CROP_SHARE = 1 / 8  # of the side: CIFAR's usual 4 pixels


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
        augment: bool = False,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        super().__init__()
        self.split, self.batch_size, self.epochs = split, batch_size, epochs
        self.seed, self.augment, self.share = seed, augment, share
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
        if self.augment:
            images = crop_and_flip(images, np.random.default_rng([self.seed or 0, epoch, step, 1]))
        mine = slice(self.share[0], None, self.share[1])
        return images[mine], self.split.labels[rows][mine].astype("int32")


def crop_and_flip(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    count, height, width, _ = images.shape
    pad = round(CROP_SHARE * min(height, width))
    padded = np.pad(images, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (height, width), axis=(1, 2))
    crops = windows[np.arange(count), *random.integers(2 * pad + 1, size=(2, count))]
    flip = random.random((count, 1, 1, 1)) < 0.5
    return np.where(flip, crops[..., ::-1], crops).transpose(0, 2, 3, 1)
