"""Objects that remember how they were made, so that subclasses save and copy with no more code."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import keras

from keras_adv import columns


class Remembered:
    """Keeps the constructor's arguments by name."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        # In a namespace, Keras neither tracks the layers among them nor saves their weights again.
        vars(instance)["_made_with"] = SimpleNamespace(**dict(zip(names, args)), **kwargs)
        return instance


class Fixed(Remembered):
    """Refuses a new value for a setting, which copies, files and compiled steps would not see."""

    _settings: frozenset[str] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls).get("__init__")
        cls._settings |= set(inspect.signature(cls.__init__).parameters) - {"name"}

        @functools.wraps(cls.__init__)
        def initialise_and_fix(self: Any, *args: Any, **kwargs: Any) -> None:
            initialise = own.__get__(self) if own else super(cls, self).__init__
            initialise(*args, **kwargs)
            vars(self)["_is_fixed"] = type(self) is cls

        cls.__init__ = initialise_and_fix  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings and vars(self).get("_is_fixed"):
            kind = type(self).__name__
            way = f"`replace({name}=...)`" if hasattr(self, "replace") else f"a new {kind}"
            raise AttributeError(f"The `{name}` of {kind} cannot be assigned. Use {way}.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        named = inspect.signature(type(self).__init__).parameters.values()
        values = {each.name: each.default for each in named} | recall(self)
        shown = (
            f"{k}={v!r}"
            for k, v in values.items()
            if v is not inspect.Parameter.empty and (v is not None or k == "bounds")
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class Unused(ValueError):
    """An argument that would have no effect, or a part of one: `rest` is the one without it."""

    def __init__(self, name: str, reason: str = "", **rest: Any) -> None:
        super().__init__(f"`{name}` would have no effect: {reason}. Leave it out.")
        self.name, self.rest = name, rest


def made_from_file(make: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """A file may hold arguments that had no effect when it was saved, and are refused now."""
    try:
        return make(**keywords)
    except Unused as unused:
        if not {unused.name, *unused.rest} & set(keywords):
            raise
        others = {name: each for name, each in keywords.items() if name != unused.name}
        return made_from_file(make, others | unused.rest)


def recall(instance: Any) -> dict[str, Any]:
    return dict(vars(instance._made_with))


def to_config(arguments: dict[str, Any]) -> dict[str, Any]:
    serialize = keras.saving.serialize_keras_object
    return {name: serialize(columns.plain(each)) for name, each in arguments.items()}


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    return {name: keras.saving.deserialize_keras_object(each) for name, each in config.items()}


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"Expected `{name}` to be a whole number, 1 or more. Received: {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...], where: str = "") -> None:
    if value not in choices:
        raise ValueError(f"Expected `{name}` to be one of {choices}{where}. Received: {value!r}")
