"""The `adv_` twins of the compiled metrics."""

from typing import Any

import keras

from keras_adv import internals
from keras_adv.backend import Tree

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
