"""Attacks one image file, and judges the attack by the file that it saves."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from PIL import Image

from keras_adv import backend, files, plots, pretrained, scores
from keras_adv.attacks.base import Attack
from keras_adv.data import read_image
from keras_adv.data.classes import numbered
from keras_adv.pretrained import Classifier
from keras_adv.training import model_files, runs

MAX_EPSILONS = 16
MAX_SIDE = 2048


@dataclass(frozen=True)
class Prediction:
    """The five likeliest classes with their confidence, and the label's cross-entropy."""

    index: int
    top: list[tuple[str, float]]
    loss: float

    def __str__(self) -> str:
        return "{} ({:.1%})".format(*self.top[0])


@dataclass(frozen=True)
class Outcome:
    """The model's view of a saved file. `largest_change` is a share of the pixel range."""

    epsilon: float
    file: Path
    largest_change: float
    prediction: Prediction
    succeeded: bool


@dataclass(frozen=True)
class PhotoReport:
    photo: Path
    folder: Path
    label: int
    target: int | None
    before: Prediction
    outcomes: list[Outcome]


def open_classifier(name: str, input_range: tuple[float, float] | None = None) -> Classifier:
    """Opens a model file, a run folder, a `keras.applications` model or a KerasHub preset."""
    path = Path(name).expanduser()
    is_run = (path / runs.RUN).is_file() or (path / runs.MODEL).is_file()
    is_file = path.suffix in model_files.SUFFIXES or path.is_file()
    if not (is_run or is_file or model_files.is_saved_model(path)):
        if input_range is not None:
            raise ValueError(f"An input range applies to model files only, not to {name}.")
        return pretrained.load(name)
    model, run = runs.open_model(path, input_range)
    shape = _input_shape(model)
    if len(shape) == 2:
        images = keras.Input((*shape, 1))
        model = keras.Model(images, model(ops.squeeze(images, -1)))
    blank = np.zeros([side or 224 for side in _input_shape(model)], np.float32)
    names = run["class_names"] if run else numbered(len(_logits(model, blank)))
    return Classifier(model, list(map(files.printable, names)), runs.reads_like_keras(run))


def read_photo(path: str | PathLike[str], classifier: Classifier) -> np.ndarray:
    """The file in the model's shape, and in 8 bits, so that saving it changes nothing."""
    shape = _input_shape(classifier.model)
    image = read_image(path, shape, like_keras=classifier.like_keras)
    height, width = image.shape[:2]
    if None in shape and max(height, width) > MAX_SIDE:
        raise ValueError(
            f"{path} is {width} x {height} and the model has no size of its own. "
            f"Shrink it to at most {MAX_SIDE} pixels a side."
        )
    return np.rint(image * 255) / np.float32(255)


def predict(
    classifier: Classifier, image: np.ndarray, label: int | None = None, outputs: str | None = None
) -> Prediction:
    """Classifies one image. The loss is that of `label`, by default the predicted class.

    `outputs` is as for an attack.
    """
    logits = _logits(classifier.model, image, outputs)
    if len(logits) != len(classifier.class_names):
        raise ValueError(
            f"Expected a name for each of the model's {len(logits)} classes. "
            f"Received: {len(classifier.class_names)} names."
        )
    log_probabilities = logits - np.logaddexp.reduce(logits)
    ranking = np.argsort(-logits, kind="stable")[:5].tolist()
    top = [(classifier.class_names[i], math.exp(log_probabilities[i])) for i in ranking]
    label = ranking[0] if label is None else _checked_label(label, len(logits))
    return Prediction(ranking[0], top, abs(float(log_probabilities[label])))


def attack_photo(
    classifier: Classifier,
    photo: str | PathLike[str],
    attacks: Attack | Sequence[Attack],
    *,
    label: str | int | None = None,
    target: str | int | None = None,
    out: str | PathLike[str] = "attacks_out",
) -> PhotoReport:
    """Attacks `photo`, and writes the results and pictures to a new folder inside `out`.

    `attacks` is an L-infinity attack, or several with different budgets. `label`, the true
    class, defaults to the model's prediction. With `target`, success means reaching that class.
    """
    attacks = attacks if isinstance(attacks, Sequence) else [attacks]
    for attack in attacks:
        _check_attack(attack, has_target=target is not None)
    outputs = next((each.outputs for each in attacks if each.outputs), None)
    epsilons = _epsilons(attacks)
    image = read_photo(photo, classifier)
    predicted = predict(classifier, image, outputs=outputs).index
    truth = predicted if label is None else classifier.class_index(label)
    goal = None if target is None else classifier.class_index(target)
    if goal == truth:
        raise ValueError(f"The target, {classifier.class_names[truth]}, is {photo}'s own label.")
    y = np.array([truth if goal is None else goal])

    results = []
    for attack, epsilon in zip(attacks, epsilons):
        # A budget of whole grey levels is one that rounding to 8 bits cannot exceed.
        budget = _grey_levels(epsilon) / 255 or epsilon
        fitted = attack.replace(epsilon=budget, targeted=goal is not None)
        results.append(fitted.generate(classifier.model, image[None], y)[0])

    folder = _new_folder(Path(out).expanduser(), Path(photo).stem)
    _save_png(image, folder / "original.png")
    outcomes, saved = [], []
    for epsilon, result in zip(epsilons, results):
        file, read_back = _save(result, epsilon, folder)
        after = predict(classifier, read_back, truth, outputs)
        succeeded = after.index != truth if goal is None else after.index == goal
        change = float(np.abs(read_back - image).max())
        outcomes.append(Outcome(epsilon, file, change, after, succeeded))
        saved.append(read_back)
    before = predict(classifier, image, truth, outputs)
    report = PhotoReport(Path(photo), folder, truth, goal, before, outcomes)
    (folder / "report.json").write_text(json.dumps(asdict(report), indent=2, default=str) + "\n")
    _draw(report, image, saved, loss_gradient(classifier.model, image, truth, outputs))
    return report


