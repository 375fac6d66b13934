"""Figures from arrays. Images are `(height, width, channels)` in [0, 1], grey or RGB.

The figures belong to no pyplot window: call `savefig`, or let a notebook show them.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from keras_adv.files import printable

MAX_PANELS = 192
_PANEL_INCHES = 2.4
_TITLE_COLUMNS = 30
_GRID_COLUMNS = 4
_VISIBILITY_EPSILONS = tuple(levels / 255 for levels in (0, 2, 4, 8, 16, 32))
_HISTORY_LINES = {
    "accuracy": ("Clean, training", "C0", "--"),
    "adv_accuracy": ("Adversarial, training", "C1", "--"),
    "val_accuracy": ("Clean, validation", "C0", "-"),
    "val_adv_accuracy": ("Adversarial, validation", "C1", "-"),
}


def comparison(
    original: ArrayLike, adversarial: ArrayLike, titles: Sequence[tuple[str, str]] | None = None
) -> Figure:
    """A row per example: the original, the amplified noise and the result.

    `titles` holds a `(before, after)` pair per example.
    """
    before, after = _batches(original, adversarial)
    titles = [("Original", "Adversarial")] * len(before) if titles is None else titles
    _check_count("pair of titles", titles, before)
    panels = []
    for clean, attacked, (clean_title, attacked_title) in zip(before, after, titles):
        noise = attacked - clean
        peak = np.abs(noise).max()
        gain = 0.5 / peak if peak else 0
        title = f"Noise \N{MULTIPLICATION SIGN} {gain:.3g}" if peak else "No change"
        panels += [(clean, clean_title), (0.5 + gain * noise, title), (attacked, attacked_title)]
    return _panels(panels, columns=3)


def epsilon_grid(images: ArrayLike, epsilons: Sequence[float], captions: Sequence[str]) -> Figure:
    """One image attacked at several budgets, each titled with its epsilon and caption."""
    (batch,) = _batches(images)
    _check_count("epsilon", epsilons, batch)
    _check_count("caption", captions, batch)
    titles = [f"ε = {format_epsilon(eps)}\n{caption}" for eps, caption in zip(epsilons, captions)]
    rows = math.ceil(len(batch) / _GRID_COLUMNS)
    return _panels(list(zip(batch, titles)), columns=math.ceil(len(batch) / rows))


def gradient_sign(image: np.ndarray, gradient: np.ndarray) -> Figure:
    """An image beside the sign of the loss's gradient: bright is up, dark down, mid-grey zero."""
    (pixels,), (slope,) = _batches([image], [gradient])
    return _panels([(pixels, "Image"), (0.5 + np.sign(slope) / 2, "Sign of the gradient")], 2)


def visibility(
    image: np.ndarray, direction: np.ndarray, epsilons: Sequence[float] = _VISIBILITY_EPSILONS
) -> Figure:
    """A strip of `image + epsilon * sign(direction)`, to see at what budget a change shows."""
    (pixels,), (slope,) = _batches([image], [direction])
    if not len(epsilons):
        raise ValueError("Expected at least one epsilon. Received: none.")
    panels = [(pixels + eps * np.sign(slope), f"ε = {format_epsilon(eps)}") for eps in epsilons]
    return _panels(panels, columns=len(panels))


def history(history: Mapping[str, Sequence[float]]) -> Figure:
    """Clean and adversarial accuracy by epoch, from the `history` of what `fit` returns."""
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
    """Robust accuracy by epsilon: a line for each `name: (epsilons, accuracies)`."""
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


def as_pictures(images: np.ndarray) -> np.ndarray:
    """Images on any scale, stretched to [0, 1] if they lie outside it."""
    low, high = float(images.min()), float(images.max())
    return images if 0 <= low <= high <= 1 else (images - low) / (high - low)


def format_epsilon(epsilon: float) -> str:
    """`8/255` for a whole number of grey levels, otherwise a decimal."""
    levels = round(epsilon * 255)
    is_round = levels % 51 == 0  # 51/255 is better known as 0.2
    return f"{epsilon:.4g}" if is_round or abs(epsilon * 255 - levels) > 1e-4 else f"{levels}/255"


def _batches(*batches: ArrayLike) -> list[np.ndarray]:
    arrays = [np.asarray(batch, np.float32) for batch in batches]
    arrays = [array[..., None] if array.ndim == 3 else array for array in arrays]
    shape = arrays[0].shape
    if shape[3:] not in ((1,), (3,)) or 0 in shape or any(a.shape != shape for a in arrays):
        raise ValueError(
            "Expected grey or RGB images of one shape, (count, height, width, 1 or 3). "
            f"Received: {' and '.join(str(np.shape(batch)) for batch in batches)}."
        )
    # Only the first is sure to hold pixels. The margin lets the overshoot of resizing through.
    low, high = arrays[0].min(), arrays[0].max()
    if not -0.02 <= low <= high <= 1.02:
        raise ValueError(f"Expected pixels in [0, 1]. Received: {low:.4g} to {high:.4g}.")
    return arrays


def _check_count(what: str, values: Sequence[object], images: np.ndarray) -> None:
    if len(values) != len(images):
        raise ValueError(f"Expected one {what} per image, {len(images)}. Received: {len(values)}.")


def _panels(panels: Sequence[tuple[np.ndarray, str]], columns: int) -> Figure:
    if len(panels) > MAX_PANELS:
        raise ValueError(f"A figure holds at most {MAX_PANELS} images. Received: {len(panels)}.")
    rows = math.ceil(len(panels) / columns)
    height, width = panels[0][0].shape[:2]
    row_inches = _PANEL_INCHES * min(height / width, 2) + 0.5
    figure = Figure((columns * _PANEL_INCHES, rows * row_inches), dpi=110, layout="compressed")
    for position, (image, title) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, position)
        # A fixed range and no smoothing, or the picture would misstate the size of the change.
        axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        lines = [textwrap.fill(line, _TITLE_COLUMNS) for line in printable(title).splitlines()]
        axes.set_title("\n".join(lines), fontsize=10, parse_math=False)
        axes.set_axis_off()
    return figure


def _accuracy_chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((6.4, 4), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
