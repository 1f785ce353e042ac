"""Compares two images cell by cell, invariant to each cell's brightness and contrast.

This is the only part of the refinement that reads pixels. The rest works on about 900 cells.
Pixel arrays are `[pixels, cells]`, so that sampling and summing vectorize across cells.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import Matrix, project_points
from jaxcam.homography.config import ShapeHW
from jaxcam.homography.information import Information
from jaxcam.homography.pyramid import CELL_SIDE, CellGrid, Field, Levels, build_cell_grids
from jaxcam.ops.sampling import sample_image
from jaxcam.ops.windows import gather_along_axis

Pixels = Float[Array, "pixels cells"]
Centres = Float[Array | np.ndarray, "2 cells"]
Vectors = Float[Array, "2 rows columns"]
"""An (x, y) vector for each cell."""

# The number of pixels over which smoothed noise is correlated.
_NOISE_AREA = 6.0
_MIN_VARIANCE = 1e-9


class CellStatistics(NamedTuple):
    """Moments of the reference's three channels: x gradient, y gradient and intensity."""

    means: Float[Array, "3 rows columns"]
    covariances: Float[Array, "6 rows columns"]
    """In the order xx, xy, yy, xi, yi, ii, where i is the intensity."""


class Template(NamedTuple):
    """One level of the reference image, cut into cells."""

    channels: tuple[Pixels, Pixels, Pixels]
    """Less each cell's mean, so that no later sum is a small difference of large ones."""
    statistics: CellStatistics


class ErrorMoments(NamedTuple):
    """Means over each cell of the error, which is the second image less the reference."""

    mean: Field
    mean_square: Field
    channel_products: tuple[Field, Field, Field]


class Comparison(NamedTuple):
    information: Information
    information_vector: tuple[Field, Field]
    """`information` times the motion that would improve the match."""
    correlation: Field
    in_bounds: Field
    variance: Field
    """Of the second image's intensity."""


def build_templates(pyramid: Levels[Array], shape_hw: ShapeHW) -> Levels[Template]:
    """Cuts each level of the `pyramid` of an image of `shape_hw` into cells."""
    grids = build_cell_grids(shape_hw)
    tracking = _build_template(pyramid.tracking, grids.tracking, CELL_SIDE)
    if pyramid.fine is None or grids.fine is None:
        return Levels(tracking, None)
    return Levels(tracking, _build_template(pyramid.fine, grids.fine, int(grids.fine.cell_side)))


def sample_cells(
    grid: CellGrid, plane: Array, matrix: Matrix, centres_uv: Centres, side: int, stride: int = 1
) -> Pixels:
    """Samples `plane` under `matrix` at `side` x `side` points a cell, `stride` pixels apart."""
    steps = np.indices((side, side), np.float32).reshape(2, -1, 1) - (side - 1) / 2
    step_y, step_x = stride * steps
    centre_u, centre_v = centres_uv[:, None]
    # With the level's scale and origin in the matrix, a pixel costs one projection.
    matrix = jnp.asarray(matrix)
    rows = matrix[:2] / grid.pixel_size + grid.origin_xy[:, None] * matrix[2:]
    u, v = centre_u + step_x * grid.pixel_size, centre_v + step_y * grid.pixel_size
    samples = sample_image(plane[..., None], *project_points(jnp.vstack([rows, matrix[2:]]), u, v))
    return samples[..., 0]


def compute_error_moments(
    template: Template, grid: CellGrid, plane: Array, matrix: Matrix, centres_uv: Centres
) -> ErrorMoments:
    """Moves each cell to `centres_uv`, maps it by `matrix`, and compares it with `plane` there."""
    samples = sample_cells(grid, plane, matrix, centres_uv, math.isqrt(len(template.channels[0])))
    error = samples - template.statistics.means[2].reshape(1, -1) - template.channels[2]
    products = error, error * error, *(channel * error for channel in template.channels)
    mean, mean_square, x, y, i = (p.mean(axis=0).reshape(grid.valid.shape) for p in products)
    return ErrorMoments(mean, mean_square, (x, y, i))


