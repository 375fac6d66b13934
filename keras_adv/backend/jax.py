"""JAX."""

import contextlib
import functools
import inspect
import math
import secrets
from typing import Any

import jax
import keras
import numpy as np
from keras import ops

from keras_adv.backend import internals
from keras_adv.backend.base import Backend, Context, Function, Key, Tensor, Tree, Variables

MOST_TAPS = 49


def _has_tracer(tensors: Tree) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in keras.tree.flatten(tensors))


def _jit(function: Function, **options: Any) -> Function:
    inner = jax.jit(function, **options)
    outer = jax.jit(function, compiler_options=_compiler_options(), **options)
    # Only the outermost function may have options.
    return lambda *arguments: (inner if _has_tracer(arguments) else outer)(*arguments)


@functools.cache
def _compiler_options() -> dict[str, str] | None:
    """Keeps YNNPACK to matrix products: its convolutions take two to ten times as long."""
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(abs).lower(0.0).compile(options)
    except jax.errors.JaxRuntimeError:  # the option is experimental, and not in every release
        return None
    return options if BACKEND.on_cpu() else None


def _in_usual_layout(stock: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Within a loop, XLA on a CPU takes ten times as long over a convolution in any other."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    x, kernel = (jax.numpy.asarray(given[name]) for name in ("lhs", "rhs"))
    layout = jax.lax.conv_dimension_numbers(x.shape, kernel.shape, given.get("dimension_numbers"))
    (batch, channel, *space), (filters, depth, *window), output = layout
    given["lhs"] = x.transpose(batch, *space, channel)
    given["rhs"] = kernel.transpose(*window, depth, filters)
    axes = "0123456789"[: len(space)]
    given["dimension_numbers"] = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    is_depthwise = (
        1 < given.get("feature_group_count", 1) == x.shape[channel] == kernel.shape[filters]
    )
    is_small = math.prod(kernel.shape[each] for each in window) <= MOST_TAPS
    found = _by_taps(**given) if is_depthwise and is_small else stock(**given)
    return found.transpose(np.argsort([output[0], *output[2:], output[1]]))


def _by_taps(lhs: Tensor, rhs: Tensor, window_strides: Any, padding: Any, **given: Any) -> Tensor:
    """A depthwise convolution as a sum of shifted inputs, which XLA runs far faster on a CPU."""
    window = np.array(rhs.shape[:-2])
    gaps, spread = (np.array(given.get(f"{n}_dilation") or 1 + 0 * window) for n in ("lhs", "rhs"))
    reach = (window - 1) * spread
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(lhs.shape[1:-1], reach + 1, window_strides, padding)
    pads = [(0, 0, 0), *((*ends, gap - 1) for ends, gap in zip(padding, gaps.tolist())), (0, 0, 0)]
    x = jax.lax.pad(lhs, np.zeros((), lhs.dtype), pads)
    ends = np.array(x.shape[1:-1]) - reach
    return sum(
        x[:, *map(slice, tap * spread, tap * spread + ends, window_strides)] * rhs[(*tap, 0)]
        for tap in np.ndindex(*window)
    )


class Jax(Backend):
    key = staticmethod(jax.random.key)
    fold_in = staticmethod(jax.random.fold_in)
    uniform = staticmethod(functools.partial(jax.random.uniform, dtype="float32"))

    def gradient(self, function: Function, inputs: list[Tensor]) -> tuple[Tensor, Tree, Tree]:
        with self._convolving():
            values, pull_back, extra = jax.vjp(function, inputs, has_aux=True)
            return values, extra, pull_back(ops.ones_like(values))[0]

    def _convolving(self) -> Context:
        return internals.jax_convolving_by(_in_usual_layout if self.on_cpu() else None)

    def bits(self, x: Tensor) -> Tensor:
        return jax.lax.bitcast_convert_type(x, "int32")

    def write_rows(self, variable: keras.Variable, indices: Tensor, values: Tensor) -> None:
        variable.assign(variable.value.at[indices].set(values))

    def on_cpu(self) -> bool:
        return jax.default_backend() == "cpu"

    def is_traced(self) -> bool:
        return _has_tracer(jax.numpy.add(0, 0))

    def is_concrete(self, tensors: Tree) -> bool:
        return not (self.is_traced() or _has_tracer(tensors))

    def under_xla(self) -> bool:
        return True

    def uses_tf32(self) -> bool:
        return not self.on_cpu() and jax.config.jax_default_matmul_precision != "highest"

    def turn_off_tf32(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(jax.default_matmul_precision("highest"))

    def processes(self, model: keras.Model) -> int:
        return jax.process_count()

    def next_key(self, generator: keras.random.SeedGenerator) -> Key:
        if not self.is_traced() or internals.in_stateless_scope():
            return super().next_key(generator)
        # A bare `jax.jit` cannot advance a variable, so the host keeps the stream.
        seed = generator.get_config()["seed"]
        stream = np.random.default_rng(secrets.randbits(32) if seed is None else seed)
        draw = functools.partial(stream.integers, 2**31, dtype="int32")
        return self.key(jax.experimental.io_callback(draw, jax.ShapeDtypeStruct((), "int32")))

    def compiled(self, function: Function, reads: Variables, writes: Variables, xla: bool) -> Any:
        variables = [*reads, *writes]

        @_jit
        def pure(values: list[Tensor], *arguments: Tree) -> tuple[Tree, list[Tensor]]:
            with keras.StatelessScope(list(zip(variables, values))):
                return function(*arguments), [variable.value for variable in writes]

        def call(*arguments: Tree) -> Tree:
            result, updates = pure([variable.value for variable in variables], *arguments)
            for variable, value in zip(writes, updates):
                variable.assign(value)
            return result

        return call if xla else function

    def repeat(self, count: Tensor, body: Function, state: Tree, unroll: bool = False) -> Tree:
        if not self.is_traced() or (isinstance(count, int) and count <= 1):
            return super().repeat(count, body, state)
        return jax.lax.fori_loop(0, count, body, state)

    def same_graph(self, first: Tensor, second: Tensor) -> bool:
        return internals.jax_trace(first) is internals.jax_trace(second)

    def refusal(self, failed: Tensor, *figures: Tensor, message: str) -> Tensor:
        def stop(*values: Any) -> None:
            raise ValueError(f"{message} {[float(each) for each in values]}")

        jax.lax.cond(failed, lambda: jax.debug.callback(stop, *figures), lambda: None)
        return super().refusal(failed, message=message)

    def predict_step(self, model: keras.Model, data: Tree) -> Tree:
        groups = model.trainable_variables, model.non_trainable_variables
        return model.predict_step([[each.value for each in group] for group in groups], data)[0]

    def with_state(self, step: Function, model: keras.Model) -> Function:
        def stateful(state: Tree, data: Tree) -> tuple[Tree, Tree]:
            others = model.non_trainable_variables
            mapping = [*zip(model.trainable_variables, state[0]), *zip(others, state[1])]
            mapping += zip(model.metrics_variables, state[-1])
            with keras.StatelessScope(mapping) as scope, self._convolving():
                before = [scope.get_current_value(each) for each in others]
                logs, state = step(state, data)
            after = [scope.get_current_value(each) for each in others]
            merged = [own if new is old else new for old, new, own in zip(before, after, state[1])]
            return logs, (state[0], merged, *state[2:])

        return stateful

    def making_steps(self) -> Context:
        return internals.jax_trainer_using(_jit, in_place_of=jax.jit)


BACKEND = Jax()
