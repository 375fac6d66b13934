"""Ensembles: several attacks in turn, each on the examples that the others left."""

from typing import Any

import numpy as np

from keras_adv import batches
from keras_adv.attacks.adversary import Adversary
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.contest import Contest, Judge
from keras_adv.attacks.fab import FAB
from keras_adv.attacks.gradient import FGSM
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
        self.outputs, self.seed = outputs, seed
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
        def attack_block(x: Tree, y: Tree, bar: Any) -> list[np.ndarray]:
            contest = Contest(Judge(m, x, self.outputs, batch_size, self.seed), x, y, bar)
            self.play(contest)
            batches.advance(bar, batches.length(x))
            return [each.astype("float32") for each in contest.worst]

        return attack_block


class AutoAttack(Ensemble):
    """The standard ensemble of Croce and Hein (2020): APGD-CE, APGD-T, FAB-T and Square."""

    def play(self, contest: Contest) -> None:
        _note_few_classes(contest, "APGD-T used the margin in place of the targeted DLR loss")
        contest.run(self._member(APGD))
        contest.run(self._member(APGD, targets=TARGETS))
        contest.run(self._member(FAB, targets=TARGETS))
        contest.run(self._member(Square))


def _note_few_classes(contest: Contest, substitution: str) -> None:
    if (classes := contest.judge.classes) < 4:
        contest.judge.notes[f"{substitution}, which needs 4 classes; the model has {classes}."] = (
            None
        )


class Rivals:
    """Each example paired with its likeliest wrong classes, and how near each pair is to a break.

    `left` is the share of the clean gap between the two logits that no attack has closed, so it
    compares across examples and does not depend on the logits' scale.
    """

    def __init__(self, contest: Contest) -> None:
        self.contest = contest
        rows, logits = np.arange(len(contest.y)), contest.logits.copy()
        right = logits[rows, contest.y]
        logits[rows, contest.y] = -np.inf
        rivals = -np.sort(-logits, axis=1)[:, : min(TARGETS, logits.shape[1] - 1)]
        with np.errstate(invalid="ignore"):
            self.gap = np.maximum(np.nan_to_num(right[:, None] - rivals), 1e-30)
        self.left = np.ones_like(self.gap)

    @property
    def open(self) -> np.ndarray:
        return np.broadcast_to(self.contest.robust[:, None], self.left.shape)

    def examples(self) -> np.ndarray:
        """The survivors, the nearest to a break first."""
        rows = self.contest.survivors
        return rows[np.argsort(self.left[rows].min(axis=1), kind="stable")]

    def attack(self, attack: APGD, pairs: np.ndarray, label: str, tries: int = 1) -> np.ndarray:
        """Attacks the open `pairs`. Returns how far off each newly broken example had seemed."""
        rows, ranks = np.repeat(np.nonzero(pairs & self.open), tries, axis=1)
        before, fooled = self.left[rows, ranks], np.zeros(len(rows), bool)
        # An example comes once for each rival, so pairs too go a block at a time.
        size = batches.block_size(self.contest.x, self.contest.judge.batch_size)
        for first in range(0, max(len(rows), 1), size):
            part = slice(first, first + size)
            row, rank = rows[part], ranks[part].astype("int32")
            if (outcome := self.contest.run(attack, row, rank, label)) is not None:
                fooled[part] = outcome.fooled
                np.fmin.at(self.left, (row, rank), -outcome.loss / self.gap[row, rank])
        broke = fooled & ~self.contest.robust[rows]
        return np.array([before[broke & (rows == row)].min() for row in np.unique(rows[broke])])


