"""What an attacker may do."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_adv import columns
from keras_adv.backend import Tensor, Tree, backend
from keras_adv.threats.balls import Limits, Region, norm_named
from keras_adv.threats.inputs import for_each_input, perturbable, with_perturbed

# Resizing overshoots the pixel range a little. Such data is attacked as it is, never clipped.
BOUNDS_TOLERANCE = 0.01

# One value for all, for each feature, or for each input.
type ByFeature = ArrayLike | Sequence[Any] | Mapping[Any, Any]
type Bounds = Sequence[Any] | Mapping[Any, Any] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Threat:
    """A threat model. All but the norm may be given by feature, or mirror a multi-input `x`.

    Args:
        epsilon: The budget, in the units of the model's input.
        norm: `"inf"`, `2` or `1`.
        bounds: The valid range of the input as `(low, high)`, or `None`.
        mask: True for the features that may change.

    Example:
        >>> region = ka.Threat(0.1, norm=2).around(x)
    """

    epsilon: Any
    norm: str | int = "inf"
    bounds: Bounds = (0.0, 1.0)
    mask: ByFeature | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", norm_named(self.norm))
        for name in ("epsilon", "bounds", "mask"):
            object.__setattr__(self, name, columns.plain(getattr(self, name)))
        if self.epsilon is None:
            raise ValueError("Expected `epsilon` to be a number. Received: None")
        for each in keras.tree.flatten(self.epsilon):
            if each is not None and backend.is_concrete(each):
                check_size("epsilon", each)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Threat) and self.describe() == other.describe()

    def __str__(self) -> str:
        size = f"{self.epsilon:.4g}" if isinstance(self.epsilon, numbers.Real) else "by feature"
        return f"L{self.norm} {size}"

    @property
    def is_uniform(self) -> bool:
        """Whether epsilon is one number."""
        return isinstance(self.epsilon, numbers.Real) or getattr(self.epsilon, "shape", 0) == ()

    def describe(self) -> dict[str, Any]:
        """The four fields as plain JSON values."""
        return {name: _plain(value) for name, value in vars(self).items()}

    def scaled(self, factor: Any) -> "Threat":
        return dataclasses.replace(self, epsilon=scaled(self.epsilon, factor))

    def limits(self, x: Tree) -> list[Limits]:
        """The limits of each input of `x` that can be attacked."""
        fields = zip(
            perturbable(x),
            for_each_input("epsilon", self.epsilon, x),
            for_each_input("bounds", self.bounds, x, is_single=_is_one_pair),
            for_each_input("mask", self.mask, x),
        )
        limits = [self._limits_of(*each) for each in fields]
        if not any(each.mask.any() for each in limits):
            raise ValueError("There is nothing to perturb: `mask` lets no feature change.")
        return limits

    def _limits_of(self, x: Tensor, epsilon: Any, bounds: Any, mask: Any) -> Limits:
        if not _is_one_pair(bounds, strict=False):
            raise ValueError(f"Expected `bounds` to be (low, high) or None. Received: {bounds!r}")
        low, high = (None, None) if bounds is None else bounds
        if epsilon is None:
            raise ValueError("Expected `epsilon` for each float input. Received: None")
        limits = Limits(
            epsilon=_floats(epsilon),
            low=_floats(-np.inf if low is None else low),
            high=_floats(np.inf if high is None else high),
            mask=_floats(np.asarray(True if mask is None else mask, bool)),
        )
        for name, value in zip(("epsilon", "bounds", "bounds", "mask"), limits):
            _check_shape(name, tuple(value.shape), tuple(x.shape))
        if not np.all(limits.low <= limits.high):
            raise ValueError(f"Expected `bounds` with low <= high. Received: {bounds!r}")
        if self.norm != "inf":
            if any(size != 1 for size in limits.epsilon.shape):
                raise ValueError('An epsilon for each feature needs norm="inf".')
            limits = limits._replace(epsilon=limits.epsilon[(0,) * len(limits.epsilon.shape)])
        return limits

    def around(self, x: Tree) -> Region:
        """Where the batch of tensors `x` may go."""
        return Region(x, self.norm, self.limits(x))

    def outside(self, x: Tree, padding: Sequence[float] = ()) -> tuple[Tensor, Tensor, Tensor]:
        """Whether `x` lies outside the bounds, and the range of the first input that does."""
        found = ops.convert_to_tensor(False)
        least = most = ops.zeros((), "float32")
        for data, limits in zip(perturbable(x), self.limits(x)):
            data = ops.cast(data, "float32")
            least = ops.where(found, least, ops.min(data, initial=np.inf))
            most = ops.where(found, most, ops.max(data, initial=-np.inf))
            found = found | ~_is_inside(data, limits, padding, ops)
        return found, least, most

    def check(self, x: Tree, padding: Sequence[float] = ()) -> None:
        """Raises if `x`, whose values can be read, lies outside the bounds."""
        for data, limits in zip(map(ops.convert_to_numpy, perturbable(x)), self.limits(x)):
            if not _is_inside(data, limits, padding, np):
                raise self.bounds_error(data.min(), data.max())

    def guarded(self, x: Tree, padding: Sequence[float]) -> Tree:
        """`x`, checked now or, if it has no values yet, when the graph runs."""
        if backend.is_concrete(x):
            self.check(x, padding)
            return x
        advice = "The data is outside the `bounds` of the attack. Its least and greatest values are"
        guard = backend.refusal(*self.outside(x, padding), message=advice)
        return with_perturbed(x, [ops.cast(each, "float32") + guard for each in perturbable(x)])

    def allows(self, x: Tree, point: list[np.ndarray]) -> np.ndarray:
        """Which rows of `point` keep to this threat model round the NumPy batch `x`.

        It shares no arithmetic with the attacks, so that it can catch their mistakes.
        """
        allowed = np.ones(len(point[0]), bool)
        for clean, new, limits in zip(perturbable(x), point, self.limits(x)):
            clean, axes = clean.astype("float32"), tuple(range(1, clean.ndim))
            # Rounding a sum to float32 may overshoot by a unit in the last place.
            size = np.maximum(np.abs(new - clean) - np.spacing(np.abs(clean)), 0)
            low, high = np.minimum(limits.low, clean), np.maximum(limits.high, clean)
            inside = (new >= low) & (new <= high)
            allowed &= np.all(inside & ((limits.mask > 0) | (new == clean)), axes)
            if self.norm == "inf":
                allowed &= np.all(size <= limits.epsilon * (1 + 1e-5), axes)
            else:
                length = np.sum(size**self.norm, axes, "float64") ** (1 / float(self.norm))
                allowed &= length <= limits.epsilon * (1 + 1e-4)
        return allowed

    def bounds_error(self, least: float, most: float) -> ValueError:
        if not np.isfinite([least, most]).all():
            return ValueError("The data holds NaN or infinite values, which cannot be attacked.")
        return ValueError(
            f"The data ranges from {least:.4g} to {most:.4g}, outside the attack's bounds "
            f"{_plain(self.bounds)}. Pass `bounds=(low, high)`, or `bounds=None` for data "
            "with no limits, and give epsilon in the same units."
        )


def scaled(sizes: Any, factor: Any) -> Any:
    """A budget or a step size in any of its forms, times a number or a tensor."""

    def times(size: Any) -> Any:
        if isinstance(size, columns.ByName):
            return columns.ByName(size.names, [times(each) for each in size.values])
        if size is None or not (ops.is_tensor(size) or np.any(size)):
            return size  # still plainly zero in a graph
        if ops.is_tensor(factor) or ops.is_tensor(size):
            return ops.multiply(factor, _floats(size))
        return factor * size

    return keras.tree.map_structure(times, sizes)


def check_size(name: str, value: Any) -> None:
    try:
        sizes = ops.convert_to_numpy(_floats(value))
    except (TypeError, ValueError):
        sizes = np.array(np.nan)
    if not np.all(np.isfinite(sizes) & (sizes >= 0)):
        raise ValueError(f"Expected `{name}` to be finite and not negative. Received: {value!r}")


def _is_one_pair(bounds: Any, strict: bool = True) -> bool:
    """`strict` tells `(low, high)` from a pair of bounds for each of two inputs."""
    if bounds is None:
        return True
    return (
        isinstance(bounds, list | tuple | np.ndarray)
        and len(bounds) == 2
        and not (strict and any(isinstance(each, list | tuple) for each in bounds))
    )


def _is_inside(data: Tensor, limits: Limits, padding: Sequence[float], library: Any) -> Tensor:
    """In NumPy or `keras.ops`. A step that holds only a value of `padding` is never outside."""
    width, most = limits.high - limits.low, np.finfo("float32").max
    slack = np.where(np.isfinite(width), BOUNDS_TOLERANCE * width, 0)
    ends = np.maximum(limits.low - slack, -most), np.minimum(limits.high + slack, most)
    low, high = (library.array(each, "float32") for each in ends)
    inside = (data >= low) & (data <= high) | library.array(limits.mask == 0)
    for value in padding:
        inside = inside | library.all(data == value, -1, keepdims=True)
    return library.all(inside)


def _floats(value: Any) -> Tensor:
    value = value.values if isinstance(value, columns.ByName) else value
    if any(ops.is_tensor(each) for each in keras.tree.flatten(value)):
        value = ops.stack(list(map(_floats, value))) if isinstance(value, list | tuple) else value
        return ops.cast(value, "float32")
    return np.asarray(value, "float32")


def _check_shape(name: str, shape: tuple[int, ...], batch_shape: tuple[int | None, ...]) -> None:
    allowed = (1, *batch_shape[1:])
    if len(shape) > len(allowed) or any(
        size not in (1, full) and full is not None for size, full in zip(shape[::-1], allowed[::-1])
    ):
        raise ValueError(
            f"Expected `{name}` to broadcast against one example, of shape {batch_shape[1:]}. "
            f"Received: shape {shape}"
        )


def _plain(value: Any) -> Any:
    if isinstance(value, columns.ByName):
        return {str(name): _plain(each) for name, each in value.as_dict().items()}
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "shape"):
        return _plain(np.asarray(ops.convert_to_numpy(value)).tolist())
    return str(value) if value in (np.inf, -np.inf) else value  # JSON has no infinity
