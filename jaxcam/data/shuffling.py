"""A stateless shuffle, so that a batch depends only on the seed and the step."""

from functools import lru_cache

import numpy as np
from jaxtyping import Int


def shuffle_indices(
    example_indices: Int[np.ndarray, "n"], item_count: int, seed: int
) -> Int[np.ndarray, "n"]:
    """Maps `example_indices` to indices below `item_count`, with a new permutation per epoch."""
    epochs, offsets = np.divmod(example_indices, item_count)
    pairs = zip(epochs.tolist(), offsets.tolist(), strict=True)
    return np.array([_get_permutation(item_count, seed, epoch)[offset] for epoch, offset in pairs])


@lru_cache(maxsize=4)
def _get_permutation(item_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(item_count)
