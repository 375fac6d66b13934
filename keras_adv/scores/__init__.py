"""A model as an attack sees it: its logits, the losses on them, and the checks of both."""

from keras_adv.backend import Tensor, Tree
from keras_adv.scores.view import Model, ModelView

__all__ = ["logits"]


def logits(model: Model, x: Tree, outputs: str | None = None) -> Tensor:
    """Runs a model with one output as `predict` does.

    Args:
        model: A Keras model, or any function of the inputs.
        x: A batch of tensors.
        outputs: `"logits"` or `"probabilities"`; worked out by default.

    Returns:
        The logits behind the output, whatever activation the model ends in.

    Example:
        >>> logits = ka.scores.logits(model, x)
    """
    return ModelView.of(model).scores(x, outputs).logits()
