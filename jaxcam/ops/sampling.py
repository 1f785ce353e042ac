"""Resampling images at arbitrary points."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxcam.ops.batching import map_over_batch
from jaxcam.ops.fusion import materialize
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.stencils import pad_planes
from jaxcam.ops.taps import TAP_COUNTS, Border, Method, compute_padded_span, compute_span
from jaxcam.ops.windows import blend_packed_windows, blend_windows

_MAX_SEPARATE_CHANNELS = 4


@partial(jax.jit, static_argnames=("method", "border"))
def remap(
    image: Shaped[Array, "*batch h w c"],
    xy: Float[Array, "... 2"],
    *,
    method: Method = "bilinear",
    border: Border = "edge",
) -> Shaped[Array, "... c"]:
    """Samples `image` at the points `xy`, like `cv2.remap`.

    Args:
        image: One image or a batch, of any integer or float dtype.
        xy: Source positions in pixels. One image takes points in any shape. A batch takes maps
            `[..., H', W', 2]`, whose leading axes broadcast with those of `image`.
        method: "bilinear", "cubic" (OpenCV's kernel) or "lanczos" (three lobes).
        border: The value outside the image: "edge", "zero" or "reflect" (`REFLECT_101`).

    Returns:
        The samples, in the dtype of `image`. Integers are rounded and saturated.
    """
    point_rank = xy.ndim if image.ndim == 3 else 3
    if image.ndim < 3 or xy.ndim < point_rank or xy.shape[-1:] != (2,):
        raise ValueError(
            f"expected image [..., H, W, C] and xy [..., H', W', 2], "
            f"got {image.shape} and {xy.shape}"
        )

    def remap_image(image: Array, xy: Array) -> Array:
        return sample_image(image, xy[..., 0], xy[..., 1], method, border)

    return map_over_batch(remap_image, (image, xy), (3, point_rank))


def sample_image(
    image: Shaped[Array, "h w c"],
    x: Float[Array, "*points"],
    y: Float[Array, "*points"],
    method: Method = "bilinear",
    border: Border = "edge",
) -> Shaped[Array, "*points c"]:
    """`remap` for one image. `x` and `y` are separate, so that XLA fuses their producers in."""
    x, y = (position.astype(jnp.float32)[..., None, None] for position in (x, y))
    sample = partial(_sample_groups, method, border)
    if 1 < image.shape[-1] <= _MAX_SEPARATE_CHANNELS:
        separately = partial(_sample_channels_separately, method, border)
        sample = partial(dispatch_by_platform, cuda=separately, default=sample)
    return quantize_pixels(sample(image, x, y), image.dtype)


def _sample_groups(method: Method, border: Border, image: Array, x: Array, y: Array) -> Array:
    """`x` and `y` have shape [*points, groups, 1], for equal groups of consecutive channels."""
    (height, width, channel_count), group_count = image.shape, x.shape[-2]
    rows, columns = compute_span(y, height, method, border), compute_span(x, width, method, border)
    groups = image.reshape(height, width, group_count, channel_count // group_count)
    values = blend_windows(groups, rows, columns)
    return values.reshape(*values.shape[:-3], channel_count)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sample_channels_separately(
    method: Method, border: Border, image: Array, x: Array, y: Array
) -> Array:
    """Up to halves a GPU's memory traffic, since shared weights need a kernel of their own."""
    # XLA would simplify a broadcast away, but not a float multiplication by zero.
    zeros = 0 * lax.broadcasted_iota(jnp.float32, (*x.shape[:-2], image.shape[-1], 1), x.ndim - 2)
    return _sample_groups(method, border, image, x + zeros, y + zeros)


@_sample_channels_separately.defjvp
def _differentiate_samples(
    method: Method, border: Border, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    """The backward pass stores the weights, so there sharing them costs less."""
    return jax.jvp(partial(_sample_groups, method, border), primals, tangents)


def select_plane_method(spacing_xy: tuple[int, int], finest: Method) -> Method:
    """Returns `finest` for a full-resolution plane, and "bilinear" for a subsampled one.

    Subsampled chroma has no detail that more taps would preserve, and they cost twice as much.
    """
    return finest if spacing_xy == (1, 1) else "bilinear"


def sample_planes(
    planes: Shaped[Array, "frames h w"],
    x: Float[Array, "frames ..."],
    y: Float[Array, "frames ..."],
    method: Method = "cubic",
) -> Float[Array, "frames ..."]:
    """Samples video planes at (`x`, `y`) with edge padding. Returns float32 on the input's scale.

    The frames are indexed as one tall plane, which on a CPU is faster than `vmap`, but must not
    be sharded. A padded copy of bytes costs less than moving the weights at the border would.
    """
    frame_count, height, width = planes.shape
    tap_count = TAP_COUNTS[method]
    padded = pad_planes(planes, tap_count - 1, "edge")
    rows = compute_padded_span(y[..., None, None], height, tap_count)
    columns = compute_padded_span(x[..., None, None], width, tap_count)
    row_offsets = padded.shape[1] * jnp.arange(frame_count).reshape(-1, *[1] * (y.ndim + 1))
    rows = rows._replace(first=rows.first + row_offsets)
    stacked = padded.reshape(-1, padded.shape[2], 1, 1)
    return blend_packed_windows(stacked, rows, columns)[..., 0, 0, 0]


def sample_frames(
    frames: Float[Array, "frames h w c"],
    frame_indices: Int[np.ndarray, "*#points"],
    x: Float[Array, "*points"],
    y: Float[Array, "*points"],
) -> Float[Array, "*points c"]:
    """Samples each point in its own frame, bilinearly and with edge padding.

    The frames are indexed as one tall image. A CPU stores the taps' positions and weights, which
    it would otherwise compute again for each channel.
    """
    _, height, width, channel_count = frames.shape
    rows, columns = (
        compute_span(position[..., None, None], size, "bilinear", "edge")
        for position, size in ((y, height), (x, width))
    )
    rows = rows._replace(first=rows.first + height * frame_indices[..., None, None])
    stacked = frames.reshape(-1, width, 1, channel_count)
    return materialize(blend_windows(stacked, *materialize((rows, columns))))[..., 0, 0, :]
