"""What `keras.ops` lacks. `backend` is the one in use, and no other is imported."""

import importlib
from collections.abc import Callable, Sequence

import keras

from keras_adv.backend.base import Backend, Key, Tensor, Tree

__all__ = ["Key", "Tensor", "Tree", "backend", "gradient"]

if (_name := keras.backend.backend()) not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        f"keras_adv needs gradients. Expected the tensorflow, jax or torch backend. "
        f"Received: {_name}"
    )
backend: Backend = importlib.import_module(f"{__name__}.{_name}").BACKEND


def gradient(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]], inputs: Sequence[Tensor]
) -> tuple[Tensor, Tree, list[Tensor]]:
    """Differentiates a function on any backend.

    Args:
        function: Takes the list of inputs, and returns `(values, extra)`.
        inputs: Float tensors.

    Returns:
        `values`, `extra`, and the gradient of `sum(values)` for each input: zeros with no path.

    Example:
        >>> _, _, (slope,) = ka.backend.gradient(lambda x: (x[0] ** 2, ()), [ops.array(3.0)])
    """
    return backend.gradient(function, list(inputs))
