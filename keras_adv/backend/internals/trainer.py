"""The private parts of Keras's trainer."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras
from keras import ops
from keras.src.trainers.compile_utils import CompileMetrics
from keras.src.utils.python_utils import pythonify_logs

from keras_adv.backend import Tensor, Tree, backend
from keras_adv.backend.patching import intercept, lent

PREFIX = "adv_"
IS_VALIDATION = "_use_cached_eval_dataset"  # a keyword that `fit` gives to `evaluate`
loss_of = keras.Model._compute_loss  # calls a model's `compute_loss`, whatever its signature


class Trainer(keras.Model):
    """A `keras.Model` whose trainer's private hooks lead to `_loss_in_step` and `_before_steps`."""

    _own: SimpleNamespace

    def _compute_loss(
        self,
        x: Tree = None,
        y: Tree = None,
        y_pred: Tree = None,
        sample_weight: Tree = None,
        training: bool = True,
    ) -> Tensor:
        return self._loss_in_step(x, y, y_pred, sample_weight, training)

    def _symbolic_build(self, iterator: Any = None, data_batch: Tree = None) -> None:
        if data_batch is not None and not self.plain().built:
            x = keras.utils.unpack_x_y_sample_weight(data_batch)[0]
            backend.build_outside_graph(self.plain(), x)
        super()._symbolic_build(iterator=iterator, data_batch=data_batch)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Tree = None) -> None:
        if backend.NAME != "tensorflow":
            super()._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)
            return
        if iterator is not None and (strategy := self._distribute_strategy) is not None:
            # Across workers Keras would fail to average a batch, whose shapes are all that count.
            batch = next(next(iter(iterator))[2])
            local = strategy.experimental_local_results(batch)[0]
            super()._maybe_symbolic_build(data_batch=local)
        else:
            super()._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)
        if self.train_function is None and self.test_function is None:
            batch = data_batch if iterator is None else iterator._distributed_dataset.element_spec
            self._before_steps(keras.utils.unpack_x_y_sample_weight(batch)[0])

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        results = self.get_metrics_result()
        if isinstance(logs, dict) and set(logs) <= set(results):
            return pythonify_logs({name: results[name] for name in results if name in logs})
        return logs

    def _flatten_metrics_in_order(self, logs: dict[str, Any]) -> Any:
        """Plain Keras's list, and then the twins in the same order."""
        twins = {k.removeprefix(PREFIX): v for k, v in logs.items() if k.startswith(PREFIX)}
        others = {k: v for k, v in logs.items() if not k.startswith(PREFIX)}
        values = map(super()._flatten_metrics_in_order, (others, twins))
        flat = [v for each in values for v in (each if isinstance(each, list) else [each])]
        return flat[0] if len(flat) == 1 else flat

    def _purge_model_variables(self, **which: bool) -> None:
        groups = self.variables, self.metrics_variables, getattr(self.optimizer, "variables", ())
        self._own.purged = [(each, each._value) for group in groups for each in group]
        super()._purge_model_variables(**which)

    @contextlib.contextmanager
    def _keeping_variables(self) -> Iterator[None]:
        """On JAX, Keras empties the variables before a step, and loses them if tracing raises."""
        try:
            yield
        finally:
            for variable, value in vars(self._own).pop("purged", ()):
                if variable._value is None:
                    variable._value = value

    def _build_for(self, data: Tree) -> None:
        self._symbolic_build(data_batch=data)

    def _take_any_input(self) -> None:
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True

    def _penalty(self) -> Tensor:
        return sum(self._aggregate_additional_loss(each) for each in self.losses)

    def _loss_by(self, base: keras.Model, *arguments: Tree) -> Tensor:
        """The `compute_loss` of `base`, with the compiled loss and the penalties of this model."""
        with lent(base, _compile_loss=self._compile_loss, _losses_override=self.losses):
            return loss_of(base, *arguments)


