"""Changes that last for a block: to a context variable, an attribute or a function."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    """Replicas are traced in threads that take turns, so a step's state cannot be an attribute."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def lent(owner: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, unseen by Keras's tracking."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


_handlers = threading.local()
_patch_lock = threading.Lock()
_originals: dict[str, Callable[..., Any]] = {}
_patch_counts: dict[str, int] = {}


@contextlib.contextmanager
def intercept(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `owner.name(...)` runs `handler(original, ...)`.

    Other threads (the replicas of a strategy) have only their own handlers.
    """
    key = f"{id(owner)}.{name}"

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if handle := getattr(_handlers, key, None):
            return handle(_originals[key], *args, **kwargs)
        return _originals[key](*args, **kwargs)

    with _patch_lock:
        if not _patch_counts.get(key):
            _originals[key] = getattr(owner, name)
            setattr(owner, name, intercepted)
        _patch_counts[key] = _patch_counts.get(key, 0) + 1
    outer = getattr(_handlers, key, None)
    setattr(_handlers, key, handler)
    try:
        yield
    finally:
        setattr(_handlers, key, outer)
        with _patch_lock:
            _patch_counts[key] -= 1
            if not _patch_counts[key]:
                setattr(owner, name, _originals[key])
