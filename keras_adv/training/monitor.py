"""Faults that a compiled step cannot raise: XLA drops assertions, so they are counted there."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import columns
from keras_adv.arrays import sources
from keras_adv.backend import Tensor, Tree, backend, internals, patching
from keras_adv.backend.internals import layers_of, trainer
from keras_adv.backend.internals.trainer import PREFIX
from keras_adv.scores import gradient_test, prediction, traces
from keras_adv.threats.threat import Threat
from keras_adv.training import pace

STEPS_BEFORE_BLAME = 25  # in mid-epoch, a missing gradient is a fault only after this many steps
COLLAPSE_GAP = 0.2


def step_variable(name: str, values: list[float], aggregation: str) -> keras.Variable:
    """A variable that each replica keeps for itself, like a metric's."""
    return keras.Variable(
        keras.initializers.Constant(np.array(values, "float32")),
        shape=(len(values),),
        dtype="float32",
        trainable=False,
        autocast=False,
        aggregation=aggregation,
        synchronization="on_read",
        name=name,
    )


class Monitor:
    def __init__(self) -> None:
        self.strays = step_variable("out_of_bounds", [0, 0, 0], "sum")  # found, least, most
        self.gradients = step_variable("attacks_with_gradient", [0, 0], "sum")  # all, with one
        self.clean_rows = step_variable("clean_rows", [0], "sum")
        self.trials = step_variable("gradient_trials", [0, 0], "sum")  # all, failed
        self.variables = [self.strays, self.gradients, self.clean_rows, self.trials]
        self._excused, self._had_gradient, self._warned = True, False, False

    def note_errors(self, errors: Tensor) -> None:
        failed = ops.cast(errors > 2 * gradient_test.MOST_ERROR, "float32")
        self.trials.assign_add(ops.stack([ops.sum(ops.ones_like(failed)), ops.sum(failed)]))

    def note_data(self, threat: Threat, x: Tree, padding: Sequence[float]) -> None:
        found, least, most = threat.outside(x, padding)
        first = found & (self.strays[0] == 0)
        self.strays.assign(ops.where(first, ops.stack([1.0, least, most]), self.strays.value))

    def note_gradient(self, had_gradient: Tensor | None) -> None:
        if had_gradient is not None:
            self.gradients.assign_add(ops.stack([1.0, ops.cast(had_gradient, "float32")]))

    def begin(self, model: keras.Model) -> None:
        for variable in self.variables:
            variable.assign(ops.zeros(variable.shape))
        self._had_gradient = self._warned = False
        # A head that starts at zero passes no gradient until it has been trained a little.
        self._excused = _has_blank_kernel(model) if model.built else _starts_blank(model)

    def check(self, model: Any, patience: int = 1) -> None:
        """Raises for stray data, or if the last `patience` or more attacks had no gradient."""
        found, least, most = ops.convert_to_numpy(self.strays)
        if found:
            self.strays.assign(ops.zeros(3))
            raise model.attack.threat.bounds_error(least / found, most / found)
        attacks, with_gradient = ops.convert_to_numpy(self.gradients)
        if attacks < patience:
            return
        self.gradients.assign(ops.zeros(2))
        self._had_gradient |= bool(with_gradient)
        # A model gone to NaN shows it in its loss, and is for `TerminateOnNaN` to stop.
        if not with_gradient and not self._excused and _is_finite(model):
            if not self._had_gradient:
                raise ValueError(
                    "The attack found no gradient with respect to the input, so it cannot perturb "
                    "anything. The model may round, threshold or cast its input, stop its "
                    "gradient, or be constant. Take such a step out of the model for training; "
                    "`keras_adv.evaluate` with `Cascade` can score the model as it is."
                )
            # Not an error, which would keep `CollapseGuard` from undoing it.
            warnings.warn(
                "The attack no longer finds any gradient: training has made the model constant, "
                "and its adversarial figures mean nothing. Lower the learning rate or epsilon, or "
                "use `EpsilonRamp` and `CollapseGuard`.",
                stacklevel=2,
            )
        self._excused = self._excused and _has_blank_kernel(model)
        self._check_trials()

    def _check_trials(self) -> None:
        trials, failed = ops.convert_to_numpy(self.trials)
        self.trials.assign(ops.zeros(2))
        # Each example gets one trial here, and a sound gradient fails up to one in ten.
        if failed > 0.1 * trials + np.sqrt(trials) and not self._warned:
            self._warned = True
            warnings.warn(
                f"The `adv_` figures may be too high. In {failed:.0f} of {trials:.0f} trials, "
                f"{gradient_test.CAUSE} `keras_adv.evaluate` with `Cascade` can do without it.",
                stacklevel=3,
            )


def _has_blank_kernel(model: keras.Model) -> bool:
    kernels = (each for each in model.trainable_weights if each.name not in ("bias", "beta"))
    return any(not ops.any(each.value != 0) for each in kernels)


def _is_finite(model: keras.Model) -> bool:
    return bool(ops.isfinite(trainer.mean_loss(model))) and all(
        ops.all(ops.isfinite(each.value)) for each in model.trainable_weights
    )


def _starts_blank(model: keras.Model) -> bool:
    initializers = (getattr(each, "kernel_initializer", None) for each in layers_of(model))
    return any(isinstance(each, keras.initializers.Zeros) for each in initializers)


