"""What `keras.ops` lacks, written once for each backend.

Only the backend in use is imported.
"""

import contextlib
import functools
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adv import internals

Tensor = Any
Tree = Any  # a tensor, or lists, tuples and dicts of them

NAME: str = keras.backend.backend()
if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
elif NAME == "torch":
    import torch
else:
    raise ImportError(
        f"keras_adv needs gradients. Expected the tensorflow, jax or torch backend. "
        f"Received: {NAME}"
    )

# Past this many steps, compiling an unrolled loop costs more than its speed gives back.
MOST_UNROLLED_STEPS = 50


def gradient(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]], inputs: Sequence[Tensor]
) -> tuple[Tensor, Tree, list[Tensor]]:
    """Returns `(values, extra, gradients)` for `values, extra = function(inputs)`.

    The gradients are those of `sum(values)`, and zeros where there is no path.
    """
    inputs = list(inputs)
    if NAME == "tensorflow":
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            values, extra = function(inputs)
        found = tape.gradient(values, inputs, unconnected_gradients="zero")
        return values, extra, [tf.convert_to_tensor(each) for each in found]
    if NAME == "jax":
        values, pull_back, extra = jax.vjp(function, inputs, has_aux=True)
        return values, extra, pull_back(ops.ones_like(values))[0]
    with torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in inputs]
        values, extra = function(inputs)
        if values.requires_grad:
            found = torch.autograd.grad(values.sum(), inputs, materialize_grads=True)
        else:
            found = [torch.zeros_like(each) for each in inputs]
    return values.detach(), keras.tree.map_structure(ops.stop_gradient, extra), list(found)


def compiled(
    function: Callable[..., Tree],
    reads: Sequence[keras.Variable],
    writes: Sequence[keras.Variable] = (),
    xla: bool = True,
) -> Callable[..., Tree]:
    """Compiles `function`, which sees the values that the variables hold at each call."""
    if NAME == "tensorflow":
        # As in Keras: on a CPU, TensorFlow's own kernels beat XLA's. The partial keeps TensorFlow
        # from taking the first traces of different attacks for retraces of one function.
        plain = tf.function(functools.partial(function), autograph=False)
        return _under_xla_if_it_compiles(function, plain) if xla and not on_cpu() else plain
    if NAME == "torch":
        return torch.no_grad()(function)
    if not xla:
        return function
    variables = [*reads, *writes]

    @jit
    def pure(values: list[Tensor], *arguments: Tree) -> tuple[Tree, list[Tensor]]:
        with keras.StatelessScope(list(zip(variables, values))):
            return function(*arguments), [variable.value for variable in writes]

    def call(*arguments: Tree) -> Tree:
        result, updates = pure([variable.value for variable in variables], *arguments)
        for variable, value in zip(writes, updates):
            variable.assign(value)
        return result

    return call


def _under_xla_if_it_compiles(
    function: Callable[..., Tree], plain: Callable[..., Tree]
) -> Callable[..., Tree]:
    """Layers do not say when XLA lacks their input gradient, as it does for some resizing."""
    chosen = [tf.function(functools.partial(function), jit_compile=True, autograph=False)]

    def call(*arguments: Tree) -> Tree:
        try:
            return chosen[0](*arguments)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            chosen[0] = plain
            return plain(*arguments)

    return call


def xla_lacks_an_operation(function: Callable[[Tree], Tree], specs: Tree) -> bool:
    """Whether TensorFlow's XLA refuses `function`, on tensors like `specs`. Nothing is run."""
    traced = tf.function(functools.partial(function), jit_compile=True, autograph=False)
    sized = tf.nest.map_structure(
        lambda each: tf.zeros([size or 64 for size in (2, *each.shape[1:])], each.dtype), specs
    )
    try:
        traced.get_concrete_function(sized)
    except ValueError:  # the guess at an open size does not suit the model
        return False
    try:
        traced.experimental_get_compiler_ir(sized)("hlo_serialized")
    except (ValueError, tf.errors.OpError):
        return True
    return False


def jit(function: Callable[..., Tree], **options: Any) -> Callable[..., Tree]:
    """`jax.jit`, with the faster of XLA's two kinds of convolution on a CPU."""
    inner = jax.jit(function, **options)
    outer = jax.jit(function, compiler_options=_compiler_options(), **options)

    def call(*arguments: Tree) -> Tree:
        # Only the outermost function may have options.
        is_inner = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(arguments))
        return (inner if is_inner else outer)(*arguments)

    return call


