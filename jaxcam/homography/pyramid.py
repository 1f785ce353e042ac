"""The image pyramid of the refinement, and the grid of square cells on each of its levels.

The levels on which cells are tracked are padded to one shape and stacked. One loop then visits
them all, so that its body is traced and compiled once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import build_pixels_from_uv, build_scale_matrix
from jaxcam.homography.config import ShapeHW
from jaxcam.ops.resizing import smooth_planes
from jaxcam.ops.stencils import blur_binomial

Field = Float[Array, "rows columns"]
"""One value for each cell."""

CELL_SIDE = 8
"""The side of a tracked cell, in its level's pixels."""
MIN_IMAGE_SIDE = 2 * CELL_SIDE

_TARGET_CELL_COUNT = 900


class Levels[Level](NamedTuple):
    tracking: Level
    """Stacked on a leading axis, coarsest first. The last is the finest tracking level."""
    fine: Level | None
    """For the last fit: the finest tracking level's cells, at up to 4 times the resolution."""


class CellGrid(NamedTuple):
    """The geometry of one level. Lengths are in `uv`, as in `geometry.homographies`."""

    corner_xy: Float[np.ndarray, "2 rows columns"]
    """Each cell's top left pixel, in the level's pixels."""
    centre_uv: Float[np.ndarray, "2 rows columns"]
    origin_xy: Float[np.ndarray, "2"]
    """The image centre, in the level's pixels."""
    extent_uv: Float[np.ndarray, "2"]
    """The image's bottom right corner."""
    pixel_size: Float[np.ndarray, ""]
    cell_side: Float[np.ndarray, ""]
    """In the level's pixels."""
    valid: Float[np.ndarray, "rows columns"]
    """0 for the cells that pad a coarse level to the common shape."""


def build_pyramid(luma: Float[Array, "h w"]) -> Levels[Array]:
    """Returns the smoothed levels of `luma`."""
    tracking_levels, fine_level = _select_levels(luma.shape)
    planes = [luma]
    for _ in range(tracking_levels[0]):
        planes.append(blur_binomial(planes[-1], stride=2))
    height, width = planes[tracking_levels[-1]].shape
    padded = [
        jnp.pad(plane, [(0, height - plane.shape[0]), (0, width - plane.shape[1])], "edge")
        for plane in (planes[level] for level in tracking_levels)
    ]
    fine = None if fine_level is None else smooth_planes(planes[fine_level])
    return Levels(smooth_planes(jnp.stack(padded)), fine)


def build_cell_grids(shape_hw: ShapeHW) -> Levels[CellGrid]:
    """Returns the grid on each level of `build_pyramid`, for an image of `shape_hw`."""
    tracking_levels, fine_level = _select_levels(shape_hw)
    finest_cell_px = CELL_SIDE << tracking_levels[-1]

    def build_grid(level: int, cell_side: int) -> CellGrid:
        size_xy = np.array(shape_hw[::-1])
        cell_counts = size_xy // (cell_side << level)
        margin_xy = (-(-size_xy // 2**level) - cell_counts * cell_side) // 2
        index_xy = np.indices([side // finest_cell_px for side in shape_hw])[::-1]
        valid = (index_xy < cell_counts[:, None, None]).all(axis=0)
        corner_xy = margin_xy[:, None, None] + cell_side * index_xy * valid
        level_from_uv = build_scale_matrix(0.5**level, 0.5**level) @ build_pixels_from_uv(*shape_hw)
        origin_xy, pixel_size = level_from_uv[:2, 2], 1 / level_from_uv[0, 0]
        centre_uv = (corner_xy + (cell_side - 1) / 2 - origin_xy[:, None, None]) * pixel_size
        extent_uv = size_xy / max(shape_hw)
        fields = corner_xy, centre_uv, origin_xy, extent_uv, pixel_size, cell_side, valid
        return CellGrid(*(np.asarray(field, np.float32) for field in fields))

    grids = [build_grid(level, CELL_SIDE) for level in tracking_levels]
    fine = None if fine_level is None else build_grid(fine_level, finest_cell_px >> fine_level)
    return Levels(jax.tree.map(lambda *fields: np.stack(fields), *grids), fine)


def build_interpolation_matrix(
    source_size: int, target_size: int
) -> Float[np.ndarray, "target source"]:
    """Returns the antialiased linear resize of one axis of a field, as in `jax.image.resize`."""
    scale = source_size / target_size
    centres = (np.arange(target_size)[:, None] + 0.5) * scale - 0.5
    weights = (1 - abs(centres - np.arange(source_size)) / max(scale, 1)).clip(0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def resize_field(field: Array | np.ndarray, shape_hw: tuple[int, ...]) -> Array:
    resize_y, resize_x = map(build_interpolation_matrix, field.shape, shape_hw)
    return jnp.einsum("ij,jk,lk->il", resize_y, field, resize_x, precision="highest")


def _select_levels(shape_hw: tuple[int, ...]) -> tuple[range, int | None]:
    """Returns the tracking levels, coarsest first, and the fine level. Level n has stride 2**n."""
    ideal_level = round(math.log2(math.prod(shape_hw) / (_TARGET_CELL_COUNT * CELL_SIDE**2)) / 2)
    max_level = math.floor(math.log2(min(shape_hw) / MIN_IMAGE_SIDE))
    finest = max(min(ideal_level, max_level), 0)
    coarsest = finest
    while coarsest < finest + 2 and math.ceil(min(shape_hw) / 2**coarsest) >= 2 * MIN_IMAGE_SIDE:
        coarsest += 1
    return range(coarsest, finest - 1, -1), max(finest - 2, 0) if finest else None
