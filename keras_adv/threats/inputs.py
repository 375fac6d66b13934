"""Which inputs of a batch can be attacked, and the settings that go with each."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import columns
from keras_adv.arrays import rows
from keras_adv.backend import Tensor, Tree

type Point = list[Tensor]  # the inputs of a batch that can be attacked, in float32


def is_perturbable(x: Tensor) -> bool:
    dtype = getattr(x, "dtype", None)
    name = str(getattr(dtype, "name", dtype))
    return "float" in name or name.endswith("uint8")


def perturbable(x: Tree) -> list[Tensor]:
    found = [each for each in keras.tree.flatten(x) if is_perturbable(each)]
    if not found:
        dtypes = [str(getattr(each, "dtype", type(each))) for each in keras.tree.flatten(x)]
        raise ValueError(
            f"There is nothing to perturb: expected a float or uint8 input. Received: {dtypes}. "
            "Other integers, such as token ids, have no gradient and stay fixed; if they are "
            "measurements, cast them to float32. Text cannot be attacked."
        )
    return found


def with_perturbed(x: Tree, point: Point) -> Tree:
    new = iter(point)
    return rows.each(lambda each: next(new) if is_perturbable(each) else each, x)


def as_floats(x: Tree) -> Tree:
    """`x` in the types that an attack returns."""
    return with_perturbed(x, [ops.cast(each, "float32") for each in perturbable(x)])


def for_each_input(
    name: str, value: Any, x: Tree, is_single: Callable[[Any], bool] = lambda _: False
) -> list[Any]:
    """Lines `value` up with `perturbable(x)`. It mirrors `x`, or stands for every input."""
    if not keras.tree.is_nested(x):
        if isinstance(value, Mapping):
            raise ValueError(f"`{name}` has the keys {list(value)}, but the input is not a dict.")
        return [value] if is_perturbable(x) else []
    if isinstance(x, Mapping):
        keys = list(x) if isinstance(x, OrderedDict) else sorted(x)  # as Keras flattens them
        inputs, values = [x[key] for key in keys], [value] * len(x)
        value = _by_key(value)
        if isinstance(value, Mapping):
            needed = {key for key in x if any(map(is_perturbable, keras.tree.flatten(x[key])))}
            if not needed <= set(value) <= set(x):
                raise ValueError(
                    f"Expected `{name}` for the inputs {sorted(needed)}. Received: {list(value)}"
                )
            values = [value.get(key) for key in keys]
            _check_named(name, keys, values, inputs)
    else:
        inputs, values = x, [value] * len(x)
        if isinstance(value, list | tuple) and not is_single(value):
            if len(value) == len(x):
                values = list(value)
                _check_named(name, range(len(x)), values, inputs)
            elif len(x) > 1:
                raise ValueError(f"Expected `{name}` for {len(x)} inputs. Received: {value!r}")
    return [v for pair in zip(values, inputs) for v in for_each_input(name, *pair, is_single)]


def _by_key(value: Any) -> Any:
    """For a dict of columns: a Series, or bounds made of them, as a dict."""
    if isinstance(value, columns.ByName):
        return value.as_dict()
    if isinstance(value, list | tuple) and any(isinstance(e, columns.ByName) for e in value):
        ends = [_by_key(each) for each in value]
        keys = set.intersection(*(set(each) for each in ends if isinstance(each, Mapping)))
        return {k: tuple(e[k] if isinstance(e, Mapping) else e for e in ends) for k in keys}
    return value


def _check_named(name: str, keys: Any, values: list[Any], inputs: Any) -> None:
    """A budget that names an input which stays fixed would overstate robustness."""
    for key, value, x in zip(keys, values, inputs):
        if name == "bounds" or keras.tree.is_nested(x) or is_perturbable(x) or value is None:
            continue
        if any(ops.is_tensor(each) or np.any(each) for each in keras.tree.flatten(value)):
            raise ValueError(
                f"`{name}` names the input {key!r}, but its type is {x.dtype}, so it has no "
                f"gradient and would stay fixed. Pass it as float32, or give it no `{name}`."
            )
