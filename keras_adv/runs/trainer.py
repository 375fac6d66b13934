"""A run from its recipe to its final figure."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_adv import data as datasets
from keras_adv import files
from keras_adv.attacks.base import Attack
from keras_adv.attacks.warm import WarmPGD
from keras_adv.data.classes import relabel
from keras_adv.evaluation.report import Report, versions
from keras_adv.runs import architectures, feed, folders, recipes
from keras_adv.runs.assessment import assess, attack_named
from keras_adv.runs.augmentation import AugmentingModel
from keras_adv.runs.cluster import Cluster
from keras_adv.runs.keeper import Keeper, StopOnNaN
from keras_adv.scores.reading import read
from keras_adv.training.callbacks import CollapseGuard, EpsilonRamp
from keras_adv.training.memory import most_rows
from keras_adv.training.model import AdversarialModel

GUARD_EXAMPLES = 256
FINAL_EXAMPLES = 1000


@dataclasses.dataclass
class Training:
    folder: Path
    run: dict[str, Any]
    parts: feed.Parts
    cluster: Cluster
    own_model: tuple[Any, Any]  # the arguments that open the user's own network, if there is one

    @property
    def recipe(self) -> recipes.Recipe:
        return recipes.Recipe(**self.run["settings"])

    @classmethod
    def start(
        cls,
        source: str,
        folder: Path | None,
        cluster: Cluster,
        input_range: tuple[float, float] | None = None,
        limit: int | None = None,
        **settings: Any,
    ) -> "Training":
        """Checks all that can be checked, and only then makes the run folder.

        `limit` is the number of test images for the final figure.
        """
        name, own, own_run = settings.get("model") or "small-cnn", None, None
        if name not in architectures.BODIES:
            if not Path(name).expanduser().exists():
                raise ValueError(
                    f"Expected --model to be one of {', '.join(architectures.BODIES)}, or a .keras "
                    f"file. Received: {name}"
                )
            own, own_run = folders.open_model(name, input_range)
        elif input_range:
            raise ValueError(f"--input-range is for your own .keras file. Received: --model {name}")
        like_keras = own is not None and folders.reads_like_keras(own_run)
        shape = None if own is None else folders.image_shape(own)
        data = datasets.load(source, image_shape=shape, like_keras=like_keras)
        if own_run is not None and set(data.class_names) == set(own_run["class_names"]):
            data = relabel(data, own_run["class_names"])
        if len(data.class_names) < 2:
            raise ValueError(
                f"Expected two classes or more in {source}. Received: {data.class_names}"
            )
        recipe, parts = recipes.choose(data, **settings), feed.divide(data)
        cluster.check_sizes(recipe.batch_size, len(parts.validation))
        if own is not None:
            _loss_for(own, parts.validation, len(data.class_names))
        run = {
            "data": data.name,
            "training_labels": feed.fingerprint(data),
            "image_shape": list(data.image_shape),
            "class_names": data.class_names,
            "like_keras": like_keras,
            "input_range": input_range,
            "limit": FINAL_EXAMPLES if limit is None else limit,
            "threat": recipe.make_attack().threat.describe(),
            "settings": dataclasses.asdict(recipe),
            "versions": versions(),
            "finished": False,
        }
        kind = recipe.attack.removeprefix("warm-")
        title = "-".join([Path(data.name).stem.split(":")[0], Path(name).stem, kind])
        folder = folder or files.free_path(Path("runs", title.replace(".", "_")))
        if cluster.is_chief:
            folders.create(folder)
            if own is not None:
                folders.save_model(folder / folders.START, own)
            folders.write(folder, run)
        return cls(folder, run, parts, cluster, (name, input_range))

    @classmethod
    def resume(
        cls,
        folder: Path,
        cluster: Cluster,
        source: str | None = None,
        limit: int | None = None,
        **settings: Any,
    ) -> "Training":
        """`settings` may repeat the run's own. `source` is for data that has moved."""
        run = folders.read(folder)
        stored = run["settings"] | {"input_range": run.get("input_range")}
        stored[recipes.OBJECTIVES[stored["objective"]][1]] = stored["strength"]
        asked = {name: value for name, value in settings.items() if value is not None}
        for name, value in asked.items():
            if value != stored.get(name):
                raise ValueError(
                    f"A run resumes with its own settings, and {folder} has "
                    f"--{name.replace('_', '-')} {stored.get(name)}. Received: {value}"
                )
        recipes.check_flags(asked, stored["attack"], stored["objective"])
        if run["finished"]:
            raise ValueError(f"{folder} is finished, so there is nothing to resume.")
        data = datasets.load(
            source or run["data"],
            class_names=run["class_names"],
            image_shape=tuple(run["image_shape"]),
            like_keras=folders.reads_like_keras(run),
        )
        if run["training_labels"] != feed.fingerprint(data):
            raise ValueError(f"{data.name} is not the data that {folder} was started on.")
        parts = feed.divide(data)
        cluster.check_sizes(stored["batch_size"], len(parts.validation))
        run["data"] = data.name
        run["limit"] = run.get("limit", FINAL_EXAMPLES) if limit is None else limit
        return cls(folder, run, parts, cluster, (folder / folders.START, None))

    def _network(self) -> keras.Model:
        if self.recipe.model not in architectures.BODIES:
            return folders.open_model(*self.own_model)[0]
        shape, classes = tuple(self.run["image_shape"]), len(self.run["class_names"])
        return architectures.build(self.recipe.model, shape, classes)

    def _feed(self, split: datasets.Split, **options: Any) -> feed.Feed:
        replicas, size = self.cluster.replicas, min(self.recipe.batch_size, len(split))
        if not options:  # validation: equal batches that leave next to nothing over
            size = len(split) // math.ceil(len(split) / size)
        size = max(size // replicas, 1) * replicas
        return feed.Feed(split, size, share=self.cluster.share, **options)

    def _attack(self, rescue_steps: int | None) -> Attack:
        attack: Any = self.recipe.make_attack(rescue_steps)
        width = math.prod(self.run["image_shape"])
        is_warm = isinstance(attack, WarmPGD) and self.recipe.epochs > 2
        # There are no more processes than replicas, and on TensorFlow `share` does not count them.
        replicas = self.cluster.replicas
        if is_warm and 1.1 * len(self.parts.train) <= most_rows(attack, width, replicas):
            # Every image will be back, so a cold start is only the first part of its attack.
            return attack.replace(cold_steps=attack.steps + 1)
        return attack

    def fit(self, verbose: int) -> keras.Model:
        """Trains the epochs that are left, and returns the model of the best one."""
        recipe, validation = self.recipe, self.parts.validation
        keeper = Keeper(self.folder, recipe, self.cluster.is_chief)
        epochs = range(keeper.epochs_done, recipe.epochs)
        batches = self._feed(self.parts.train, epochs=epochs, seed=recipe.seed)
        keras.utils.set_random_seed(recipe.seed)
        result = self._network()
        loss = _loss_for(result, validation, len(self.run["class_names"]))
        callbacks: list[keras.callbacks.Callback] = [StopOnNaN()]
        if recipe.attack != "none":
            watched = validation.subset(slice(GUARD_EXAMPLES))
            callbacks.append(CollapseGuard((watched.images(), watched.labels)))
            callbacks.append(EpsilonRamp(recipes.RAMP_SHARE * recipe.epochs))
        with self.cluster.scope():
            base = result if self.cluster.engine is None else self._network()
            architectures.set_precision(base, recipe.precision)
            model = (AugmentingModel if recipe.augment else AdversarialModel)(
                base,
                attack=self._attack(keeper.facts["rescue_steps"]),
                objective=recipe.make_objective(),
                batch_statistics=recipe.batch_statistics,
            )
            model.compile(recipe.make_optimizer(batches.steps), loss, metrics=["accuracy"])
            keeper.restore(model)
            if epochs:
                model.fit(
                    batches,
                    validation_data=self._feed(validation),
                    initial_epoch=epochs.start,
                    epochs=epochs.stop,
                    steps_per_epoch=batches.steps,
                    shuffle=False,
                    callbacks=[*callbacks, keeper],
                    verbose=verbose if self.cluster.is_chief else 0,
                )
        if keeper.facts["best_epoch"] is None:
            raise ValueError(
                "Robustness collapsed in every epoch, so there is no model to keep. "
                "Train again with more --steps or more --epochs."
            )
        architectures.set_precision(result, "float32")
        result.set_weights(keeper.arrays["best"])
        self.run["best_epoch"], self._history = keeper.facts["best_epoch"], keeper.facts["history"]
        return result

    def finish(self, model: keras.Model) -> Report | None:
        """Scores the model on test data, unless the limit is 0, and completes the run folder."""
        from keras_adv import plots  # Matplotlib is slow to load

        recipe, limit, report = self.recipe, self.run["limit"], None
        if self.cluster.is_chief:
            folders.save_model(self.folder / folders.MODEL, model)
            folders.write_history(self.folder, self._history, or_beside=True)
            names = set.intersection(*map(set, self._history))
            figure = plots.history({name: [row[name] for row in self._history] for name in names})
            with files.replacing(self.folder / "accuracy.png", or_beside=True) as draft:
                figure.savefig(draft)
        if limit != 0:
            attack = attack_named(None, recipe.epsilon, recipe.norm, recipe.seed)
            test = feed.limited(self.parts.test, limit)
            report = assess(model, test, attack, str(self.folder), self.run["class_names"])
        if self.cluster.is_chief:
            if report is not None:
                report.to_json(self.folder / "report.json")
            folders.write(self.folder, self.run | {"finished": True})
            for name in (folders.CHECKPOINT, folders.START):
                (self.folder / name).unlink(missing_ok=True)
        return report


def _loss_for(model: keras.Model, split: datasets.Split, classes: int) -> keras.losses.Loss:
    """The cross-entropy that suits the model's last layer."""
    reading = read(model, split.images(slice(1)), None, 1)
    shapes = [each.shape[1:] for each in keras.tree.flatten(reading.outputs)]
    if shapes != [(classes,)] and (shapes, classes) != ([(1,)], 2):
        raise ValueError(
            f"The data has {classes} classes, but the model's output has shape {shapes}."
        )
    from_logits = np.array_equal(reading.outputs, reading.logits, equal_nan=True)
    if shapes == [(1,)]:
        return keras.losses.BinaryCrossentropy(from_logits=from_logits)
    return keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
