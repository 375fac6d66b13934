"""What adversarial training minimises."""

import functools
from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from keras_adv import arguments
from keras_adv.arrays import rows
from keras_adv.backend import Tensor, Tree
from keras_adv.scores import losses
from keras_adv.scores.outputs import Loss, Scores, class_targets, classes_last
from keras_adv.threats.threat import check_size


class Pass:
    """The model's answer to the clean rows of a batch, or to their attacked twins.

    Attributes:
        x, y, sample_weight, outputs: As `compute_loss` gets them.
        loss: The model's own loss on these rows, without regularisers.
        logits, targets: For a classifier with one output: float32 logits and one-hot labels,
            with the classes last. A yes-or-no logit z is given as two classes, (0, z).
    """

    def __init__(self, data: Tree, scores: Scores, compute_loss: Callable[..., Tensor]) -> None:
        self.x, self.y, self.sample_weight = data
        self.outputs, self._scores, self._compute_loss = scores.outputs, scores, compute_loss

    @functools.cached_property
    def loss(self) -> Tensor:
        return self._compute_loss(self.x, self.y, self.outputs, self.sample_weight)

    @property
    def logits(self) -> Tensor:
        return _class_logits(self._scores)

    @property
    def targets(self) -> Tensor:
        y = keras.tree.flatten(self.y)[0]
        return class_targets(y, self._scores.logits(), _is_binary(self._scores))

    def mean(self, values: Tensor) -> Tensor:
        """Reduces a value for each example as Keras reduces a loss: weights, replicas and all."""
        weight = keras.tree.flatten(self.sample_weight)[0]
        while len(values.shape) > (1 if weight is None else len(weight.shape)):
            values = ops.mean(values, axis=-1)
        mean = _Mean("mean", dtype="float32")(values, values, weight)
        return ops.cast(mean, keras.config.floatx())


class _Mean(keras.losses.Loss):
    def call(self, _: Tensor, values: Tensor) -> Tensor:
        return values


def _is_binary(scores: Scores) -> bool:
    return scores.kind(keras.tree.flatten(scores.outputs)[0]) == "sigmoid"


def _class_logits(scores: Scores) -> Tensor:
    return classes_last(scores.logits(), _is_binary(scores))


def _divergence(clean: Tensor, adversarial: Tensor) -> Tensor:
    """KL(clean || adversarial), from logits."""
    clean, adversarial = ops.log_softmax(clean), ops.log_softmax(adversarial)
    return ops.sum(ops.exp(clean) * (clean - adversarial), axis=-1)


class _Drift:
    """The cross-entropy to the clean answer, which differs from the divergence by a constant."""

    is_stock = True

    def __init__(self, shares: Tensor) -> None:
        self.shares = shares

    def __call__(self, _: Tree, scores: Scores) -> Tensor:
        return rows.total(losses.crossentropy(_class_logits(scores), self.shares))