class Watch(keras.callbacks.Callback):
    """Raises the monitor's faults, ahead of any callback that might save a bad result."""

    def __init__(self) -> None:
        super().__init__()
        self.is_whole_pass = True  # whether an epoch holds all of the data
        self.until_training = contextlib.ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        self.until_training.close()
        self._steps, self._warned = 0, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._ramp_before: float | None = None

    # Unlike its `_end` twin, this hook leaves Keras free to log from another thread.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._ramp_before is None:
            self._ramp_before = float(ops.convert_to_numpy(self.model.ramp)[0])
        if self._steps in (1, STEPS_BEFORE_BLAME):
            self.model.monitor.check(self.model, STEPS_BEFORE_BLAME)
        self._steps += 1

    def on_test_begin(self, logs: Any = None) -> None:
        self.model.monitor.check(self.model)

    on_test_end = on_test_begin

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        model = self.model
        model.monitor.check(model)
        if model.memory:
            model.memory.review(model, self.is_whole_pass)
        twins = [name for name in logs if name.startswith(PREFIX)]
        if not ops.convert_to_numpy(model.monitor.clean_rows)[0]:  # batches of a single row
            for name in twins:
                logs.pop(name.removeprefix(PREFIX), None)
        for name in twins:
            trained, validated = logs[name], logs.get(f"val_{name}")
            comparable = "acc" in name and validated is not None and self._ramp_before == 1
            if comparable and trained - validated > COLLAPSE_GAP and not self._warned:
                self._warned = True
                warnings.warn(
                    f"val_{name} is {validated:.1%} while {name} is {trained:.1%}: the model has "
                    "learned to beat the training attack or the training data, and is far less "
                    "robust than it looks. Use more attack steps, or "
                    "`keras_adv.callbacks.CollapseGuard`.",
                    stacklevel=2,
                )


class MonitoredModel(trainer.Trainer):
    """The entry points of `AdversarialModel`, which raise what its steps recorded."""

    _own: SimpleNamespace

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        try:
            return self._watched(super().fit, args, kwargs, trains=True)
        finally:
            self.ramp.assign([1.0, 0.0])
            if self.memory:
                self.memory.expect()

    @functools.wraps(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(trainer.IS_VALIDATION):  # validation, which `fit` is watching
            return super().evaluate(*args, **kwargs)
        return self._watched(super().evaluate, args, kwargs)

    def _watched(
        self, method: Callable[..., Any], args: Any, kwargs: Any, trains: bool = False
    ) -> Any:
        call = inspect.signature(method).bind(*args, **kwargs)
        callbacks, watch = call.arguments.get("callbacks"), Watch()
        if trains and (now := pace.steps_under_xla(self, call.arguments)) != self._own.pace:
            self._own.pace, self.train_function = now, None
        if isinstance(callbacks, keras.callbacks.CallbackList):
            watch.set_model(self)
            others = [each for each in callbacks.callbacks if not isinstance(each, Watch)]
            callbacks.callbacks = [watch, *others]
        else:
            call.arguments["callbacks"] = [watch, *keras.tree.flatten(callbacks or [])]
        self._take_frames(call.arguments)
        if trains and self.memory:
            watch.is_whole_pass = self._prepare_memory(call.arguments)
        self._drop_stale_steps()
        self.monitor.begin(self)
        try:
            with (
                self._keeping_variables(),
                watch.until_training,
                trainer.arrays_without_autotuning(),
            ):
                if trains and self._own.pace:  # for the batches of `fit`, not those of a callback
                    loan = patching.lent(self, steps_per_execution=self._own.pace)
                    watch.until_training.enter_context(loan)
                return method(*call.args, **call.kwargs)
        finally:
            self._own.snapshot = traces.Snapshot(self.plain())

    def _prepare_memory(self, given: dict[str, Any]) -> bool:
        """Returns whether an epoch of this `fit` holds all of its data."""
        steps = given.get("steps_per_epoch")
        given["x"], first, count = sources.glimpse(given["x"], steps)
        # Each process may feed only its share, and the table holds all of them.
        self.memory.reserve(self, first, count and count * backend.processes(self))
        # A dataset, or a step of the user's own, may change its rows from one epoch to the next.
        is_stock = all(
            internals.is_stock(getattr(type(self), e)) for e in ("train_step", "perturb")
        )
        if count and first is given["x"] and steps is None and is_stock:
            self.memory.expect(count, given.get("epochs", 1) - given.get("initial_epoch", 0))
        return steps is None

    def _drop_stale_steps(self) -> None:
        """Keras would go on with a trace of the model as it was."""
        if vars(self._own).pop("snapshot", None) not in (None, traces.Snapshot(self.plain())):
            self._trace_again()

    def _take_frames(self, given: dict[str, Any]) -> None:
        """Matches settings to a frame's columns, and refuses at once what cannot be attacked."""
        if isinstance(validation := given.get("validation_data"), list | tuple):
            self._match_columns(validation[0])
            given["validation_data"] = (columns.without_frames(validation[0]), *validation[1:])
        self._match_columns(given.get("x"))
        given["x"] = columns.without_frames(given.get("x"))
        if prediction.preprocesses(self.base) and columns.is_text(given["x"]):
            raise ValueError("There is nothing to perturb. Text cannot be attacked.")

    def _on_batch(
        self, method: Callable[..., Any], args: Any, kwargs: Any, trains: bool = False
    ) -> Any:
        call = inspect.signature(method).bind(*args, **kwargs)
        self._take_frames(call.arguments)
        if trains and self.memory:
            self.memory.reserve(self, call.arguments["x"], None)
        return method(*call.args, **call.kwargs)

    @functools.wraps(keras.Model.train_on_batch)
    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        result = self._on_batch(super().train_on_batch, args, kwargs, trains=True)
        if self.memory:
            self.memory.grow(self)
        self.monitor.check(self, STEPS_BEFORE_BLAME)
        return result

    @functools.wraps(keras.Model.test_on_batch)
    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self.monitor.begin(self)
        self._drop_stale_steps()
        result = self._on_batch(super().test_on_batch, args, kwargs)
        self._own.snapshot = traces.Snapshot(self.plain())
        self.monitor.check(self)
        return result
