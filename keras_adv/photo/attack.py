"""Attacks one image file, and judges the attack by the file that it saves."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from keras_adv import plots
from keras_adv.attacks.base import Attack
from keras_adv.data import read_image
from keras_adv.photo.classify import Prediction, loss_gradient, predict, read_photo
from keras_adv.plots.images import format_epsilon
from keras_adv.pretrained import Classifier

MAX_EPSILONS = 16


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


def attack_photo(
    classifier: Classifier,
    photo: str | PathLike[str],
    attacks: Attack | Sequence[Attack],
    *,
    label: str | int | None = None,
    target: str | int | None = None,
    out: str | PathLike[str] = "attacks_out",
) -> PhotoReport:
    """Attacks an image file, and saves the results with pictures of them.

    Args:
        classifier, photo: The model, and the file.
        attacks: An L-infinity attack, or several with different budgets.
        label: The true class, by name or index; by default the model's prediction.
        target: If given, success means reaching this class.
        out: Gets a new folder for this photo.

    Returns:
        What the model says of each saved file.

    Example:
        >>> result = ka.photo.attack_photo(classifier, "photo.png", ka.FGSM(8 / 255))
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


def _check_attack(attack: Attack, has_target: bool) -> None:
    if not isinstance(attack, Attack) or attack.kind == "ensemble":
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
    return "adversarial-" + format_epsilon(epsilon).replace("/", "_")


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
        (f"Original\n{report.before}", f"ε = {format_epsilon(epsilon)}\n{caption}")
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
