"""The user's own classifier, which has the last word on every example."""

import collections
from typing import Any

import keras
import numpy as np

from keras_adv.arrays import batches
from keras_adv.backend import Tree
from keras_adv.scores import reading, tasks

REPEATS = 9  # runs of a random model behind each verdict


class Predictor:
    """`random` is the stream of a whole evaluation."""

    def __init__(
        self, model: Any, x: Tree, outputs: str | None, batch_size: int, seed: Any
    ) -> None:
        self.model, self.outputs, self.batch_size = model, outputs, batch_size
        self.random, x = batches.random_stream(seed), batches.take(x, slice(batch_size))
        reading.drop_stale_traces(model, x, outputs, batch_size)
        self.output = self._read(x)[0]
        self.classes = max(self.output.shape[-1], 2)
        self.is_random = reading.is_random(model, x, outputs, batch_size, self._seed())
        if not self.is_random:
            tasks.check_predict(model, x, outputs, batch_size)

    def is_transfer(self, attack: Any) -> bool:
        """Whether an attack makes its examples on another model."""
        return attack.model is not None and attack.model is not self.model

    def _seed(self) -> int:
        return int(self.random.integers(2**30))

    def _read(self, x: Tree) -> tuple[np.ndarray, np.ndarray]:
        found = reading.read(self.model, x, self.outputs, self.batch_size, self._seed())
        outputs, logits = keras.tree.flatten(found.outputs), keras.tree.flatten(found.logits)
        if len(outputs) > 1 or outputs[0].ndim > 2:
            raise ValueError(
                "Expected a classifier with one label for each example. Received: outputs of "
                f"shape {[each.shape[1:] for each in outputs]}. Evaluate one head at a time, or "
                "use `AdversarialModel.evaluate` with your own metrics."
            )
        return outputs[0].reshape(len(outputs[0]), -1), logits[0].reshape(len(logits[0]), -1)

    def labels(self, y: Tree) -> np.ndarray:
        """Class indices from sparse, column or one-hot labels."""
        y = keras.tree.flatten(y)[0]
        tasks.check_labels(y, self.output)
        if y.size == len(y):
            return y.reshape(-1).astype("int32")
        if y.shape[1:] != self.output.shape[1:] or not np.allclose(y.sum(1), 1, atol=0.01):
            raise ValueError(
                "Expected one label for each example, as an index or one-hot. Received: labels of "
                f"shape {y.shape[1:]} that are neither. Multi-label models cannot be scored here."
            )
        return y.argmax(1).astype("int32")

    def runs(self, x: Tree) -> tuple[np.ndarray, np.ndarray]:
        """The classes given in each run (-1 for a non-finite output), and the mean logits."""
        answers, all_logits = [], []
        for _ in range(REPEATS if self.is_random else 1):
            outputs, logits = self._read(x)
            if logits.shape[1] == 1:
                logits = np.concatenate([np.zeros_like(logits), logits], axis=1)
            chosen = (outputs if outputs.shape[1] > 1 else logits).argmax(1)
            answers.append(np.where(np.isfinite(outputs).all(1), chosen, -1))
            all_logits.append(logits)
        return np.array(answers), np.mean(all_logits, axis=0)

    def predict(self, x: Tree) -> tuple[np.ndarray, np.ndarray]:
        """The commonest class, and the mean logits."""
        answers, logits = self.runs(x)
        if not self.is_random:
            return answers[0], logits
        return np.array([collections.Counter(e).most_common(1)[0][0] for e in answers.T]), logits
