"""Objects that remember how they were made, so that subclasses save and copy with no more code."""

import inspect
from types import SimpleNamespace
from typing import Any, Self

import keras


class Remembered:
    """Keeps the constructor's arguments by name."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        # In a namespace, Keras neither tracks the layers among them nor saves their weights again.
        vars(instance)["_made_with"] = SimpleNamespace(**dict(zip(names, args)), **kwargs)
        return instance


def recall(instance: Any) -> dict[str, Any]:
    return dict(vars(instance._made_with))


def to_config(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: keras.saving.serialize_keras_object(each) for name, each in arguments.items()}


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    return {name: keras.saving.deserialize_keras_object(each) for name, each in config.items()}


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"Expected `{name}` to be a whole number, 1 or more. Received: {value!r}")
    return int(value)


def bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    return inspect.signature(function).bind(*args, **kwargs)
