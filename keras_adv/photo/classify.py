"""One photo as a named model sees it."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import files, pretrained, scores
from keras_adv.backend import backend
from keras_adv.data import read_image
from keras_adv.data.classes import numbered
from keras_adv.pretrained import Classifier
from keras_adv.runs import folders, model_files
from keras_adv.scores.outputs import classes_last

MAX_SIDE = 2048


@dataclass(frozen=True)
class Prediction:
    """The five likeliest classes with their confidence, and the label's cross-entropy."""

    index: int
    top: list[tuple[str, float]]
    loss: float

    def __str__(self) -> str:
        return "{} ({:.1%})".format(*self.top[0])


def open_classifier(name: str, input_range: tuple[float, float] | None = None) -> Classifier:
    """Opens a model by name.

    Args:
        name: A model file, a run folder, a `keras.applications` model or a KerasHub preset.
        input_range: The pixel range that a model file expects, if it is not [0, 1].

    Returns:
        The model, taking pixels in [0, 1], with its class names.

    Example:
        >>> classifier = ka.photo.open_classifier("model.keras")
    """
    path = Path(name).expanduser()
    is_run = (path / folders.RUN).is_file() or (path / folders.MODEL).is_file()
    is_file = path.suffix in model_files.SUFFIXES or path.is_file()
    if not (is_run or is_file or model_files.is_saved_model(path)):
        if input_range is not None:
            raise ValueError(f"An input range applies to model files only, not to {name}.")
        return pretrained.load(name)
    model, run = folders.open_model(path, input_range)
    shape = _input_shape(model)
    if len(shape) == 2:
        images = keras.Input((*shape, 1))
        model = keras.Model(images, model(ops.squeeze(images, -1)))
    blank = np.zeros([side or 224 for side in _input_shape(model)], np.float32)
    names = run["class_names"] if run else numbered(len(_logits(model, blank)))
    return Classifier(model, list(map(files.printable, names)), folders.reads_like_keras(run))


def read_photo(path: str | PathLike[str], classifier: Classifier) -> np.ndarray:
    """Reads a photo for a model.

    Args:
        path, classifier: The file, and the model.

    Returns:
        The image in the model's shape, and in 8 bits, so that saving it changes nothing.

    Example:
        >>> image = ka.photo.read_photo("photo.png", classifier)
    """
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
    """Classifies one image.

    Args:
        classifier, image: The model, and pixels as from `read_photo`.
        label: The class whose loss is given; by default the predicted one.
        outputs: As for `Attack`.

    Returns:
        The likeliest classes, and the loss.

    Example:
        >>> prediction = ka.photo.predict(classifier, x[0])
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


def loss_gradient(
    model: keras.Model, image: np.ndarray, label: int, outputs: str | None = None
) -> np.ndarray:
    """Differentiates a model on one image.

    Args:
        model, image, label, outputs: As for `predict`, but with a bare Keras model.

    Returns:
        The direction in which the pixels raise the cross-entropy of `label`.

    Example:
        >>> gradient = ka.photo.loss_gradient(model, x[0], label=3)
    """
    _checked_label(label, len(_logits(model, image, outputs)))

    # The log-odds against the label rise with cross-entropy, but never underflow as it does.
    def log_odds(inputs: list[Any]) -> tuple[Any, Any]:
        logits = classes_last(scores.logits(model, inputs[0], outputs))
        others = ops.concatenate([logits[:, :label], logits[:, label + 1 :]], axis=1)
        return ops.logsumexp(others, axis=1) - logits[:, label], logits

    _, _, (gradient,) = backend.gradient(log_odds, [ops.convert_to_tensor(image[None])])
    return ops.convert_to_numpy(gradient)[0]


def _input_shape(model: keras.Model) -> Any:
    shape = folders.input_shape(model) or ()
    if len(shape) != 2 and shape[2:] not in ((1,), (3,)):
        raise ValueError(
            "Expected a model of one grey or RGB image, (height, width, 1 or 3). "
            f"Received: input shape {shape or None}."
        )
    return shape


def _logits(model: keras.Model, image: np.ndarray, outputs: str | None = None) -> np.ndarray:
    batch = ops.convert_to_tensor(image[None], "float32")
    (logits,) = ops.convert_to_numpy(classes_last(scores.logits(model, batch, outputs)))
    if logits.ndim != 1:
        raise ValueError(f"Expected a score per class. Received: outputs of shape {logits.shape}.")
    if not np.isfinite(logits).all():
        raise ValueError("The model's output for this image is NaN or infinite.")
    return logits.astype(np.float64)


def _checked_label(label: int, classes: int) -> int:
    if label not in range(classes):
        raise ValueError(f"Expected `label` from 0 to {classes - 1}. Received: {label!r}")
    return label
