"""MNIST-style IDX files, the form in which the sample ships too."""

import gzip
import math
import re
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_adv.data.arrays import check_size, from_arrays
from keras_adv.data.splits import ImageData

_FILE_NAME = re.compile(
    r"(?:\w[\w-]*-)?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?", re.IGNORECASE
)
_UNSIGNED_BYTES = b"\0\0\x08"
_SAMPLE_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files by part ("train", "test") and content ("images", "labels")."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _FILE_NAME.fullmatch(path.name)) and path.is_file():
            key = "train" if match[1].lower() == "train" else "test", match[2].lower()
            first = files.setdefault(key, path)
            if path.name not in (first.name, f"{first.name}.gz"):
                raise ValueError(
                    f"{folder} holds both {first.name} and {path.name}. Keep one data set in it."
                )
    return files


def read_idx(folder: Path) -> ImageData:
    files = idx_files(folder)
    parts = {}
    for part in sorted({part for part, _ in files}):
        for content in ("images", "labels"):
            if (part, content) not in files:
                raise ValueError(f"{folder} lacks the IDX file of {part} {content}.")
        parts[part] = _array(files[part, "images"]), _array(files[part, "labels"])
    return from_arrays(str(folder), parts)


def read_sample() -> ImageData:
    data = read_idx(Path(__file__).with_name("sample"))
    return replace(data, name="sample", class_names=list(_SAMPLE_CLASSES))


def _array(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, rank = struct.unpack("3sB", file.read(4))
            if magic != _UNSIGNED_BYTES:
                raise ValueError("it does not start with the header for unsigned bytes.")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape)
            check_size(size, "it")
            content = file.read(size + 1)  # reading past the end makes gzip verify its checksum
            if len(content) != size:
                raise ValueError(f"its length does not match its header's shape, {shape}.")
    except (ValueError, EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise ValueError(f"Cannot read {path} as an IDX file: {error}") from error
    return np.frombuffer(content, np.uint8).reshape(shape)
