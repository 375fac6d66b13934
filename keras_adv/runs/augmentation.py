"""Random shifts and flips within the training step, where remembered perturbations follow them."""

from typing import Any

from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Key, Tensor, Tree, backend
from keras_adv.training import memory
from keras_adv.training.model import AdversarialModel

SHIFT_SHARE = 1 / 8  # of the side: CIFAR's usual 4 pixels


class AugmentingModel(AdversarialModel):
    def train_step(self, *arguments: Tree) -> Any:
        *state, (x, y, *rest) = arguments
        frame = shift_and_flip(x, backend.next_key(self.seed_generator))
        with memory.following(frame):
            return super().train_step(*state, (frame.forward(x), y, *rest))


def shift_and_flip(images: Tensor, key: Key) -> memory.Frame:
    """What a shift uncovers is black."""
    count, (height, width) = rows.count(images), tuple(images.shape)[1:3]
    most, draws = round(SHIFT_SHARE * min(height, width)), backend.uniform(key, (3, count, 1))
    down, across = (ops.cast(draws[n] * (2 * most + 1), "int32") - most for n in range(2))
    row, column = ops.arange(height, dtype="int32"), ops.arange(width, dtype="int32")

    def flipped(column: Tensor) -> Tensor:
        return ops.where(draws[2] < 0.5, width - 1 - column, column)

    def taken(x: Tensor, row: Tensor, column: Tensor, fill: Tensor) -> Tensor:
        row, column = row[:, :, None], column[:, None]
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        image = ops.arange(count, dtype="int32")[:, None, None]
        pixels = ops.where(is_inside, (image * height + row) * width + column, 0)
        found = ops.take(ops.reshape(x, (-1, x.shape[-1])), pixels, axis=0)
        return ops.where(is_inside[..., None], found, fill)

    return memory.Frame(
        images,
        forward=lambda x: taken(x, row + down, flipped(column) + across, 0.0),
        back=lambda x, fill: taken(x, row - down, flipped(column - across), fill),
    )
