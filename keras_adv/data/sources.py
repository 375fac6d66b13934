"""Picks the reader for a source."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from keras_adv.data.classes import relabel
from keras_adv.data.folder import read_folder
from keras_adv.data.idx import idx_files, read_idx, read_sample
from keras_adv.data.npz import read_npz
from keras_adv.data.splits import ImageData, OpenShape, completed, open_shape

_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?")


def load(
    source: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    image_shape: OpenShape | None = None,
    like_keras: bool = False,
) -> ImageData:
    """Loads labelled images.

    Args:
        source: "sample", a TFDS name, an IDX folder, an `.npz` file or a folder of class folders.
        class_names, image_shape: Those of the model that the data is for. Labels follow its class
            order and image files are converted to its shape; arrays must have it already.
        like_keras: For a model trained through `keras.utils.image_dataset_from_directory`: class
            folders are sorted, and image files decoded and resized, as it does by default.

    Returns:
        The class names, and a training and a test part.

    Example:
        >>> images = ka.data.load("sample").test.images(range(8))
    """
    path = Path(source).expanduser().resolve()
    shape = open_shape("image_shape", image_shape)
    if source == "sample":
        data = read_sample()
    elif path.is_file():
        data = read_npz(path)
    elif path.is_dir() and idx_files(path):
        data = read_idx(path)
    elif path.is_dir():
        data = read_folder(path, shape, like_keras)
    elif isinstance(source, str) and _TFDS_NAME.fullmatch(source) and path.suffix != ".npz":
        from keras_adv.data.tfds import read_tfds  # takes seconds, and loads TensorFlow

        data = read_tfds(source, shape, like_keras)
    else:
        raise FileNotFoundError(f"There is no file or folder {source}.")
    if data.image_shape != completed(shape, data.image_shape):
        raise ValueError(
            f"{data.name} holds images of shape {data.image_shape}, but the model takes {shape}."
        )
    return data if class_names is None else relabel(data, class_names)
