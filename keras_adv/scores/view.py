"""A model as an attack sees it: run with no side effects, with its logits laid bare."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Key, Tree, backend, internals, kernels
from keras_adv.scores import precision, prediction
from keras_adv.scores.activations import Activations
from keras_adv.scores.outputs import Loss, Scores

type Model = keras.Layer | Callable[..., Tree]


@dataclasses.dataclass(frozen=True, eq=False)
class ModelView:
    """Calling it gives the model's outputs, and changes nothing in the model."""

    model: Any  # a Keras model, or any function of the inputs
    loss: Loss | None = None  # what to maximise where the attack names no loss
    training: bool | None = None  # the mode of the call; by default it runs as in `predict`
    draws: int = 1  # runs to average, for a model that is random at inference
    judges: bool = False  # whether attacks must return their worst iterate, and not the last
    key: Key = None  # the source of an attack's randomness, in place of its own seed
    # TensorFlow never frees a custom gradient or XLA's code, so short jobs go without them.
    is_lasting: bool = True
    loans: precision.Loans | None = None  # set once only input gradients are asked for

    @classmethod
    def of(cls, model: Model) -> "ModelView":
        return model if isinstance(model, cls) else cls(model)

    def for_gradients(self, dtype: str | None) -> "ModelView":
        """The same model in this precision, for gradients with respect to its input alone."""
        return dataclasses.replace(self, loans=precision.loans(self.model, dtype))

    def __call__(self, x: Tree, training: bool = False, key: Key = None) -> Tree:
        """`key` reseeds whatever is random in the model."""
        states = [] if key is None else internals.seed_states(self.model)
        seeds = [
            (state, ops.cast(2**24 * backend.uniform(backend.fold_in(key, n), (2,)), state.dtype))
            for n, state in enumerate(states)
        ]
        is_cheaper = self.loans is not None and (self.is_lasting or backend.NAME == "jax")
        with (
            internals.scratch_scope(seeds),
            precision.applied(self.loans or []),
            kernels.cheaper_gradients() if is_cheaper else contextlib.nullcontext(),
        ):
            if self.training is None:
                return prediction.predicted(self.model, x)
            return prediction.called(self.model, x, self.training)

    def scores(self, x: Tree, outputs: str | None = None, key: Key = None) -> Scores:
        if self.draws == 1 or key is None:
            # In training mode the attack meets the very dropout that the training pass will.
            return self._draw(x, outputs, None if self.training else key)
        draws = [self._draw(x, outputs, each).logits() for each in backend.split(key, self.draws)]
        return Scores(sum(draws) / self.draws, Activations("logits"))

    def _draw(self, x: Tree, outputs: str | None, key: Key) -> Scores:
        activations = Activations(outputs)
        with activations.recording():
            found = self(x, key=key)
        return Scores(found, activations, lambda: self(rows.without_gradient(x), key=key))
