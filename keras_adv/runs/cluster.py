"""The devices and machines that a run uses."""

import contextlib
import dataclasses
import os
from typing import Any

import keras

from keras_adv.backend import backend


@dataclasses.dataclass
class Cluster:
    engine: Any = None  # a tf.distribute strategy or a Keras distribution
    replicas: int = 1
    is_chief: bool = True
    share: tuple[int, int] = (0, 1)  # of each batch; tf.distribute cuts batches up by itself

    def check_sizes(self, batch_size: int, validation: int) -> None:
        if batch_size % self.replicas or validation < self.replicas:
            raise ValueError(
                f"Expected a batch size and a validation part that divide among {self.replicas} "
                f"devices. Received: {batch_size} and {validation}"
            )

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.engine is None else self.engine.scope()


def join() -> Cluster:
    """Every device here, and the other machines if the environment names any. Call it first."""
    if backend.NAME == "tensorflow":
        import tensorflow as tf

        if "TF_CONFIG" in os.environ:
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
            return Cluster(
                strategy, strategy.num_replicas_in_sync, strategy.extended.should_checkpoint
            )
        strategy = tf.distribute.MirroredStrategy()
        return Cluster(strategy, strategy.num_replicas_in_sync)
    if backend.NAME == "jax":
        import jax

        if "KERAS_DISTRIBUTION_JOB_ADDRESSES" in os.environ:
            keras.distribution.initialize()
        share = jax.process_index(), jax.process_count()
        engine = keras.distribution.DataParallel(auto_shard_dataset=False)
        return Cluster(engine, jax.device_count(), share[0] == 0, share)
    raise ValueError("--distribute needs the tensorflow or jax backend. Received: torch")
