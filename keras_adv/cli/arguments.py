"""Argument types that the commands share."""

import argparse
from fractions import Fraction
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See --help.")  # one line, with no page of usage before it


def fraction(text: str) -> float:
    """A number that is not negative, such as `0.1` or `8/255`."""
    top, slash, bottom = text.partition("/")
    try:
        value = float(Fraction(top) / Fraction(bottom if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        value = -1.0
    if value < 0:
        raise argparse.ArgumentTypeError(f"expected a number such as 0.1 or 8/255, got {text!r}")
    return value


def whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not whole(text):
        raise argparse.ArgumentTypeError("expected 1 or more, got 0")
    return int(text)


def add_threat(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument
    add("--epsilon", type=fraction, help=f"the budget, a share of the pixel range ({default})")
    add("--norm", choices=("inf", "2", "1"), help="default: inf, or the run's")
    add_input_range(parser)


def add_input_range(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="the pixel range that a model file of your own expects (default: 0 1)",
    )
