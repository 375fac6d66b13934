"""The `adv_` twins of the compiled metrics."""

import functools
from typing import Any

import keras

from keras_adv.backend import Tensor, Tree
from keras_adv.backend.internals import trainer
from keras_adv.backend.internals.trainer import PREFIX
from keras_adv.scores import xla
from keras_adv.training import mixing


class AdversarialMetrics(trainer.CopiedMetrics):
    def __init__(self, clean: Any) -> None:
        super().__init__(clean)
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


class TwinMetricsModel(trainer.Trainer):
    """The part of `AdversarialModel` that gives clean and attacked rows their own metrics."""

    @functools.wraps(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        with xla.despite_augmentation(self):
            super().compile(*args, **kwargs)
        self._own.jit_is_open = kwargs.get("jit_compile", "auto") == "auto"
        clean = trainer.compiled_metrics(self)
        self._own.twins = None if clean is None else AdversarialMetrics(clean)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # On torch, Keras saves an optimizer under a class that no other backend can run.
        optimizer = config.get("optimizer")
        if isinstance(optimizer, dict) and ".backend.torch." in str(optimizer.get("module")):
            config = config | {"optimizer": optimizer | {"module": "keras.optimizers"}}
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
            found += trainer.trackers(self.base)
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
        for metrics, part in zip((trainer.compiled_metrics(self), self._own.twins), parts):
            if not metrics.built:
                metrics.build(y, y_pred)
            if part is None:
                left_out.update(metrics.result())
            else:
                metrics.update_state(*mixing.pick((y, y_pred, sample_weight), part))
        return {k: v for k, v in self.get_metrics_result().items() if k not in left_out}
