"""Resizing, rearranging and warping `[n, h, w, c]` feature maps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcam.ops.sampling import sample_image
from jaxcam.ops.stencils import upsample_planes
from jaxcam.ops.taps import Method, sum_terms

FeatureMap = Float[Array, "n h w c"]


def pad_to_multiple(x: FeatureMap, multiple: int) -> FeatureMap:
    """Pads the bottom and the right with edge values, to a `multiple` of pixels."""
    widths = [(0, -side % multiple) for side in x.shape[1:3]]
    return jnp.pad(x, [(0, 0), *widths, (0, 0)], "edge")


def average_pool(x: FeatureMap, factor: int) -> FeatureMap:
    """Averages each `factor` x `factor` tile, with edge padding for incomplete tiles."""
    x = pad_to_multiple(x, factor)
    rows = sum_terms([x[:, i::factor] for i in range(factor)])
    return sum_terms([rows[:, :, i::factor] for i in range(factor)]) / factor**2


def upsample_bilinear(x: FeatureMap, factor: int) -> FeatureMap:
    """Upsamples `x` by the integer `factor` with bilinear interpolation and edge padding."""
    if factor == 1:
        return x
    shape = factor * x.shape[1], factor * x.shape[2]
    planes = jax.vmap(lambda image: upsample_planes(image, factor, shape))(jnp.moveaxis(x, -1, 1))
    return jnp.moveaxis(planes, 1, -1).astype(x.dtype)


def upsample_nearest(x: FeatureMap, factor: int) -> FeatureMap:
    """Upsamples `x` by repeating each pixel `factor` times along both axes."""
    return x.repeat(factor, axis=1).repeat(factor, axis=2)


def space_to_depth(x: FeatureMap) -> FeatureMap:
    """Moves each 2 x 2 tile into the channels, in the order of PyTorch's pixel shuffle."""
    n, height, width, channels = x.shape
    tiles = x.reshape(n, height // 2, 2, width // 2, 2, channels).transpose(0, 1, 3, 5, 2, 4)
    return tiles.reshape(n, height // 2, width // 2, 4 * channels)


def depth_to_space(x: FeatureMap) -> FeatureMap:
    """The inverse of `space_to_depth`."""
    n, height, width, channels = x.shape
    tiles = x.reshape(n, height, width, channels // 4, 2, 2).transpose(0, 1, 4, 2, 5, 3)
    return tiles.reshape(n, 2 * height, 2 * width, channels // 4)


def sample_at_offsets(
    x: FeatureMap, offset_xy: FeatureMap, method: Method = "bilinear"
) -> FeatureMap:
    """Returns `x[p + offset_xy[p]]` for each pixel p, with edge padding."""
    rows, columns = jnp.indices(x.shape[1:3], jnp.float32)

    def warp_image(x: Array, offset_xy: Array) -> Array:
        return sample_image(x, columns + offset_xy[..., 0], rows + offset_xy[..., 1], method)

    return jax.vmap(warp_image)(x, offset_xy)


def compute_in_bounds_mask(offset_xy: FeatureMap, margin: float = -1) -> FeatureMap:
    """Returns 1 where `p + offset_xy[p]` is well inside the frame.

    It falls linearly over one pixel, to 0 at `margin` pixels inside the outermost pixel centres.
    """
    height, width = offset_xy.shape[1:3]
    rows, columns = jnp.indices((height, width), jnp.float32)[:, None]
    x, y = columns + offset_xy[..., 0], rows + offset_xy[..., 1]
    border_distance = jnp.minimum(jnp.minimum(x, width - 1 - x), jnp.minimum(y, height - 1 - y))
    return jnp.clip(border_distance - margin, 0, 1)[..., None]


def splat_by_flow(x: FeatureMap, offset_xy: FeatureMap) -> FeatureMap:
    """Warps forward: adds `x[p]` to the four pixels around `p + offset_xy[p]`, bilinearly."""
    height, width = x.shape[1:3]
    rows, columns = jnp.indices((height, width), jnp.float32)

    def splat_image(x: Array, offset_xy: Array) -> Array:
        # Out-of-bounds values accumulate in a margin, which is cropped.
        target_x = jnp.clip(columns + offset_xy[..., 0], -1, width) + 1
        target_y = jnp.clip(rows + offset_xy[..., 1], -1, height) + 1
        x_fraction, y_fraction = (target_x % 1)[..., None], (target_y % 1)[..., None]
        weighted = [
            x * v * u for v in (1 - y_fraction, y_fraction) for u in (1 - x_fraction, x_fraction)
        ]
        # One scatter for all four corners, shifted afterwards, is faster than four.
        sums = jnp.zeros((height + 2, width + 2, 4 * x.shape[-1]))
        sums = sums.at[target_y.astype(int), target_x.astype(int)].add(
            jnp.concatenate(weighted, axis=-1)
        )
        parts = jnp.split(sums, 4, axis=-1)
        corners = (1, 1), (1, 0), (0, 1), (0, 0)
        return sum_terms(
            [part[i:, j:][:height, :width] for part, (i, j) in zip(parts, corners, strict=True)]
        )

    return jax.vmap(splat_image)(x, offset_xy)
