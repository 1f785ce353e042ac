"""Modulated deformable convolution (Zhu et al. 2019, "Deformable ConvNets v2")."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.ops.batching import map_over_batch
from jaxcam.ops.fusion import materialize
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.taps import compute_padded_span
from jaxcam.ops.windows import blend_windows

# The samples of one band of rows should stay in a core's cache until the matmul reads them.
_BAND_VALUES = 2**20
# Positions are clamped to [-1, size], and each also reads the next pixel.
_MARGIN = 1, 2


@jax.jit
def deform_conv(
    x: Float[Array, "*batch h w c"],
    offsets_xy: Float[Array, "*batch h w groups taps 2"],
    gates: Float[Array, "*batch h w groups taps"],
    kernel: Float[Array, "kh kw c out"],
) -> Float[Array, "*batch h w out"]:
    """A convolution whose taps are displaced by `offsets_xy` and scaled by `gates`.

    Sampling is bilinear, with zeros outside. The backward pass samples again, so that only the
    arguments are stored for it.

    Args:
        x: Floating-point features. The result has their dtype.
        offsets_xy: The displacement in pixels of each tap, in row-major order, for each group of
            consecutive channels. Positions are computed in float32.
        gates: The factor for each tap of each group.
        kernel: The weights, with odd height and width.
    """
    _check_arguments(x, offsets_xy, gates, kernel)

    def convolve_image(x: Array, offsets_xy: Array, gates: Array) -> Array:
        # A margin of zeros costs less than masking each tap's weight at the border.
        padded = jnp.pad(x, [_MARGIN, _MARGIN, (0, 0)])
        arguments = padded, offsets_xy, gates, kernel.astype(x.dtype)
        return dispatch_by_platform(*arguments, cpu=_convolve_in_bands, default=_convolve_all_rows)

    return map_over_batch(convolve_image, (x, offsets_xy, gates), (3, 5, 4))


@jax.checkpoint
def _convolve_all_rows(padded: Array, offsets_xy: Array, gates: Array, kernel: Array) -> Array:
    return _convolve_rows(padded, kernel, jnp.arange(len(gates)), offsets_xy, gates)


@jax.custom_jvp
def _convolve_in_bands(padded: Array, offsets_xy: Array, gates: Array, kernel: Array) -> Array:
    """Slices each band in place. A scan under `vmap` would first transpose all of the offsets."""
    height, width = gates.shape[:2]
    band_count, rows = _plan_bands(padded, gates)

    def update_band(band: Array, result: Array) -> Array:
        top = jnp.minimum(band * rows, height - rows)
        taps = (lax.dynamic_slice_in_dim(array, top, rows) for array in (offsets_xy, gates))
        values = _convolve_rows(padded, kernel, top + jnp.arange(rows), *taps)
        return lax.dynamic_update_slice_in_dim(result, values, top, axis=0)

    empty = jnp.zeros((height, width, kernel.shape[-1]), padded.dtype)
    return lax.fori_loop(0, band_count, update_band, empty)


@_convolve_in_bands.defjvp
def _differentiate_bands(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Uses a scan, because each slice's transpose would add an array of the offsets' full size."""
    return jax.jvp(_scan_bands, primals, tangents)


def _plan_bands(padded: Array, gates: Array) -> tuple[int, int]:
    """Returns the number of bands, and the rows in each."""
    height, width, _, taps = gates.shape
    band_count = min(-(-height * width * taps * padded.shape[-1] // _BAND_VALUES), height)
    rows = -(-height // band_count)
    return -(-height // rows), rows


def _scan_bands(padded: Array, offsets_xy: Array, gates: Array, kernel: Array) -> Array:
    height, width = gates.shape[:2]
    band_count, rows = _plan_bands(padded, gates)

    def split_into_bands(array: Array) -> Array:
        array = jnp.pad(array, [(0, band_count * rows - height)] + [(0, 0)] * (array.ndim - 1))
        return array.reshape(band_count, rows, *array.shape[1:])

    convolve_band = jax.checkpoint(partial(_convolve_rows, padded, kernel), prevent_cse=False)
    result = lax.map(
        lambda band: convolve_band(*band),
        jax.tree.map(split_into_bands, (jnp.arange(height), offsets_xy, gates)),
    )
    return result.reshape(band_count * rows, width, -1)[:height]


def _convolve_rows(
    padded: Array, kernel: Array, rows: Array, offsets_xy: Array, gates: Array
) -> Float[Array, "rows w out"]:
    height, channels = len(padded) - sum(_MARGIN), padded.shape[-1]
    _, width, groups, taps = gates.shape
    centre = np.array(kernel.shape[:2])[:, None] // 2
    tap_y, tap_x = (np.indices(kernel.shape[:2]).reshape(2, taps) - centre).astype(np.float32)
    offset_x, offset_y = (offsets_xy[..., axis].astype(jnp.float32) for axis in (0, 1))
    position_x = offset_x + np.add.outer(np.arange(width, dtype=np.float32), tap_x)[None, :, None]
    position_y = (rows.astype(jnp.float32)[:, None] + tap_y[None])[:, None, None] + offset_y

    row_span = compute_padded_span(position_y, height + 1, 2)
    gated = row_span._replace(weights=[weight * gates for weight in row_span.weights])
    # Otherwise the weights would be recomputed for each of a group's channels.
    spans = materialize((gated, compute_padded_span(position_x, width + 1, 2)))
    samples = blend_windows(padded.reshape(*padded.shape[:2], groups, -1), *spans).astype(
        padded.dtype
    )
    # Reordering the kernel costs far less than transposing the offsets or the samples would.
    matrix = kernel.reshape(taps, groups, -1).swapaxes(0, 1).reshape(taps * channels, -1)
    result = samples.reshape(-1, taps * channels) @ matrix
    return result.reshape(len(rows), width, -1)


def _check_arguments(x: Array, offsets_xy: Array, gates: Array, kernel: Array) -> None:
    is_valid = (
        x.ndim >= 3
        and kernel.ndim == 4
        and gates.ndim >= 4
        and kernel.shape[0] % 2 == kernel.shape[1] % 2 == 1
        and kernel.shape[2] == x.shape[-1]
        and gates.shape[-4:-2] == x.shape[-3:-1]
        and x.shape[-1] % gates.shape[-2] == 0
        and gates.shape[-1] == kernel.shape[0] * kernel.shape[1]
        and offsets_xy.shape[-5:] == (*gates.shape[-4:], 2)
    )
    if not is_valid:
        raise ValueError(
            "expected [..., H, W, C], [..., H, W, G, K*L, 2], [..., H, W, G, K*L] and "
            "[K, L, C, C'], with K and L odd and C a multiple of G, "
            f"got {x.shape}, {offsets_xy.shape}, {gates.shape} and {kernel.shape}"
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"expected floating-point features, got {x.dtype}")
