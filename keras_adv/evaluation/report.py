"""The result of an evaluation."""

import dataclasses
import json
import math
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_adv import files
from keras_adv.backend import Tree, backend
from keras_adv.evaluation.findings import Finding
from keras_adv.threats.threat import Threat

FORMAT = 1


def versions() -> dict[str, str]:
    from keras_adv import __version__

    return {
        "keras_adv": __version__,
        "keras": keras.__version__,
        "backend": backend.version(),
        "numpy": metadata.version("numpy"),
        "python": platform.python_version(),
    }


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval."""
    z2 = 1.959964**2 / count
    half = math.sqrt(z2 * share * (1 - share) + z2**2 / 4)
    middle = share + z2 / 2
    return max((middle - half) / (1 + z2), 0.0), min((middle + half) / (1 + z2), 1.0)


@dataclasses.dataclass
class Example:
    """A broken example, kept for pictures."""

    clean: np.ndarray
    adversarial: np.ndarray
    label: int
    predicted: int


@dataclasses.dataclass(eq=False, repr=False)
class Report:
    """An example is robust if it is right when clean and under every attack and restart.

    Attributes:
        labels, correct, robust: The class and the two verdicts of each example.
        adversarial: The inputs behind the verdicts, or `None` if they were not kept.
        findings: Reasons to doubt the figure.
        stages: For each attack in turn, its name and the robust accuracy after it.
        notes: What was done differently for this model, and is no cause for doubt.
        curve_findings: Reasons to doubt the points of `curve` at other budgets.

    Example:
        >>> report.to_json("report.json")
    """

    attack: str
    threat: Threat
    labels: np.ndarray
    correct: np.ndarray
    robust: np.ndarray
    adversarial: Tree
    findings: list[Finding]
    stages: list[dict[str, Any]]
    notes: list[str]
    examples: list[Example]
    name: str = "model"
    class_names: list[str] | None = None
    curve: dict[float, float] | None = None
    curve_findings: list[Finding] = dataclasses.field(default_factory=list)

    @property
    def clean_accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """95%, for the choice of test examples. It cannot allow for a stronger attack."""
        return wilson_interval(self.robust_accuracy, len(self.robust))

    @property
    def per_class(self) -> list[dict[str, Any]]:
        counts, correct, robust = (
            np.bincount(self.labels, each) for each in (None, self.correct, self.robust)
        )
        return [
            {
                "class": int(label),
                "name": self.class_name(int(label)),
                "examples": int(counts[label]),
                "clean_accuracy": float(correct[label] / counts[label]),
                "robust_accuracy": float(robust[label] / counts[label]),
            }
            for label in np.flatnonzero(counts)
        ]

    def class_name(self, label: int) -> str:
        names = self.class_names or []
        return names[label] if 0 <= label < len(names) else "no answer" if label < 0 else str(label)

    def to_dict(self) -> dict[str, Any]:
        """What `to_json` writes."""
        return {
            "format": FORMAT,
            "model": self.name,
            "attack": self.attack,
            "threat": self.threat.describe(),
            "examples": len(self.robust),
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "interval": list(self.interval),
            "findings": [dataclasses.asdict(each) for each in self.findings],
            "notes": self.notes,
            "stages": self.stages,
            "per_class": self.per_class,
            "curve": self.curve and [list(each) for each in self.curve.items()],
            "curve_findings": [dataclasses.asdict(each) for each in self.curve_findings],
            "robust": "".join(map(str, self.robust.astype(int))),
            "versions": versions(),
        }

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """The figures and each example's verdict, with no inputs."""
        files.write_text(Path(path), json.dumps(self.to_dict(), indent=2) + "\n")

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no other file."""
        from keras_adv.evaluation import page  # Matplotlib is slow to load

        files.write_text(Path(path), page.render([self], versions()))

    def __repr__(self) -> str:
        low, high = self.interval
        headline = (
            f"{self.clean_accuracy:.1%} clean, {self.robust_accuracy:.1%} robust "
            f"({low:.1%} to {high:.1%}) on {len(self.robust):,} examples under {self.attack}"
        )
        return "\n".join([headline, *(f"Finding: {each}" for each in self.findings), *self.notes])
