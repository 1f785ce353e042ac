"""Tracks every cell independently from coarse to fine, starting from a homography."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import Matrix
from jaxcam.homography.cells import (
    Comparison,
    Template,
    Vectors,
    compare_cells,
    compute_error_moments,
    compute_in_bounds,
)
from jaxcam.homography.information import Information
from jaxcam.homography.pyramid import CellGrid, build_interpolation_matrix
from jaxcam.ops.stencils import get_neighbours
from jaxcam.ops.taps import sum_terms

_STEPS_PER_LEVEL = 3
_NEIGHBOUR_WEIGHT = 0.2
# In inverse square pixels of the level.
_DAMPING = 0.3


def track_cells(
    templates: Template,
    grids: CellGrid,
    planes: Float[Array, "levels h w"],
    matrix: Matrix,
    source_from_uv: Matrix,
) -> tuple[Vectors, Comparison]:
    """Returns each cell's offset from `matrix` on the last level, and its last comparison.

    `templates`, `grids` and `planes` hold the stacked tracking levels.
    """

    def track_level(offsets: Vectors, level: tuple) -> tuple[Vectors, Comparison]:
        template, grid, plane, (upsample_y, upsample_x) = level

        def update_centres(centres: Array, _: None) -> tuple[Array, Comparison]:
            error = compute_error_moments(template, grid, plane, matrix, centres)
            in_bounds = compute_in_bounds(grid, matrix, centres, source_from_uv)
            comparison = compare_cells(template.statistics, error, in_bounds, grid.cell_side)
            offsets = _solve_offsets(comparison, to_offsets(centres), _DAMPING / grid.pixel_size**2)
            return to_centres(offsets), comparison

        def to_centres(offsets: Vectors) -> Array:
            return (grid.centre_uv + offsets).reshape(2, -1)

        def to_offsets(centres: Array) -> Vectors:
            return centres.reshape(grid.centre_uv.shape) - grid.centre_uv

        offsets = jnp.einsum("ij,cjk,lk->cil", upsample_y, offsets, upsample_x, precision="highest")
        # The loop carries what the sampler reads. A sum fused into it would be three times as slow.
        centres, comparisons = lax.scan(
            update_centres, to_centres(offsets), length=_STEPS_PER_LEVEL
        )
        return to_offsets(centres), _get_last(comparisons)

    row_counts, column_counts = grids.valid[:, :, 0].sum(axis=1), grids.valid[:, 0].sum(axis=1)
    upsamplers = _build_upsamplers(row_counts), _build_upsamplers(column_counts)
    # Derived from an input, so that `vmap` does not transform the loop a second time.
    zeros = 0 * templates.statistics.means[0, :2]
    offsets, comparisons = lax.scan(track_level, zeros, (templates, grids, planes, upsamplers))
    return offsets, _get_last(comparisons)


def _solve_offsets(comparison: Comparison, offsets: Vectors, damping: Array) -> Vectors:
    """Pools each cell's equations with its neighbours', which constrains weakly textured cells."""
    x, y = offsets
    vector = map(
        jnp.add, comparison.information.multiply_vector(x, y), comparison.information_vector
    )
    equations = jnp.stack([*comparison.information, *vector])
    xx, xy, yy, vector_x, vector_y = equations + _NEIGHBOUR_WEIGHT * sum_terms(
        get_neighbours(equations)
    )
    pooled = Information(xx, xy, yy)
    return jnp.stack(pooled.solve_damped(vector_x + damping * x, vector_y + damping * y, damping))


def _build_upsamplers(cell_counts: np.ndarray) -> Float[np.ndarray, "levels size size"]:
    """Returns the linear interpolation along one axis from each level's predecessor to it."""
    counts = cell_counts.astype(int)
    matrices = np.zeros((len(counts), counts[-1], counts[-1]), np.float32)
    for matrix, source, target in zip(matrices[1:], counts, counts[1:], strict=False):
        matrix[:target, :source] = build_interpolation_matrix(source, target)
    return matrices


def _get_last[Tree](stacked: Tree) -> Tree:
    return jax.tree.map(lambda array: array[-1], stacked)
