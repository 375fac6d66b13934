"""A folder with a sub-folder of images per class, perhaps inside `train` and `test` folders."""

from pathlib import Path

from keras_adv.data import classes
from keras_adv.data.images import common_shape, stored_as_grey, streamed
from keras_adv.data.splits import ImageData, Shape

# HEIC and AVIF are listed so that they are refused by name rather than silently left out.
_SUFFIXES = {
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".pbm", ".pgm", ".ppm", ".heic", ".avif",
}  # fmt: skip
_PART_FOLDERS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}


def read_folder(root: Path, image_shape: Shape | None) -> ImageData:
    parts = {part: _files_by_class(folder) for part, folder in _part_folders(root).items()}
    names = classes.in_order(name for by_class in parts.values() for name in by_class)
    files, labels = {}, {}
    for part, by_class in parts.items():
        files[part] = [file for name in names for file in by_class.get(name, [])]
        labels[part] = [label for label, name in enumerate(names) for _ in by_class.get(name, [])]
        for file in files[part]:
            stored_as_grey(file)  # names a bad file now, not an hour into training
    shape = image_shape or common_shape(files.get("train") or files["test"])
    splits = {part: streamed(files[part], labels[part], shape) for part in parts}
    return ImageData(str(root), names, shape, splits.get("train"), splits.get("test"))


def _part_folders(root: Path) -> dict[str, Path]:
    folders = {folder.name.lower(): folder for folder in _sub_folders(root)}
    parts = {}
    for part, names in _PART_FOLDERS.items():
        if found := [folders[name] for name in names if name in folders]:
            parts[part] = found[0]
    # Beside "bus" and "car", a folder of images named "train" is a class.
    only_parts = folders.keys() <= {*_PART_FOLDERS["train"], *_PART_FOLDERS["test"]}
    is_divided = parts and (only_parts or any(map(_sub_folders, parts.values())))
    return parts if is_divided else {"train": root}


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    by_class = {
        classes.canonical(sub_folder.name): sorted(
            path
            for path in sub_folder.rglob("*")
            if path.suffix.lower() in _SUFFIXES
            and not path.is_dir()
            and not any(map(_is_hidden, path.relative_to(sub_folder).parts))
        )
        for sub_folder in _sub_folders(folder)
    }
    if not any(by_class.values()):
        raise ValueError(
            f"{folder} holds no labelled images. Expected a sub-folder of images per class, "
            f"such as {folder / 'cat' / '1.jpg'}, or MNIST-style IDX files."
        )
    return by_class


def _sub_folders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")
