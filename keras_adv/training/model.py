"""`AdversarialModel`: Keras's own `fit`, on batches that are attacked inside the graph."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import keras
from keras import ops

from keras_adv import arguments, columns
from keras_adv.arrays import batches, rows
from keras_adv.attacks.base import Attack, check_for_true_labels, scaled_epsilon
from keras_adv.attacks.pgd import PGD
from keras_adv.attacks.warm import WarmPGD
from keras_adv.backend import Tensor, Tree, backend, internals, patching
from keras_adv.backend.internals import trainer
from keras_adv.scores import gradient_test, heads, padding, prediction, xla
from keras_adv.scores.activations import Activations
from keras_adv.scores.outputs import Loss, Scores
from keras_adv.scores.tasks import check_compiled_task
from keras_adv.scores.view import ModelView
from keras_adv.threats.inputs import with_perturbed
from keras_adv.training import mixing
from keras_adv.training.memory import Memory
from keras_adv.training.metrics import TwinMetricsModel
from keras_adv.training.monitor import Monitor, MonitoredModel, step_variable
from keras_adv.training.objectives import Mix, Objective, Pass
from keras_adv.training.weight_perturbation import loss_at_worst_weights

_SETTINGS = ("attack", "objective", "validation_attack", "batch_statistics")
TESTED_ROWS = 16  # of each validation batch, whose gradient is tested

_penalties_are_hidden = contextvars.ContextVar("penalties_are_hidden", default=False)


def _without_penalties() -> contextlib.AbstractContextManager[bool]:
    """Keeps regularisers and added losses out of `compute_loss`, so that they count once."""
    return patching.holding(_penalties_are_hidden, True)


@keras.saving.register_keras_serializable("keras_adv")
class AdversarialModel(arguments.Remembered, MonitoredModel, TwinMetricsModel):
    """Trains a model on adversarial examples. Wrap one, or subclass this and write `call`.

    Args:
        base: The model to train. It stays a plain Keras model and shares its weights with this.
        attack: Makes the examples in each training step.
        objective: What to minimise; `Mix(0.5)` by default.
        validation_attack: For `evaluate` and validation; PGD-10 in `attack`'s threat model by
            default, since a model soon learns to beat a weak training attack.
        batch_statistics: Whether the training attack runs the model in training mode, with
            batch statistics and dropout. It never updates the moving statistics.
        **kwargs: Those of every `keras.Model`, such as `name`.

    The four settings after `base` are attributes too, and may be assigned at any time.

    Example:
        >>> robust = ka.AdversarialModel(model, attack=ka.PGD(0.1), objective=ka.Mix(1.0))
        >>> robust.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    """

    _own: SimpleNamespace
    jit_compile: bool
    train_function: Any

    def __init__(
        self,
        base: keras.Model | None = None,
        *,
        attack: Attack,
        objective: Objective | None = None,
        validation_attack: Attack | None = None,
        batch_statistics: bool = False,
        **kwargs: Any,
    ) -> None:
        _check_base(self, base)
        if base is not None:
            # The base's policy decides on loss scaling; the base casts its own inputs.
            kwargs = {"dtype": base.dtype_policy, "autocast": False, **kwargs}
        super().__init__(**kwargs)
        self.base = base
        # Out of Keras's sight, so that a weights file depends on neither attack nor metrics.
        own = SimpleNamespace(monitor=Monitor(), twins=None, default_validation_attack=None)
        own.ramp = step_variable("epsilon_ramp", [1, 0], "mean")  # share of epsilon, rise a step
        own.assigned, own.memory, own.pace = set(), None, 0
        self._own = own
        self._configure(
            attack=attack,
            objective=Mix() if objective is None else objective,
            validation_attack=validation_attack,
            batch_statistics=batch_statistics,
        )
        self.seed_generator = keras.random.SeedGenerator(attack.seed)
        if base is not None:
            self._adopt(base)

    def _adopt(self, base: keras.Model) -> None:
        self._take_any_input()
        self.supports_masking = True
        self.built = base.built and type(self).build is keras.Model.build
        if hasattr(base, "output_names"):
            self.output_names = base.output_names
        if config := trainer.compile_arguments(base):
            if (optimizer := config["optimizer"]) is not None:
                config["optimizer"] = type(optimizer).from_config(optimizer.get_config())
            if xla.is_held_back(base):  # what Keras decided for the base was not the user's wish
                config["jit_compile"] = "auto"
            self.compile(**config)

    # Settings

    def _configure(self, **changes: Any) -> None:
        settings = SimpleNamespace(**{**vars(self._own), **changes})
        check_for_true_labels(settings.attack, "attack", judges=False)
        if settings.validation_attack is not None:
            check_for_true_labels(settings.validation_attack, "validation_attack", judges=True)
        if not isinstance(settings.objective, Objective):
            raise TypeError(
                f"Expected `objective` to be an Objective. Received: {settings.objective!r}"
            )
        settings.objective.check(settings.attack)
        for name in ("attack", "validation_attack"):
            bound = getattr(getattr(settings, name), "model", None)
            if bound is not None and bound is not self.base and bound is not self:
                raise ValueError(
                    f"`{name}` is bound to another model, but training and validation attack this "
                    "one. Leave `model=` out; `keras_adv.evaluate` takes transfer attacks."
                )
        if settings.batch_statistics and settings.attack.precision:
            raise ValueError(
                "`precision` is for an attack in inference mode, so not with `batch_statistics`. "
                'Build the model under the "mixed_bfloat16" policy instead.'
            )
        vars(self._own).update(changes)
        if "attack" in changes:
            attack = settings.attack
            self._own.default_validation_attack = PGD(loss=attack.loss, **attack.shared_keywords())
            self._own.memory = (self.memory or Memory()) if isinstance(attack, WarmPGD) else None
        self._trace_again()

    def _trace_again(self) -> None:
        if self.train_function is not None:
            self.make_train_function(force=True)
        if self.test_function is not None:
            self.make_test_function(force=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            seed = self.attack.seed
            self._configure(**{name: value})
            self._own.assigned.add(name)
            if self.attack.seed not in (None, seed):
                self.seed_generator.state.assign([value.seed, 0])
        elif name == "base" and hasattr(self, "_own") and self._is_wrapper:
            raise AttributeError("`base` cannot be assigned. Wrap the other model anew.")
        else:
            super().__setattr__(name, value)

    def _match_columns(self, x: Any) -> None:
        """A graph sees no column names, so settings by name are put in the data's order."""
        names = columns.names_of(x)
        for name in ("attack", "validation_attack"):
            given = vars(self._own)[name]
            if given is not None and (matched := given.for_columns(names)) is not given:
                setattr(self, name, matched)

    attack = property(lambda self: self._own.attack)
    objective = property(lambda self: self._own.objective)
    batch_statistics = property(lambda self: self._own.batch_statistics)
    validation_attack = property(
        lambda self: self._own.validation_attack or self._own.default_validation_attack
    )
    monitor = property(lambda self: self._own.monitor)
    memory = property(lambda self: self._own.memory)
    ramp = property(lambda self: self._own.ramp)

    @property
    def variables(self) -> list[keras.Variable]:
        """With the step's own state, which JAX must carry but which is no weight and not saved."""
        found = list(super().variables)
        if hasattr(self, "_own"):
            attacks = (self.attack, self.validation_attack)
            found += [self.ramp, *self.monitor.variables, *getattr(self.memory, "variables", ())]
            found += [each for attack in attacks for each in attack.non_trainable_variables]
        return list({id(each): each for each in found}.values())

    # The model itself

    def call(self, inputs: Tree, training: bool | None = None) -> Tree:
        if self.base is None:
            raise NotImplementedError(f"{type(self).__name__} must implement `call`.")
        return prediction.called(self.base, inputs, training)

    @property
    def _is_wrapper(self) -> bool:
        return self.base is not None and type(self).call is AdversarialModel.call

    # A method, since Keras would follow a property that returns `self` for ever when it saves.
    def plain(self) -> keras.Model:
        """The model that makes the predictions: the base of a wrapper, and else this one."""
        return self.base if self._is_wrapper else self

    def _method_of_plain(self, method: str) -> Callable[..., Any]:
        return getattr(self.base if self._is_wrapper else super(), method)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self._method_of_plain("summary")(*args, **kwargs)

    def get_layer(self, *args: Any, **kwargs: Any) -> keras.Layer:
        return self._method_of_plain("get_layer")(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Tree:
        return self._way_to_predict("predict")(*args, **kwargs)

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Tree:
        return self._way_to_predict("predict_on_batch")(*args, **kwargs)

    def _way_to_predict(self, method: str) -> Callable[..., Any]:
        is_special = self._is_wrapper and prediction.is_more_than_call(self.base)
        return getattr(self.base if is_special else super(), method)

    def export(self, *args: Any, **kwargs: Any) -> None:
        with patching.lent(self._own, memory=None):
            self._method_of_plain("export")(*args, **kwargs)

    # Attacking

    @backend.as_written
    def perturb(self, x: Tree, y: Tree = None) -> Tree:
        """The training attack, which a subclass may override or call in its own step.

        Args:
            x, y: A batch of tensors and its labels; by default the model's own predictions.

        Returns:
            `x`, attacked.

        Example:
            >>> x_adv = ka.AdversarialModel(model, attack=ka.FGSM(0.1)).perturb(x, y)
        """
        self._match_columns(x)
        x, y = batches.as_tensors((x, y))
        if y is None and self.attack.loss is None:
            check_compiled_task(self, None, None, self.attack.outputs)
        if mixing.current_step.get() is None:
            if backend.is_concrete(x):
                self.attack.threat.check(x, padding.values(self))
            if self.compiled and y is not None:
                self._build_for((x, y))
        view = self._view(x, y, training=self.batch_statistics, judges=False)
        loss = self.objective.attack_loss(functools.partial(view.scores, x, self.attack.outputs))
        with scaled_epsilon(ops.minimum(self.ramp[0], 1.0)):
            return self._attack_with(
                self.attack, dataclasses.replace(view, loss=loss or view.loss), x, y
            )

    def _perturb_for_validation(self, x: Tree, y: Tree) -> Tree:
        attack, view = self.validation_attack, self._view(x, y, training=False, judges=True)
        self.monitor.note_data(attack.threat, x, padding.values(self))
        if self._own.validation_attack is not None and attack.seed is not None:
            view = dataclasses.replace(view, key=backend.next_key(attack.seed_generator))
        if attack.trusts_gradient:
            keys = backend.split(backend.next_key(self.seed_generator), 2)
            tested = ops.argsort(backend.uniform(keys[0], (rows.count(x),)))[:TESTED_ROWS]
            region = attack.threat.around(rows.take(x, tested))
            self.monitor.note_errors(gradient_test.errors(view, region, attack.outputs, keys[1]))
        return self._attack_with(attack, view, x, y)

    def _view(self, x: Tree, y: Tree, training: bool, judges: bool) -> ModelView:
        loss, key = self._loss_to_attack(x, y, judges), backend.next_key(self.seed_generator)
        return ModelView(
            self.plain(), loss, training, judges=judges, key=key, is_lasting=not judges
        )

    def _loss_to_attack(self, x: Tree, y: Tree, judges: bool) -> Loss | None:
        if not self.compiled:
            return None
        if self.loss is not None:
            return None if y is None else heads.compiled(self, judges)

        def own_loss(_: Tree, scores: Scores) -> Tensor:
            with internals.scratch_scope(), _without_penalties():
                value = trainer.loss_of(self, x, y, scores.outputs, training=False)
            return value * ops.ones((rows.count(x),))

        return own_loss

    def _attack_with(self, attack: Any, view: ModelView, x: Tree, y: Tree) -> Tree:
        step = mixing.current_step.get()
        if step and step.trains and self.memory:
            point, had_gradient = self.memory.attack(attack, view, x, y)
        else:
            point, had_gradient = attack.solve(view, x, y)
        result = with_perturbed(x, point)
        if step:
            self.monitor.note_gradient(had_gradient)
            step.perturbed += keras.tree.flatten(result)
        return result

    # Steps. On JAX they take `state, data`, and elsewhere `data`.

    def train_step(self, *arguments: Tree) -> Any:
        def mix(data: Tree) -> mixing.Batch:
            if type(self.objective).loss is not Mix.loss:
                return mixing.paired(data, self.perturb)
            key = functools.partial(backend.next_key, self.seed_generator)
            return mixing.mixed(data, self.perturb, self.objective.ratio, key, bool(self.memory))

        return self._run_on(mix, super().train_step, arguments)

    def test_step(self, *arguments: Tree) -> Any:
        pair = functools.partial(mixing.paired, perturb=self._perturb_for_validation)
        return self._run_on(pair, super().test_step, arguments)

    def _run_on(
        self,
        make_batch: Callable[[Tree], mixing.Batch],
        keras_step: Callable[..., Any],
        arguments: tuple[Tree, ...],
    ) -> Any:
        def run(*arguments: Tree) -> Any:
            *state, data = arguments
            data = keras.utils.unpack_x_y_sample_weight(rows.each(_as_tensor, data))
            if prediction.preprocesses(self.base):  # `x` waits until the attack is done
                data = (data[0], *prediction.preprocessed(self.base, *data)[1:])
            self._build_for(data)
            with mixing.in_step() as step:
                step.batch = batch = make_batch(data)
                with batch.activations.recording():
                    return keras_step(*state, batch.data)

        return backend.with_state(run, self)(*arguments)

    def make_train_function(self, force: bool = False) -> Any:
        """Wraps `train_step`, so that what follows holds for a subclass's own step too."""
        train_step = self.train_step

        def supervised(*arguments: Tree) -> Any:
            data = rows.each(_as_tensor, arguments[-1])
            self._build_for(data)
            x = keras.utils.unpack_x_y_sample_weight(data)[0]
            with mixing.in_step() as step:
                step.trains = True
                result = train_step(*arguments[:-1], data)
            self.ramp.assign_add(ops.stack([self.ramp[1], 0.0]))
            if step.batch is None and not step.perturbed:
                raise ValueError(
                    f"{type(self).__name__}.train_step never attacks, so training would not be "
                    "adversarial. Call `super().train_step(...)` or `self.perturb(x, y)` in it."
                )
            if step.batch is None or step.batch.attacked is not None:
                self.monitor.note_data(self.attack.threat, x, padding.values(self))
            clean = mixing.ALL if step.batch is None else step.batch.clean
            if clean is not None:
                count = 1 if isinstance(clean, slice) else rows.count(clean)
                self.monitor.clean_rows.assign_add(ops.cast(count, "float32")[None])
            return trainer.for_workers(self, result)

        step = backend.with_state(supervised, self)
        before, pace = self.train_function, self._own.pace
        with (
            patching.lent(self, train_step=step),
            backend.making_steps(),
            trainer.at_pace(self, pace),
        ):
            super().make_train_function(force)
        if pace and self.train_function is not before:
            self.train_function = trainer.at_pace(self, pace)(
                self.train_function
            )  # Keras reads it when it traces
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        test_step = self.test_step

        # A new function each time, or JAX would reuse its trace of an earlier attack.
        def supervised(*arguments: Tree) -> Any:
            twins = self._own.twins
            updates = twins and twins.updates
            with mixing.in_step() as step:
                result = test_step(*arguments)
            if not step.perturbed and updates != (twins and twins.updates):
                raise ValueError(
                    f"{type(self).__name__}.test_step gives clean rows to the `adv_` metrics. Call "
                    "`super().test_step(...)`, or update metrics with `self.compute_metrics(...)`."
                )
            return trainer.for_workers(self, result)

        step = backend.with_state(supervised, self)
        with patching.lent(self, test_step=step), backend.making_steps():
            return super().make_test_function(force)

    def _before_steps(self, specs: Tree) -> None:
        if self.jit_compile and xla.lacks_input_gradient(self.plain(), specs):
            self.jit_compile = False
            warnings.warn(
                "XLA cannot compile this model's gradient with respect to its input, as with "
                "some kinds of resizing. Proceeding with `jit_compile=False`.",
                stacklevel=2,
            )

    # Losses

    def compute_loss(
        self,
        x: Tree = None,
        y: Tree = None,
        y_pred: Tree = None,
        sample_weight: Tree = None,
        training: bool = True,
    ) -> Tensor:
        base = self.base
        if base is None or type(base).compute_loss is keras.Model.compute_loss:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        return self._loss_by(base, x, y, y_pred, sample_weight, training)

    def _loss_in_step(
        self, x: Tree, y: Tree, y_pred: Tree, sample_weight: Tree, training: bool
    ) -> Tensor:
        """Keras's step calls this, and this calls `compute_loss` on each part of the batch."""
        own_loss = functools.partial(trainer.loss_of, self, training=training)
        batch = getattr(mixing.current_step.get(), "batch", None)
        perturbs_weights = training and self.objective.weight_perturbation
        if batch is None or not (batch.is_paired or perturbs_weights):
            return own_loss(x, y, y_pred, sample_weight)

        def objective(scores: Scores) -> Tensor:
            if not batch.is_paired:
                return own_loss(x, y, scores.outputs, sample_weight)
            clean, adversarial = (
                Pass(mixing.pick((x, y, sample_weight), part), scores.part(part), own_loss)
                for part in (batch.clean, batch.attacked)
            )
            return self.objective.loss(clean, adversarial)

        def objective_afresh() -> Tensor:
            activations = Activations(self.attack.outputs)
            with activations.recording():
                outputs = self(x, training=True)
            return objective(Scores(outputs, activations, rerun))

        def rerun() -> Tree:
            return ModelView(self, training=training)(rows.without_gradient(x))

        penalty = self._penalty()
        batch.activations.declared = self.attack.outputs
        with _without_penalties():
            loss = objective(Scores(y_pred, batch.activations, rerun))
            if perturbs_weights:
                loss = loss_at_worst_weights(self, objective_afresh, perturbs_weights)
        return loss + penalty

    @property
    def losses(self) -> list[Tensor]:
        return [ops.zeros(())] if _penalties_are_hidden.get() else super().losses

    # Saving

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, a subclass's own among them, with today's settings."""
        config = arguments.recall(self)
        takes_all = type(self).__init__ is AdversarialModel.__init__
        config |= {name: vars(self._own)[name] for name in _SETTINGS if takes_all or name in config}
        if later := self._own.assigned - set(config):  # a subclass's constructor may not take them
            config["assigned"] = {name: vars(self._own)[name] for name in sorted(later)}
        return arguments.to_config(config | ({"name": self.name} if takes_all else {}))

    def get_build_config(self) -> dict[str, Any] | None:
        return {"by_base": True} if self._is_wrapper else super().get_build_config()

    def build_from_config(self, config: dict[str, Any]) -> None:
        if self._is_wrapper:
            self.built = self.plain().built
        else:
            super().build_from_config(config)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        with keras.saving.custom_object_scope(custom_objects or {}):
            keywords = arguments.from_config(config)
        assigned = keywords.pop("assigned", {})
        _drop_what_was_ignored(keywords, assigned)
        model = cls(**keywords)
        model._configure(**assigned)
        model._own.assigned.update(assigned)
        return model


def _drop_what_was_ignored(keywords: dict[str, Any], assigned: dict[str, Any]) -> None:
    """A file may hold settings that had no effect when it was saved, and are refused now."""
    in_training_mode = (keywords | assigned).get("batch_statistics")
    for settings, name in itertools.product((keywords, assigned), ("attack", "validation_attack")):
        # A binding to the base stays: the file keeps the base's weights under it.
        if getattr(settings.get(name), "model", None) not in (None, keywords.get("base")):
            settings[name] = settings[name].replace(model=None)
        if name == "attack" and in_training_mode and getattr(settings.get(name), "precision", None):
            settings[name] = settings[name].replace(precision=None)


def _as_tensor(value: Any) -> Tensor:
    return value if ops.is_tensor(value) else ops.convert_to_tensor(value)


def _check_base(model: AdversarialModel, base: Any) -> None:
    if base is None:
        if type(model).call is AdversarialModel.call:
            raise ValueError("Pass the model to train as `base`, or subclass and write `call`.")
    elif not isinstance(base, keras.Model):
        raise TypeError(f"Expected `base` to be a keras.Model. Received: {base!r}")
    elif isinstance(base, AdversarialModel):
        raise ValueError(
            "`base` is adversarial already. Wrap its `.base`, or assign its `.attack`."
        )
    elif type(base).train_step is not keras.Model.train_step:
        raise ValueError(
            f"{type(base).__name__} has its own `train_step`, which a wrapper would skip. Make it "
            "a subclass of `AdversarialModel` and call `self.perturb(x, y)` in that step, or move "
            "the logic to `compute_loss`."
        )
