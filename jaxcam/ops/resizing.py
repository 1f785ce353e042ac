"""Luma conversion, smoothing, and resizing by separable filters whose taps are arrays.

Because the taps are arguments, images of many sizes can be padded to one shape and share a program.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxcam.ops.fusion import materialize
from jaxcam.ops.pixels import get_white_level
from jaxcam.ops.stencils import pad_planes
from jaxcam.ops.taps import sum_terms
from jaxcam.ops.windows import gather_along_axis

BT601_WEIGHTS = 0.299, 0.587, 0.114
_LANCZOS_LOBES = 4
# Unrolled taps run faster than a reduction, but their compile time grows with their number.
_MAX_UNROLLED_TAPS = 16


class AxisFilter(NamedTuple):
    """The source pixels that each output pixel reads along one axis, and their weights."""

    indices: Int[Array | np.ndarray, "taps size"]
    weights: Float[Array | np.ndarray, "taps size"]


def convert_to_luma(
    image: Shaped[Array, "h w c"], rgb_weights: tuple[float, ...] = BT601_WEIGHTS
) -> Float[Array, "h w"]:
    """Returns luma in [0, 1]. A second or fourth channel is alpha, and is ignored."""
    channels = jnp.unstack(image.astype(jnp.float32), axis=-1)
    weights = rgb_weights if len(channels) >= 3 else (1,)
    white = get_white_level(image.dtype)
    terms = [channels[index] * (weight / white) for index, weight in enumerate(weights)]
    return materialize(sum_terms(terms))


def smooth_planes(planes: Float[Array, "*planes h w"]) -> Float[Array, "*planes h w"]:
    """Applies the filter [1, 2, 1] / 4 along both axes, with edge padding."""
    padded = materialize(pad_planes(planes, 1, "edge"))
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    return materialize((rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16)


@lru_cache(maxsize=256)
def build_axis_filter(
    source_size: float, target_size: int, padded_size: int | None = None
) -> AxisFilter | None:
    """Returns the filter that resizes an axis, or None if the axis needs no change.

    It downsamples by area and upsamples by Lanczos, like `cv2.INTER_AREA` and `INTER_LANCZOS4`.
    A fractional `source_size` ends inside the last source pixel. `padded_size` is the length of
    the axis, if padding follows the source.
    """
    if source_size == target_size == (padded_size or source_size):
        return None
    scale, positions = source_size / target_size, np.arange(target_size)
    if scale > 1:
        starts = positions * scale
        indices = np.floor(starts) + np.arange(math.ceil(scale) + 1)[:, None]
        weights = (np.minimum(indices + 1, starts + scale) - np.maximum(indices, starts)).clip(0)
    else:
        centres = (positions + 0.5) * scale - 0.5
        indices = np.floor(centres) + np.arange(1 - _LANCZOS_LOBES, 1 + _LANCZOS_LOBES)[:, None]
        weights = np.sinc(indices - centres) * np.sinc((indices - centres) / _LANCZOS_LOBES)
    indices = indices.clip(0, math.ceil(source_size) - 1).astype(np.int32)
    return AxisFilter(indices, (weights / weights.sum(axis=0)).astype(np.float32))


def resize_plane(
    plane: Float[Array, "h w"], filter_y: AxisFilter | None, filter_x: AxisFilter | None
) -> Float[Array, "height width"]:
    """Applies `filter_y` and then `filter_x`. None leaves that axis unchanged."""
    if filter_y is not None:
        plane = _filter_rows(plane, filter_y)
    # Whole rows gather as vectors, and columns would gather element by element.
    return plane if filter_x is None else _filter_rows(materialize(plane.T), filter_x).T


def _filter_rows(plane: Array, axis_filter: AxisFilter) -> Array:
    if len(axis_filter.indices) > _MAX_UNROLLED_TAPS:
        rows = gather_along_axis(plane, axis_filter.indices)
        return (rows * axis_filter.weights[..., None]).sum(axis=0)
    taps = zip(*axis_filter, strict=True)
    terms = [gather_along_axis(plane, indices) * weights[:, None] for indices, weights in taps]
    return materialize(sum_terms(terms))
