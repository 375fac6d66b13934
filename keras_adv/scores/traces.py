"""Compiled functions, kept for as long as the model that they were traced from is unchanged.

A trace reads variables afresh, and holds everything else as it was: an attribute, a tensor that
`load_weights` replaced, a number in a closure. A `Snapshot` of those tells when it is stale.
"""

import functools
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_adv.backend import Tree, backend, internals
from keras_adv.scores import xla

MOST_CACHED = 32  # for each model
MOST_ITEMS = 4096  # of one container or array
_STORE = "_attack_traces"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Snapshot:
    """All that some code can read, short of the inner state of installed libraries."""

    def __init__(self, root: Any) -> None:
        self._facts: list[Hashable] = []
        self._seen: dict[int, Any] = {}  # kept alive, so that no other object takes an id
        waiting = [root]
        while waiting:
            waiting += self._note(waiting.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._facts == other._facts

    def _note(self, value: Any) -> Iterable[Any]:
        """Records a value, and returns the values within it."""
        if value is None or isinstance(value, int | float | str | np.generic):
            self._facts.append(value if value == value else "nan")
        elif isinstance(value, np.ndarray):
            sample = value.flat[:: value.size // MOST_ITEMS**2 + 1]
            self._facts.append((value.shape, zlib.crc32(sample.tobytes())))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            if isinstance(value, dict | list | tuple):
                self._facts.append(len(value))
                items = value.items() if isinstance(value, dict) else zip(value)
                return [each for _, item in zip(range(MOST_ITEMS), items) for each in item]
            self._facts.append(id(value))
            return _within(value)
        else:
            self._facts.append(0 if isinstance(value, dict | list | tuple) else id(value))
        return ()


def _within(value: Any) -> Iterable[Any]:
    if isinstance(value, keras.Layer):
        settings = internals.settings_of(value)
        return [type(value), *(each for name, each in settings.items() if name != _STORE)]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.SimpleNamespace):
        return vars(value).values()
    if not _is_users(value):
        return ()
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        cells = [each for each in value.__closure__ or () if each != types.CellType()]
        return [value.__defaults__, *named, *(each.cell_contents for each in cells)]
    own: Mapping[str, Any] = getattr(value, "__dict__", {})
    kinds = value.__bases__ if isinstance(value, type) else [type(value)]
    return [*kinds, *(each for name, each in own.items() if not name.startswith("__"))]


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_users(value: Any) -> bool:
    is_named = isinstance(value, type | types.FunctionType)
    owner = value if is_named else type(value)
    name = value.__name__ if isinstance(value, types.ModuleType) else owner.__module__
    return _is_users_module(str(name))


@functools.cache
def _is_users_module(name: str) -> bool:
    if name.split(".")[0] in ("keras", "keras_adv", *sys.builtin_module_names):
        return False
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or not path.startswith(_INSTALLED)


class _Store:
    """Lives on the model, so that it goes when the model does."""

    def __init__(self, model: keras.Layer) -> None:
        self.snapshot = Snapshot(model)
        self.entries: dict[Hashable, Any] = {}


def cached[Value](
    model: Any, signature: Hashable, make: Callable[[], Value], reads: Any = None
) -> Value:
    """`make()`, kept until the model changes, or anything else that it `reads`."""
    if not isinstance(model, keras.Layer) or backend.NAME == "torch":
        return make()
    store = vars(model).get(_STORE)
    if store is None or store.snapshot != Snapshot(model):
        store = vars(model)[_STORE] = _Store(model)
    signature = (signature, xla.suits(model), backend.uses_tf32())
    read = Snapshot(reads)
    if signature not in store.entries or store.entries[signature][0] != read:
        if len(store.entries) >= MOST_CACHED:
            del store.entries[next(iter(store.entries))]
        store.entries[signature] = read, make()
    return store.entries[signature][1]


def has_any(model: Any) -> bool:
    return _STORE in getattr(model, "__dict__", ())


def forget(model: Any) -> None:
    vars(model).pop(_STORE, None)


def compiled(model: Any, function: Callable[..., Tree], writes: Any = ()) -> Callable[..., Tree]:
    """Compiles a function that runs `model`."""
    traced: list[bool] = []

    def noted(*arguments: Tree) -> Tree:
        traced[:] = [backend.is_traced()]
        return function(*arguments)

    run = backend.compiled(noted, getattr(model, "variables", []), writes, xla.suits(model))

    def call(*arguments: Tree) -> Tree:
        result = run(*arguments)
        # What a model changes in itself while it is traced makes no trace stale.
        if traced and traced.pop() and has_any(model):
            vars(model)[_STORE].snapshot = Snapshot(model)
        return result

    return call
