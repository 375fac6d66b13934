"""A folder with a sub-folder of images per class, perhaps inside `train` and `test` folders."""

import warnings
from pathlib import Path

from keras_adv.data import classes
from keras_adv.data.images import common_shape, stored_as_grey, streamed
from keras_adv.data.layouts import find_layout, image_files
from keras_adv.data.splits import ImageData, OpenShape


def read_folder(root: Path, image_shape: OpenShape, like_keras: bool) -> ImageData:
    parts, unlabelled = find_layout(root)
    found = [folder.name for folders in parts.values() for folder in folders]
    names = classes.in_keras_order(found) if like_keras else classes.in_order(found)
    files, labels = {}, {}
    for part, folders in parts.items():
        by_class = {classes.canonical(each.name): sorted(image_files(each)) for each in folders}
        files[part] = [file for name in names for file in by_class.get(name, [])]
        labels[part] = [label for label, name in enumerate(names) for _ in by_class.get(name, [])]
        for file in files[part]:
            stored_as_grey(file)  # names a bad file now, not an hour into training
    shape = common_shape(files.get("train") or files["test"], image_shape, like_keras)
    splits = {part: streamed(files[part], labels[part], shape, like_keras) for part in parts}
    if unlabelled and "test" not in parts:
        warnings.warn(
            f"{unlabelled[0]} is not read: its images are not in folders named for the training "
            "classes, so they have no labels.",
            stacklevel=3,
        )
    return ImageData(
        str(root),
        names,
        shape,
        splits.get("train"),
        splits.get("test"),
        has_own_order=False,
        has_unlabelled_test=bool(unlabelled),
    )
