"""Full-resolution passes over uint8 images and masks.

A CPU stores each result, because it vectorizes these passes only when they are not fused.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped, UInt8

from jaxcam.ops.fusion import materialize
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.taps import sum_terms

Bytes = UInt8[Array, "*batch h w"]


def quantize_to_bytes(image: Float[Array, "*batch h w"]) -> Bytes:
    return materialize(quantize_pixels(255 * image, jnp.uint8))


def compute_absolute_difference(a: Bytes, b: Bytes) -> Bytes:
    return materialize(jnp.maximum(a, b) - jnp.minimum(a, b))


def get_adjacent_pixels(image: Bytes) -> list[Bytes]:
    """Returns each pixel's neighbours with edge padding: right, below, left and above."""
    widths = [(0, 0)] * (image.ndim - 2)
    padded = materialize(jnp.pad(materialize(image), [*widths, (1, 1), (1, 1)], "edge"))
    height, width = image.shape[-2:]
    corners = (1, 2), (2, 1), (1, 0), (0, 1)
    return [padded[..., top : top + height, left : left + width] for top, left in corners]


def count_in_cells(mask: Bool[Array, "n h w"], cell: int) -> Float[Array, "n rows columns"]:
    """Counts the true pixels in each `cell` x `cell` tile, for a `cell` of at most 255."""
    count, height, width = mask.shape
    rows, columns = -(-height // cell), -(-width // cell)
    padding = (0, 0), (0, rows * cell - height), (0, columns * cell - width)
    bands = materialize(jnp.pad(materialize(mask.astype(jnp.uint8)), padding))
    sums = materialize(sum_terms(jnp.unstack(bands.reshape(count, rows, cell, -1), axis=2)))
    return sums.reshape(count, rows, columns, cell).astype(jnp.float32).sum(axis=3)


def expand_cells(
    cells: Shaped[Array, "n rows columns"], cell: int, height: int, width: int
) -> Shaped[Array, "n height width"]:
    """Repeats each value over its tile."""
    bands = materialize(cells.repeat(cell, axis=2)[:, :, :width])
    return materialize(bands.repeat(cell, axis=1))[:, :height]


def update_if_any(mask: Bool[Array, "n h w"], update: Callable[[Array], Array], x: Array) -> Array:
    """Returns `update(x)`, which must equal `x` if `mask` is all false. A CPU then skips it.

    An accelerator would wait for the host to read the predicate, and a sharded batch would need
    an all-reduce for it.
    """
    if mask.shape[0] != 1:
        return update(x)
    return dispatch_by_platform(
        x, cpu=lambda x: lax.cond(mask.any(), update, lambda x: x, x), default=update
    )
