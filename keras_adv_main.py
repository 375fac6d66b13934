"""Starts the commands. It stands outside the package to get in before TensorFlow loads."""

import contextlib
import gc
import os
import runpy
import signal
import sys
from collections.abc import Iterator
from pathlib import Path


def main(*command: str) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    _fill_closed_streams()
    argv = [*command, *sys.argv[1:]]
    if not (argv and argv[0].startswith("--v")):  # only the package knows its version
        # Run as a file, since importing the package takes seconds to load Keras.
        flags = Path(__file__).with_name("keras_adv") / "cli" / "flags.py"
        try:
            runpy.run_path(str(flags))["parse"](argv, "")
        except ValueError as error:
            print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
            return 2
    with _loading():
        from keras_adv import cli
    return cli.main(argv)


def _fill_closed_streams() -> None:
    """Or the next file to be opened takes a closed stream's number, and what is printed to it."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(number)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    stderr = os.dup(2)

    def stop(*_: object) -> None:
        # An exception would not do: imports swallow it, rename it, or abort in native code.
        with contextlib.suppress(OSError):
            os.write(stderr, b"interrupted: stopped by Ctrl-C.\n")
        os._exit(130)

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, stop if usual is signal.default_int_handler else usual)
    # While it loads, TensorFlow's native code writes notices that no log level stops.
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    gc.disable()  # what is loaded stays, and searching it for garbage takes a quarter of the time
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        os.dup2(stderr, 2)
        signal.signal(signal.SIGINT, usual)
        os.close(stderr)
