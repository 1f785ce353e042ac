"""Batches as a function of the seed and the step, so that a checkpoint needs no loader state."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxcam.errors import JaxcamError
from jaxcam.runtime.devices import get_core_count
from jaxcam.runtime.prefetch import map_in_threads
from jaxcam.training import devices
from jaxcam.training.config import Config
from jaxcam.training.task import Examples, Task


class Batch(NamedTuple):
    indices: Int[np.ndarray | Array, "..."]
    """Each example's index in the global batch, or in the validation set."""
    examples: Examples
    """Arrays whose leading axes have the shape of `indices`."""


def check_batch_size(config: Config, device_count: int) -> None:
    divisor = device_count * config.accumulate
    if config.batch % divisor:
        raise JaxcamError(
            f"batch = {config.batch} must be a multiple of {divisor}: "
            f"{device_count} devices times accumulate = {config.accumulate}"
        )


def compute_batch_indices(config: Config) -> Int[np.ndarray, "local_devices accumulate n"]:
    """Returns this process's indices in a batch. Microbatches are equal for any device count."""
    check_batch_size(config, jax.device_count())
    microbatches = np.arange(config.batch, dtype=np.int32).reshape(config.accumulate, -1)
    return devices.select_local_shards(microbatches)


def load_batch(task: Task, indices: np.ndarray, offset: int, *, validation: bool) -> Batch:
    """Loads the examples at `offset + indices`."""
    examples = task.load_batch(offset + indices.ravel().astype(np.int64), validation)
    return reshape_to_batch(examples, indices)


def reshape_to_batch(examples: Examples, indices: np.ndarray) -> Batch:
    """Reshapes the first axis of `examples` to the shape of `indices`."""
    return Batch(indices, jax.tree.map(lambda x: x.reshape(*indices.shape, *x.shape[1:]), examples))


def prefetch_batches(
    load: Callable[[int], Batch], offsets: Iterable[int]
) -> AbstractContextManager[Iterator[Batch]]:
    """Yields an iterator over `load(offset)`, which runs ahead in loader threads."""
    # Datasets decode in threads of their own, which need the remaining cores.
    thread_count = min(max(get_core_count() // 4, 2), 8)
    return map_in_threads(load, offsets, thread_count=thread_count, depth=2 * thread_count)
