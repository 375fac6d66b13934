"""What every attack shares: a threat model, `perturb`, `generate`, and life as a layer."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable
from typing import Any, Self, TypedDict

import keras
import numpy as np
from keras import ops

from keras_adv import arguments, columns
from keras_adv.arrays import batches
from keras_adv.arrays.sources import Data, Source, in_order
from keras_adv.backend import Tensor, Tree, patching
from keras_adv.scores import heads, padding, prediction, tasks, traces
from keras_adv.scores.view import Model, ModelView
from keras_adv.threats.inputs import Point, perturbable, with_perturbed
from keras_adv.threats.threat import Bounds, ByFeature, Threat, scaled

_epsilon_scale: contextvars.ContextVar[Tensor] = contextvars.ContextVar("scale", default=None)


def scaled_epsilon(factor: Tensor) -> contextlib.AbstractContextManager[Tensor]:
    """Within this block, every attack's `threat` and `epsilon` are `factor` times their own."""
    return patching.holding(_epsilon_scale, factor)


class Shared(TypedDict, total=False):
    """The keywords of `Attack`, which take the place of `**shared` in a subclass's signature."""

    norm: str | int
    bounds: Bounds
    mask: ByFeature | None
    targeted: bool
    loss: str | Callable[..., Tensor] | None
    outputs: str | None
    seed: int | None
    model: keras.Layer | None
    precision: str | None
    name: str | None


