"""Adversarial training and robustness evaluation for Keras 3."""

from keras_adv import callbacks
from keras_adv.attacks.apgd import APGD
from keras_adv.attacks.base import Attack
from keras_adv.attacks.cascade import Cascade
from keras_adv.attacks.ensembles import AutoAttack
from keras_adv.attacks.fab import FAB
from keras_adv.attacks.gradient import FGSM, NFGSM, PGD
from keras_adv.attacks.noise import OptimizedNoise, RandomNoise
from keras_adv.attacks.square import Square
from keras_adv.callbacks import AdversarialAccuracy, CollapseGuard, EpsilonRamp, ExampleGrid
from keras_adv.evaluation.evaluate import evaluate, robustness_curve
from keras_adv.evaluation.findings import Finding
from keras_adv.evaluation.report import Report
from keras_adv.model import AdversarialModel
from keras_adv.objectives import MART, TRADES, Additive, Mix, Objective
from keras_adv.threat import Threat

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
    "Mix",
    "Objective",
    "OptimizedNoise",
    "RandomNoise",
    "Report",
    "Square",
    "Threat",
    "callbacks",
    "evaluate",
    "robustness_curve",
]
