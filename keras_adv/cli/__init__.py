"""The commands: arguments in, tables out."""

import sys
import warnings
from collections.abc import Sequence

from keras_adv import __version__
from keras_adv.cli import attack, evaluate, train
from keras_adv.cli.arguments import Parser

COMMANDS = {"train": train, "evaluate": evaluate, "attack": attack}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("keras-adv", description="Adversarial training and evaluation for Keras 3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            args = parser.parse_args(argv)
            return COMMANDS[args.command].run(args)
    except (ValueError, OSError, FloatingPointError) as error:
        _complain("error", error)
        return 2
    except KeyboardInterrupt as interrupt:
        _complain("interrupted", str(interrupt) or "stopped by Ctrl-C.")
        return 130


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)
