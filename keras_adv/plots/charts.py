"""Charts of accuracy."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from keras_adv.files import printable

_HISTORY_LINES = {
    "accuracy": ("Clean, training", "C0", "--"),
    "adv_accuracy": ("Adversarial, training", "C1", "--"),
    "val_accuracy": ("Clean, validation", "C0", "-"),
    "val_adv_accuracy": ("Adversarial, validation", "C1", "-"),
}


def history(history: Mapping[str, Sequence[float]]) -> Figure:
    """Charts training.

    Args:
        history: The `history` of what `fit` returns.

    Returns:
        Clean and adversarial accuracy by epoch.

    Example:
        >>> figure = ka.plots.history({"adv_accuracy": [0.5, 0.6]})
    """
    present = [key for key in _HISTORY_LINES if key in history]
    if not present:
        raise ValueError(f"Expected one of {list(_HISTORY_LINES)}. Received: {list(history)}.")
    figure, axes = _accuracy_chart("Epoch", "Accuracy")
    for key in present:
        label, colour, style = _HISTORY_LINES[key]
        epochs = range(1, len(history[key]) + 1)
        axes.plot(epochs, history[key], style, color=colour, label=label, marker=".")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()
    return figure


def curves(curves: Mapping[str, tuple[Sequence[float], Sequence[float]]]) -> Figure:
    """Charts robust accuracy by epsilon.

    Args:
        curves: `{name: (epsilons, accuracies)}`.

    Returns:
        A line for each name.

    Example:
        >>> figure = ka.plots.curves({"mine": ([0, 0.1], [0.9, 0.7])})
    """
    figure, axes = _accuracy_chart("Budget ε", "Robust accuracy")
    for name, (epsilons, accuracies) in curves.items():
        if len(epsilons) != len(accuracies) or any(each > 1.001 for each in accuracies):
            raise ValueError(
                f"Expected an accuracy from 0 to 1 for each of the {len(epsilons)} epsilons of "
                f"{name!r}. Received: {accuracies}."
            )
        order = np.argsort(epsilons)
        axes.plot(np.take(epsilons, order), np.take(accuracies, order), marker=".")
    # Named afterwards, as a legend reads "$" as maths and may drop names that start with "_".
    for text, name in zip(axes.legend(axes.lines, [""] * len(curves)).get_texts(), curves):
        text.set(text=printable(name), parse_math=False)
    return figure


def _accuracy_chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((6.4, 4), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
