"""Finds static overlays, such as captions and scoreboards, at the frames' full resolution.

Their strokes are too thin for optical flow. The evidence for one is an edge that stays in place
while the scene around it moves across that edge. Near such edges, unchanged pixels are overlay.
"""

from functools import reduce

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcam.interpolation.flows import FlowPyramid, blur_features
from jaxcam.interpolation.pairs import split_pair
from jaxcam.ops.byte_images import (
    compute_absolute_difference,
    count_in_cells,
    expand_cells,
    get_adjacent_pixels,
    quantize_to_bytes,
)

# The pyramid level on whose cells edges are counted.
_SCALE = 8
# A static edge's step exceeds this many 8-bit levels plus this multiple of its change over time.
_MIN_CONTRAST, _CONTRAST_PER_CHANGE = 24, 4
# The length of static edges that marks a cell, relative to the cell's side.
_MIN_EDGE_LENGTH = 0.75
# A cell moves along an axis if its speed exceeds this.
_MIN_SPEED_PX = 1.0
# The mean of two fractions of moving cells: within `_SCENE_RADIUS` cells, and in the whole frame.
# Below it, static edges are background that a thin, fast object may cross between the frames.
_MIN_MOVING_FRACTION, _SCENE_RADIUS = 0.45, 4
# An overlay's pixel changes by less than codec noise plus, if antialiased, part of its contrast.
_NOISE, _ANTIALIASING_DIVISOR = 4, 4


def detect_overlay(
    luma: Float[Array, "n 2 h w"],
    neighbours: tuple[Float[Array, "n 2 h w"], Bool[Array, "n 2"]] | None,
    pyramid: FlowPyramid,
    downscale_factor: int,
) -> Bool[Array, "n h w"]:
    """Returns the pixels that belong to a static overlay in both frames of the pair `luma`.

    `neighbours` holds the luma before and after the pair, and whether each exists. `pyramid` is of
    frames that were downscaled by `downscale_factor`.
    """
    cell, luma = _SCALE * downscale_factor, quantize_to_bytes(luma)
    min_change, max_change = _measure_changes(luma, neighbours)
    contrasts = [
        jnp.minimum(*split_pair(compute_absolute_difference(luma, adjacent)))
        for adjacent in get_adjacent_pixels(luma)
    ]
    edge_counts = []
    for contrast, adjacent_change in zip(
        contrasts[:2], get_adjacent_pixels(min_change)[:2], strict=True
    ):
        change = jnp.maximum(min_change, adjacent_change).astype(jnp.int16)
        is_static_edge = contrast > _MIN_CONTRAST + _CONTRAST_PER_CHANGE * change
        edge_counts.append(count_in_cells(is_static_edge, cell))

    _, rows, columns = edge_counts[0].shape
    motion_xy = downscale_factor * pyramid[_SCALE][:, :, :rows, :columns, 3:5]
    crossed_xy = jnp.stack(edge_counts, axis=-1) * _find_scene_motion(motion_xy)
    has_evidence = crossed_xy[..., :1] + crossed_xy[..., 1:] > _MIN_EDGE_LENGTH * cell
    is_adjacent = blur_features(has_evidence.astype(jnp.float32), 1) > 0
    grades = (has_evidence.astype(jnp.uint8) + is_adjacent)[..., 0]
    grades = expand_cells(grades, cell, *luma.shape[2:])
    contrast = reduce(jnp.maximum, contrasts)
    is_static = min_change < _NOISE + contrast // _ANTIALIASING_DIVISOR
    # A flat pixel of the scene is often unchanged by chance, so adjacent cells need more evidence.
    is_certain = (contrast > _MIN_CONTRAST) | (max_change < _NOISE // 2)
    return is_static & (grades + is_certain > 1)


def _measure_changes(luma: Array, neighbours: tuple[Array, Array] | None) -> tuple[Array, Array]:
    """Returns the change over the pair and the more similar neighbour, and over all frames.

    A caption that starts or ends is absent from one neighbour.
    """
    change = compute_absolute_difference(*split_pair(luma))
    if neighbours is None:
        return change, change
    outer_luma, is_present = quantize_to_bytes(neighbours[0]), neighbours[1][..., None, None]
    before, after = split_pair(is_present * compute_absolute_difference(outer_luma, luma))
    max_change = jnp.maximum(change, jnp.maximum(before, after))
    min_change = jnp.maximum(change, jnp.minimum(before, after))
    return jnp.where(is_present.all(axis=1), min_change, max_change), max_change


def _find_scene_motion(motion_xy: Float[Array, "n 2 rows columns 2"]) -> Bool[Array, "n _r _c 2"]:
    """Returns whether the scene around each cell moves, along each axis."""
    is_moving = abs(motion_xy) > _MIN_SPEED_PX
    moving = (is_moving[:, 0] & is_moving[:, 1]).astype(jnp.float32)
    overall = moving.mean(axis=(1, 2), keepdims=True)
    return blur_features(moving, _SCENE_RADIUS) + overall > 2 * _MIN_MOVING_FRACTION
