"""What an attacker may do: the threat model, and the region that it allows round a batch."""

import dataclasses
import numbers
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adv import backend, columns, norms, rows
from keras_adv.backend import Tensor, Tree

# Resizing overshoots the pixel range a little. Such data is attacked as it is, never clipped.
BOUNDS_TOLERANCE = 0.01

Point = list[Tensor]  # the attacked inputs of a batch, in float32


class Limits(NamedTuple):
    """The threat model of one input, as arrays that broadcast against it."""

    epsilon: Tensor
    low: Tensor
    high: Tensor
    mask: Tensor  # 1 where a feature may change


@dataclasses.dataclass(frozen=True, eq=False)
class Threat:
    """Epsilon, norm, bounds and mask. All but the norm may mirror a multi-input `x`."""

    epsilon: Any
    norm: str | int = "inf"
    bounds: Any = (0.0, 1.0)
    mask: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", norms.get(self.norm).name)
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
            attacked(x),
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

    def around(self, x: Tree) -> "Region":
        return Region(x, self.norm, self.limits(x))

    def outside(self, x: Tree, padding: Sequence[float] = ()) -> tuple[Tensor, Tensor, Tensor]:
        """Whether `x` lies outside the bounds, and the range of the first input that does.

        A step that holds nothing but one of the values in `padding` is never outside.
        """
        found = ops.convert_to_tensor(False)
        least = most = ops.zeros((), "float32")
        for data, limits in zip(attacked(x), self.limits(x)):
            data = ops.cast(data, "float32")
            low, high = map(ops.convert_to_tensor, _tolerated(limits))
            fixed = ops.convert_to_tensor(limits.mask == 0)
            for value in padding:
                fixed = ops.logical_or(fixed, ops.all(data == value, -1, keepdims=True))
            inside = ops.all(ops.logical_or(fixed, ops.logical_and(data >= low, data <= high)))
            least = ops.where(found, least, ops.min(data, initial=np.inf))
            most = ops.where(found, most, ops.max(data, initial=-np.inf))
            found = ops.logical_or(found, ops.logical_not(inside))
        return found, least, most

    def check(self, x: Tree, padding: Sequence[float] = ()) -> None:
        """Raises if `x`, whose values can be read, lies outside the bounds."""
        for data, limits in zip(attacked(x), self.limits(x)):
            data = ops.convert_to_numpy(data)
            low, high = _tolerated(limits)
            fixed = limits.mask == 0
            for value in padding:
                fixed = fixed | np.all(data == value, -1, keepdims=True)
            if not np.all(fixed | ((data >= low) & (data <= high))):
                raise self.bounds_error(data.min(), data.max())

    def allows(self, x: Tree, point: list[np.ndarray]) -> np.ndarray:
        """Which rows of `point` keep to this threat model round the NumPy batch `x`.

        It shares no arithmetic with the attacks, so that it can catch their mistakes.
        """
        allowed = np.ones(len(point[0]), bool)
        for clean, new, limits in zip(attacked(x), point, self.limits(x)):
            clean, axes = clean.astype("float32"), tuple(range(1, clean.ndim))
            # Rounding a sum to float32 may overshoot by a unit in the last place.
            size = np.maximum(np.abs(new - clean) - np.spacing(np.abs(clean)), 0)
            inside = (new >= np.minimum(limits.low, clean)) & (
                new <= np.maximum(limits.high, clean)
            )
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


class Ball:
    """Where one input of a batch may go."""

    def __init__(self, center: Tensor, norm: norms.Norm, limits: Limits) -> None:
        self.center, self.norm = center, norm
        self.epsilon, low, high, self.mask = map(ops.convert_to_tensor, limits)
        self.is_box = isinstance(norm, norms.LInfinity)
        # The bounds, widened to hold the data and closed on fixed features.
        self.floor = ops.where(self.mask > 0, ops.minimum(low, center), center)
        self.ceiling = ops.where(self.mask > 0, ops.maximum(high, center), center)
        self.low = ops.maximum(self.floor, center - self.epsilon)
        self.high = ops.minimum(self.ceiling, center + self.epsilon)

    def project(self, point: Tensor) -> Tensor:
        if not self.is_box:
            down, up = self.center - self.floor, self.ceiling - self.center
            point = self.center + self.norm.shrink(point - self.center, self.epsilon, down, up)
        return ops.minimum(ops.maximum(point, self.low), self.high)

    def noise(self, key: Tensor, on_surface: bool = False) -> Tensor:
        """A random offset within epsilon, which takes no heed of the bounds."""
        shape = ops.shape(self.center)
        if self.is_box:
            unit = 2 * backend.uniform(key, shape) - 1
            return self.epsilon * self.mask * (ops.sign(unit) if on_surface else unit)
        unit = self.norm.unit(self.norm.direction(key, shape) * self.mask)
        if on_surface:
            return self.epsilon * unit
        return self.epsilon * unit * rows.spread(backend.uniform(key + 1, shape[:1]), unit)

    def ascent(self, point: Tensor, gradient: Tensor, size: Tensor, slide: bool = True) -> Tensor:
        """A step of `size` epsilons: the steepest one or, to `slide`, one fit to be repeated."""
        if not self.is_box:
            gradient = gradient * self.mask
        if slide:
            return self.norm.slide(self, point, gradient, size * self.epsilon)
        return self.norm.steepest(
            gradient, size * self.epsilon, point - self.floor, self.ceiling - point
        )


