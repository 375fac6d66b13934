"""Labelled images from the shipped sample, TFDS, IDX files, `.npz` files and image folders."""

from keras_adv.data.images import read_image
from keras_adv.data.sources import load
from keras_adv.data.splits import ImageData, Split

__all__ = ["ImageData", "Split", "load", "read_image"]
