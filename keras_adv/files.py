"""Writing a file so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

DRAFT = ".draft-"


def is_draft(path: Path) -> bool:
    return path.name.startswith(DRAFT)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` once it is complete."""
    # Keras and Matplotlib choose a format by the ending, so the name keeps it.
    draft = path.with_name(DRAFT + path.name)
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")