def loss_gradient(
    model: keras.Model, image: np.ndarray, label: int, outputs: str | None = None
) -> np.ndarray:
    """The direction in which the pixels of `image` raise the cross-entropy of `label`."""
    _checked_label(label, len(_logits(model, image, outputs)))

    # The log-odds against the label rise with cross-entropy, but never underflow as it does.
    def log_odds(inputs: list[Any]) -> tuple[Any, Any]:
        logits = scores.classes_last(scores.logits(model, inputs[0], outputs))
        others = ops.concatenate([logits[:, :label], logits[:, label + 1 :]], axis=1)
        return ops.logsumexp(others, axis=1) - logits[:, label], logits

    _, _, (gradient,) = backend.gradient(log_odds, [ops.convert_to_tensor(image[None])])
    return ops.convert_to_numpy(gradient)[0]


def _input_shape(model: keras.Model) -> Any:
    shape = runs.input_shape(model) or ()
    if len(shape) != 2 and shape[2:] not in ((1,), (3,)):
        raise ValueError(
            "Expected a model of one grey or RGB image, (height, width, 1 or 3). "
            f"Received: input shape {shape or None}."
        )
    return shape


def _logits(model: keras.Model, image: np.ndarray, outputs: str | None = None) -> np.ndarray:
    batch = ops.convert_to_tensor(image[None], "float32")
    (logits,) = ops.convert_to_numpy(scores.classes_last(scores.logits(model, batch, outputs)))
    if logits.ndim != 1:
        raise ValueError(f"Expected a score per class. Received: outputs of shape {logits.shape}.")
    if not np.isfinite(logits).all():
        raise ValueError("The model's output for this image is NaN or infinite.")
    return logits.astype(np.float64)


def _checked_label(label: int, classes: int) -> int:
    if label not in range(classes):
        raise ValueError(f"Expected `label` from 0 to {classes - 1}. Received: {label!r}")
    return label


def _check_attack(attack: Attack, has_target: bool) -> None:
    if not isinstance(attack, Attack):
        raise TypeError(f"Expected a single attack such as `PGD(5 / 255)`. Received: {attack!r}")
    if attack.threat.norm != "inf":
        raise ValueError("Photos take L-infinity attacks: other budgets do not survive rounding.")
    if not attack.stays_within_epsilon:
        raise ValueError(f"{attack.label} leaves its budget by design, so it is for training only.")
    if attack.targeted and not has_target:
        raise ValueError("The attack has `targeted=True`, so expected a `target`. Received: None")
    bounds = attack.threat.bounds
    limits = [np.array(each, float) for each in ((None,) if bounds is None else bounds)]
    if not all(np.all((each >= 0) & (each <= 1)) for each in limits):
        raise ValueError(f"Expected `bounds` within a photo's range, [0, 1]. Received: {bounds}")


def _epsilons(attacks: Sequence[Attack]) -> list[float]:
    epsilons = [float(attack.threat.epsilon) for attack in attacks]
    if not 0 < len({_file_stem(epsilon) for epsilon in epsilons}) == len(epsilons) <= MAX_EPSILONS:
        raise ValueError(f"Expected 1 to {MAX_EPSILONS} different epsilons. Received: {epsilons}.")
    if max(epsilons) > 1:
        raise ValueError(
            f"Epsilon is a share of the pixel range, such as 5/255. Received: {max(epsilons):g}."
        )
    return epsilons


def _grey_levels(epsilon: float) -> int:
    return math.floor(epsilon * 255 + 1e-4)  # 5/255 * 255 may fall just short of 5


def _file_stem(epsilon: float) -> str:
    return "adversarial-" + plots.format_epsilon(epsilon).replace("/", "_")


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(2)
    folder = parent / name
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = parent / f"{name}-{next(numbers)}"


def _save(image: np.ndarray, epsilon: float, folder: Path) -> tuple[Path, np.ndarray]:
    """The file written, and what reading it gives."""
    if epsilon > 0 and _grey_levels(epsilon) == 0:
        file = folder / f"{_file_stem(epsilon)}.npy"
        np.save(file, image)
        return file, np.load(file)
    file = folder / f"{_file_stem(epsilon)}.png"
    _save_png(image, file)
    return file, read_image(file)


def _save_png(image: np.ndarray, file: Path) -> None:
    pixels = np.rint(image * 255).astype(np.uint8)
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file)


def _draw(
    report: PhotoReport, image: np.ndarray, saved: list[np.ndarray], gradient: np.ndarray
) -> None:
    epsilons = [outcome.epsilon for outcome in report.outcomes]
    captions = [str(outcome.prediction) for outcome in report.outcomes]
    titles = [
        (f"Original\n{report.before}", f"ε = {plots.format_epsilon(epsilon)}\n{caption}")
        for epsilon, caption in zip(epsilons, captions)
    ]
    figures = {
        "comparison": plots.comparison([image] * len(saved), saved, titles),
        "gradient": plots.gradient_sign(image, gradient),
        "visibility": plots.visibility(image, gradient),
    }
    if len(saved) > 1:
        figures["epsilons"] = plots.epsilon_grid(saved, epsilons, captions)
    for name, figure in figures.items():
        figure.savefig(report.folder / f"{name}.png")
