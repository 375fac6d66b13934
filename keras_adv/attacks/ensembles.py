"""Ensembles: several attacks in turn, each on the examples that the others left."""

from typing import Any

import numpy as np

from keras_adv import backend, batches
from keras_adv.attacks.adversary import Adversary
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.contest import Contest, Judge
from keras_adv.attacks.fab import FAB
from keras_adv.attacks.square import Square
from keras_adv.backend import Tree
from keras_adv.threat import Threat

TARGETS = 9


class Ensemble(Adversary):
    """Takes `epsilon`, `norm`, `bounds`, `mask`, `outputs` and `seed` as `Attack` does."""

    def __init__(
        self,
        epsilon: Any,
        *,
        norm: str | int = "inf",
        bounds: Any = (0.0, 1.0),
        mask: Any = None,
        outputs: str | None = None,
        seed: int | None = None,
    ) -> None:
        self._threat = Threat(epsilon, norm, bounds, mask)
        self.epsilon, self.norm, self.bounds, self.mask = epsilon, self.threat.norm, bounds, mask
        self.outputs, self.seed, self.model = outputs, seed, None
        if self.norm == 1:
            raise ValueError(
                f'Expected `norm` to be "inf" or 2 for {self.label}; PGD also takes 1.'
            )
        self._member(APGD)  # checks the rest

    @property
    def threat(self) -> Threat:
        return self._threat

    def _member(self, attack: Any, **options: Any) -> Any:
        # With no seed of its own, a member draws afresh from the evaluation's stream each time.
        return attack(**vars(self.threat), outputs=self.outputs, **options)

    def play(self, contest: Contest) -> None:
        raise NotImplementedError

    def block_attack(self, m: Any, batch_size: int) -> batches.BlockAttack:
        @backend.without_tf32()
        def attack_block(x: Tree, y: Tree, bar: Any) -> list[np.ndarray]:
            contest = Contest(Judge(m, x, self.outputs, batch_size, self.seed), x, y, bar)
            self.play(contest)
            batches.advance(bar, batches.length(x))
            return [each.astype("float32") for each in contest.worst]

        return attack_block


class AutoAttack(Ensemble):
    """The standard ensemble of Croce and Hein (2020): APGD-CE, APGD-T, FAB-T and Square."""

    def play(self, contest: Contest) -> None:
        note_few_classes(contest, "APGD-T used the margin in place of the targeted DLR loss")
        contest.run(self._member(APGD))
        contest.run(self._member(APGD, targets=TARGETS))
        contest.run(self._member(FAB, targets=TARGETS))
        contest.run(self._member(Square))


def note_few_classes(contest: Contest, substitution: str) -> None:
    if (classes := contest.judge.classes) < 4:
        contest.judge.note(f"{substitution}, which needs 4 classes; the model has {classes}.")
