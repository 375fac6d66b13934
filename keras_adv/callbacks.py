"""The callbacks, under their documented path."""

from keras_adv.training.callbacks import (
    AdversarialAccuracy,
    CollapseGuard,
    EpsilonRamp,
    ExampleGrid,
)

__all__ = ["AdversarialAccuracy", "CollapseGuard", "EpsilonRamp", "ExampleGrid"]
