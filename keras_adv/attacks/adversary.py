"""What a single attack and an ensemble share: copies, and attacks on NumPy data."""

from typing import Any, Self

import numpy as np

from keras_adv import arguments, batches
from keras_adv.backend import Tree
from keras_adv.threat import Threat, attacked, with_attacked
from keras_adv.verdicts import check_task


class Adversary(arguments.Remembered):
    loss: Any = None
    outputs: str | None

    @property
    def threat(self) -> Threat:
        raise NotImplementedError

    @property
    def label(self) -> str:
        """The name in a report."""
        return type(self).__name__

    def replace(self, **changes: Any) -> Self:
        """A copy with some arguments changed."""
        return type(self)(**{**arguments.recall(self), **changes})

    def block_attack(self, m: Any, batch_size: int) -> batches.BlockAttack:
        """A function from a block of NumPy examples to their attacked inputs."""
        raise NotImplementedError

    def generate(
        self,
        m: Any,
        x: Tree,
        y: Tree = None,
        batch_size: int | None = None,
        verbose: bool | str = "auto",
    ) -> Tree:
        """Attacks NumPy data in compiled batches, and returns each example's worst input."""
        x, y = batches.as_arrays(x, y)
        self.threat.check(x)
        size = batches.batch_size(batch_size, x)
        results = batches.float_copies(attacked(x))
        if batches.length(x):
            check_task(m, x, y, self.loss, self.outputs, size)
            attack_block = self.block_attack(m, size)
            with batches.progress(batches.length(x), self.label, verbose) as bar:
                for block in batches.blocks(x, size):
                    found = attack_block(batches.take(x, block), batches.take(y, block), bar)
                    for result, new in zip(results, found):
                        # Where nothing moved, float64 data keeps its last digits.
                        moved = new != result[block].astype("float32", copy=False)
                        np.copyto(result[block], new, where=moved)
        return with_attacked(x, results)
