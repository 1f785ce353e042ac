"""Evaluation of the validation set, sharded over all devices."""

from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from jaxcam.training import devices
from jaxcam.training.batches import Batch, load_batch, prefetch_batches
from jaxcam.training.config import Config
from jaxcam.training.step import VALIDATION_STREAM, derive_example_keys, derive_stream_key
from jaxcam.training.task import Task, Variables

Results = dict[str, np.ndarray]


def build_evaluation(task: Task, config: Config) -> Callable[[Variables], Results]:
    """Returns a function from replicated variables to per-example results, in every process."""
    example_count, batch_size = task.validation_size, config.batch // config.accumulate
    local_indices = devices.select_local_shards(np.arange(batch_size, dtype=np.int32))

    @devices.map_over_devices
    def evaluate_batch(variables: Variables, batch: Batch) -> tuple:
        # The seed is fixed, so that the scores of different runs are comparable.
        keys = derive_example_keys(derive_stream_key(0, VALIDATION_STREAM), batch)
        results = task.evaluate_batch(variables, batch.examples, keys)
        return lax.all_gather((batch.indices, results), devices.AXIS_NAME, tiled=True)

    def load_padded_batch(offset: int) -> Batch:
        """Pads the last batch by repeating the last example."""
        indices = np.minimum(offset + local_indices, example_count - 1)
        return load_batch(task, indices, 0, validation=True)

    def evaluate_variables(variables: Variables) -> Results:
        with prefetch_batches(load_padded_batch, range(0, example_count, batch_size)) as batches:
            outputs = [devices.fetch_replica(evaluate_batch(variables, batch)) for batch in batches]
        indices, results = jax.tree.map(lambda *arrays: np.concatenate(arrays), *outputs)
        _, first_occurrences = np.unique(indices, return_index=True)
        return {name: values[first_occurrences] for name, values in results.items()}

    return evaluate_variables
