"""`Cascade`: an ensemble that spends its effort where a break is near."""

import numpy as np

from keras_adv.arrays import batches
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.base import Attack
from keras_adv.attacks.estimated import EstimatedAPGD
from keras_adv.attacks.fgsm import FGSM
from keras_adv.attacks.square import Square
from keras_adv.evaluation.ensembles import TARGETS, Ensemble, note_few_classes
from keras_adv.evaluation.verdicts import Verdicts
from keras_adv.scores import gradient_test


class Gaps:
    """Each example paired with its likeliest wrong classes, and how near each pair is to a break.

    `left` is the share of the clean gap between the two logits that no attack has closed, so it
    compares across examples and does not depend on the logits' scale.
    """

    def __init__(self, verdicts: Verdicts) -> None:
        self.verdicts = verdicts
        rows, logits = np.arange(len(verdicts.y)), verdicts.logits.copy()
        right = logits[rows, verdicts.y]
        logits[rows, verdicts.y] = -np.inf
        wrong = -np.sort(-logits, axis=1)[:, : min(TARGETS, logits.shape[1] - 1)]
        with np.errstate(invalid="ignore"):
            self.gap = np.maximum(np.nan_to_num(right[:, None] - wrong), 1e-30)
        self.left = np.ones_like(self.gap)
        self.had_gradient = np.zeros(len(rows), bool)  # true or estimated

    @property
    def open(self) -> np.ndarray:
        return np.broadcast_to(self.verdicts.robust[:, None], self.left.shape)

    def examples(self) -> np.ndarray:
        """The survivors, the nearest to a break first."""
        rows = self.verdicts.survivors
        return rows[np.argsort(self.left[rows].min(axis=1), kind="stable")]

    def attack(self, attack: APGD, pairs: np.ndarray, label: str, tries: int = 1) -> np.ndarray:
        """Attacks the open `pairs`. Returns how far off each newly broken example had seemed."""
        rows, ranks = np.repeat(np.nonzero(pairs & self.open), tries, axis=1)
        before, fooled = self.left[rows, ranks], np.zeros(len(rows), bool)
        # An example comes once for each class, so pairs too go a block at a time.
        size = batches.block_size(self.verdicts.x, self.verdicts.predictor.batch_size)
        for first in range(0, max(len(rows), 1), size):
            part = slice(first, first + size)
            row, rank = rows[part], ranks[part]
            if result := self.verdicts.run(attack, row, rank, label).result:
                fooled[part] = result.worst.fooled
                np.logical_or.at(self.had_gradient, row, result.had_gradient)
                np.fmin.at(self.left, (row, rank), -result.worst.loss / self.gap[row, rank])
        broke = fooled & ~self.verdicts.robust[rows]
        return np.array([before[broke & (rows == row)].min() for row in np.unique(rows[broke])])


