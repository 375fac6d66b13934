"""One photo against a named model."""

from keras_adv.photo.attack import PhotoReport, attack_photo
from keras_adv.photo.classify import loss_gradient, open_classifier, predict, read_photo

__all__ = [
    "PhotoReport",
    "attack_photo",
    "loss_gradient",
    "open_classifier",
    "predict",
    "read_photo",
]
