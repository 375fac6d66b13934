"""Callbacks that measure, ramp, guard and draw."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import files
from keras_adv.arrays import batches
from keras_adv.arrays.sources import Data
from keras_adv.attacks.base import Attack
from keras_adv.attacks.pgd import PGD
from keras_adv.backend import Tree, internals
from keras_adv.backend.internals import optimizers
from keras_adv.evaluation import findings
from keras_adv.evaluation.evaluate import Evaluation
from keras_adv.evaluation.report import Report
from keras_adv.scores.reading import read
from keras_adv.threats.threat import check_size
from keras_adv.training.model import AdversarialModel


def _plain(model: keras.Model) -> keras.Model:
    return model.plain() if isinstance(model, AdversarialModel) else model


def _adversarial(callback: keras.callbacks.Callback) -> AdversarialModel:
    if not isinstance(callback.model, AdversarialModel):
        raise TypeError(
            f"{type(callback).__name__} steers the training attack, so it needs an "
            f"AdversarialModel. Received: {type(callback.model).__name__}"
        )
    return callback.model


def _score(
    model: keras.Model,
    data: Any,
    attack: Any,
    batch_size: int | None = None,
    steps: int | None = None,
) -> Report:
    x, y = data[:2] if isinstance(data, tuple | list) else (data, None)
    with internals.compiled_like(_plain(model), model):
        return Evaluation(_plain(model), x, y, attack, batch_size, steps).report(probe=False)


class AdversarialAccuracy(keras.callbacks.Callback):
    """Logs `clean_accuracy` and `robust_accuracy` after each epoch, for any Keras classifier.

    List it before the callbacks that should see these figures, and give those `mode="max"`.

    Args:
        data: `(x, y)`, or a dataset that can be read again each epoch.
        attack: An attack or ensemble, or a list of them.
        batch_size: Chosen from the size of the input by default.
        steps: How many batches to read each epoch. A dataset that never ends needs it.

    Example:
        >>> callback = ka.AdversarialAccuracy((x, y), ka.PGD(0.1))
    """

    def __init__(
        self,
        data: Data,
        attack: Attack | Sequence[Attack],
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> None:
        super().__init__()
        self.data, self.attack, self.batch_size, self.steps = data, attack, batch_size, steps

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        report = _score(self.model, self.data, self.attack, self.batch_size, self.steps)
        doubts = [each for each in report.findings if each.code != "chance_accuracy"]
        findings.warn(doubts, "`robust_accuracy`")
        logs.update(clean_accuracy=report.clean_accuracy, robust_accuracy=report.robust_accuracy)


class EpsilonRamp(keras.callbacks.Callback):
    """Raises the training attack's epsilon from 0 to its full value, step by step.

    Validation, other callbacks and saved models use the full epsilon throughout.

    Args:
        epochs: How long the ramp lasts; it may be a fraction. While the length of an epoch is
            unknown, epsilon rises once an epoch.

    Example:
        >>> callback = ka.EpsilonRamp(epochs=2)
    """

    def __init__(self, epochs: float = 1.0) -> None:
        super().__init__()
        if not 0 < epochs < math.inf:
            raise ValueError(f"Expected `epochs` to be above 0. Received: {epochs!r}")
        self.epochs = epochs

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        rise = 1 / (self.epochs * steps) if steps else 0.0
        share = epoch / self.epochs + rise if steps else (epoch + 1) / self.epochs
        _adversarial(self).ramp.assign([min(share, 1.0), rise])


class CollapseGuard(keras.callbacks.Callback):
    """Undoes a collapse of robustness, which a cheap training attack can hide.

    After each epoch it runs a stronger attack on held-out examples. If the figure has fallen far
    below its best, or far below that under the training attack, it restores the best weights and
    optimizer state, strengthens the training attack, says so, and lets training go on. It logs
    `guard_accuracy`, and `collapsed` as 1 or 0. List it first, so that no other callback saves a
    collapsed model; `val_` figures of such an epoch describe the weights that were thrown away.

    Args:
        data: Held-out `(x, y)`, or a dataset that can be read again. A few hundred examples
            will do.
        attack: By default PGD-20 in the training attack's threat model.
        tolerance: The fall in accuracy that counts as a collapse. A fall that chance could
            explain on so few examples never does.

    Attributes:
        collapses: The epochs, from 0, that were undone.

    Example:
        >>> callback = ka.CollapseGuard((x, y))
    """

    def __init__(self, data: Data, attack: Attack | None = None, tolerance: float = 0.1) -> None:
        super().__init__()
        check_size("tolerance", tolerance)
        self.data, self.attack, self.tolerance = data, attack, tolerance
        self._count = 1  # of examples, known once they have been scored
        self.collapses: list[int] = []

    def on_train_begin(self, logs: Any = None) -> None:
        """The starting weights are the first good ones, which covers fine-tuning and resuming."""
        model = _adversarial(self)
        if model.built and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self._best = 0.0
        self._saved: dict[int, np.ndarray] = {}
        self.on_train_batch_begin(0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # On TensorFlow a model that is not built yet has no weights until its first step.
        if not self._saved and self.model.optimizer.built:
            self._best, self._saved = self._measure(self.model), self._snapshot(self.model)

    def _measure(self, model: AdversarialModel) -> float:
        attack = self.attack or PGD(steps=20, **{**model.attack.shared_keywords(), "seed": 0})
        report = _score(model, self.data, attack)
        self._count = len(report.robust)
        doubts = [each for each in report.findings if each.code == "false_gradients"]
        findings.warn(doubts, "`guard_accuracy`")
        # One answer for everything is as robust as it is useless.
        is_constant = any(each.code == "constant_predictions" for each in report.findings)
        return 0.0 if is_constant else report.robust_accuracy

    def _seems(self, model: AdversarialModel) -> float:
        """Accuracy under the training attack."""
        if not model.attack.stays_within_epsilon:
            return 0.0
        attack = model.attack.replace(loss=model.attack.loss or "crossentropy", seed=0)
        return _score(model, self.data, attack).robust_accuracy

    def _snapshot(self, model: AdversarialModel) -> dict[int, np.ndarray]:
        variables = [*model.weights, *model.optimizer.variables]
        return {id(each): np.array(ops.convert_to_numpy(each)) for each in variables}

    def _restore(self, model: AdversarialModel) -> None:
        # These go on, so that a schedule still ends where the run does.
        running = set(map(id, optimizers.clock(model.optimizer)))
        for variable in [*model.weights, *model.optimizer.variables]:
            if id(variable) not in running:
                variable.assign(self._saved[id(variable)])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        model = _adversarial(self)
        self.on_train_batch_begin(0)
        accuracy = self._measure(model)
        tolerance = max(self.tolerance, 1 / math.sqrt(self._count))
        expected = max(self._best, self._seems(model) - tolerance)
        collapsed = expected - accuracy > tolerance
        logs.update(guard_accuracy=accuracy, collapsed=float(collapsed))
        if collapsed:
            self.collapses.append(epoch)
            self._restore(model)
            model.attack = stronger(model.attack)
            warnings.warn(
                f"Robustness collapsed in epoch {epoch + 1}, to {accuracy:.1%}. Restored the last "
                f"good weights ({self._best:.1%}); training goes on with {model.attack.label}.",
                stacklevel=2,
            )
        elif accuracy >= self._best:
            self._best, self._saved = accuracy, self._snapshot(model)


def stronger(attack: Any) -> PGD:
    """PGD in the same threat model with twice the steps, and four at least."""
    steps = max(2 * getattr(attack, "length", 5), 4)
    return PGD(steps=min(steps, max(steps // 2, 40)), loss=attack.loss, **attack.shared_keywords())


class ExampleGrid(keras.callbacks.Callback):
    """After each epoch, draws a few images beside their noise and their attacked twins.

    Args:
        data: `(x, y)`, images and their labels. The first eight are drawn.
        attack: By default an `AdversarialModel`'s validation attack.
        folder: Where `epoch_001.png` and so on are written.
        class_names: For the titles.

    Example:
        >>> callback = ka.ExampleGrid((x, y), folder="grids")
    """

    MOST_IMAGES = 8

    def __init__(
        self,
        data: Tree,
        attack: Attack | None = None,
        folder: str | os.PathLike[str] = "example_grids",
        class_names: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.x, self.y = batches.take(batches.as_arrays(*data[:2]), slice(self.MOST_IMAGES))
        self.attack, self.folder, self.class_names = attack, Path(folder), class_names

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        from keras_adv import plots  # Matplotlib is slow to load
        from keras_adv.plots.images import as_pictures

        model, attack = _plain(self.model), self.attack or _adversarial(self).validation_attack
        images = [self.x, attack.generate(model, self.x, self.y, verbose=False)]
        labels = [read(model, each, attack.outputs, self.MOST_IMAGES).labels for each in images]
        names = dict(enumerate(self.class_names or ()))
        titles = [
            [str(names.get(n, n)) for n in each.astype(int).ravel().tolist()] for each in labels
        ]
        clean, attacked = as_pictures(np.array(images))
        figure = plots.comparison(clean, attacked, list(zip(*titles)))
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(self.folder / f"epoch_{epoch + 1:03}.png") as draft:
            figure.savefig(draft)
