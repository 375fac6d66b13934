"""Which folders of an image data set are its parts, and which are its classes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from keras_adv.data.classes import canonical

# HEIC and AVIF are listed so that they are refused by name rather than silently left out.
_SUFFIXES = {
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".pbm", ".pgm", ".ppm", ".heic", ".avif",
}  # fmt: skip
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_TAIL = r"([-_ ]?(set|data|images|\d+))?"  # as in training_set and test1
# Alone, a folder with such a name only gathers images, and says nothing of their class.
_CONTAINERS = {"images", "image", "imgs", "img", "unknown", "unlabeled", "unlabelled"}


class Layout(NamedTuple):
    class_folders: dict[str, list[Path]]  # of "train", "test" or both
    unlabelled: list[Path]  # test folders that were passed over


def find_layout(root: Path) -> Layout:
    root = _unwrapped(root)
    folders = sorted(_sub_folders(root))
    trains, tests = (
        [each for name in names for each in folders if re.fullmatch(name + _TAIL, each.name, re.I)]
        for names in (_TRAIN, _TEST)
    )
    # Beside "bus" and "car", a folder of images named "train" is a class.
    only_parts = folders and all(each.name.lower() in _TRAIN + _TEST for each in folders)
    if not (only_parts or any(map(_sub_folders, trains + tests))):
        trains, tests = [root], []
    train = _class_folders(trains[0], set()) if trains else []
    known = {canonical(folder.name) for folder in train}
    found = {folder: _class_folders(folder, known) for folder in tests}
    labelled = [each for each in found.values() if each]
    if not known:  # nothing says whether a lone folder is a class, so it is the last resort
        labelled.sort(key=lambda each: len(each) == 1)
    if not (train if trains else labelled):
        raise _no_labels((trains + tests)[0])
    parts = {"train": train, "test": labelled[0] if labelled else []}
    unlabelled = [folder for folder in tests if not found[folder]]
    return Layout({part: each for part, each in parts.items() if each}, unlabelled)


def image_files(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        is_hidden = any(map(_is_hidden, path.relative_to(folder).parts))
        if path.suffix.lower() in _SUFFIXES and not is_hidden and not path.is_dir():
            yield path


def _class_folders(part: Path, known: set[str]) -> list[Path]:
    """Empty if the part's images have no labels. `known` are the training part's classes."""
    if known.intersection(canonical(each.name) for each in _filled(part)):
        return [
            each
            for each in _filled(part)
            if canonical(each.name) in known or not _is_container(each)
        ]
    if (inner := _unwrapped(part)) != part:
        return _class_folders(inner, known)
    filled = _filled(part)
    if known or not filled or (len(filled) == 1 and _is_container(filled[0])):
        return []
    # An empty folder keeps its class's place in the order, as it does in Keras.
    return [each for each in _sub_folders(part) if each in filled or not _is_container(each)]


def _unwrapped(folder: Path) -> Path:
    """Steps into `images/cat/1.jpg`, and into the `train/train/cat/1.jpg` left by unzipping."""
    filled = _filled(folder)
    if len(filled) == 1 and _is_container(filled[0]) and _filled(filled[0]):
        return _unwrapped(filled[0])
    return folder


def _is_container(folder: Path) -> bool:
    name = folder.name.lower()
    return name in _CONTAINERS or name == folder.parent.name.lower()


def _filled(folder: Path) -> list[Path]:
    return [each for each in _sub_folders(folder) if any(image_files(each))]


def _sub_folders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _no_labels(folder: Path) -> ValueError:
    return ValueError(
        f"{folder} holds no labelled images. Expected a sub-folder of images per class, "
        f"such as {folder / 'cat' / '1.jpg'}, or MNIST-style IDX files."
    )
