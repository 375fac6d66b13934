"""Ensembles: several attacks in turn, each on the examples that the others left."""

from typing import Any

import numpy as np

from keras_adv.arrays import batches
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.base import Attack
from keras_adv.attacks.fab import FAB
from keras_adv.attacks.square import Square
from keras_adv.backend import Tree, backend
from keras_adv.evaluation.predictor import Predictor
from keras_adv.evaluation.verdicts import Log, Verdicts
from keras_adv.threats.threat import Bounds, ByFeature

TARGETS = 9


class Ensemble(Attack):
    """An attack that decides what to try next from the verdicts so far, so not within a graph."""

    norms = ("inf", 2)
    kind = "ensemble"

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        norm: str | int = "inf",
        bounds: Bounds = (0.0, 1.0),
        mask: ByFeature | None = None,
        outputs: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(epsilon, norm=norm, bounds=bounds, mask=mask, outputs=outputs, seed=seed)

    def _member(self, attack: Any, **options: Any) -> Any:
        # With no seed of its own, a member draws afresh from the evaluation's stream each time.
        return attack(**vars(self.threat), outputs=self.outputs, **options)

    def _standard(self) -> list[Attack]:
        aimed = [self._member(kind, targets=TARGETS) for kind in (APGD, FAB)]
        return [self._member(APGD), *aimed, self._member(Square)]

    def play(self, verdicts: Verdicts) -> None:
        raise NotImplementedError

    def perturb(self, model: Any, x: Tree, y: Tree = None) -> Tree:
        raise TypeError(
            f"{self.label} cannot run in a graph. Use `generate`, or an attack like PGD."
        )

    def for_blocks(self, model: Any, batch_size: int) -> batches.BlockAttack:
        @backend.without_tf32()
        def attack_block(x: Tree, y: Tree, bar: Any) -> list[np.ndarray]:
            predictor = Predictor(model, x, self.outputs, batch_size, self.seed)
            self.play(verdicts := Verdicts(predictor, Log(), x, y, bar))
            batches.advance(bar, batches.length(x))
            return [each.astype("float32") for each in verdicts.worst.point]

        return attack_block


class AutoAttack(Ensemble):
    """The standard ensemble of Croce and Hein (2020): APGD-CE, APGD-T, FAB-T and Square.

    Args:
        epsilon, norm, bounds, mask, outputs, seed: As for `Attack`. L1 is for `PGD` alone.

    Example:
        >>> attack = ka.AutoAttack(8 / 255, seed=0)
    """

    def play(self, verdicts: Verdicts) -> None:
        note_few_classes(verdicts, "APGD-T used the margin in place of the targeted DLR loss")
        for attack in self._standard():
            verdicts.run(attack)


def note_few_classes(verdicts: Verdicts, substitution: str) -> None:
    if (classes := verdicts.predictor.classes) < 4:
        verdicts.log.notes[f"{substitution}, which needs 4 classes; the model has {classes}."] = (
            None
        )
