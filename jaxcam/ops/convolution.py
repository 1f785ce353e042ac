"""Convolutions. On a CPU, where XLA's 3D convolution is slow, `conv3d` is built from 2D ones."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.ops import planar, winograd
from jaxcam.ops.planar import Padding
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.taps import sum_terms

Triple = tuple[int, int, int]

# With fewer channels than this, Winograd's additions cost more than the products that they save.
_MIN_WINOGRAD_CHANNELS = 16
# The input size of one band of rows, at which its intermediate results stay in cache.
_BAND_VALUES = 2**20
_MIN_ROWS = 8


class _Window(NamedTuple):
    strides: Triple
    dilation: Triple
    padding: Padding


def conv2d(
    x: Float[Array, "n h w c"], kernel: Float[Array, "k k c out"], stride: int, dilation: int
) -> Float[Array, "n h' w' out"]:
    """Cross-correlates with an odd, square `kernel`, zero-padded so that `stride` 1 keeps the size.

    Its gradients stay fast inside loops and conditionals on every platform.
    """
    if len(kernel) == 1:
        # On a CPU, a matmul is up to four times as fast.
        return x[:, ::stride, ::stride] @ kernel[0, 0]
    margin = (len(kernel) - 1) // 2 * dilation
    return planar.convolve_images(x, kernel, (stride,) * 2, ((margin,) * 2,) * 2, (dilation,) * 2)


@partial(jax.jit, static_argnames=("strides", "dilation", "padding"))
def conv3d(
    x: Float[Array, "*batch t h w c"],
    kernel: Float[Array, "kt kh kw c out"],
    *,
    strides: int | Triple = 1,
    dilation: int | Triple = 1,
    padding: Literal["SAME", "VALID"] | Padding = "SAME",
) -> Float[Array, "*batch t' h' w' out"]:
    """Cross-correlates as `lax.conv_general_dilated` does, in the dtype of `x`.

    Args:
        x: Floating-point features.
        kernel: The weights, which are cast to the dtype of `x`.
        strides: One integer, or three in (time, y, x) order.
        dilation: The spacing of the kernel's taps, in the same form.
        padding: "SAME", "VALID", or three (before, after) counts of zeros.
    """
    if x.ndim < 4 or kernel.ndim != 5 or kernel.shape[3] != x.shape[-1]:
        raise ValueError(
            "expected x [..., T, H, W, C] and kernel [KT, KH, KW, C, C'], "
            f"got {x.shape} and {kernel.shape}"
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"expected floating-point features, got {x.dtype}")
    strides, dilation = (
        _expand_to_triple(strides, "strides"),
        _expand_to_triple(dilation, "dilation"),
    )
    extent = _compute_extent(kernel, dilation)
    if isinstance(padding, str):
        padding = tuple(lax.padtype_to_pads(x.shape[-4:-1], extent, strides, padding))
    if np.shape(padding) != (3, 2) or np.min(padding) < 0:
        raise ValueError(f"padding must be three pairs of non-negative integers, got {padding}")
    if any(np.add(x.shape[-4:-1], np.sum(padding, axis=1)) < extent):
        raise ValueError(f"the kernel spans {extent}, more than {x.shape[-4:-1]} with its padding")

    window = _Window(strides, dilation, padding)
    result = dispatch_by_platform(
        x.reshape(-1, *x.shape[-4:]),
        kernel.astype(x.dtype),
        cpu=partial(_convolve_on_cpu, window),
        default=partial(_convolve_natively, window),
    )
    return result.reshape(*x.shape[:-4], *result.shape[1:])


def _expand_to_triple(value: int | Triple, name: str) -> Triple:
    triple = (value, value, value) if isinstance(value, int) else value
    if len(triple) != 3 or min(triple) < 1:
        raise ValueError(f"{name} must be one or three positive integers, got {value}")
    return triple


def _compute_extent(kernel: Array, dilation: Triple) -> list[int]:
    return [
        (taps - 1) * spacing + 1 for taps, spacing in zip(kernel.shape[:3], dilation, strict=True)
    ]


def _compute_output_shape(window: _Window, x: Array, kernel: Array) -> list[int]:
    padded = np.add(x.shape[1:4], np.sum(window.padding, axis=1))
    return ((padded - _compute_extent(kernel, window.dilation)) // window.strides + 1).tolist()


def _convolve_natively(window: _Window, x: Array, kernel: Array) -> Array:
    layouts = "NDHWC", "DHWIO", "NDHWC"
    return lax.conv_general_dilated(
        x, kernel, window.strides, window.padding, None, window.dilation, layouts
    )


def _convolve_on_cpu(window: _Window, x: Array, kernel: Array) -> Array:
    # XLA's CPU convolutions are no faster in bfloat16, and Winograd's method needs float32.
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    return _convolve_in_bands(window, x.astype(dtype), kernel.astype(dtype)).astype(x.dtype)


def _convolve_in_bands(window: _Window, x: Array, kernel: Array) -> Array:
    """Splits the rows, not the batch, so that a sharded batch needs no communication."""
    frames, height, width = _compute_output_shape(window, x, kernel)
    # A symbolic batch is banded as a single clip would be.
    clip_count = 1 if jax.export.is_symbolic_dim(x.shape[0]) else x.shape[0]
    band_count = min(clip_count * math.prod(x.shape[1:]) // _BAND_VALUES, height // _MIN_ROWS)
    if band_count < 2:
        return _convolve_band(window, x, kernel)
    rows = -(-height // band_count)
    padded = jnp.pad(x, [(0, 0), (0, 0), window.padding[1], (0, 0), (0, 0)])
    band_window = window._replace(padding=(window.padding[0], (0, 0), window.padding[2]))
    rows_read = (rows - 1) * window.strides[1] + _compute_extent(kernel, window.dilation)[1]

    def update_band(band: Array, result: Array) -> Array:
        top = jnp.minimum(band * rows, height - rows)
        strip = lax.dynamic_slice_in_dim(padded, top * window.strides[1], rows_read, axis=2)
        return lax.dynamic_update_slice_in_dim(
            result, _convolve_band(band_window, strip, kernel), top, axis=2
        )

    empty = jnp.zeros((x.shape[0], frames, height, width, kernel.shape[-1]), x.dtype)
    return lax.fori_loop(0, -(-height // rows), update_band, empty)


def _convolve_band(window: _Window, x: Array, kernel: Array) -> Array:
    use_winograd = (
        len(kernel) == winograd.TAP_COUNT
        and window.strides[0] == 1
        and min(kernel.shape[-2:]) >= _MIN_WINOGRAD_CHANNELS
    )
    return (_convolve_by_winograd if use_winograd else _convolve_by_stacking)(window, x, kernel)


def _convolve_by_stacking(window: _Window, x: Array, kernel: Array) -> Array:
    """Concatenates the frames under the kernel along the channels, for one 2D convolution."""
    frames, stride = _compute_output_shape(window, x, kernel)[0], window.strides[0]
    padded = jnp.pad(x, [(0, 0), window.padding[0], (0, 0), (0, 0), (0, 0)])
    frames_by_tap = [
        padded[:, tap * window.dilation[0] :: stride][:, :frames] for tap in range(len(kernel))
    ]
    return _convolve_frames(
        window, jnp.concatenate(frames_by_tap, -1), jnp.concatenate(list(kernel), -2)
    )


def _convolve_by_winograd(window: _Window, x: Array, kernel: Array) -> Array:
    """Winograd's method along time, where each of its products is a 2D convolution."""
    frames, phases = _compute_output_shape(window, x, kernel)[0], window.dilation[0]
    # Dilation splits the frames into independent phases.
    length = -(-frames // phases)
    tile = winograd.choose_tile_size(length)
    tile_count = -(-length // tile)
    before = window.padding[0][0]
    after = (tile_count * tile + winograd.TAP_COUNT - 1) * phases - before - x.shape[1]
    padded = jnp.pad(x, [(0, 0), (before, after), (0, 0), (0, 0), (0, 0)])
    padded = padded.reshape(x.shape[0], -1, phases, *x.shape[2:])

    transforms = winograd.compute_transforms(tile)
    signal = [padded[:, first::tile][:, :tile_count] for first in range(len(transforms.signal))]
    products = [
        _convolve_frames(
            window,
            _combine_linearly(signal_factors, signal),
            _combine_linearly(kernel_factors, list(kernel)),
        )
        for signal_factors, kernel_factors in zip(transforms.signal, transforms.kernel, strict=True)
    ]
    result = jnp.stack([_combine_linearly(row, products) for row in transforms.outputs], axis=2)
    return result.reshape(x.shape[0], -1, *result.shape[-3:])[:, :frames]


def _combine_linearly(factors: np.ndarray, arrays: Sequence[Array]) -> Array:
    pairs = zip(factors.tolist(), arrays, strict=True)
    return sum_terms([factor * array for factor, array in pairs if factor])


def _convolve_frames(window: _Window, x: Float[Array, "*batch h w c"], kernel: Array) -> Array:
    images = x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
    result = planar.convolve_images(
        images, kernel, window.strides[1:], window.padding[1:], window.dilation[1:]
    )
    return result.reshape(*x.shape[:-3], *result.shape[1:])
