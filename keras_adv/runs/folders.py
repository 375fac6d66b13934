"""Run folders, and the opening of stored models."""

import csv
import io
import json
import math
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_adv import files
from keras_adv.runs import model_files
from keras_adv.scores import prediction
from keras_adv.training.model import AdversarialModel

FORMAT = 1
RUN, MODEL, CHECKPOINT = "run.json", "model.keras", "checkpoint.npz"
START = "start.keras"  # the user's own network, kept while the run may need to resume


def create(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(map(files.is_draft, folder.iterdir()))):
        hint = (
            f" To go on with that run, pass --resume {folder}." if (folder / RUN).exists() else ""
        )
        raise FileExistsError(f"{folder} already exists, and is never overwritten.{hint}")
    folder.mkdir(parents=True, exist_ok=True)


def write(folder: Path, run: dict[str, Any]) -> None:
    files.write_text(folder / RUN, json.dumps({"format": FORMAT, **run}, indent=2) + "\n")


def read(folder: Path) -> dict[str, Any]:
    path = folder / RUN
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a run folder: it has no {RUN}.")
    try:
        run = json.loads(path.read_bytes())
        version, _ = run["format"], (run["data"], run["threat"]["epsilon"], run["class_names"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}; this keras_adv reads {FORMAT}. Upgrade it.")
    return run


def write_history(folder: Path, history: list[dict[str, float]], or_beside: bool = False) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list({name: None for row in history for name in row}), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(history)
    files.write_text(folder / "history.csv", text.getvalue(), or_beside)


def save_model(path: Path, model: keras.Model) -> None:
    with files.replacing(path) as draft:
        model.save(draft)


def save_checkpoint(folder: Path, facts: dict[str, Any], **groups: list[np.ndarray]) -> None:
    """One file holds everything, so that its parts can never be from different epochs."""
    arrays: dict[str, Any] = {
        f"{g}/{n}": a for g, each in groups.items() for n, a in enumerate(each)
    }
    with files.replacing(folder / CHECKPOINT) as draft:
        np.savez(draft, facts=json.dumps(facts), **arrays)


def load_checkpoint(folder: Path) -> tuple[dict[str, Any], dict[str, list[np.ndarray]]]:
    groups: dict[str, list[np.ndarray]] = {}
    try:
        with np.load(folder / CHECKPOINT, allow_pickle=False) as stored:
            for name in stored.files:
                groups.setdefault(name.split("/")[0], []).append(stored[name])
        return json.loads(str(groups.pop("facts")[0])), groups
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{folder / CHECKPOINT} is damaged: {error}") from error


def open_model(
    path: str | Path, input_range: tuple[float, float] | None = None
) -> tuple[keras.Model, dict[str, Any] | None]:
    """The model of a run folder or a model file, taking pixels in [0, 1], and its run."""
    path, run = Path(path).expanduser(), None
    is_folder = path.is_dir() and not model_files.is_saved_model(path)
    if is_folder or (path.name == MODEL and path.with_name(RUN).is_file()):
        folder = path if is_folder else path.parent
        run, path = read(folder), folder / MODEL
        if not path.exists():
            raise FileNotFoundError(f"{folder} has no model yet. Finish it with --resume {folder}.")
    model = model_files.load(path)
    model = model.plain() if isinstance(model, AdversarialModel) else model
    low, high = input_range or (0, 1)
    if (low, high) != (0, 1) and (run is not None or not -math.inf < low < high < math.inf):
        raise ValueError(
            "--input-range needs LOW below HIGH, and a model that is not a run's: those take "
            f"pixels in [0, 1]. Received: {low:g} {high:g} for {path}"
        )
    return _taking_our_images(model, low, high), run


def _taking_our_images(model: keras.Model, low: float, high: float) -> keras.Model:
    """The commands hold images in [0, 1], with their channels last."""
    shape = input_shape(model)
    first = [] if (low, high) == (0, 1) else [keras.layers.Rescaling(high - low, low)]
    if shape and len(shape) == 3 and shape[0] in (1, 3, 4) and shape[2] not in (1, 2, 3, 4):
        shape = (*shape[1:], shape[0])
        first.append(keras.layers.Permute((3, 1, 2)))
    if not first:
        return model
    if prediction.preprocesses(model) and model.preprocessor is not None:
        # As a layer of another model, a KerasHub task would not preprocess.
        converter = getattr(model.preprocessor, "image_converter", None)
        if converter is None or isinstance(first[-1], keras.layers.Permute):
            raise ValueError(
                "Expected a KerasHub task with an image converter and its channels last. Score "
                "this one in Python, with `keras_adv.evaluate`."
            )
        scale = np.array(1.0 if converter.scale is None else converter.scale)
        converter.offset = (np.array(converter.offset or 0.0) + low * scale).tolist()
        converter.scale = ((high - low) * scale).tolist()
        return model
    return keras.Sequential([*([] if shape is None else [keras.Input(shape)]), *first, model])


def reads_like_keras(run: dict[str, Any] | None) -> bool:
    """A bare model is taken to have been trained through Keras's own image loader."""
    return run is None or run.get("like_keras", False)


def input_shape(model: keras.Model) -> tuple[Any, ...] | None:
    """The shape of one example, if the model states one."""
    inputs = getattr(model, "inputs", None)
    if inputs and len(inputs) > 1:
        raise ValueError(f"Expected a model with one input, the image. Received: {len(inputs)}")
    if inputs and getattr(getattr(model, "preprocessor", None), "image_size", None):
        return None, None, inputs[0].shape[-1]  # a KerasHub task that does its own resizing
    if inputs:
        return tuple(inputs[0].shape[1:])
    # A subclassed model has no inputs, but remembers the shape that it was built for.
    built = (model.get_build_config() or {}).get("input_shape")
    is_one = isinstance(built, tuple | list) and all(isinstance(n, int | None) for n in built)
    return tuple(built or ())[1:] if is_one else None


def image_shape(model: keras.Model) -> Any:
    """The shape that image files should be given for this model, as far as it fixes one."""
    shape = input_shape(model) or ()
    shape = (*shape, 1) if len(shape) == 2 else shape
    return shape if len(shape) == 3 else None