class Region:
    """A ball round each input of a batch that can be attacked."""

    def __init__(self, x: Tree, norm: str | int, limits: list[Limits]) -> None:
        self.x, self.norm, self.limits = x, norm, limits
        self.center = [ops.stop_gradient(ops.cast(each, "float32")) for each in attacked(x)]
        self.balls = [Ball(c, norms.get(norm), each) for c, each in zip(self.center, limits)]

    def without(self, fixed: list[Tensor | None]) -> "Region":
        """The same, with more features held still: for each input, a tensor or `None`."""
        if all(each is None for each in fixed):
            return self
        limits = [
            old if more is None else old._replace(mask=ops.cast(~more, "float32") * ball.mask)
            for old, ball, more in zip(self.limits, self.balls, fixed)
        ]
        return Region(self.x, self.norm, limits)

    def inputs(self, point: Point) -> Tree:
        """`point` among the fixed inputs, in the structure of `x`."""
        return with_attacked(self.x, point)

    def project(self, point: Point) -> Point:
        return [ball.project(each) for ball, each in zip(self.balls, point)]

    def random(self, key: Tensor, on_surface: bool = False) -> Point:
        return [
            ball.project(ball.center + ball.noise(backend.fold(key, 2 * index), on_surface))
            for index, ball in enumerate(self.balls)
        ]


def can_be_attacked(x: Tensor) -> bool:
    dtype = getattr(x, "dtype", None)
    name = str(getattr(dtype, "name", dtype))
    return "float" in name or name.endswith("uint8")


def attacked(x: Tree) -> list[Tensor]:
    found = [each for each in keras.tree.flatten(x) if can_be_attacked(each)]
    if not found:
        dtypes = [str(getattr(each, "dtype", type(each))) for each in keras.tree.flatten(x)]
        raise ValueError(
            f"There is nothing to perturb: expected a float or uint8 input. Received: {dtypes}. "
            "Other integers, such as token ids, have no gradient and stay fixed; if they are "
            "measurements, cast them to float32. Text cannot be attacked."
        )
    return found


def with_attacked(x: Tree, point: Point) -> Tree:
    new = iter(point)
    return rows.each(lambda each: next(new) if can_be_attacked(each) else each, x)


def as_floats(x: Tree) -> Tree:
    """`x` in the types that an attack returns."""
    return with_attacked(x, [ops.cast(each, "float32") for each in attacked(x)])


def for_each_input(
    name: str, value: Any, x: Tree, is_single: Callable[[Any], bool] = lambda _: False
) -> list[Any]:
    """Lines `value` up with `attacked(x)`. It mirrors `x`, or stands for every input."""
    if not keras.tree.is_nested(x):
        if isinstance(value, Mapping):
            raise ValueError(f"`{name}` has the keys {list(value)}, but the input is not a dict.")
        return [value] if can_be_attacked(x) else []
    if isinstance(x, Mapping):
        keys = list(x) if isinstance(x, OrderedDict) else sorted(x)  # as Keras flattens them
        inputs, values = [x[key] for key in keys], [value] * len(x)
        value = _by_key(value)
        if isinstance(value, Mapping):
            needed = {key for key in x if any(map(can_be_attacked, keras.tree.flatten(x[key])))}
            if not needed <= set(value) <= set(x):
                raise ValueError(
                    f"Expected `{name}` for the inputs {sorted(needed)}. Received: {list(value)}"
                )
            values = [value.get(key) for key in keys]
            _check_named(name, keys, values, inputs)
    else:
        inputs, values = x, [value] * len(x)
        if isinstance(value, list | tuple) and not is_single(value):
            if len(value) == len(x):
                values = list(value)
                _check_named(name, range(len(x)), values, inputs)
            elif len(x) > 1:
                raise ValueError(f"Expected `{name}` for {len(x)} inputs. Received: {value!r}")
    return [v for pair in zip(values, inputs) for v in for_each_input(name, *pair, is_single)]


def _by_key(value: Any) -> Any:
    """For a dict of columns: a Series, or bounds made of them, as a dict."""
    if isinstance(value, columns.ByName):
        return value.as_dict()
    if isinstance(value, list | tuple) and any(isinstance(e, columns.ByName) for e in value):
        ends = [_by_key(each) for each in value]
        keys = set.intersection(*(set(each) for each in ends if isinstance(each, Mapping)))
        return {k: tuple(e[k] if isinstance(e, Mapping) else e for e in ends) for k in keys}
    return value


def _check_named(name: str, keys: Any, values: list[Any], inputs: Any) -> None:
    """A budget that names an input which stays fixed would overstate robustness."""
    for key, value, x in zip(keys, values, inputs):
        if name == "bounds" or keras.tree.is_nested(x) or can_be_attacked(x) or value is None:
            continue
        if any(ops.is_tensor(each) or np.any(each) for each in keras.tree.flatten(value)):
            raise ValueError(
                f"`{name}` names the input {key!r}, but its type is {x.dtype}, so it has no "
                f"gradient and would stay fixed. Pass it as float32, or give it no `{name}`."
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


def _tolerated(limits: Limits) -> tuple[np.ndarray, np.ndarray]:
    width, most = limits.high - limits.low, np.finfo("float32").max
    slack = np.where(np.isfinite(width), BOUNDS_TOLERANCE * width, 0)
    return _floats(np.maximum(limits.low - slack, -most)), _floats(
        np.minimum(limits.high + slack, most)
    )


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
