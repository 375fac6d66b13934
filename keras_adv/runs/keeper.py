"""The callbacks that keep a run's best epoch, and all that it needs to resume."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import files
from keras_adv.backend import internals
from keras_adv.runs import architectures, folders
from keras_adv.runs.recipes import Recipe


class StopOnNaN(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"] + logs["val_loss"]):
            kept = f"The checkpoint of epoch {epoch} is kept. " if epoch else ""
            raise FloatingPointError(
                f"The loss became NaN or infinite in epoch {epoch + 1}. {kept}"
                "Try a lower --learning-rate, or --precision float32."
            )


class Keeper(keras.callbacks.Callback):
    """Only validation picks the best epoch: by robustness, or for a baseline by accuracy."""

    def __init__(self, folder: Path, recipe: Recipe, is_chief: bool) -> None:
        super().__init__()
        self.folder, self.recipe, self.is_chief = folder, recipe, is_chief
        self.facts: dict[str, Any] = {"history": [], "best_epoch": None, "rescue_steps": None}
        self.arrays: dict[str, list[np.ndarray]] = {}
        self._warned: set[str] = set()
        if (folder / folders.CHECKPOINT).exists():
            self.facts, self.arrays = folders.load_checkpoint(folder)

    @property
    def epochs_done(self) -> int:
        return len(self.facts["history"])

    def _state(self, model: keras.Model) -> list[keras.Variable]:
        return [*model.weights, *internals.own_seed_states(model), *model.optimizer.variables]

    def restore(self, model: keras.Model) -> None:
        if self.arrays:
            model.optimizer.build(model.trainable_variables)
            for variable, value in zip(self._state(model), self.arrays["state"], strict=True):
                variable.assign(value)
            stored = self.arrays.pop("memory", [])
            if model.memory:
                model.memory.stored = stored

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        model, history, best = self.model, self.facts["history"], self.facts["best_epoch"]
        history.append({"epoch": epoch + 1, **{name: float(each) for name, each in logs.items()}})
        judged_by = "val_accuracy" if self.recipe.attack == "none" else "val_adv_accuracy"
        if logs.get("collapsed"):
            self.facts["rescue_steps"] = model.attack.steps
        elif best is None or logs[judged_by] >= history[best - 1][judged_by]:
            self.facts["best_epoch"], self.arrays["best"] = epoch + 1, model.base.get_weights()
            if self.is_chief:
                architectures.set_precision(model.base, "float32")
                with self._unless_locked():
                    folders.save_model(self.folder / folders.MODEL, model.base)
                architectures.set_precision(model.base, self.recipe.precision)
        self.arrays["state"] = [np.array(ops.convert_to_numpy(each)) for each in self._state(model)]
        table = model.memory and model.memory.table
        memory = list(map(ops.convert_to_numpy, table.variables)) if table else []
        if self.is_chief:
            with self._unless_locked():
                folders.save_checkpoint(self.folder, self.facts, **self.arrays, memory=memory)
            with self._unless_locked():
                folders.write_history(self.folder, history)

    @contextlib.contextmanager
    def _unless_locked(self) -> Iterator[None]:
        """All that an epoch writes is also held in memory, so a later one can make up for it."""
        try:
            yield
        except files.LockedError as error:
            if str(error) not in self._warned:
                self._warned.add(str(error))
                warnings.warn(f"{error} Training goes on, and will write it later.", stacklevel=1)
