"""Image files as arrays."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from keras_adv.data.arrays import white_level
from keras_adv.data.splits import OpenShape, Shape, Split, completed, open_shape

MAX_PIXELS = 80_000_000
MAX_CHOSEN_SIDE = 224
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_INSPECTED = 64

type ImageFile = str | PathLike[str] | bytes  # a path, or the contents of a file


def read_image(
    path: ImageFile, shape: OpenShape | None = None, *, like_keras: bool = False
) -> np.ndarray:
    """Reads one image, turned upright. Transparency shows white.

    Args:
        path: An image file, or its contents.
        shape: The size to stretch it to, with 1 channel for grey or 3 for RGB. By default it keeps
            its size, and is grey only if the file is.
        like_keras: Gives the pixels of `keras.utils.image_dataset_from_directory`, over 255: not
            turned upright, not smoothed when shrunk, with transparency dropped or as a channel.

    Returns:
        Float32 pixels in [0, 1], of shape `(height, width, channels)`.

    Example:
        >>> image = ka.data.read_image("photo.png", (28, 28, 1))
    """
    shape = open_shape("shape", shape)
    _check_channels(shape, like_keras)
    if like_keras:
        return _read_like_keras(path, shape)
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        own = image.height, image.width, 1 if _is_grey(image) else 3
        height, width, channels = completed(shape, own)
        planes = [
            np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
            for plane in _planes(image, channels)
        ]
    return np.stack(planes * (channels // len(planes)), axis=-1).clip(0, 1)


def _read_like_keras(file: ImageFile, shape: OpenShape) -> np.ndarray:
    from keras_adv.data import keras_loader  # loads TensorFlow, whatever the backend

    own_channels = 1 if stored_as_grey(file) else 3  # this also holds the file to the size limit
    channels = shape[2] or own_channels
    content = file if isinstance(file, bytes) else Path(file).read_bytes()
    pixels = keras_loader.decoded(content, channels)
    if pixels is None:  # such as TIFF, or a damaged file, which this names
        pixels = read_image(file, (None, None, min(channels, 3)))
        pixels = np.pad(pixels, [(0, 0), (0, 0), (0, max(channels - 3, 0))], constant_values=1)
    return keras_loader.resized(pixels, *completed(shape, pixels.shape)[:2]).clip(0, 1)


def _check_channels(shape: OpenShape, like_keras: bool) -> None:
    if shape[2] not in (None, 1, 3) and not (like_keras and shape[2] == 4):
        counts = "1, 3 or 4" if like_keras else "1 or 3"
        raise ValueError(f"Image files give {counts} channels, but the shape asked for is {shape}.")


def common_shape(files: Sequence[ImageFile], asked: OpenShape, like_keras: bool) -> Shape:
    """Fills the gaps in `asked`.

    The size is the commonest, shrunk to one that a network can train on. With no colour to be
    seen, there is one channel.
    """
    _check_channels(asked, like_keras)
    if None not in asked:
        return completed(asked, (0, 0, 0))
    sizes = Counter(read_image(file, like_keras=like_keras).shape[:2] for file in _spread(files))
    size = sizes.most_common(1)[0][0]
    shrink = min(1, MAX_CHOSEN_SIDE / max(size))
    height, width = (max(1, round(side * shrink)) for side in size)
    maybe_colour = _spread([file for file in files if not stored_as_grey(file)])
    colour = any(np.ptp(read_image(file), axis=-1).any() for file in maybe_colour)
    return completed(asked, (height, width, 3 if colour else 1))


def stored_as_grey(file: ImageFile) -> bool:
    """Reads only the header, and raises if that is not an image's."""
    with _opened(file) as image:
        return _is_grey(image)


def streamed(
    files: Sequence[ImageFile], labels: Sequence[int], shape: Shape, like_keras: bool
) -> Split:
    def read(rows: np.ndarray) -> np.ndarray:
        images = [read_image(files[row], shape, like_keras=like_keras) for row in rows]
        return np.array(images, np.float32).reshape(len(rows), *shape)

    return Split(np.array(labels, np.int64), np.arange(len(files)), read, decodes_files=True)


@contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    name = "an encoded image" if isinstance(file, bytes) else file
    too_large = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels."
    with BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(stream, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(too_large)
            yield image
        except Image.DecompressionBombError as error:
            raise ValueError(f"Cannot read {name}: {too_large}") from error
        except UnidentifiedImageError as error:
            formats = ", ".join(_FORMATS)
            raise ValueError(
                f"Cannot read {name}: it is empty, corrupt or in none of the formats {formats}."
            ) from error
        except (OSError, ValueError, SyntaxError) as error:  # Pillow's kinds for a damaged file
            raise ValueError(f"Cannot read {name}: {error}") from error


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


def _planes(image: Image.Image, channels: int) -> list[np.ndarray]:
    # Pillow's own conversion would clip 16-bit and float pixels at 255.
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        white = white_level(pixels, "its content") if image.mode == "F" else 65535
        if image.mode == "I" and not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError("its pixels are signed or have more than 16 bits.")
        return [np.divide(pixels, white, dtype=np.float32)]
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    bands = image.convert("L" if channels == 1 else "RGB").split()
    return [np.divide(np.asarray(band), 255, dtype=np.float32) for band in bands]


def _spread(files: Sequence[ImageFile]) -> Sequence[ImageFile]:
    return files[:: len(files) // _INSPECTED + 1]
