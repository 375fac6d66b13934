"""Memory settings. They hold for the whole process, so only the commands make them."""

import ctypes
import os
import platform

import keras

from keras_adv.backend import backend

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def leave_gpu_to_backend() -> None:
    """On another backend TensorFlow only reads files, and must not take the GPU's memory."""
    if keras.backend.backend() != "tensorflow":
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def keep_scratch_memory() -> None:
    """Sets glibc's thresholds to where they would rise by themselves.

    TensorFlow pins them low when a process first reads a generator or a `PyDataset`. The page
    faults that follow take as long as a small network's whole attack. This starts TensorFlow's
    runtime, so it must come after any cluster is joined.
    """
    on_glibc = platform.libc_ver()[0] == "glibc"
    if keras.backend.backend() == "tensorflow" and backend.on_cpu() and on_glibc:
        import tensorflow as tf

        # TensorFlow does it only once, so it is made to do it now.
        list(tf.data.Dataset.from_generator(list, output_signature=tf.TensorSpec(())))
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        library.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
