"""What a backend provides, with the behaviour of one that runs eagerly."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any
Tree = Any  # a tensor, or lists, tuples and dicts of them
Key = Any  # randomness is a function of one, since a SeedGenerator cannot advance in a JAX loop
type Function = Callable[..., Any]
type Variables = Sequence[keras.Variable]
type Context = contextlib.AbstractContextManager[Any]


class Backend:
    NAME: str = keras.backend.backend()

    # Each backend writes these.
    gradient: Callable[..., tuple[Tensor, Tree, list[Tensor]]]
    on_cpu: Callable[..., bool]
    is_traced: Callable[..., bool]  # whether operations go into a graph, and have no values yet
    uses_tf32: Callable[..., bool]  # whether a GPU may round float32 to 10 bits in products
    turn_off_tf32: Callable[..., None]  # until the `ExitStack` that it is given ends
    key: Callable[..., Key]  # from an integer seed
    fold_in: Callable[..., Key]  # a key unrelated to this one, and to those of other numbers
    bits: Callable[..., Tensor]  # the same bytes as a float32 tensor's, in int32
    write_rows: Callable[..., None]  # into a variable at these indices, with no copy of the rest
    uniform: Callable[..., Tensor]  # float32 in [0, 1), from a key and a shape

    def version(self) -> str:
        return f"{self.NAME} {sys.modules[self.NAME].__version__}"

    def compiled(self, function: Function, reads: Variables, writes: Variables, xla: bool) -> Any:
        """Compiles `function`, which sees the values that the variables hold at each call."""
        return function

    def fused(self, function: Function) -> Function:
        """Has XLA compile one part of a graph, on a backend that does not compile all of it."""
        return function

    def is_one_cpu(self) -> bool:
        return self.on_cpu()

    def apart(self, function: Function) -> Function:
        """Keeps a loop's body in a graph of its own."""
        return function

    def leaves_cores_idle(self) -> bool:
        """Whether two branches of the graph being traced would finish sooner than one."""
        return False

    def as_written(self, function: Function) -> Function:
        """Keeps AutoGraph from rewriting `function`, and all that it calls, in a user's graph."""
        return function

    def without_nan(self, x: Tensor) -> Tensor:
        return ops.where(x == x, x, 0.0)

    def select_rows(self, chosen: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """The chosen rows of `first`, and the others of `second`, which has the same shape."""
        return ops.where(chosen[(..., *[None] * (len(first.shape) - 1))], first, second)

    def read_rows(self, variable: keras.Variable, indices: Tensor) -> Tensor:
        return ops.take(variable.value, indices, axis=0)

    def under_xla(self) -> bool:
        return False

    def repeat(self, count: Tensor, body: Function, state: Tree, unroll: bool = False) -> Tree:
        """Runs `state = body(index, state)` `count` times. Only an `int` can be unrolled."""
        for index in range(int(count)):
            state = body(ops.convert_to_tensor(index, "int32"), state)
        return state

    def is_concrete(self, tensors: Tree) -> bool:
        return not self.is_traced()

    def same_graph(self, first: Tensor, second: Tensor) -> bool:
        """False if one tensor belongs to an inner graph, such as a recurrent layer's loop."""
        return True

    def refusal(self, failed: Tensor, *figures: Tensor, message: str) -> Tensor:
        """Stops a graph if `failed`. Add the result, a zero, to what the graph goes on with.

        Where nothing can stop the graph, the result is NaN, which cannot pass for a success.
        """
        return ops.cast(ops.where(failed, np.nan, 0.0), "float32")

    @contextlib.contextmanager
    def without_tf32(self) -> Any:
        """Float32 is whole within this block. Only JAX can keep that to one thread."""
        with contextlib.ExitStack() as undo:
            if not self.on_cpu() and self.uses_tf32():
                self.turn_off_tf32(undo)
            yield

    def next_key(self, generator: keras.random.SeedGenerator) -> Key:
        """A new key at each run of the graph, and on each replica."""
        state = ops.cast(generator.next(), "int32")
        return self.fold_in(self.key(state[0]), state[1])

    def split(self, key: Key, count: int) -> list[Key]:
        return [self.fold_in(key, number) for number in range(count)]

    def normal(self, key: Key, shape: Sequence[Tensor]) -> Tensor:
        return 2**0.5 * ops.erfinv((2 * self.uniform(key, shape) - 1) * (1 - 1e-6))

    def predict_step(self, model: keras.Model, data: Tree) -> Tree:
        return model.predict_step(data)

    def with_state(self, step: Function, model: keras.Model) -> Function:
        """Lets a step of Keras's trainer read and assign the model's variables."""
        return step

    def making_steps(self) -> Context:
        """Holds while Keras makes its training and test functions."""
        return contextlib.nullcontext()

    def build_outside_graph(self, model: keras.Model, x: Tree) -> None:
        """Builds a model that cannot be built in the graph of a step."""

    def xla_refuses(self, function: Function, specs: Tree) -> bool:
        """Whether XLA lacks an operation of `function`, on tensors like `specs`. Nothing is run."""
        return False

    def processes(self, model: keras.Model) -> int:
        """How many train this model together."""
        return 1

    def from_all_replicas(self, batch: Tree) -> Tree:
        """The rows of every replica, joined. Numbers must be exact in float32."""
        return batch

    def sum_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors
