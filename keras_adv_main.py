"""Starts the commands. It stands outside the package to get in before TensorFlow loads."""

import os
import sys


def main(*command: str) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # While it loads, TensorFlow's native code writes notices that no log level stops.
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        from keras_adv import cli
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return cli.main([*command, *sys.argv[1:]])
