"""Leading axes as a batch, for kernels that are written for one example."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def map_over_batch(
    kernel: Callable[..., Any], arrays: Sequence[Array], ranks: Sequence[int]
) -> Any:  # noqa: ANN401
    """Calls `kernel` on the last `ranks` axes of each array, and broadcasts the axes before them.

    It uses `vmap`, under which a sharded batch needs no communication. `jnp.vectorize` would
    reject an unbatched argument in programs that forbid rank promotion.
    """
    batches = [array.shape[: array.ndim - rank] for array, rank in zip(arrays, ranks, strict=True)]
    batch = jnp.broadcast_shapes(*batches)
    if not batch:
        return kernel(*arrays)
    axes = [
        0 if len(array_batch) == len(batch) and array_batch[0] == batch[0] else None
        for array_batch in batches
    ]
    arrays = [
        array[0] if axis is None and len(array_batch) == len(batch) else array
        for array, array_batch, axis in zip(arrays, batches, axes, strict=True)
    ]
    return jax.vmap(lambda *example: map_over_batch(kernel, example, ranks), axes)(*arrays)


def map_rows(function: Callable[..., Any], *trees: Any) -> Any:  # noqa: ANN401
    """Returns `jax.vmap(function)(*trees)`, without the `vmap` if the leading axis has length 1.

    Under `vmap`, a CPU stores each gather's indices in memory, which takes kernels of their own.
    """
    if jax.tree.leaves(trees)[0].shape[0] != 1:
        return jax.vmap(function)(*trees)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], trees)))
