"""The `adv_` twins of the compiled metrics."""

from typing import Any

import keras

from keras_adv import internals, mixing, xla
from keras_adv.backend import Tensor, Tree

PREFIX = "adv_"


class AdversarialMetrics(internals.CompileMetrics):
    """Stock callbacks look inside this Keras class to learn whether a metric should rise."""

    def __init__(self, clean: internals.CompileMetrics) -> None:
        metrics, weighted = (
            keras.tree.map_structure(_fresh, each)
            for each in (clean._user_metrics, clean._user_weighted_metrics)
        )
        super().__init__(metrics, weighted, output_names=clean.output_names)
        self.name = PREFIX + clean.name
        self.updates = 0  # calls in Python, by which a step that misuses them is caught

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None) -> None:
        self.updates += 1
        super().update_state(y_true, y_pred, sample_weight)

    def build(self, y_true: Tree, y_pred: Tree) -> None:
        super().build(y_true, y_pred)
        for metric in self.metrics:
            metric.name = PREFIX + metric.name

    def result(self) -> dict[str, Any]:
        results = {}
        for name, value in super().result().items():
            # Keras puts the output's name first; the prefix goes before that.
            name = PREFIX + "".join(name.rsplit(PREFIX, 1))
            is_group = isinstance(value, dict)
            results[name] = {PREFIX + k: v for k, v in value.items()} if is_group else value
        return results


class TwinMetricsModel(keras.Model):
    """The part of `AdversarialModel` that gives clean and attacked rows their own metrics."""

    def compile(self, *args: Any, **kwargs: Any) -> None:
        with xla.despite_augmentation(self):
            super().compile(*args, **kwargs)
        clean = self._compile_metrics
        self._own.twins = None if clean is None else AdversarialMetrics(clean)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if type(self).compile is not TwinMetricsModel.compile:
            return super().compile_from_config(config)
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)
        return None

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        found = list(super().metrics)
        if self.base is not None:
            found += self.base._metrics  # the trackers that its own `compute_loss` updates
        return found + ([] if self._own.twins is None else [self._own.twins])

    def compute_metrics(
        self, x: Tree, y: Tree, y_pred: Tree, sample_weight: Tree = None
    ) -> dict[str, Tensor]:
        if self._own.twins is None:
            return self.get_metrics_result()
        step = mixing.current_step.get() or mixing.Step()
        if step.batch is not None:
            parts = step.batch.clean, step.batch.attacked
        elif any(each is attacked for each in keras.tree.flatten(x) for attacked in step.perturbed):
            parts = None, mixing.ALL
        else:
            parts = mixing.ALL, None
        left_out: set[str] = set()
        for metrics, part in zip((self._compile_metrics, self._own.twins), parts):
            if not metrics.built:
                metrics.build(y, y_pred)
            if part is None:
                left_out.update(metrics.result())
            else:
                metrics.update_state(*mixing.pick((y, y_pred, sample_weight), part))
        return {k: v for k, v in self.get_metrics_result().items() if k not in left_out}

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        results = self.get_metrics_result()
        if isinstance(logs, dict) and set(logs) <= set(results):
            results = {name: results[name] for name in results if name in logs}
            return internals.pythonify_logs(results)
        return logs

    def _flatten_metrics_in_order(self, logs: dict[str, Any]) -> Any:
        """Plain Keras's list, and then the twins in the same order."""
        twins = {k.removeprefix(PREFIX): v for k, v in logs.items() if k.startswith(PREFIX)}
        others = {k: v for k, v in logs.items() if not k.startswith(PREFIX)}
        flatten = super()._flatten_metrics_in_order
        values = [flatten(each) for each in (others, twins)]
        values = [v for each in values for v in (each if isinstance(each, list) else [each])]
        return values[0] if len(values) == 1 else values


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
