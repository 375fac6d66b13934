"""NumPy archives with `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y`."""

import zipfile
from pathlib import Path

import numpy as np

from keras_adv.data.arrays import check_size, from_arrays
from keras_adv.data.splits import ImageData


def read_npz(path: Path) -> ImageData:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), "it")
        with np.load(path, allow_pickle=False) as arrays:
            keys = {key.lower(): key for key in arrays}
            suffixes = {part: f"_{part}" for part in ("train", "test") if f"x_{part}" in keys}
            parts = {}
            for part, suffix in (suffixes or {"train": ""}).items():
                if not {f"x{suffix}", f"y{suffix}"} <= keys.keys():
                    raise ValueError(
                        "expected the arrays x_train, y_train, x_test and y_test, or x and y. "
                        f"Received: {', '.join(arrays) or 'none'}."
                    )
                parts[part] = arrays[keys[f"x{suffix}"]], arrays[keys[f"y{suffix}"]]
    except Exception as error:  # zipfile, zlib and NumPy have many kinds for a damaged file
        raise ValueError(f"Cannot read {path} as an .npz file: {error}") from error
    return from_arrays(str(path), parts)
