"""Scoring stored models on image data: what `evaluate.py` does."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_adv import data as datasets
from keras_adv import files
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.fab import FAB
from keras_adv.attacks.fgsm import FGSM
from keras_adv.attacks.pgd import PGD
from keras_adv.attacks.square import Square
from keras_adv.data.classes import numbered
from keras_adv.evaluation import findings
from keras_adv.evaluation.cascade import Cascade
from keras_adv.evaluation.ensembles import AutoAttack
from keras_adv.evaluation.evaluate import Evaluation
from keras_adv.evaluation.report import Report
from keras_adv.runs import feed, folders, recipes
from keras_adv.scores.reading import class_count

ATTACKS: dict[str, Any] = {
    "cascade": Cascade,
    "autoattack": AutoAttack,
    "pgd": PGD,
    "fgsm": FGSM,
    "apgd": APGD,
    "fab": FAB,
    "square": Square,
}
CURVE_EXAMPLES = 256
SMALLER_BUDGETS, LARGER_BUDGETS = (0.25, 0.5), (1.5, 2)  # in epsilons


def attack_named(name: str | None, epsilon: float, norm: str, seed: int, **options: Any) -> Any:
    """With no name, the strongest attack that the norm has. `None` options are left out."""
    options = {key: value for key, value in options.items() if value is not None}
    if name is None and str(norm) == "1":
        name, options = "pgd", {"steps": 100, "restarts": 5, **options}
    name = name or "cascade"
    if options and name not in ("pgd", "apgd"):
        raise ValueError(f"--{next(iter(options))} is for pgd and apgd. Received: --attack {name}")
    if name == "pgd":
        options = {"steps": 50, **options}
    return ATTACKS[name](epsilon, norm=norm, seed=seed, **options)


def _batches(model: keras.Model, split: datasets.Split) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    shape = folders.input_shape(model) or ()
    for x, y in split.batches(64):
        # A model may take its images flat, or with no channel axis.
        if 0 < len(shape) < 3 and None not in shape:
            if math.prod(shape) != x[0].size:
                raise ValueError(
                    f"The images have shape {x.shape[1:]}, but the model takes {shape}."
                )
            x = x.reshape(-1, *shape)
        yield x, y


def assess(
    model: keras.Model,
    split: datasets.Split,
    attack: Any,
    name: str,
    class_names: list[str],
    batch_size: int | None = None,
) -> Report:
    """Streams the images, so that memory stays flat."""
    evaluation = Evaluation(model, _batches(model, split), None, attack, batch_size)
    report = evaluation.report(verbose="auto", total=len(split))
    names = list(map(files.printable, class_names))
    return dataclasses.replace(report, name=files.printable(name), class_names=names)


def with_curve(
    report: Report, model: keras.Model, split: datasets.Split, attack: Any, batch_size: int | None
) -> Report:
    """Adds a curve that passes through the report's own two figures.

    Below epsilon only the broken examples are in doubt, and above it only the robust ones, so a
    sample of each kind stands for the rest.
    """
    curve = {0.0: report.clean_accuracy, float(attack.epsilon): report.robust_accuracy}
    found: dict[str, findings.Finding] = {}
    for in_doubt, certain, budgets in (
        (report.correct & ~report.robust, report.robust_accuracy, SMALLER_BUDGETS),
        (report.robust, 0.0, LARGER_BUDGETS),
    ):
        shares = dict.fromkeys([float(attack.epsilon * each) for each in budgets], 0.0)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(in_doubt))[:CURVE_EXAMPLES]
        if len(rows):
            sample = _batches(model, split.subset(np.sort(rows)))
            evaluation = Evaluation(model, sample, None, attack, batch_size)
            shares = evaluation.curve(list(shares), "auto", len(rows))
            found |= {each.code: each for each in evaluation.doubts()}
        curve = {e: certain + float(in_doubt.mean()) * s for e, s in shares.items()} | curve
    curve = dict(sorted(curve.items()))
    return dataclasses.replace(report, curve=curve, curve_findings=list(found.values()))


@dataclasses.dataclass
class Candidate:
    """A stored model with its test data and threat model, from its run unless they are given."""

    name: str
    model: keras.Model
    test: datasets.Split
    class_names: list[str]
    epsilon: float
    norm: str
    folder: Path | None
    is_unfinished: bool

    @classmethod
    def open(
        cls,
        path: str,
        source: str | None,
        epsilon: float | None,
        norm: str | None,
        input_range: tuple[float, float] | None,
        limit: int | None,
    ) -> "Candidate":
        model, run = folders.open_model(path, input_range)
        names = None if run is None else run["class_names"]
        source = source or ("sample" if run is None else run["data"])
        shape, like_keras = folders.image_shape(model), folders.reads_like_keras(run)
        data = datasets.load(source, class_names=names, image_shape=shape, like_keras=like_keras)
        test = data.test or data.train
        if data.test is None and run is not None:
            if run["training_labels"] == feed.fingerprint(data):
                test = feed.divide(data).test  # the rest was trained on
            elif run["data"] == data.name:
                raise ValueError(
                    f"{data.name} has changed since {path} was trained, so its test images cannot "
                    "be told from the training ones. Pass unseen images with --data."
                )
        if test is data.train and data.has_unlabelled_test:
            raise ValueError(
                f"The test images of {data.name} have no labels, and training images would flatter "
                "the model. Sort test images into a folder per class or, to score the training "
                "images anyway, give --data the train folder itself."
            )
        assert test is not None
        if run is None:
            _check_classes(model, data, test)
        own_norm = "inf" if run is None else str(run["threat"]["norm"])
        norm = norm or own_norm
        if epsilon is None and run is not None and norm == own_norm:
            epsilon = run["threat"]["epsilon"]
        epsilon = recipes.default_epsilon(data, norm) if epsilon is None else epsilon
        recipes.check_epsilon(epsilon, norm)
        folder = Path(path).expanduser() if Path(path).expanduser().is_dir() else None
        is_unfinished = run is not None and not run.get("finished")
        test = feed.limited(test, limit)
        return cls(path, model, test, data.class_names, epsilon, norm, folder, is_unfinished)


def _check_classes(model: keras.Model, data: datasets.ImageData, test: datasets.Split) -> None:
    """A bare model has no class names, so a missing class folder would shift the labels."""
    classes = class_count(model, next(_batches(model, test))[0], None, 1)
    indices = numbered(classes) if data.has_own_order else sorted(numbered(classes))
    are_indices = data.class_names == indices[: len(data.class_names)]
    if classes != len(data.class_names) and not are_indices:
        raise ValueError(
            f"The model has {classes} classes, but {data.name} has {len(data.class_names)}, so "
            "labels cannot be matched to outputs. Give every class a folder."
        )
