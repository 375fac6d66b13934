"""The commands: arguments in, tables out."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence

import keras

from keras_adv import __version__
from keras_adv.cli import attack, evaluate, flags, memory, streams, train

COMMANDS = {"train": train, "evaluate": evaluate, "attack": attack}


def main(argv: Sequence[str] | None = None) -> int:
    with streams.forgiving(), warnings.catch_warnings(), _channels_last():
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            args = flags.parse(sys.argv[1:] if argv is None else argv, __version__)
            memory.leave_gpu_to_backend()
            return COMMANDS[args.command].run(args)
        except (ValueError, OSError, FloatingPointError) as error:
            _complain("error", error)
            return 2
        except KeyboardInterrupt as interrupt:
            _complain("interrupted", str(interrupt) or "stopped by Ctrl-C.")
            return 130


@contextlib.contextmanager
def _channels_last() -> Iterator[None]:
    """The readers give images so, whatever `keras.json` says. Stored layers keep their own."""
    usual = keras.config.image_data_format()
    keras.config.set_image_data_format("channels_last")
    try:
        yield
    finally:
        keras.config.set_image_data_format(usual)


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)
