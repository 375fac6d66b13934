"""TensorFlow."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_adv.backend import internals
from keras_adv.backend.base import Backend, Function, Key, Tensor, Tree, Variables


def _graph(function: Function, **options: Any) -> Any:
    # The partial keeps TensorFlow from taking different attacks' traces for retraces of one.
    return tf.function(functools.partial(function), autograph=False, **options)


class TensorFlow(Backend):
    as_written = staticmethod(tf.autograph.experimental.do_not_convert)

    def gradient(self, function: Function, inputs: list[Tensor]) -> tuple[Tensor, Tree, Tree]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            values, extra = function(inputs)
        found = tape.gradient(values, inputs, unconnected_gradients="zero")
        return values, extra, [tf.convert_to_tensor(each) for each in found]

    def on_cpu(self) -> bool:
        return all(each.device_type == "CPU" for each in tf.config.get_visible_devices())

    def is_traced(self) -> bool:
        return not tf.executing_eagerly()

    def under_xla(self) -> bool:
        return internals.is_in_xla_context(tf)

    def uses_tf32(self) -> bool:
        return not self.on_cpu() and tf.config.experimental.tensor_float_32_execution_enabled()

    def turn_off_tf32(self, undo: contextlib.ExitStack) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(False)
        undo.callback(tf.config.experimental.enable_tensor_float_32_execution, True)

    def is_one_cpu(self) -> bool:
        return self.on_cpu() and len(tf.config.list_logical_devices()) == 1

    def leaves_cores_idle(self) -> bool:
        return self.is_one_cpu() and self.is_traced() and not self.under_xla()

    def apart(self, function: Function) -> Function:
        is_plain = self.on_cpu() and self.is_traced() and not self.under_xla()
        return (
            _graph(function, experimental_attributes=internals.NOT_INLINED)
            if is_plain
            else function
        )

    # On a CPU `tf.where` takes ten times as long as these.

    def without_nan(self, x: Tensor) -> Tensor:
        return tf.math.multiply_no_nan(x, tf.cast(x == x, x.dtype))

    def select_rows(self, chosen: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return tf.raw_ops.Select(condition=chosen, x=first, y=second)

    def bits(self, x: Tensor) -> Tensor:
        return tf.bitcast(x, "int32")

    # The handle is that of this replica's own copy.

    def read_rows(self, variable: keras.Variable, indices: Tensor) -> Tensor:
        handle = variable.value.handle
        found = tf.raw_ops.ResourceGather(resource=handle, indices=indices, dtype=variable.dtype)
        return tf.ensure_shape(found, (*indices.shape, *variable.shape[1:]))

    def write_rows(self, variable: keras.Variable, indices: Tensor, values: Tensor) -> None:
        handle = variable.value.handle
        tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=indices, updates=values)

    def key(self, seed: Tensor) -> Key:
        return tf.stack([tf.cast(seed, "int32"), 0])

    def fold_in(self, key: Key, number: Tensor) -> Key:
        return tf.random.fold_in(key, tf.cast(number, "int32"))

    def uniform(self, key: Key, shape: Sequence[Tensor]) -> Tensor:
        return tf.random.stateless_uniform(shape, key)

    def next_key(self, generator: keras.random.SeedGenerator) -> Key:
        key, replica = tf.cast(generator.next(), "int32"), tf.distribute.get_replica_context()
        return self.fold_in(key, replica.replica_id_in_sync_group if replica else 0)

    def compiled(self, function: Function, reads: Variables, writes: Variables, xla: bool) -> Any:
        plain = _graph(function)
        if self.on_cpu() or not xla:  # as in Keras: on a CPU, TensorFlow's own kernels beat XLA's
            return plain
        chosen = [_graph(function, jit_compile=True)]

        def call(*arguments: Tree) -> Tree:
            try:
                return chosen[0](*arguments)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                # Layers do not say when XLA lacks their input gradient, as for some resizing.
                chosen[0] = plain
                return plain(*arguments)

        return call

    def fused(self, function: Function) -> Function:
        # XLA cannot read a weight that lives on another device.
        can = self.leaves_cores_idle() and internals.machine_supports_jit()
        return _graph(function, jit_compile=True) if can else function

    def xla_refuses(self, function: Function, specs: Tree) -> bool:
        traced = _graph(function, jit_compile=True)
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

    def repeat(self, count: Tensor, body: Function, state: Tree, unroll: bool = False) -> Tree:
        if not self.is_traced() or (isinstance(count, int) and (unroll or count <= 1)):
            return super().repeat(count, body, state)
        shapes = tf.nest.map_structure(lambda each: each.shape, state)

        def advance(index: Tensor, state: Tree) -> tuple[Tensor, Tree]:
            return index + 1, tf.nest.map_structure(tf.ensure_shape, body(index, state), shapes)

        return tf.while_loop(lambda index, _: index < count, advance, (0, state))[1]

    def same_graph(self, first: Tensor, second: Tensor) -> bool:
        return getattr(first, "graph", None) is getattr(second, "graph", None)

    def refusal(self, failed: Tensor, *figures: Tensor, message: str) -> Tensor:
        # XLA drops assertions.
        checks = [] if self.under_xla() else [tf.debugging.Assert(~failed, [message, *figures])]
        with tf.control_dependencies(checks):
            return tf.identity(super().refusal(failed, message=message))

    def build_outside_graph(self, model: keras.Model, x: Tree) -> None:
        # A layer built in a graph may keep constants that no other graph can read.
        if isinstance(model, keras.Sequential):
            with tf.init_scope():
                model(internals.symbolic(x))

    def processes(self, model: keras.Model) -> int:
        strategy = model.distribute_strategy
        replicas = strategy.num_replicas_in_sync
        return replicas // len(strategy.extended.worker_devices) if replicas > 1 else 1

    def from_all_replicas(self, batch: Tree) -> Tree:
        if not tf.distribute.has_strategy():
            return batch
        floats = tf.nest.map_structure(lambda each: tf.cast(each, "float32"), batch)
        joined = tf.distribute.get_replica_context().all_gather(floats, axis=0)
        return tf.nest.map_structure(lambda new, old: tf.cast(new, old.dtype), joined, batch)

    def sum_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        if tf.distribute.has_strategy():
            return tf.distribute.get_replica_context().all_reduce("SUM", tensors)
        return tensors


BACKEND = TensorFlow()
