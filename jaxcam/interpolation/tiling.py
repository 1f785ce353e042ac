"""Applies a network to overlapping tiles, which bounds its memory for any frame size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcam.interpolation.paper import SIZE_MULTIPLE
from jaxcam.ops.grids import FeatureMap

_TILE_SIZE, _OVERLAP = 512, 128


def apply_in_tiles(network: Callable[..., object], a: FeatureMap, b: FeatureMap) -> FeatureMap:
    """Returns `network(a, b)`, computed in tiles that are cross-faded where they overlap."""
    (height, tops, y_weights), (width, lefts, x_weights) = map(_plan_tiles, a.shape[1:3])
    tile_shape = a.shape[0], height, width, a.shape[3]

    def add_tile(total: Array, tile: tuple) -> tuple[Array, None]:
        top, left, y_weight, x_weight = tile
        corner = 0, top, left, 0
        tile_a, tile_b, previous = (
            jax.lax.dynamic_slice(x, corner, tile_shape) for x in (a, b, total)
        )
        weight = jnp.outer(y_weight, x_weight)[None, :, :, None]
        updated = previous + weight * jnp.asarray(network(tile_a, tile_b))
        return jax.lax.dynamic_update_slice(total, updated, corner), None

    rows, columns = np.indices((len(tops), len(lefts))).reshape(2, -1)
    tiles = tops[rows], lefts[columns], y_weights[rows], x_weights[columns]
    return jax.lax.scan(add_tile, jnp.zeros_like(a), tiles)[0]


def _plan_tiles(size: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Returns the tile length, the starts, and weights that sum to 1 along an axis of `size`."""
    count = max(-(-(size - _OVERLAP) // (_TILE_SIZE - _OVERLAP)), 1)
    covered = size + (count - 1) * _OVERLAP
    length = min(size, -(-covered // (count * SIZE_MULTIPLE)) * SIZE_MULTIPLE)
    starts = np.linspace(0, size - length, count).astype(np.int32)
    # Errors are largest at a tile's border, where content enters from outside the tile.
    ramp = np.minimum(np.arange(1, length + 1), np.arange(length, 0, -1)).clip(max=_OVERLAP) ** 4.0
    indices = starts[:, None] + np.arange(length)
    totals = np.bincount(indices.ravel(), np.tile(ramp, count))
    return length, starts, np.array(ramp / totals[indices], np.float32)
