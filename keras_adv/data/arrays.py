"""Pixel and label arrays, however they were saved, as `ImageData`."""

import numpy as np

from keras_adv.data import classes
from keras_adv.data.splits import ImageData, Split

MAX_BYTES = 8 * 2**30
MAX_CLASSES = 100_000
_OVERSHOOT = 0.01  # resizing leaves pixels slightly outside their range
_DARKEST_WHITE = 32  # floats that peak above 1 but below this are on some other scale than 0-255


def check_size(size: int, where: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{where} takes {size / 2**30:.1f} GiB, over the limit of {MAX_BYTES / 2**30:.0f} GiB "
            "for data held in memory. Use a folder of image files, which is streamed."
        )


def white_level(pixels: np.ndarray, where: str) -> int:
    """The value that stands for white: 1, 255 or 65535."""
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"{where}: expected numbers as pixels. Received: {pixels.dtype}.")
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{where}: some pixels are NaN or infinite.")
    for white in (1, 255, 65535) if pixels.dtype == np.uint16 else (1, 255):
        too_dark = white > 1 and pixels.dtype.kind == "f" and high < _DARKEST_WHITE
        if -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white and not too_dark:
            return white
    raise ValueError(
        f"{where}: expected pixels from 0 to 1 or from 0 to 255. Received: {low:.4g} to "
        f"{high:.4g}. Rescale them, and put any standardisation inside the model."
    )


def from_arrays(
    name: str,
    parts: dict[str, tuple[np.ndarray, np.ndarray]],
    class_names: list[str] | None = None,
) -> ImageData:
    """`parts` maps "train", "test" or both to pixels and labels."""
    pixels = {part: _channels_last(x, f"{name} ({part})") for part, (x, _) in parts.items()}
    shapes = sorted({x.shape[1:] for x in pixels.values()})
    if len(shapes) > 1:
        raise ValueError(f"{name}: training and test images differ in shape: {shapes}.")
    labels, names = _labels({part: y for part, (_, y) in parts.items()}, name)
    splits = {part: _split(x, labels[part], f"{name} ({part})") for part, x in pixels.items()}
    return ImageData(name, class_names or names, shapes[0], splits.get("train"), splits.get("test"))


def _split(pixels: np.ndarray, labels: np.ndarray, where: str) -> Split:
    if len(pixels) != len(labels):
        raise ValueError(f"{where}: there are {len(pixels)} images but {len(labels)} labels.")
    white = white_level(pixels, where)

    def read(rows: np.ndarray) -> np.ndarray:
        images = np.divide(pixels[rows], white, dtype=np.float32, order="C")
        return images.clip(0, 1, out=images)

    return Split(labels, np.arange(len(labels)), read)


def _channels_last(pixels: np.ndarray, where: str) -> np.ndarray:
    if pixels.ndim not in (3, 4) or pixels.size == 0:
        raise ValueError(
            f"{where}: expected one or more images, of shape (count, height, width) or "
            f"(count, height, width, channels). Received: {pixels.shape}."
        )
    if pixels.ndim == 3:
        return pixels[..., None]
    channels_first = pixels.shape[1] in (1, 3) and pixels.shape[3] > 4
    return np.moveaxis(pixels, 1, -1) if channels_first else pixels


def _labels(parts: dict[str, np.ndarray], name: str) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each part's labels as integers, and the class names."""
    parts = {part: y[:, 0] if y.shape[1:] == (1,) else y for part, y in parts.items()}
    if all(y.dtype.kind in "SU" and y.ndim == 1 for y in parts.values()):
        words = {part: np.char.decode(y) if y.dtype.kind == "S" else y for part, y in parts.items()}
        names = classes.in_order(np.concatenate(list(words.values())).tolist())
        label_of = {word: label for label, word in enumerate(names)}
        return {
            part: np.array([label_of[classes.canonical(word)] for word in y])
            for part, y in words.items()
        }, names
    labels = {part: _integers(y, f"{name} ({part})") for part, y in parts.items()}
    count = max(y.shape[1] if y.ndim == 2 else int(y.max()) + 1 for y in parts.values())
    return labels, classes.numbered(count)


def _integers(y: np.ndarray, where: str) -> np.ndarray:
    if y.dtype.kind not in "buif" or y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(
            f"{where}: expected a class number, a class name or a one-hot row per image. "
            f"Received: {y.dtype} labels of shape {y.shape}."
        )
    if y.ndim == 2:
        valid = (np.abs(y.sum(axis=1) - 1) < 0.01) & (y.min(axis=1) >= 0) & (y.max(axis=1) > 0.5)
        expected = "one-hot rows, with one class per image"
    else:
        valid = (y >= 0) & (y.astype(float) < MAX_CLASSES) & (y == np.floor(y))
        expected = f"whole numbers from 0 to {MAX_CLASSES - 1}"
    if not valid.all():
        row = valid.argmin()
        raise ValueError(f"{where}: expected labels that are {expected}. Row {row} is {y[row]}.")
    return y.argmax(axis=1) if y.ndim == 2 else y.astype(np.int64)
