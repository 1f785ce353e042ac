"""Applies a step to arrays that are already in memory, for the public array functions."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcam.runtime.executor import get_executor
from jaxcam.runtime.programs import Tree


def is_traced(*trees: Tree) -> bool:
    """Whether a JAX transformation is active. Under `jit`, even constant inputs are staged."""
    leaves = jax.tree.leaves((trees, jax.lax.iota(np.int32, 1)))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def apply_step(
    function: Callable[..., Any],
    params: Tree,
    *arrays: Tree,
    pixels_per_row: int,
    **static: Any,  # noqa: ANN401
) -> Tree:
    """Returns `function(params, *arrays, **static)`, computed in chunks of the leading axis.

    The result is on the device if any of `arrays` is, and is otherwise writable NumPy. Traced or
    sharded arguments go to `jax.jit` whole, so that the caller's transformation or sharding holds.
    """
    leaves = jax.tree.leaves(arrays)
    device_leaves = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if is_traced(params, leaves) or any(len(leaf.devices()) > 1 for leaf in device_leaves):
        return _jit_step(function, *static)(params, *arrays, **static)

    executor, row_count = get_executor(*device_leaves), len(leaves[0])
    # Powers of two bound the number of programs that different batch sizes compile.
    row_limit = 1 << ((row_count - 1) // len(executor.devices)).bit_length()
    chunk_size = executor.compute_batch_size(pixels_per_row, row_limit)
    starts = range(0, row_count, chunk_size)
    step = executor.bind_step(function, params, max_item_count=len(starts), **static)
    entries = step.map_items(
        (start, jax.tree.map(lambda x, i=start: _slice_rows(x, i, chunk_size), arrays))
        for start in starts
    )
    if device_leaves:
        chunks = [executor.upload_arrays(chunk) for _, chunk in entries]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:row_count], *chunks)

    result = None
    for start, chunk in step.read_results(entries):
        if result is None:
            result = jax.tree.map(lambda x: np.empty((row_count, *x.shape[1:]), x.dtype), chunk)
        for target, rows in zip(jax.tree.leaves(result), jax.tree.leaves(chunk), strict=True):
            target[start : start + chunk_size] = rows[: row_count - start]
    return result


@cache
def _jit_step(function: Callable[..., Any], *static_names: str) -> Callable[..., Any]:
    return jax.jit(function, static_argnames=static_names)


def _slice_rows(array: Any, start: int, count: int) -> Any:  # noqa: ANN401
    """Repeats the last row where the slice extends past the end."""
    if len(array) == count:
        return array
    if start + count <= len(array):
        return array[start : start + count]
    return array[np.minimum(np.arange(start, start + count), len(array) - 1)]