class Attack(arguments.Fixed, keras.layers.Layer):
    """The base of all attacks. A new one overrides `perturb`, or is an `IterativeAttack`.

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
        name: Its name as a layer.

    Example:
        >>> class Brighten(ka.Attack):
        ...     def perturb(self, model, x, y=None):
        ...         return ops.minimum(x + self.epsilon, 1.0)
    """

    norms: tuple[str | int, ...] = ("inf", 2, 1)
    kind = "other"  # in an evaluation: or "gradient", "one step", "black box" or "ensemble"
    stays_within_epsilon = True
    starts_at_input = False
    _settings = frozenset({"steps", "restarts", "targets"})

    def __init__(
        self,
        epsilon: ByFeature,
        *,
        norm: str | int = "inf",
        bounds: Bounds = (0.0, 1.0),
        mask: ByFeature | None = None,
        targeted: bool = False,
        loss: str | Callable[..., Tensor] | None = None,
        outputs: str | None = None,
        seed: int | None = None,
        model: keras.Layer | None = None,
        precision: str | None = None,
        name: str | None = None,
    ) -> None:
        # A mixed policy would round small perturbations away.
        super().__init__(dtype="float32", autocast=False, name=name)
        self._threat = Threat(epsilon, norm, bounds, mask)
        arguments.check_choice("norm", self.norm, self.norms, f" for {type(self).__name__}")
        arguments.check_choice("outputs", outputs, ("logits", "probabilities", None))
        arguments.check_choice("precision", precision, ("bfloat16", None))
        heads.check(loss)
        if model is not None and not isinstance(model, keras.Layer):
            raise TypeError(f"Expected `model` to be a Keras model. Received: {model!r}")
        self.targeted, self.loss, self.outputs, self.seed = targeted, loss, outputs, seed
        self.model, self.precision = model, precision
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True
        self.built = model is None or model.built

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        *own, last = (signature := inspect.signature(cls.__init__)).parameters.values()
        if (last.name, last.kind) == ("shared", last.VAR_KEYWORD):
            shared = list(inspect.signature(Attack.__init__).parameters.values())[2:]
            own += [each for each in shared if each.name not in signature.parameters]
            vars(cls.__init__)["__signature__"] = signature.replace(parameters=own)

    @property
    def threat(self) -> Threat:
        factor = _epsilon_scale.get()
        return self._threat if factor is None else self._threat.scaled(factor)

    epsilon = property(lambda self: self.threat.epsilon)
    norm = property(lambda self: self._threat.norm)
    bounds = property(lambda self: self._threat.bounds)
    mask = property(lambda self: self._threat.mask)

    @property
    def label(self) -> str:
        """The name in a report."""
        return type(self).__name__

    @property
    def trusts_gradient(self) -> bool:
        """Whether an evaluation must test the gradient on its behalf."""
        return self.kind not in ("black box", "ensemble")

    def perturb(self, model: Model, x: Tree, y: Tree = None) -> Tree:
        """Attacks one batch, eagerly or inside a compiled graph.

        Args:
            model: A Keras model, or any function of the inputs.
            x: Tensors, as the model takes them.
            y: Their labels; by default the model's own predictions.

        Returns:
            `x`, attacked.

        Example:
            >>> x_adv = ka.FGSM(0.1).perturb(model, x, y)
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `perturb(model, x, y)`.")

    def generate(
        self,
        model: Model,
        x: Data,
        y: Tree = None,
        batch_size: int | None = None,
        verbose: bool | str = "auto",
        steps: int | None = None,
    ) -> Tree:
        """Attacks data of any length, in compiled batches.

        Args:
            model, x, y, batch_size, verbose, steps: As for `keras_adv.evaluate`. With no labels,
                the model's own predictions are attacked.

        Returns:
            Each example's most harmful input, as NumPy arrays in the structure of `x`.

        Example:
            >>> x_adv = ka.PGD(0.1).generate(model, x, y)
        """
        source = Source(x, y, batch_size, steps)
        if source.first is None:
            if source.arrays is None:
                raise ValueError("The dataset has no examples.")
            return with_perturbed(source.arrays, batches.float_copies(perturbable(source.arrays)))
        attack, model = self.for_columns(source.column_names), self.model or model
        results: list[Tree] = []
        places, for_size = [], {}
        with batches.progress(source.total, self.label, verbose) as bar:
            for x, y, rows in source.blocks(
                lambda x: attack.threat.check(x, padding.values(model))
            ):
                size = source.batch_size(x)
                if (
                    not results and getattr(self, "steps", None) != 0
                ):  # with no step, it needs no labels
                    tasks.check_task(model, x, y, self.loss, self.outputs, size)
                if size not in for_size:
                    for_size[size] = attack.for_blocks(model, size)
                found = batches.float_copies(perturbable(x))
                for result, new in zip(found, for_size[size](x, y, bar)):
                    # Where nothing moved, float64 data keeps its last digits.
                    np.copyto(result, new, where=new != result.astype("float32", copy=False))
                results.append(with_perturbed(x, found))
                places.append(rows)
        return in_order(results, places)

    def replace(self, **changes: Any) -> Self:
        """Settings cannot be assigned, so this makes a copy with others.

        Args:
            **changes: Any arguments of the constructor.

        Returns:
            The copy.

        Example:
            >>> wider = ka.PGD(0.1, steps=20).replace(epsilon=0.2)
        """
        return type(self)(**{**arguments.recall(self), **changes})

    def at_budget(self, size: float) -> Self:
        """A copy with `size` as its epsilon or, if it has one for each feature, as a factor."""
        own, step_size = self.threat.epsilon, arguments.recall(self).get("step_size")
        if self.threat.is_uniform:
            changes, factor = {"epsilon": size}, size / float(own) if own else 1.0
        else:
            changes, factor = {"epsilon": scaled(own, size)}, size
        if step_size is not None:  # a step that stayed as it is could not cross a wider ball
            changes["step_size"] = scaled(columns.plain(step_size), factor)
        return self.replace(**changes)

    def for_columns(self, names: Any) -> Self:
        """This attack, with whatever it gives by name in the order of `columns.names_of(x)`."""
        changes = {}
        for keyword, value in arguments.recall(self).items() if names is not None else ():
            if keyword in ("epsilon", "bounds", "mask", "step_size") or hasattr(value, "to_numpy"):
                old = columns.plain(value)
                if repr(new := columns.matched(keyword, old, names)) != repr(old):
                    changes[keyword] = new
        return self.replace(**changes) if changes else self

    def shared_keywords(self) -> dict[str, Any]:
        """The keywords that give another attack this one's threat model."""
        return {**vars(self._threat), "outputs": self.outputs, "seed": self.seed}

    def solve(self, view: ModelView, x: Tree, y: Tree) -> tuple[Point, Tensor | None]:
        """The attacked inputs for a training step, and whether there was a gradient, if known."""
        return padding.restored(view, x, perturbable(self.perturb(view, x, y))), None

    def for_blocks(self, model: Any, batch_size: int) -> batches.BlockAttack:
        """A function from a block of NumPy examples to their attacked inputs."""
        attack, view = self if self.seed is None else self.replace(), ModelView(model)
        shown = view if prediction.is_more_than_call(model) else model

        def attack_batch(x: Tree, y: Tree) -> Point:
            return padding.restored(view, x, perturbable(attack.perturb(shown, x, y)))

        perturb = traces.compiled(model, attack_batch, writes=attack.variables)
        return lambda x, y, bar: batches.map_batches(perturb, (x, y), batch_size, bar)

    def call(self, x: Tree, y: Tree = None, training: bool = False) -> Tree:
        if self.model is None:
            raise ValueError("To use an attack as a layer, bind it with `model=...`.")
        if not training:
            return x
        # As with `GaussianNoise`, gradients pass through to the layers before.
        clean = [ops.cast(each, "float32") for each in perturbable(x)]
        moved = perturbable(self.perturb(self.model, x, y))
        return with_perturbed(x, [new + (c - ops.stop_gradient(c)) for c, new in zip(clean, moved)])

    def compute_output_spec(self, x: Tree, *args: Any, **kwargs: Any) -> Tree:
        if self.model is not None and not self.model.built:
            self.model(x)
        return keras.tree.map_structure(lambda each: keras.KerasTensor(each.shape, each.dtype), x)

    def get_config(self) -> dict[str, Any]:
        # Keras marks an object as shared from the second time that it is serialised. Without the
        # mark, a graph that also holds the bound model would load two copies of it.
        keras.saving.serialize_keras_object(self.model)
        return arguments.to_config({**arguments.recall(self), "name": self.name})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # A subclass's constructor may not take a name, and the others never had an effect.
        left_out = {"name", "dtype", "autocast", "trainable"} - cls._settings
        keywords = arguments.from_config({k: v for k, v in config.items() if k not in left_out})
        attack = arguments.made_from_file(cls, keywords)
        attack.name = config["name"]
        return attack


def check_for_true_labels(attack: Attack, name: str, judges: bool, in_graph: bool = True) -> None:
    """Raises unless `attack` suits labels that are the truth and, if it `judges`, a verdict."""
    if not isinstance(attack, Attack) or (in_graph and attack.kind == "ensemble"):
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