class Objective(arguments.Fixed):
    """The base of all objectives. A new one overrides `loss`, and perhaps `attack_loss`.

    Args:
        weight_perturbation: If not 0, the loss is taken at the worst weights within this share
            of each kernel's norm (adversarial weight perturbation; Wu et al., 2020, use 0.005).

    Example:
        >>> class Madry(ka.Objective):
        ...     def loss(self, clean, adversarial):
        ...         return adversarial.loss
    """

    weight_perturbation = 0.0

    def __init__(self, *, weight_perturbation: float = 0.0) -> None:
        check_size("weight_perturbation", weight_perturbation)
        self.weight_perturbation = weight_perturbation

    def loss(self, clean: Pass, adversarial: Pass) -> Tensor:
        """The scalar to minimise. The model's regularisers are added to it, once."""
        raise NotImplementedError(f"{type(self).__name__} must implement `loss`.")

    def attack_loss(self, clean: Callable[[], Scores]) -> Loss | None:
        """What the training attack maximises; `None` is the compiled loss.

        `clean()` runs the model on the clean batch.
        """
        return None

    def check(self, attack: Any) -> None:
        """Raises if `attack` cannot serve this objective."""

    def get_config(self) -> dict[str, Any]:
        return arguments.to_config(arguments.recall(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**arguments.from_config(config))


@keras.saving.register_keras_serializable("keras_adv")
class Mix(Objective):
    """Trains on the batch with a random `ratio` of its rows attacked. 1 is Madry's method.

    Args:
        ratio: The share of each batch, from 0 to 1.
        weight_perturbation: As for `Objective`.

    Example:
        >>> objective = ka.Mix(1.0)
    """

    def __init__(self, ratio: float = 0.5, *, weight_perturbation: float = 0.0) -> None:
        super().__init__(weight_perturbation=weight_perturbation)
        if not 0 <= ratio <= 1:
            raise ValueError(f"Expected `ratio` from 0 to 1. Received: {ratio!r}")
        self.ratio = float(ratio)

    def loss(self, clean: Pass, adversarial: Pass) -> Tensor:
        # Training replaces rows and needs no such sum; validation has both versions of each row.
        shares = ((1 - self.ratio, clean), (self.ratio, adversarial))
        return sum(share * part.loss for share, part in shares if share)


@keras.saving.register_keras_serializable("keras_adv")
class Additive(Objective):
    """The clean loss plus `multiplier` times the adversarial, as in Neural Structured Learning.

    Args:
        multiplier: The weight of the adversarial loss.
        weight_perturbation: As for `Objective`.

    Example:
        >>> objective = ka.Additive(1.0)
    """

    def __init__(self, multiplier: float = 0.2, *, weight_perturbation: float = 0.0) -> None:
        super().__init__(weight_perturbation=weight_perturbation)
        check_size("multiplier", multiplier)
        self.multiplier = multiplier

    def loss(self, clean: Pass, adversarial: Pass) -> Tensor:
        return clean.loss + self.multiplier * adversarial.loss


@keras.saving.register_keras_serializable("keras_adv")
class TRADES(Objective):
    """The clean loss plus `beta` times KL(clean || adversarial) (Zhang et al., 2019).

    Args:
        beta: The weight of the divergence.
        weight_perturbation: As for `Objective`.

    Example:
        >>> objective = ka.TRADES(beta=3)
    """

    def __init__(self, beta: float = 6.0, *, weight_perturbation: float = 0.0) -> None:
        super().__init__(weight_perturbation=weight_perturbation)
        check_size("beta", beta)
        self.beta = beta

    def loss(self, clean: Pass, adversarial: Pass) -> Tensor:
        return clean.loss + self.beta * clean.mean(_divergence(clean.logits, adversarial.logits))

    def attack_loss(self, clean: Callable[[], Scores]) -> Loss:
        return _Drift(ops.stop_gradient(ops.softmax(_class_logits(clean()))))

    def check(self, attack: Any) -> None:
        if attack.starts_at_input and attack.loss is None:
            raise ValueError(
                "TRADES needs an attack with a random start: its divergence has no gradient at "
                "the clean input. Pass `random_start=True`."
            )


@keras.saving.register_keras_serializable("keras_adv")
class MART(Objective):
    """Misclassification-aware adversarial training (Wang et al., 2020).

    Args:
        beta: The weight of the divergence on doubtful examples.
        weight_perturbation: As for `Objective`.

    Example:
        >>> objective = ka.MART(weight_perturbation=0.005)
    """

    def __init__(self, beta: float = 6.0, *, weight_perturbation: float = 0.0) -> None:
        super().__init__(weight_perturbation=weight_perturbation)
        check_size("beta", beta)
        self.beta = beta

    def loss(self, clean: Pass, adversarial: Pass) -> Tensor:
        logits, targets = adversarial.logits, clean.targets
        rival = losses.top_class(logits - losses.FAR * losses.top_class(targets))
        # -log(1 - p[rival]), without rounding p[rival] to 1.
        boost = ops.logsumexp(logits, axis=-1) - ops.logsumexp(logits - losses.FAR * rival, axis=-1)
        doubt = 1 - ops.sum(ops.softmax(clean.logits) * targets, axis=-1)
        drift = _divergence(clean.logits, logits)
        return adversarial.loss + clean.mean(boost + self.beta * drift * doubt)
