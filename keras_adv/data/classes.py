"""Class names, and the label that each one stands for."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from keras_adv.data.splits import ImageData, Split


def canonical(name: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)


def numbered(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def in_order(names: Iterable[str]) -> list[str]:
    """The distinct names: by value if all are numbers, otherwise as text."""
    distinct = sorted(set(map(canonical, names)))
    return sorted(distinct, key=int) if all(map(str.isdecimal, distinct)) else distinct


def in_keras_order(names: Iterable[str]) -> list[str]:
    """The distinct names as Keras sorts folders: as the text that is stored, so 10 precedes 2."""
    return list(dict.fromkeys(map(canonical, sorted(names))))


def relabel(data: ImageData, class_names: Sequence[str]) -> ImageData:
    """Gives `data` the labels of a model whose classes are `class_names`.

    Classes match by name. Where one side only has numbers they match by position, provided
    that the position means something: that of a named folder does not.
    """
    if isinstance(class_names, str | set) or not all(isinstance(n, str) for n in class_names):
        raise ValueError(f"Expected `class_names` as a list of strings. Received: {class_names!r}")
    wanted = [canonical(name) for name in class_names]
    by_position = data.has_own_order and wanted == numbered(len(data.class_names))
    if wanted == data.class_names or by_position:
        return replace(data, class_names=list(class_names))
    only_numbers = all(map(str.isdecimal, data.class_names)) and not any(map(str.isdecimal, wanted))
    keys = numbered(len(wanted)) if only_numbers else wanted
    label_of = {key: label for label, key in enumerate(keys)}
    repeated = {key for label, key in enumerate(keys) if label_of[key] != label}
    if in_doubt := repeated.intersection(data.class_names):
        raise ValueError(f"`class_names` holds {min(in_doubt)!r} twice, so its label is in doubt.")
    new_labels = np.array([label_of.get(name, -1) for name in data.class_names])

    def follow(split: Split | None) -> Split | None:
        if split is None:
            return None
        labels = new_labels[split.labels]
        if (labels < 0).any():
            unknown = data.class_names[split.labels[labels.argmin()]]
            known = ", ".join(wanted[:20]) + (", ..." if len(wanted) > 20 else "")
            raise ValueError(
                f"{data.name} has a class {unknown!r} that is not among the model's "
                f"{len(wanted)} classes: {known}."
            )
        return replace(split, labels=labels)

    return replace(
        data, class_names=list(class_names), train=follow(data.train), test=follow(data.test)
    )