class Cascade(Ensemble):
    """AutoAttack's verdict at a fraction of its cost.

    Short attacks measure how near each example is to each wrong class. Long ones then go to the
    near misses, and reach further for as long as they find breaks far out. A gradient that fails
    its test gives way to finite differences, and if weaker attacks still find breaks, the
    survivors get the whole of AutoAttack's effort.

    Args:
        epsilon, norm, bounds, mask, outputs, seed: As for `Attack`. L1 is for `PGD` alone.

    Example:
        >>> attack = ka.Cascade(8 / 255, seed=0)
    """

    # Steps, and the share of the gap within which a pair earns them.
    ROUNDS = ((20, 0.35), (100, 0.1))
    ESTIMATED_ROUNDS = ((8, 0.25), (25, 0.06))
    MOST_RESTARTS = 5
    # Forward passes for one estimate of a gradient: on every survivor, and on near misses.
    FEW_PROBES, MANY_PROBES = 1024, 4096
    FEW_ROWS = 16  # that a costly attack starts with

    def play(self, verdicts: Verdicts) -> None:
        note_few_classes(verdicts, "Cascade used the margin throughout, and no DLR loss")
        gaps = Gaps(verdicts)
        self._scout(gaps)
        tested = verdicts.survivors
        failed = verdicts.test_gradient(self.threat, tested)
        is_blind = ~gaps.had_gradient & verdicts.robust
        is_misled = len(failed) > gradient_test.MOST_FAILING * len(tested)
        doubted = verdicts.robust if is_misled else is_blind.copy()
        doubted[failed] = True
        is_flat = self._estimate(gaps, doubted)
        if is_blind[tested].all() and len(tested) and len(verdicts.worst.point) == 1:
            self._search_blind(gaps, is_flat)
        else:
            self._follow_gradients(gaps, is_flat)

    def _follow_gradients(self, gaps: Gaps, is_flat: np.ndarray) -> None:
        verdicts = gaps.verdicts
        for steps, reach in self.ROUNDS:
            scouted, label = len(verdicts.survivors), f"APGD-{steps} on near misses"
            late = self._close_in(gaps, self._toward_class(steps), reach, label)
        late += self._restart(gaps)
        nearest = gaps.examples()[: verdicts.predictor.batch_size]
        late += verdicts.run(self._member(APGD), nearest, label="APGD-CE on near misses").broke
        surprises, square_leads = self._cross_check(gaps, queries=400)
        if surprises == 1:  # sound models too lose one now and then, so ask again before escalating
            more, square_leads = self._cross_check(gaps, queries=1000)
            surprises, late = surprises + more, late + self._restart(gaps)
        is_lost = bool(np.any(is_flat & verdicts.robust))
        if is_lost or surprises > 1 or late > max(3, 0.02 * scouted):
            self._escalate(gaps, in_full=is_lost or surprises > 2)
        elif square_leads:
            self._outward(gaps, self._member(Square), self.FEW_ROWS)

    def _toward_class(self, steps: int) -> APGD:
        return self._member(APGD, steps=steps, targets=TARGETS, loss="margin")

    def _scout(self, gaps: Gaps) -> None:
        ranks = np.arange(gaps.left.shape[1])
        # The likeliest classes break most examples, which then need no other.
        for pairs in (ranks < 1, (ranks >= 1) & (ranks < 3), ranks >= 3):
            gaps.attack(self._toward_class(5), pairs, "APGD-5 toward each class")

    def _estimate(self, gaps: Gaps, doubted: np.ndarray) -> np.ndarray:
        """Attacks these examples by finite differences. Returns those on which none were found."""
        if not doubted.any():
            return doubted

        def attack(steps: int, probes: int) -> APGD:
            options = {"steps": steps, "probes": probes, "targets": TARGETS, "loss": "margin"}
            return self._member(EstimatedAPGD, **options)

        verdicts, ranks = gaps.verdicts, np.arange(gaps.left.shape[1])
        if sum(each[0].size for each in verdicts.worst.point) <= self.FEW_PROBES:
            many = self.FEW_PROBES  # the same attack, with no second trace
        else:
            many = self.MANY_PROBES
        for steps, pairs in ((3, ranks < 1), (2, (ranks >= 1) & (ranks < 3)), (1, ranks >= 3)):
            label = "Finite differences toward each class"
            gaps.attack(attack(steps, self.FEW_PROBES), doubted[:, None] & pairs, label)
        among = doubted & gaps.had_gradient
        for steps, reach in self.ESTIMATED_ROUNDS:
            label = f"Finite differences, {steps} steps, on near misses"
            self._close_in(gaps, attack(steps, many), reach, label, among=among)
        return doubted & ~gaps.had_gradient

    def _close_in(
        self,
        gaps: Gaps,
        attack: APGD,
        reach: float,
        label: str,
        tries: int = 1,
        among: np.ndarray | None = None,
    ) -> int:
        """Attacks the pairs within `reach`, and then those a good way past the furthest break."""
        left, found = gaps.left.copy(), 0
        done = np.zeros_like(gaps.open) | (False if among is None else ~among[:, None])
        in_order = np.sort(left[gaps.open & ~done])
        batch_size = max(gaps.verdicts.predictor.batch_size // attack.rows_in_a_pass, 2)

        def reach_of(count: int) -> float:
            return float(in_order[:count].max(initial=0))

        reach = max(reach, reach_of(batch_size if tries == 1 else batch_size // 2))
        while (pairs := (left <= reach) & ~done & gaps.open).any():
            breaks = gaps.attack(attack, pairs, label, tries)
            done, found, furthest = done | pairs, found + len(breaks), breaks.max(initial=0)
            # Far out, pairs crowd together, and twice the distance would take in all of them.
            reach = max(reach, min(2 * furthest, reach_of(3 * np.sum(in_order <= furthest))))
        return found

    def _restart(self, gaps: Gaps) -> int:
        """The last few breaks come in only one run of five or ten, so the nearest get many."""
        found: list[int] = []
        attack = self._toward_class(50)
        while len(found) < self.MOST_RESTARTS and found[-2:] != [0, 0]:
            found.append(self._close_in(gaps, attack, 0.04, "Restarts on near misses", tries=4))
        return sum(found)

    def _cross_check(self, gaps: Gaps, queries: int) -> tuple[int, bool]:
        """Runs weaker attacks, which after sound gradients neither break nor come nearer.

        Returns their breaks, and whether Square came nearer often enough to win if it went on.
        """
        verdicts = gaps.verdicts
        broke = verdicts.run(self._member(FGSM)).broke
        if verdicts.predictor.is_random:  # random search cannot tell progress from noise
            return broke, False
        nearest = gaps.examples()[: verdicts.predictor.batch_size]
        square = verdicts.run(
            self._member(Square, queries=queries), nearest, label="Square on near misses"
        )
        leads = np.sum(square.nearer > 1e-3 * gaps.gap[nearest, 0])
        return broke + square.broke, leads >= max(2, 0.02 * len(nearest))

    def _escalate(self, gaps: Gaps, in_full: bool) -> None:
        """AutoAttack's members, from the nearest examples outward until they find no more."""
        predictor = gaps.verdicts.predictor
        for attack in self._standard():
            if not (predictor.is_random and isinstance(attack, Square)):
                self._outward(gaps, attack, len(gaps.left) if in_full else predictor.batch_size)

    def _outward(self, gaps: Gaps, attack: Attack, size: int) -> None:
        """Attacks the nearest `size` survivors, then twice as many, until a round finds none."""
        verdicts, queue = gaps.verdicts, gaps.examples()
        while len(queue):
            rows, queue, size = queue[:size], queue[size:], 2 * size
            # Restarts fill a batch at no more cost than padding.
            repeats = max(verdicts.predictor.batch_size // len(rows), 1)
            if not verdicts.run(attack, np.tile(rows, repeats)).broke:
                break

    def _search_blind(self, gaps: Gaps, is_flat: np.ndarray) -> None:
        """For a model with no gradient anywhere."""
        verdicts = gaps.verdicts
        surprises, square_leads = self._cross_check(gaps, queries=1000)
        if surprises <= 1 and not np.any(is_flat & verdicts.robust):
            if square_leads:
                self._outward(gaps, self._member(Square), self.FEW_ROWS)
            return
        for _ in range(self.MOST_RESTARTS):
            before = len(verdicts.survivors)
            if verdicts.run(self._member(Square)).broke <= 0.01 * before:
                break
        # Left to itself, random search keeps to whichever wrong class it meets first.
        verdicts.run(self._member(Square, queries=1000, targets=3))
