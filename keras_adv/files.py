"""Writing a file so that a crash, a full disk or a lock leaves the old one whole."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

DRAFT = ".draft-"


class LockedError(PermissionError):
    """The folder takes new files, but this one cannot be replaced: on Windows, it is open."""


def is_draft(path: Path) -> bool:
    return path.name.startswith(DRAFT)


def free_path(path: Path) -> Path:
    """`path`, or the first of `path-2`, `path-3` and so on that does not exist."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.stem}-{number}{path.suffix}")
    return candidate


def printable(text: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, which no page or font can show."""
    return text.encode("utf-8", "backslashreplace").decode()


@contextlib.contextmanager
def replacing(path: Path, or_beside: bool = False) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` once it is complete.

    With `or_beside`, it takes a new name if `path` is locked.
    """
    # Keras and Matplotlib choose a format by the ending, so the name keeps it.
    draft = path.with_name(DRAFT + path.name)
    is_complete = False
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        is_complete = True
        draft.replace(path)
    except OSError as error:
        if not (is_complete and isinstance(error, PermissionError)):
            raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        locked = f"{path} cannot be replaced. It may be open in another program."
        if not or_beside:
            raise LockedError(locked) from error
        beside = draft.rename(free_path(path.with_stem(f"{path.stem}-final")))
        warnings.warn(f"{locked} Wrote {beside} instead.", stacklevel=3)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, or_beside: bool = False) -> None:
    with replacing(path, or_beside) as draft:
        draft.write_text(printable(text), "utf-8")
