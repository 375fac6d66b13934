"""The way back from a model's outputs to its logits.

A saturated softmax has no gradient, and a model behind one looks robust when it is not. Listening
to a forward pass finds the logits in any kind of model, wherever the activation is called.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_adv.backend import Tensor, backend, internals, patching

KINDS = ("softmax", "sigmoid")
SMALLEST_PROBABILITY = 1e-37
MOST_MEMBERS = 32  # activations that one output may be a mean of


class Call(NamedTuple):
    kind: str | None
    logits: Tensor
    result: Tensor


@contextlib.contextmanager
def _intercepted(handle: Callable[[Call], Tensor]) -> Iterator[None]:
    """Each softmax and sigmoid returns what `handle` makes of it."""

    def run(kind: str, stock: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return handle(Call(kind, x, stock(x, *args, **kwargs)))

    with contextlib.ExitStack() as stack:
        for kind in KINDS:
            stack.enter_context(
                patching.intercept(internals.NN, kind, functools.partial(run, kind))
            )
        yield


class Activations:
    """The record of one forward pass. `outputs` is what the user declared them to be."""

    def __init__(self, outputs: str | None = None) -> None:
        self.declared = outputs
        self._calls: list[Call] = []
        self._linear: list[Tensor] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _intercepted(self.note), patching.intercept(keras.Layer, "__call__", self._run_layer):
            yield

    def note(self, call: Call) -> Tensor:
        self._calls.append(call)
        return call.result

    def _run_layer(self, call: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        output = call(layer, *args, **kwargs)
        is_dense = type(layer) is keras.layers.Dense
        if is_dense and layer.activation in (None, keras.activations.linear):
            self._linear.append(output)
        return output

    def kind(self, output: Tensor) -> str | None:
        """The activation that returned `output`, if one did."""
        return next((call.kind for call in self._calls if call.result is output), None)

    def logits(
        self, output: Tensor, rerun: Callable[[], Tensor] | None, assumed: str | None = None
    ) -> Tensor:
        """The float32 logits behind one output, which `rerun` computes again.

        `assumed` is what the output is if neither the user nor the model's structure says.
        """
        for call in self._calls:
            if call.result is output:
                return ops.cast(call.logits, "float32")
        values = ops.cast(output, "float32")
        is_linear = any(each is output for each in self._linear)
        if (self.declared or ("logits" if is_linear else None)) == "logits":
            return values
        found = _from_values(values, (self.declared or assumed) == "probabilities")
        members = {n: c for n, c in enumerate(self._calls) if _is_same_size(c.result, output)}
        if rerun is None or not members:
            return found
        members = dict(list(members.items())[-MOST_MEMBERS:])
        shares = dict(zip(members, _shares(members, output, rerun)))
        for kind in KINDS:
            if parts := [(shares[n], c.logits) for n, c in members.items() if c.kind == kind]:
                mean, is_mean = _logits_of_mean(kind, parts, values)
                found = ops.where(is_mean, mean, found)
        return found


def is_single(output: Tensor) -> bool:
    return len(output.shape) == 1 or output.shape[-1] == 1


def _from_values(values: Tensor, are_probabilities: bool) -> Tensor:
    """The last resort. A logarithm keeps the order of the classes, so it changes no answer."""

    def log(probabilities: Tensor) -> Tensor:
        return ops.log(ops.maximum(probabilities, SMALLEST_PROBABILITY))

    if is_single(values):
        return log(values) - log(1 - values) if are_probabilities else values
    if are_probabilities:
        return log(values)
    sums_to_one = ops.abs(ops.sum(values, -1, keepdims=True) - 1) < 0.01
    return ops.where(sums_to_one & ops.all(values >= 0, -1, keepdims=True), log(values), values)


def _shares(members: dict[int, Call], output: Tensor, rerun: Callable[[], Tensor]) -> list[Tensor]:
    """Each activation's weight in the output, or zeros if the output is no mean of them.

    Saturated members all give the same values, so those cannot tell. Here the model runs with a
    pattern of its own in each member's place, and the output shows what is done with them: a
    cast, a reshape, an ensemble's mean. A compiler drops the layers before, which go unused.
    """
    shape = ops.shape(output)
    places = ops.reshape(ops.arange(math.prod(shape), dtype="int32") % 1009, shape)
    places = ops.cast(places, "float32")
    patterns = {n: 0.5 + 0.3 * ops.sin(places * (1 + n) + 2 * n + 1) for n in members}

    def total(offsets: list[Tensor]) -> tuple[Tensor, Tensor]:
        numbers, moved = itertools.count(), dict(zip(members, offsets))

        def replace(call: Call) -> Tensor:
            n = next(numbers)
            if n not in members or tuple(call.result.shape) != tuple(members[n].result.shape):
                return call.result
            pattern = ops.reshape(patterns[n] + moved[n], ops.shape(members[n].result))
            return ops.cast(pattern, call.result.dtype)

        with _intercepted(replace):
            probed = ops.cast(rerun(), "float32")
        return ops.sum(probed), probed

    _, probed, slopes = backend.gradient(total, [ops.zeros((), "float32") for _ in members])
    shares = [ops.stop_gradient(each / ops.cast(ops.size(places), "float32")) for each in slopes]
    mean = sum(share * pattern for share, pattern in zip(shares, patterns.values()))
    is_coarse = any("16" in str(t.dtype) for t in (output, *(c.result for c in members.values())))
    fits = ops.all(ops.abs(probed - mean) < (0.01 if is_coarse else 1e-4))
    return [each * ops.cast(fits, "float32") for each in shares]


def _logits_of_mean(
    kind: str, parts: list[tuple[Tensor, Tensor]], values: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits of a mean of probabilities, and where those do lead to `values`."""

    def log_mean(log_of: Callable[[Tensor], Tensor]) -> Tensor:
        terms = [
            ops.reshape(log_of(ops.cast(logits, "float32")), ops.shape(values))
            + ops.where(share > 1e-6, ops.log(ops.maximum(share, 1e-6)), -1e30)
            for share, logits in parts
        ]
        return terms[0] if len(terms) == 1 else ops.logsumexp(ops.stack(terms), axis=0)

    if kind == "softmax":
        logits = log_p = log_mean(ops.log_softmax)
    else:
        log_p = log_mean(ops.log_sigmoid)
        logits = log_p - log_mean(lambda z: ops.log_sigmoid(-z))
    agrees = ops.abs(ops.exp(log_p) - values) < 0.02
    agrees = agrees if is_single(values) else ops.all(agrees, -1, keepdims=True)
    return logits, agrees & (ops.abs(sum(share for share, _ in parts) - 1) < 0.02)


def _is_same_size(result: Tensor, output: Tensor) -> bool:
    first, second = (tuple(each.shape) for each in (result, output))
    if not backend.same_graph(result, output) or not first or first[0] != second[0]:
        return False
    known = [math.prod(filter(None, each[1:])) for each in (first, second)]
    return known[0] == known[1] and first.count(None) == second.count(None)
