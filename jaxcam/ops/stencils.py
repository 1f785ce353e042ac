"""Padding and small fixed filters over the last two axes."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.ops.fusion import materialize
from jaxcam.ops.taps import sum_terms

Planes = Float[Array, "*planes h w"]
Fill = Literal["constant", "edge"]


def pad_planes(planes: Planes, margin: int, fill: Fill = "constant") -> Planes:
    """Adds `margin` pixels on each side: zeros, or copies of the edge."""
    return jnp.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(margin, margin)] * 2, fill)


def _shift_with_edge(image: Array, offset: int, axis: int) -> Array:
    """Returns `image[i + offset]` at index i of `axis`, with edge padding."""
    if offset == 0:
        return image
    size = image.shape[axis]
    widths = [(-offset, offset, 0) if index == axis else (0, 0, 0) for index in range(image.ndim)]
    source = lax.broadcasted_iota(jnp.int32, image.shape, axis) + offset
    in_bounds, edge = (source >= 0, 0) if offset < 0 else (source < size, size - 1)
    shifted = lax.pad(image, np.zeros((), image.dtype), widths)
    return jnp.where(in_bounds, shifted, lax.slice_in_dim(image, edge, edge + 1, axis=axis))


def slice_neighbours(padded: Planes, distance: int = 1) -> list[Planes]:
    """`get_neighbours` for planes that already have a margin of `distance` pixels."""
    height, width = (max(size - 2 * distance, 0) for size in padded.shape[-2:])
    corners = [(distance, 0), (distance, 2 * distance), (0, distance), (2 * distance, distance)]
    return [padded[..., top : top + height, left : left + width] for top, left in corners]


def get_neighbours(planes: Planes, distance: int = 1, fill: Fill = "constant") -> list[Planes]:
    """Returns each pixel's neighbours at `distance` pixels: left, right, above and below."""
    return slice_neighbours(pad_planes(planes, distance, fill), distance)


def sum_windows(padded: Array, radius: int, axis: int) -> Array:
    """Sums each run of `2 * radius + 1` values along `axis`, which shrinks by `2 * radius`."""
    size = padded.shape[axis] - 2 * radius
    return sum_terms(
        [lax.slice_in_dim(padded, i, i + size, axis=axis) for i in range(2 * radius + 1)]
    )


def apply_box_filter(padded: Planes, radius: int) -> Planes:
    """Averages each complete square window, so the result is `radius` smaller on each side."""
    return sum_windows(sum_windows(padded, radius, -2), radius, -1) / (2 * radius + 1) ** 2


def compute_gradients(padded: Planes) -> list[Planes]:
    """Returns the central differences along x and along y, one pixel smaller on each side."""
    left, right, above, below = slice_neighbours(padded)
    return [(right - left) / 2, (below - above) / 2]


def pad_interior(interior: Planes, shape: tuple[int, ...]) -> Planes:
    """Restores the border that `compute_gradients` removed from planes of `shape`, as zeros."""
    return pad_planes(interior, 1)[..., : shape[-2], : shape[-1]]


@partial(jax.jit, static_argnames="stride")
def blur_binomial(image: Float[Array, "h w"], *, stride: int) -> Float[Array, "rows columns"]:
    """Filters with [1, 3, 3, 1] / 8 along each axis, with edge padding, and decimates by `stride`.

    Pixel i of the result lies between input pixels `stride * i` and `stride * i + 1`.
    """
    for axis in (0, 1):
        a, b, c, d = (
            lax.slice_in_dim(_shift_with_edge(image, offset, axis), 0, None, stride, axis)
            for offset in (-1, 0, 1, 2)
        )
        image = materialize((a + 3 * (b + c) + d) / 8)
    return image


@partial(jax.jit, static_argnames=("factor", "shape"))
def upsample_planes(
    planes: Float[Array, "n h w"], factor: int, shape: tuple[int, ...]
) -> Float[Array, "n height width"]:
    """Upsamples by the integer `factor`, bilinearly with edge padding, and crops to `shape`.

    `jax.image.resize` would take time cubic in the side length.
    """
    phase = (np.arange(factor, dtype=np.float32) + 0.5) / factor - 0.5
    weights = np.maximum([-phase, 1 - np.abs(phase), phase], 0).reshape(3, 1, 1, 1, factor)

    def upsample_axis(padded: Array, axis: int) -> Array:
        size = planes.shape[axis]
        phases = sum_terms(
            [
                lax.expand_dims(lax.slice_in_dim(padded, tap, tap + size, axis=axis), [axis + 1])
                * np.moveaxis(weight, -1, axis + 1)
                for tap, weight in enumerate(weights)
            ]
        )
        merged = lax.collapse(phases, axis, axis + 2)
        return materialize(merged[(slice(None),) * axis + (slice(shape[axis - 1]),)])

    return upsample_axis(upsample_axis(pad_planes(planes, 1, "edge"), 2), 1)
