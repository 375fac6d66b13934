"""What a single attack and an ensemble share: copies, and attacks on NumPy data."""

from typing import Any, Self

import numpy as np

from keras_adv import arguments, batches, columns, padding
from keras_adv.backend import Tree
from keras_adv.sources import Source, in_order
from keras_adv.threat import Threat, attacked, scaled, with_attacked
from keras_adv.verdicts import check_task

_BY_FEATURE = ("epsilon", "bounds", "mask", "step_size")


class Adversary(arguments.Fixed):
    loss: Any = None
    model: Any
    outputs: str | None
    seed: int | None
    trusts_gradient = True  # so that an evaluation must test it
    needs_labels = True  # or the model's own answers in their place
    _settings = frozenset({"steps", "restarts", "targets", "loss", "model", "targeted"})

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

    def at_budget(self, size: float) -> Self:
        """A copy with `size` as its epsilon or, if it has one for each feature, as a factor."""
        own, step_size = self.threat.epsilon, arguments.recall(self).get("step_size")
        if self.threat.is_uniform:
            changes, factor = {"epsilon": size}, size / float(own) if own else 1.0
        else:
            changes, factor = {"epsilon": scaled(own, size)}, size
        if step_size is not None:  # a step that stayed as it is could not cross a wider ball
            changes["step_size"] = scaled(columns.plain(step_size), factor)
        return self.replace(**changes)

    def for_columns(self, names: Any) -> Self:
        """This attack, with whatever it gives by name in the order of `columns.names_of(x)`."""
        changes = {}
        for keyword, value in arguments.recall(self).items() if names is not None else ():
            if keyword in _BY_FEATURE or hasattr(value, "to_numpy"):
                old = columns.plain(value)
                if repr(new := columns.matched(keyword, old, names)) != repr(old):
                    changes[keyword] = new
        return self.replace(**changes) if changes else self

    def block_attack(self, m: Any, batch_size: int) -> batches.BlockAttack:
        """A function from a block of NumPy examples to their attacked inputs."""
        raise NotImplementedError

    def generate(
        self,
        m: Any,
        x: Any,
        y: Tree = None,
        batch_size: int | None = None,
        verbose: bool | str = "auto",
        steps: int | None = None,
    ) -> Tree:
        """Attacks arrays or a dataset in compiled batches, and returns each example's worst input.

        `steps` is the number of batches to read, as in Keras.
        """
        source = Source(x, y, batch_size, steps)
        if source.first is None:
            if source.arrays is None:
                raise ValueError("The dataset has no examples.")
            return with_attacked(source.arrays, batches.float_copies(attacked(source.arrays)))
        attack, m = self.for_columns(source.column_names), m if self.model is None else self.model
        results: list[Tree] = []
        places, attack_block = [], {}
        with batches.progress(source.total, self.label, verbose) as bar:
            for x, y, rows in source.blocks(lambda x: attack.threat.check(x, padding.values(m))):
                size = source.batch_size(x)
                if not results and self.needs_labels:
                    check_task(m, x, y, self.loss, self.outputs, size)
                if size not in attack_block:
                    attack_block[size] = attack.block_attack(m, size)
                found = batches.float_copies(attacked(x))
                for result, new in zip(found, attack_block[size](x, y, bar)):
                    # Where nothing moved, float64 data keeps its last digits.
                    np.copyto(result, new, where=new != result.astype("float32", copy=False))
                results.append(with_attacked(x, found))
                places.append(rows)
        return in_order(results, places)
