"""Keeps the C library from mapping the kernels' scratch memory afresh at every step."""

import ctypes
import platform

from keras_adv import backend

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_scratch_memory() -> None:
    """Sets glibc's thresholds to where they would rise by themselves.

    TensorFlow pins them low when a process first reads a generator or a `PyDataset`. The page
    faults that follow take as long as a small network's whole attack.
    """
    if backend.NAME == "tensorflow" and backend.on_cpu() and platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        library.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
