"""The decoding and resizing that `keras.utils.image_dataset_from_directory` does by default.

They are TensorFlow's own on every backend: Pillow's differ from them by many grey levels.
"""

import numpy as np
import tensorflow as tf


def decoded(content: bytes, channels: int) -> np.ndarray | None:
    """Pixels in [0, 1], or `None` for a file that Keras's loader cannot read."""
    try:
        with tf.device("CPU"):
            pixels = tf.image.decode_image(content, channels, expand_animations=False)
    except tf.errors.InvalidArgumentError:
        return None
    return np.divide(pixels.numpy(), 255, dtype=np.float32)


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    with tf.device("CPU"):
        return tf.image.resize(pixels, (height, width)).numpy()
