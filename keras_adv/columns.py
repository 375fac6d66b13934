"""Data frames, and settings that are given column by column."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

import keras
import numpy as np


@keras.saving.register_keras_serializable("keras_adv")
class ByName:
    """A pandas Series as a setting: matched by name where the data has names, else by position."""

    def __init__(self, names: list[Any], values: list[Any]) -> None:
        self.names, self.values = list(names), list(values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.values, dtype)

    def __repr__(self) -> str:
        return repr(self.as_dict())

    def as_dict(self) -> dict[Any, Any]:
        return dict(zip(self.names, self.values))

    def get_config(self) -> dict[str, Any]:
        return {"names": self.names, "values": self.values}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


def plain(setting: Any) -> Any:
    """A setting with Series, and the tensors of any framework, in forms that can be saved."""
    if isinstance(setting, Mapping):
        return {name: plain(each) for name, each in setting.items()}
    if isinstance(setting, list | tuple):
        return (list if isinstance(setting, list) else tuple)(map(plain, setting))
    if hasattr(setting, "index") and hasattr(setting, "to_numpy"):
        if is_frame(setting):  # as from `frame.agg(["min", "max"])`
            return tuple(plain(row) for _, row in setting.iterrows())
        if type(setting.index).__name__ == "RangeIndex":
            return as_array(setting)
        return ByName(setting.index.tolist(), setting.tolist())
    if hasattr(setting, "detach"):
        return setting.detach().cpu().numpy()
    if hasattr(setting, "__array__") and not isinstance(setting, ByName | np.generic):
        # One that belongs to a graph has no value yet, and a variable may change.
        with contextlib.suppress(TypeError, NotImplementedError):
            return setting if hasattr(setting, "assign") else np.asarray(setting)
    return setting


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "to_numpy")


def is_text(x: Any) -> bool:
    """Whether every input holds strings."""
    kinds = (getattr(each, "dtype", type(each)) for each in keras.tree.flatten(x))
    return all(each is str or getattr(each, "kind", "") in ("O", "S", "U") for each in kinds)


def without_frames(x: Any) -> Any:
    if names_of(x) is None:
        return x
    return keras.tree.map_structure(lambda each: as_array(each) if is_frame(each) else each, x)


def names_of(x: Any) -> Any:
    """`x` with each frame's column names, and `None` for every other input."""
    if not any(map(is_frame, keras.tree.flatten(x))):
        return None
    return keras.tree.map_structure(
        lambda each: ByName(each.columns, []) if is_frame(each) else None, x
    )


def matched(keyword: str, setting: Any, names: Any) -> Any:
    """`setting`, with whatever is named in it in the order of the columns from `names_of`."""
    if isinstance(names, Mapping) and isinstance(setting, Mapping):
        return {key: matched(keyword, each, names.get(key)) for key, each in setting.items()}
    if isinstance(names, list | tuple) and isinstance(setting, list) and len(setting) == len(names):
        return [matched(keyword, *pair) for pair in zip(setting, names)]
    if isinstance(setting, list | tuple):
        return type(setting)(matched(keyword, each, names) for each in setting)
    if not isinstance(setting, ByName | Mapping):
        return setting
    given = setting.as_dict() if isinstance(setting, ByName) else setting
    for order in _orders(names):
        if set(order) == set(given):
            return ByName(order, [given[name] for name in order])
    for order in _orders(names):
        raise ValueError(
            f"Expected `{keyword}` for each column and no other. Missing: "
            f"{[name for name in order if name not in given]}. Unknown: "
            f"{[name for name in given if name not in order]}."
        )
    return setting


def _orders(names: Any) -> Iterator[list[Any]]:
    return (each.names for each in keras.tree.flatten(names) if each is not None)


def as_array(data: Any) -> np.ndarray:
    """Columns of several kinds of number become floats, as they do in `fit`."""
    if hasattr(data, "row_splits"):
        raise ValueError(
            "Expected dense arrays. Received: a ragged tensor. Pad it with `.to_tensor()` for a "
            "model with `Masking`, or pass a dataset with sequences of one length in each batch."
        )
    array = np.asarray(data.toarray() if hasattr(data, "toarray") else data)
    if array.dtype != object or not array.ndim:
        return array
    if all(isinstance(each, str | bytes) for each in array.flat):
        return array
    if is_frame(data):
        for name, kind in data.dtypes.items():
            if getattr(getattr(kind, "categories", None), "dtype", kind).kind not in "biuf":
                raise ValueError(f"Expected numbers in the column {name!r}. Received: {kind}")
    try:
        if hasattr(data, "to_numpy"):
            return data.to_numpy("float64", na_value=np.nan)
        return array.astype("float64")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Expected numbers, in rows of one shape ({error}). Sequences of different lengths "
            "go in a dataset, with one length in each batch."
        ) from None