def compute_in_bounds(
    grid: CellGrid, matrix: Matrix, centres_uv: Centres, source_from_uv: Matrix
) -> Field:
    """Returns 1 for cells that map into the second image and into the image it was warped from.

    `source_from_uv` maps the second image into that source, which spans -1 to 1 on both axes.
    """
    signs = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1]], np.float32)[..., None, None]
    radius = (grid.cell_side - 1) / 2 * grid.pixel_size
    u, v = project_points(matrix, *(centres_uv.reshape(2, 1, *grid.valid.shape) + signs * radius))
    x, y = project_points(source_from_uv, u, v)
    in_image = (abs(u) < grid.extent_uv[0]) & (abs(v) < grid.extent_uv[1])
    return (in_image & (abs(x) < 1) & (abs(y) < 1)).all(axis=0) * grid.valid


@jax.jit
def compare_cells(
    statistics: CellStatistics, error: ErrorMoments, in_bounds: Field, cell_side: Array
) -> Comparison:
    """Linearizes each cell's match, after scaling the second image to the reference's contrast."""
    xx, xy, yy, xi, yi, ii = statistics.covariances
    xe, ye, ie = error.channel_products
    ii += _MIN_VARIANCE
    ee = jnp.maximum(error.mean_square - error.mean**2, 0) + _MIN_VARIANCE
    variance = ii + 2 * ie + ee
    gain = jnp.sqrt(ii / jnp.maximum(variance, ii / 100))
    residual = jnp.maximum(gain**2 * ee + 2 * gain * (gain - 1) * ie + (gain - 1) ** 2 * ii, 0)
    correlation = jnp.where(ii > 2 * _MIN_VARIANCE, 1 - residual / (2 * ii), 0)
    weight = in_bounds * cell_side**2 / (_NOISE_AREA * (residual + 1e-3 * ii + _MIN_VARIANCE))
    # The part of a gradient that a change of contrast would mimic carries no information.
    elements = xx - xi * xi / ii, xy - xi * yi / ii, yy - yi * yi / ii
    x, y = (-weight * (gain * e + (gain - 1) * i) for e, i in ((xe, xi), (ye, yi)))
    information = Information(*(weight * element for element in elements))
    return Comparison(information, (x, y), correlation, in_bounds, variance)


def _build_template(planes: Float[Array, "*levels h w"], grid: CellGrid, side: int) -> Template:
    *levels, height, width = planes.shape
    steps = np.arange(-1, side + 1, dtype=np.int32).reshape(*[1] * len(levels), -1, 1)
    left, top = np.moveaxis(grid.corner_xy, -3, 0).astype(np.int32).reshape(2, *levels, 1, -1)
    first_rows = height * np.arange(math.prod(levels), dtype=np.int32).reshape(*levels, 1, 1)
    columns = (left + steps).clip(0, width - 1)
    row_starts = width * (first_rows + (top + steps).clip(0, height - 1))
    indices = jnp.add(row_starts[..., None, :], columns[..., None, :, :])
    patches = gather_along_axis(planes.ravel(), indices)
    scale = (0.5 / grid.pixel_size).reshape(*levels, 1, 1, 1)
    gradient_x = scale * (patches[..., 1:-1, 2:, :] - patches[..., 1:-1, :-2, :])
    gradient_y = scale * (patches[..., 2:, 1:-1, :] - patches[..., :-2, 1:-1, :])
    channels = gradient_x, gradient_y, patches[..., 1:-1, 1:-1, :]
    channels = [channel.reshape(*levels, side**2, -1) for channel in channels]
    means = [channel.mean(axis=-2, keepdims=True) for channel in channels]
    x, y, i = map(jnp.subtract, channels, means)
    factors = (x, x), (x, y), (y, y), (x, i), (y, i), (i, i)
    covariances = [(p * q).mean(axis=-2, keepdims=True) for p, q in factors]
    fields = (
        jnp.concatenate(rows, axis=-2).reshape(*levels, -1, *grid.valid.shape[-2:])
        for rows in (means, covariances)
    )
    return Template((x, y, i), CellStatistics(*fields))