def for_workers(model: keras.Model, logs: Any) -> Any:
    """Across workers Keras reduces logs over axis 0, which fails for scalars."""
    strategy = getattr(model, "distribute_strategy", None)
    if strategy is not None and strategy.extended._in_multi_worker_mode():
        return keras.tree.map_structure(lambda each: ops.expand_dims(each, 0), logs)
    return logs


def compile_arguments(model: keras.Model) -> dict[str, Any] | None:
    is_known = getattr(model, "compiled", False) and hasattr(model, "_compile_config")
    return dict(model._compile_config.config) if is_known else None


def arrays_without_autotuning() -> contextlib.AbstractContextManager[Any]:
    """For the dataset that Keras makes of arrays on TensorFlow, which has nothing to tune.

    The tuner's thread sleeps for ever longer, and the next epoch may wait seconds for it to wake.
    """
    module = sys.modules.get("keras.src.trainers.data_adapters.array_data_adapter")
    adapter = getattr(module, "ArrayDataAdapter", None)
    if backend.NAME != "tensorflow" or not hasattr(adapter, "get_tf_dataset"):
        return contextlib.nullcontext()

    def untuned(stock: Any, *args: Any) -> Any:
        options = sys.modules["tensorflow"].data.Options()
        options.autotune.enabled = False
        return stock(*args).with_options(options)

    return intercept(adapter, "get_tf_dataset", untuned)


def has_usual_pace(model: Any) -> bool:
    """Whether the user left XLA and the steps in a call to Keras."""
    is_one_by_one = model.steps_per_execution == 1 and not (
        model.run_eagerly or model._distribute_strategy
    )
    return is_one_by_one and model._own.jit_is_open and not model.jit_compile


def at_pace(model: Any, steps: int) -> Any:
    """Under XLA with so many steps in a call, unless that is 0."""
    return lent(model, **({"_jit_compile": True, "steps_per_execution": steps} if steps else {}))


def function_within(part: Any) -> Any:
    """What a loss or a metric wraps, or an optimizer's schedule."""
    found = (getattr(part, name, None) for name in ("fn", "_fn", "_learning_rate"))
    return next((each for each in found if each is not None), None)


def compiled_metrics(model: keras.Model) -> Any:
    return model._compile_metrics


def trackers(model: keras.Model) -> list[keras.metrics.Metric]:
    """The metrics that a model's own code updates."""
    return list(model._metrics)


def mean_loss(model: keras.Model) -> Tensor:
    return model._loss_tracker.result()


def compiled_losses(model: keras.Model) -> list[Any]:
    return [each.loss for each in model._compile_loss._flat_losses]


def compiled_pairs(model: keras.Model, y: Tree, outputs: Tree) -> list[tuple[Any, ...]]:
    """Each `(labels, output, loss, weight)`. Keras pairs them in many ways, so its code runs."""
    found, compiled = [], model._compile_loss

    def note(entry: Any, y: Tensor, output: Tensor, _: Tensor) -> Tensor:
        found.append((y, output, entry.loss, entry.loss_weights))
        return ops.zeros(())

    entries = [each._replace(loss=functools.partial(note, each)) for each in compiled._flat_losses]
    with lent(compiled, _flat_losses=entries, _metrics=[None] * len(entries)):
        compiled(y, outputs)
    return found


class CopiedMetrics(CompileMetrics):
    """Stock callbacks look inside this Keras class to learn whether a metric should rise."""

    def __init__(self, other: CompileMetrics) -> None:
        given = other._user_metrics, other._user_weighted_metrics
        super().__init__(*keras.tree.map_structure(_fresh, given), output_names=other.output_names)


def _fresh(metric: Any) -> Any:
    if not isinstance(metric, keras.metrics.Metric):
        return metric
    if type(metric) is keras.metrics.MeanMetricWrapper:  # its function may not serialise
        return type(metric)(metric._fn, metric.name, metric.dtype, **metric._fn_kwargs)
    try:
        return type(metric).from_config(metric.get_config())
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"The metric {metric.name!r} needs a twin for attacked rows, but cannot be copied. "
            "Give it a `get_config` that returns its constructor's arguments."
        ) from error
