"""The commands: arguments in, tables out."""

import argparse
import contextlib
import itertools
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

import keras

from keras_adv import __version__
from keras_adv.cli import attack, evaluate, memory, streams, train
from keras_adv.cli.arguments import Parser

COMMANDS = {"train": train, "evaluate": evaluate, "attack": attack}


def main(argv: Sequence[str] | None = None) -> int:
    with streams.forgiving(), warnings.catch_warnings(), _channels_last():
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            args = _parse(sys.argv[1:] if argv is None else argv)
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


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("keras-adv", description="Adversarial training and evaluation for Keras 3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    # An unset shell variable must not bring in a default.
    for before, word in itertools.pairwise(argv):
        if not word or re.fullmatch(r"--[\w-]+=", word):
            parser.error(f"expected a value after {word or before}, got an empty one")
    return parser.parse_args(argv)


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)
