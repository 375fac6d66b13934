"""Adversarial training and robustness evaluation for Keras 3."""

import importlib
from types import ModuleType

from keras_adv import backend, callbacks, scores
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.base import Attack
from keras_adv.attacks.fab import FAB
from keras_adv.attacks.fgsm import FGSM, NFGSM
from keras_adv.attacks.iterative import IterativeAttack
from keras_adv.attacks.noise import OptimizedNoise, RandomNoise
from keras_adv.attacks.pgd import PGD
from keras_adv.attacks.square import Square
from keras_adv.attacks.warm import WarmPGD
from keras_adv.evaluation.cascade import Cascade
from keras_adv.evaluation.ensembles import AutoAttack
from keras_adv.evaluation.evaluate import evaluate, robustness_curve
from keras_adv.evaluation.findings import Finding
from keras_adv.evaluation.report import Report
from keras_adv.threats.threat import Threat
from keras_adv.training.callbacks import (
    AdversarialAccuracy,
    CollapseGuard,
    EpsilonRamp,
    ExampleGrid,
)
from keras_adv.training.model import AdversarialModel
from keras_adv.training.objectives import MART, TRADES, Additive, Mix, Objective

__version__ = "0.4.0"

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "MART",
    "NFGSM",
    "PGD",
    "TRADES",
    "Additive",
    "AdversarialAccuracy",
    "AdversarialModel",
    "Attack",
    "AutoAttack",
    "Cascade",
    "CollapseGuard",
    "EpsilonRamp",
    "ExampleGrid",
    "Finding",
    "IterativeAttack",
    "Mix",
    "Objective",
    "OptimizedNoise",
    "RandomNoise",
    "Report",
    "Square",
    "Threat",
    "WarmPGD",
    "backend",
    "callbacks",
    "data",
    "evaluate",
    "photo",
    "plots",
    "pretrained",
    "robustness_curve",
    "scores",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> ModuleType:
    """The modules that are slow to load come when they are asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
