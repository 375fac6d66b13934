"""The settings of a run, and the defaults that suit each data set and network."""

import dataclasses
from pathlib import Path
from typing import Any

import keras

from keras_adv import arguments
from keras_adv.attacks.base import Attack
from keras_adv.attacks.fgsm import FGSM, NFGSM
from keras_adv.attacks.pgd import PGD
from keras_adv.attacks.warm import WarmPGD
from keras_adv.data import ImageData
from keras_adv.runs.architectures import BODIES
from keras_adv.training import objectives

ITERATIVE = ("warm-pgd", "pgd")
# Each objective, and the setting that is its one argument.
OBJECTIVES: dict[str, tuple[type[Any], str, float]] = {
    "mix": (objectives.Mix, "ratio", 1.0),
    "additive": (objectives.Additive, "multiplier", 1.0),
    "trades": (objectives.TRADES, "beta", 6.0),
    "mart": (objectives.MART, "beta", 6.0),
}
SHORT_RUN = 200_000  # examples seen in all
RAMP_SHARE = 0.15  # of the run, over which epsilon rises
WARM_UP_SHARE = 0.3  # of the run, over which the learning rate rises


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: str
    attack: str
    epsilon: float
    norm: str
    steps: int
    objective: str
    strength: float  # the objective's ratio, multiplier or beta
    awp: float
    batch_statistics: bool
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    augment: bool
    precision: str
    seed: int

    def __str__(self) -> str:
        knob = OBJECTIVES[self.objective][1]
        settings = {knob if k == "strength" else k: v for k, v in vars(self).items()}
        if self.attack not in ITERATIVE:
            del settings["steps"]
        shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in settings.items()}
        return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in shown.items())

    def make_attack(self, steps: int | None = None) -> Attack:
        """`steps` are those of the PGD that took over after a collapse."""
        if steps or self.attack in ("pgd", "none"):
            return PGD(self.epsilon, norm=self.norm, steps=steps or self.steps)
        if self.attack == "warm-pgd":
            cold_steps = max(self.steps, 10)
            return WarmPGD(self.epsilon, norm=self.norm, steps=self.steps, cold_steps=cold_steps)
        if self.attack == "nfgsm":
            return NFGSM(self.epsilon, norm=self.norm)
        return FGSM(self.epsilon, norm=self.norm, random_start=True)

    def make_objective(self) -> objectives.Objective:
        return OBJECTIVES[self.objective][0](self.strength, weight_perturbation=self.awp)

    def make_optimizer(self, steps_per_epoch: int) -> keras.optimizers.Optimizer:
        """Adam through one cycle: a linear rise, then a cosine fall to nothing."""
        total = self.epochs * steps_per_epoch
        rising = int(WARM_UP_SHARE * total)
        rate = keras.optimizers.schedules.CosineDecay(
            self.learning_rate / 25,
            decay_steps=total - rising,
            warmup_target=self.learning_rate,
            warmup_steps=rising,
        )
        return keras.optimizers.Adam(rate, weight_decay=self.weight_decay or None)


def default_epsilon(data: ImageData, norm: str) -> float:
    """The budgets that published results use."""
    name = Path(data.name).name.lower()
    is_grey = data.image_shape[-1] == 1
    is_digits = is_grey and "mnist" in name and "fashion" not in name
    digits, grey, colour = {"inf": (0.3, 0.1, 8 / 255), "2": (2, 1, 0.5), "1": (10, 10, 12)}[norm]
    return digits if is_digits else grey if is_grey else colour


def check_epsilon(epsilon: float, norm: str) -> None:
    if norm == "inf" and epsilon > 1:
        raise ValueError(
            f"--epsilon is a share of the pixel range, so at most 1. For {epsilon:g} grey "
            f"levels, write {epsilon:g}/255."
        )


def check_flags(asked: dict[str, Any], attack: str, objective: str) -> None:
    """Refuses the settings that would have no effect with this attack and objective."""
    knobs = [knob for _, knob, _ in OBJECTIVES.values() if knob in asked]
    if stray := [knob for knob in knobs if knob != OBJECTIVES[objective][1]]:
        raise ValueError(f"--{stray[0]} means nothing to the objective {objective}.")
    if attack not in ITERATIVE and "steps" in asked:
        raise ValueError(f"--steps is for --attack pgd or warm-pgd. Received: --attack {attack}")
    if attack == "none" and objective != "mix":
        raise ValueError(f"The objective {objective} needs an attack. Received: --attack none")
    for name in ("ratio", "batch_statistics"):
        if attack == "none" and asked.get(name):
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} needs an attack. Received: --attack none")


def choose(data: ImageData, **asked: Any) -> Recipe:
    """The defaults for this data and network, but for the settings that are not `None`."""
    asked = {name: value for name, value in asked.items() if value is not None}
    model, attack = asked.get("model", "small-cnn"), asked.get("attack", "pgd")
    norm, objective = asked.get("norm", "inf"), asked.get("objective", "mix")
    check_flags(asked, attack, objective)
    _, knob, strength = OBJECTIVES[objective]
    strength = asked.pop(knob, strength)
    is_small, is_colour = model == "small-cnn", data.image_shape[-1] == 3
    epsilon = asked.get("epsilon", default_epsilon(data, norm))
    check_epsilon(epsilon, norm)
    images = 0 if data.train is None else len(data.train)
    is_easy = is_small and norm == "inf" and epsilon <= 0.15
    epochs = asked.get("epochs", 10 if is_small or model not in BODIES else 30 if is_colour else 20)
    # Given time, a network learns to mislead an attack of a few steps, if it does not collapse.
    few_will_do = is_easy and epochs * images <= SHORT_RUN
    rate, decay = (2e-3, 0.0 if is_small else 0.05) if model in BODIES else (1e-3, 0.0)
    if is_easy:
        rate, decay = (1e-2, 0.0) if few_will_do else (5e-3, 0.1)
    defaults = Recipe(
        model=model,
        attack=attack,
        epsilon=epsilon,
        norm=norm,
        steps=2 if attack == "warm-pgd" else 3 if few_will_do else 10,
        objective=objective,
        strength=0.0 if attack == "none" else strength,
        awp=0.0,
        batch_statistics=False,
        epochs=epochs,
        batch_size=128,
        learning_rate=rate,
        weight_decay=decay,
        augment=is_colour,
        precision="float32",
        seed=0,
    )
    recipe = dataclasses.replace(defaults, **asked)
    arguments.check_count("epochs", recipe.epochs)
    arguments.check_count("batch_size", recipe.batch_size)
    recipe.make_objective().check(recipe.make_attack())
    return recipe