class Cascade(Ensemble):
    """AutoAttack's verdict at a fraction of its cost.

    Short attacks measure how near each example is to each wrong class. Long ones then go to the
    near misses, and reach further for as long as they find breaks far out. If gradients look
    unreliable, every survivor gets the whole of AutoAttack's effort.
    """

    # Steps, and the share of the gap within which a pair earns them.
    ROUNDS = ((20, 0.35), (100, 0.1))
    MOST_RESTARTS = 5

    def play(self, contest: Contest) -> None:
        _note_few_classes(contest, "Cascade used the margin throughout, and no DLR loss")
        rivals, stages = Rivals(contest), contest.judge.stages
        blind_before = sum(stage.blind + stage.had_nan for stage in stages.values())
        self._scout(rivals)
        blind = sum(stage.blind + stage.had_nan for stage in stages.values()) - blind_before
        if blind >= rivals.open.sum() > 0 and len(contest.worst) == 1:  # no gradient anywhere
            self._search_blind(contest)
            return
        for steps, reach in self.ROUNDS:
            scouted = len(contest.survivors)
            self._close_in(rivals, steps, reach, f"APGD-{steps} on near misses")
        self._restart(rivals)
        nearest = rivals.examples()[: contest.judge.batch_size]
        contest.run(self._member(APGD), nearest, label="APGD-CE on near misses")
        late = scouted - len(contest.survivors)
        surprises = self._cross_check(rivals, queries=400)
        if surprises == 1:  # sound models too lose one now and then, so ask again before escalating
            surprises += self._cross_check(rivals, queries=1000)
            self._restart(rivals)
        if blind or surprises > 1 or late > max(3, 0.02 * scouted):
            self._escalate(rivals, in_full=bool(blind) or surprises > 2)

    def _toward_rival(self, steps: int) -> APGD:
        return self._member(APGD, steps=steps, targets=TARGETS, loss="margin")

    def _scout(self, rivals: Rivals) -> None:
        ranks = np.arange(rivals.left.shape[1])
        # The likeliest rivals break most examples, which then need no other.
        for pairs in (ranks < 1, (ranks >= 1) & (ranks < 3), ranks >= 3):
            rivals.attack(self._toward_rival(5), pairs, "APGD-5 toward each class")

    def _close_in(
        self, rivals: Rivals, steps: int, reach: float, label: str, tries: int = 1
    ) -> int:
        """Attacks the pairs within `reach`, and then those a good way past the furthest break."""
        left, done, found = rivals.left.copy(), np.zeros_like(rivals.open), 0
        in_order, batch_size = np.sort(left[rivals.open]), rivals.contest.judge.batch_size

        def reach_of(count: int) -> float:
            return float(in_order[:count].max(initial=0))

        reach = max(reach, reach_of(batch_size if tries == 1 else batch_size // 2))
        while (pairs := (left <= reach) & ~done & rivals.open).any():
            breaks = rivals.attack(self._toward_rival(steps), pairs, label, tries)
            done, found, furthest = done | pairs, found + len(breaks), breaks.max(initial=0)
            # Far out, pairs crowd together, and twice the distance would take in all of them.
            reach = max(reach, min(2 * furthest, reach_of(3 * np.sum(in_order <= furthest))))
        return found

    def _restart(self, rivals: Rivals) -> None:
        """The last few breaks come in only one run of five or ten, so the nearest get many."""
        found: list[int] = []
        while len(found) < self.MOST_RESTARTS and found[-2:] != [0, 0]:
            found.append(self._close_in(rivals, 50, 0.04, "Restarts on near misses", tries=4))

    def _cross_check(self, rivals: Rivals, queries: int) -> int:
        """Counts the breaks of weaker attacks, which find none after sound gradients."""
        contest = rivals.contest
        before = len(contest.survivors)
        contest.run(self._member(FGSM))
        if not contest.judge.is_random:  # random search cannot tell progress from noise
            nearest = rivals.examples()[: contest.judge.batch_size]
            square = self._member(Square, queries=queries)
            contest.run(square, nearest, label="Square on near misses")
        return before - len(contest.survivors)

    def _escalate(self, rivals: Rivals, in_full: bool) -> None:
        """AutoAttack's members, from the nearest examples outward until they find no more."""
        contest = rivals.contest
        members = [(APGD, {}), (APGD, {"targets": TARGETS}), (FAB, {"targets": TARGETS})]
        for kind, options in members + ([] if contest.judge.is_random else [(Square, {})]):
            queue = rivals.examples()
            size = len(queue) if in_full else contest.judge.batch_size
            while len(queue):
                rows, queue, size = queue[:size], queue[size:], 2 * size
                contest.run(self._member(kind, **options), rows)
                if contest.robust[rows].all():
                    break

    def _search_blind(self, contest: Contest) -> None:
        for _ in range(self.MOST_RESTARTS):
            before = len(contest.survivors)
            contest.run(self._member(Square))
            if before - len(contest.survivors) <= 0.01 * before:
                break
        # Left to itself, random search keeps to whichever wrong class it meets first.
        contest.run(self._member(Square, queries=1000, targets=3))