@functools.cache
def _compiler_options() -> dict[str, str] | None:
    """Keeps YNNPACK to matrix products: its convolutions take two to ten times as long."""
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(abs).lower(0.0).compile(options)
    except jax.errors.JaxRuntimeError:  # the option is experimental, and not in every release
        return None
    return options if on_cpu() else None


def tuning_steps() -> contextlib.AbstractContextManager[None]:
    """Within this block, Keras compiles a JAX step with `jit`."""
    if NAME == "jax" and (trainer := internals.jax_trainer()).jit is jax.jit:
        return internals.lent(trainer, jit=jit)
    return contextlib.nullcontext()


def can_fuse() -> bool:
    is_plain_graph = NAME == "tensorflow" and is_traced() and not under_xla()
    return is_plain_graph and on_cpu() and internals.machine_supports_jit()


def fused(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Has XLA compile one part of a TensorFlow graph on a CPU, and merge its small operations."""
    if can_fuse():
        return tf.function(functools.partial(function), jit_compile=True, autograph=False)
    return function


def predict_step(model: keras.Model, x: Tree) -> Tree:
    data = (x,) if isinstance(x, list | tuple) else x  # as Keras packs a batch with no labels
    if NAME != "jax":
        return model.predict_step(data)
    groups = model.trainable_variables, model.non_trainable_variables
    return model.predict_step([[each.value for each in group] for group in groups], data)[0]


def uses_tf32() -> bool:
    """Whether a GPU may round float32 to 10 bits in products and convolutions."""
    if NAME == "tensorflow":
        return not on_cpu() and tf.config.experimental.tensor_float_32_execution_enabled()
    if NAME == "jax":
        return not on_cpu() and jax.config.jax_default_matmul_precision != "highest"
    return not on_cpu() and any(each.fp32_precision != "ieee" for each in _torch_kernels())


def _torch_kernels() -> list[Any]:
    return [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Float32 is whole within this block. Only JAX can keep that to one thread."""
    with contextlib.ExitStack() as undo:
        if not uses_tf32():
            pass
        elif NAME == "tensorflow":
            tf.config.experimental.enable_tensor_float_32_execution(False)
            undo.callback(tf.config.experimental.enable_tensor_float_32_execution, True)
        elif NAME == "jax":
            undo.enter_context(jax.default_matmul_precision("highest"))
        else:
            for each in _torch_kernels():
                undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
                each.fp32_precision = "ieee"
        yield


def with_state(step: Callable[..., Any], model: keras.Model) -> Callable[..., Any]:
    """Lets a JAX step read and assign the model's variables, as the other backends' steps do."""
    if NAME != "jax":
        return step

    def stateful(state: Tree, data: Tree) -> tuple[Tree, Tree]:
        others = model.non_trainable_variables
        mapping = [*zip(model.trainable_variables, state[0]), *zip(others, state[1])]
        mapping += zip(model.metrics_variables, state[-1])
        with keras.StatelessScope(mapping) as scope:
            before = [scope.get_current_value(each) for each in others]
            logs, state = step(state, data)
        after = [scope.get_current_value(each) for each in others]
        merged = [own if new is old else new for old, new, own in zip(before, after, state[1])]
        return logs, (state[0], merged, *state[2:])

    return stateful


def build_outside_graph(model: keras.Model, x: Tree) -> None:
    """A layer built in a TensorFlow graph may keep constants that no other graph can read."""
    if NAME == "tensorflow" and isinstance(model, keras.Sequential):
        with tf.init_scope():
            model(
                keras.tree.map_structure(
                    lambda t: keras.KerasTensor((None, *t.shape[1:]), t.dtype), x
                )
            )


def version() -> str:
    return str(sys.modules[NAME].__version__)


def on_cpu() -> bool:
    if NAME == "tensorflow":
        return all(each.device_type == "CPU" for each in tf.config.get_visible_devices())
    if NAME == "jax":
        return jax.default_backend() == "cpu"
    return not torch.cuda.is_available()


def has_several_devices() -> bool:
    return NAME == "tensorflow" and len(tf.config.list_logical_devices()) > 1


def under_xla() -> bool:
    if NAME == "tensorflow":
        return bool(tf.__internal__.get_enclosing_xla_context())
    return NAME == "jax"


def repeat(
    count: int | Tensor, body: Callable[[Tensor, Tree], Tree], state: Tree, unroll: bool = False
) -> Tree:
    """Runs `state = body(index, state)` `count` times. A long loop is never unrolled."""
    unroll = isinstance(count, int) and count <= (MOST_UNROLLED_STEPS if unroll else 1)
    if NAME == "jax" and is_traced():
        if not unroll:
            return jax.lax.fori_loop(0, count, body, state)
        body = jax.jit(body) if count > 1 else body  # traced once, however often it runs
    if NAME == "tensorflow" and is_traced() and not unroll:
        shapes = tf.nest.map_structure(lambda each: each.shape, state)

        if on_cpu() and not under_xla():
            # Within a loop's own graph, TensorFlow often misses oneDNN's gradient of max-pooling.
            apart = {"_noinline": True}
            body = tf.function(
                functools.partial(body), autograph=False, experimental_attributes=apart
            )

        def advance(index: Tensor, state: Tree) -> tuple[Tensor, Tree]:
            return index + 1, tf.nest.map_structure(tf.ensure_shape, body(index, state), shapes)

        return tf.while_loop(lambda index, _: index < count, advance, (0, state))[1]
    for index in range(int(count)):
        state = body(ops.convert_to_tensor(index, "int32"), state)
    return state


def is_traced() -> bool:
    """Whether operations are being recorded into a graph, so that values cannot be read."""
    if NAME == "tensorflow":
        return not tf.executing_eagerly()
    if NAME == "jax":
        return isinstance(jax.numpy.add(0, 0), jax.core.Tracer)
    return bool(torch.compiler.is_compiling())


def is_concrete(tensors: Tree) -> bool:
    return not is_traced() and not (
        NAME == "jax" and any(isinstance(t, jax.core.Tracer) for t in keras.tree.flatten(tensors))
    )


def refusal(failed: Tensor, *figures: Tensor, message: str) -> Tensor:
    """Stops a compiled graph if `failed`. Add the result, a zero, to what the graph goes on with.

    TensorFlow's XLA drops assertions; there the result is NaN, which cannot pass for a success.
    """
    result = ops.cast(ops.where(failed, np.nan, 0.0), "float32")
    if NAME == "tensorflow" and not under_xla():
        with tf.control_dependencies([tf.debugging.Assert(~failed, [message, *figures])]):
            return tf.identity(result)
    if NAME == "jax":

        def stop(*values: Any) -> None:
            raise ValueError(f"{message} {[float(each) for each in values]}")

        jax.lax.cond(failed, lambda: jax.debug.callback(stop, *figures), lambda: None)
    return result


def same_graph(first: Tensor, second: Tensor) -> bool:
    """False if one tensor belongs to an inner graph, such as a recurrent layer's loop."""
    home = "graph" if NAME == "tensorflow" else "_trace"
    return getattr(first, home, None) is getattr(second, home, None)


# Randomness is a pure function of an int32 key, since a SeedGenerator cannot advance in a JAX loop.


def fold(key: Tensor, number: int | Tensor) -> Tensor:
    """A key unrelated to `key` and to those of other numbers."""
    return ops.cast(key, "int32") * 1_000_003 + ops.cast(number, "int32") + 1


def next_key(generator: keras.random.SeedGenerator) -> Tensor:
    """A new key at each run of the graph, and on each replica."""
    if NAME == "jax" and is_traced() and not internals.in_stateless_scope():
        # A bare `jax.jit` cannot advance a variable, so the host keeps the stream.
        seed = generator.get_config()["seed"]
        stream = np.random.default_rng(secrets.randbits(32) if seed is None else seed)
        return jax.experimental.io_callback(
            lambda: stream.integers(2**31, dtype="int32"), jax.ShapeDtypeStruct((), "int32")
        )
    state = generator.next()
    key = fold(state[0], state[1])
    if NAME == "tensorflow" and (replica := tf.distribute.get_replica_context()):
        key = fold(key, replica.replica_id_in_sync_group)
    return key


def uniform(key: Tensor, shape: Sequence[int | Tensor]) -> Tensor:
    """Float32 numbers in [0, 1)."""
    if NAME == "tensorflow":
        return tf.random.stateless_uniform(shape, tf.stack([key, 0]))
    if NAME == "jax":
        return jax.random.uniform(jax.random.key(key), shape)
    generator = torch.Generator(key.device).manual_seed(int(key) % 2**32)
    return torch.rand(tuple(shape), generator=generator, device=key.device)


def normal(key: Tensor, shape: Sequence[int | Tensor]) -> Tensor:
    return 2**0.5 * ops.erfinv((2 * uniform(key, shape) - 1) * (1 - 1e-6))


def sum_over_replicas(tensors: list[Tensor]) -> list[Tensor]:
    """JAX needs no help here: its step is written for the whole batch."""
    if NAME == "tensorflow" and tf.distribute.has_strategy():
        return tf.distribute.get_replica_context().all_reduce("SUM", tensors)
    return tensors
