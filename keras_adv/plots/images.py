"""Pictures of images, which are `(height, width, channels)` in [0, 1], grey or RGB."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from keras_adv.files import printable

MAX_PANELS = 192
_PANEL_INCHES = 2.4
_TITLE_COLUMNS = 30
_GRID_COLUMNS = 4
_VISIBILITY_EPSILONS = tuple(levels / 255 for levels in (0, 2, 4, 8, 16, 32))


def comparison(
    original: ArrayLike, adversarial: ArrayLike, titles: Sequence[tuple[str, str]] | None = None
) -> Figure:
    """Shows what an attack did.

    Args:
        original, adversarial: Batches of images.
        titles: A `(before, after)` pair for each example.

    Returns:
        A row for each example: the original, the amplified noise and the result.

    Example:
        >>> figure = ka.plots.comparison(x[:2], 0.9 * x[:2])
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
    """Shows one image attacked at several budgets.

    Args:
        images, epsilons, captions: One of each for each budget.

    Returns:
        A grid with titles.

    Example:
        >>> figure = ka.plots.epsilon_grid(x[:2], [0, 0.1], ["boot", "shirt"])
    """
    (batch,) = _batches(images)
    _check_count("epsilon", epsilons, batch)
    _check_count("caption", captions, batch)
    titles = [f"ε = {format_epsilon(eps)}\n{caption}" for eps, caption in zip(epsilons, captions)]
    rows = math.ceil(len(batch) / _GRID_COLUMNS)
    return _panels(list(zip(batch, titles)), columns=math.ceil(len(batch) / rows))


def gradient_sign(image: np.ndarray, gradient: np.ndarray) -> Figure:
    """Shows an image beside the sign of the loss's gradient.

    Args:
        image, gradient: Arrays of one shape.

    Returns:
        Two panels. Bright is up, dark is down, and mid-grey is zero.

    Example:
        >>> figure = ka.plots.gradient_sign(x[0], x[1] - 0.5)
    """
    (pixels,), (slope,) = _batches([image], [gradient])
    return _panels([(pixels, "Image"), (0.5 + np.sign(slope) / 2, "Sign of the gradient")], 2)


def visibility(
    image: np.ndarray, direction: np.ndarray, epsilons: Sequence[float] = _VISIBILITY_EPSILONS
) -> Figure:
    """Shows at what budget a change can be seen.

    Args:
        image, direction, epsilons: Two arrays of one shape, and the budgets.

    Returns:
        A strip of `image + epsilon * sign(direction)`.

    Example:
        >>> figure = ka.plots.visibility(x[0], x[1] - 0.5, [0, 0.1])
    """
    (pixels,), (slope,) = _batches([image], [direction])
    if not len(epsilons):
        raise ValueError("Expected at least one epsilon. Received: none.")
    panels = [(pixels + eps * np.sign(slope), f"ε = {format_epsilon(eps)}") for eps in epsilons]
    return _panels(panels, columns=len(panels))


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
