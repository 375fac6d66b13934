"""What every attack shares: a threat model, `perturb`, `generate`, and life as a layer."""

import contextlib
import contextvars
import dataclasses
from typing import Any, Self

import keras
from keras import ops

from keras_adv import arguments, batches, internals, losses, padding, prediction, traces
from keras_adv.attacks.adversary import Adversary
from keras_adv.backend import Tensor, Tree
from keras_adv.scores import Victim
from keras_adv.threat import Threat, attacked, with_attacked

_epsilon_scale: contextvars.ContextVar[Tensor] = contextvars.ContextVar("scale", default=None)


def scaled_epsilon(factor: Tensor) -> contextlib.AbstractContextManager[Tensor]:
    """Within this block, every attack's `threat` and `epsilon` are `factor` times their own."""
    return internals.holding(_epsilon_scale, factor)


class Attack(Adversary, keras.layers.Layer):
    """The base of all attacks. A new one overrides `perturb`.

    Args:
        epsilon: The budget, in the units of the model's input.
        norm: `"inf"`, `2`, or (for FGSM and PGD) `1`.
        bounds: The valid range of the input as `(low, high)`, or `None`.
        mask: True for the features that may change.
        targeted: Whether `y` is the class to reach, and not the truth.
        loss: What to maximise: `"margin"`, `"crossentropy"`, `"dlr"`, a Keras loss or a function.
            By default the compiled loss in training, and the margin elsewhere.
        outputs: `"logits"` or `"probabilities"`; worked out by default.
        seed: The same seed gives the same result on one backend.
        model: The model that examples are made on: as a layer, or to be tried on another one.
        precision: `"bfloat16"` runs the model's hidden Dense and convolution layers in that type
            during the attack, which is faster on hardware that has it.
    """

    kind = "other"  # as a stage of an evaluation
    norms: tuple[str | int, ...] = ("inf", 2, 1)
    stays_within_epsilon = True
    starts_at_input = False
    runs_in_pieces = False

    def __init__(
        self,
        epsilon: Any,
        *,
        norm: str | int = "inf",
        bounds: Any = (0.0, 1.0),
        mask: Any = None,
        targeted: bool = False,
        loss: Any = None,
        outputs: str | None = None,
        seed: int | None = None,
        model: keras.Layer | None = None,
        precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        for name in sorted({"dtype", "autocast", "trainable"} & set(kwargs)):
            raise arguments.Unused(name, "an attack has no weights, and works in float32")
        # A mixed policy would round small perturbations away.
        super().__init__(**{"dtype": "float32", "autocast": False, **kwargs})
        self._threat = Threat(epsilon, norm, bounds, mask)
        if self._threat.norm not in self.norms:
            raise ValueError(
                f"Expected `norm` to be one of {self.norms} for {type(self).__name__}. "
                f"Received: {norm!r}"
            )
        if outputs not in (None, "logits", "probabilities"):
            raise ValueError(
                f'Expected `outputs` to be "logits", "probabilities" or None. Received: {outputs!r}'
            )
        if precision not in (None, "bfloat16"):
            raise ValueError(
                f'Expected `precision` to be "bfloat16" or None. Received: {precision!r}'
            )
        losses.check(loss)
        if model is not None and not isinstance(model, keras.Layer):
            raise TypeError(f"Expected `model` to be a Keras model. Received: {model!r}")
        self.targeted, self.loss, self.outputs, self.seed = targeted, loss, outputs, seed
        self.model, self.precision = model, precision
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True
        self.built = model is None or model.built

    @property
    def threat(self) -> Threat:
        factor = _epsilon_scale.get()
        return self._threat if factor is None else self._threat.scaled(factor)

    @property
    def epsilon(self) -> Any:
        return self.threat.epsilon

    @property
    def norm(self) -> str | int:
        return self._threat.norm

    @property
    def bounds(self) -> Any:
        return self._threat.bounds

    @property
    def mask(self) -> Any:
        return self._threat.mask

    def shared_keywords(self) -> dict[str, Any]:
        """The keywords that give another attack this one's threat model."""
        fields = dataclasses.fields(Threat)
        threat = {field.name: getattr(self._threat, field.name) for field in fields}
        return {**threat, "outputs": self.outputs, "seed": self.seed}

    def perturb(self, m: Any, x: Tree, y: Tree = None) -> Tree:
        """Attacks the model `m` at the tensors `x`, eagerly or inside a compiled graph.

        With `y=None` it attacks the model's own predictions.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `perturb(m, x, y)`.")

    def block_attack(self, m: Any, batch_size: int) -> batches.BlockAttack:
        attack = self if self.seed is None else self.replace()
        victim = Victim(m)
        target = victim if prediction.is_more_than_call(m) else m

        def attack_batch(x: Tree, y: Tree) -> list[Tensor]:
            return attacked(padding.restored(victim, x, attack.perturb(target, x, y)))

        perturb = traces.compiled(m, attack_batch, writes=attack.variables)
        return lambda x, y, bar: batches.map_batches(perturb, (x, y), batch_size, bar)

    def call(self, x: Tree, y: Tree = None, training: bool = False) -> Tree:
        if self.model is None:
            raise ValueError("To use an attack as a layer, bind it with `model=...`.")
        if not training:
            return x
        # As with `GaussianNoise`, gradients pass through to the layers before.
        clean = [ops.cast(each, "float32") for each in attacked(x)]
        moved = attacked(self.perturb(self.model, x, y))
        return with_attacked(x, [new + (c - ops.stop_gradient(c)) for c, new in zip(clean, moved)])

    def compute_output_spec(self, x: Tree, *args: Any, **kwargs: Any) -> Tree:
        if self.model is not None and not self.model.built:
            self.model(x)
        return keras.tree.map_structure(
            lambda each: internals.KerasTensor(each.shape, each.dtype), x
        )

    def get_config(self) -> dict[str, Any]:
        # Keras marks an object as shared from the second time that it is serialised. Without the
        # mark, a graph that also holds the bound model would load two copies of it.
        keras.saving.serialize_keras_object(self.model)
        return arguments.to_config({**arguments.recall(self), "name": self.name})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        keywords = arguments.from_config(config)
        name = keywords.pop("name")  # a subclass's constructor may not take one
        attack = arguments.made_from_file(cls, keywords)
        attack.name = name
        return attack


def check_for_true_labels(attack: Any, name: str, judges: bool) -> None:
    """Raises unless `attack` suits labels that are the truth and, if it `judges`, a verdict."""
    if not isinstance(attack, Attack):
        raise TypeError(
            f"Expected `{name}` to be an attack such as `PGD(0.1)`; the ensembles are only for "
            f"`keras_adv.evaluate` and `generate`. Received: {attack!r}"
        )
    if attack.targeted:
        raise ValueError(
            f"Expected `{name}` with `targeted=False`: here `y` is the truth, so a targeted attack "
            "would help the model."
        )
    if judges and not attack.stays_within_epsilon:
        raise ValueError(
            f"{attack.label} leaves the epsilon ball by design, so it is for training only. "
            "Measure with `PGD` or `Cascade`."
        )
