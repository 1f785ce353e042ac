"""Fits a homography to the pixels of the inlier cells, by Gauss-Newton steps."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import (
    Matrix,
    add_identity,
    build_dlt_equations,
    compose_homographies,
    solve_positive_definite,
)
from jaxcam.homography.cells import (
    Comparison,
    Template,
    compare_cells,
    compute_error_moments,
    compute_in_bounds,
)
from jaxcam.homography.pyramid import CellGrid, Field
from jaxcam.ops.platforms import scan_steps

Rows = Float[Array, "k cells"]
Level = tuple[Template, CellGrid, Float[Array, "h w"]]
"""The reference's cells, their geometry, and the second image."""

MODEL_SIGMA = 0.05
"""A lower bound on the uncertainty of a cell's motion, in the level's pixels."""

_CHI_SQUARE_TOLERANCE = 20.0
_DAMPING = 0.3
_FIRST_LEVEL_STEPS = 2
_TONE_CURVE_ITERATIONS = 2


class FitStep(NamedTuple):
    """What one step measured in each cell, before it updated the matrix."""

    comparison: Comparison
    mean_error: Field
    weights: Field


def fit_to_pixels(
    levels: list[Level], matrix: Matrix, cell_weights: Field, source_from_uv: Matrix
) -> tuple[Float[Array, "3 3"], FitStep]:
    """Takes two steps on the first of `levels`, and one on each other level.

    Returns the matrix, and the second step.
    """

    def measure_level(level: Level, matrix: Matrix) -> tuple:
        template, grid, _ = level
        error = compute_error_moments(*level, matrix, grid.centre_uv.reshape(2, -1))
        return template.statistics, grid, build_jacobians(grid), error

    def update_matrix(matrix: Array, level_index: Array) -> tuple[Array, FitStep]:
        # Only the pixel loop depends on the level's shapes, so the levels share all other code.
        branches = [partial(measure_level, level) for level in levels]
        statistics, grid, jacobians, error = lax.switch(level_index, branches, matrix)
        in_bounds = compute_in_bounds(grid, matrix, grid.centre_uv.reshape(2, -1), source_from_uv)
        comparison = compare_cells(statistics, error, in_bounds, grid.cell_side)
        weights, system = _build_texture_system(
            comparison, cell_weights, jacobians, grid.pixel_size
        )
        system += _build_brightness_system(statistics.means, error.mean, weights, jacobians)
        damping = _DAMPING / grid.pixel_size**2 * np.eye(8, dtype=np.float32)
        delta = solve_positive_definite(system[:, :8] + damping, system[:, 8:])[:, 0]
        step = FitStep(comparison, error.mean, weights.reshape(cell_weights.shape))
        return compose_homographies(matrix, add_identity(delta)), step

    level_indices = np.array([0] * _FIRST_LEVEL_STEPS + [*range(1, len(levels))], np.int32)
    matrix, steps = scan_steps(update_matrix, jnp.asarray(matrix), level_indices)
    return matrix, jax.tree.map(itemgetter(_FIRST_LEVEL_STEPS - 1), steps)


def build_jacobians(grid: CellGrid) -> tuple[Rows, Rows]:
    """Returns the derivatives of each cell's x and y by the argument of `add_identity`."""
    centres = grid.centre_uv.reshape(2, -1).T
    equations = build_dlt_equations(centres, centres)
    return equations[:, 0].T, equations[:, 1].T


def sum_outer_products(left: Rows, right: Rows) -> Array:
    """Returns `left @ right.T` at full precision."""
    return jnp.einsum("ic,jc->ij", left, right, precision="highest")


def _build_texture_system(
    comparison: Comparison, cell_weights: Field, jacobians: tuple[Rows, Rows], pixel_size: Array
) -> tuple[Float[Array, "1 cells"], Float[Array, "8 9"]]:
    """Returns each cell's robust weight, and the normal equations of the texture within cells."""
    information, vector = comparison.information, comparison.information_vector
    sigma = MODEL_SIGMA * pixel_size
    motion_x, motion_y = information.solve_damped(*vector, pixel_size**-2)
    vector_x, vector_y = (term / sigma**2 for term in information.solve_damped(*vector, sigma**-2))
    chi_square = vector_x * motion_x + vector_y * motion_y
    weights = cell_weights * comparison.in_bounds / (1 + chi_square / _CHI_SQUARE_TOLERANCE) ** 2
    # The gradients of a blank cell are noise, which would hold the matrix at its current value.
    weights = (weights * jnp.clip(comparison.correlation, 0.02, 1) ** 2).reshape(1, -1)
    rows_x, rows_y = information.add_noise(sigma).flatten_cells().multiply_vector(*jacobians)
    system = sum_outer_products(weights * jacobians[0], jnp.vstack([rows_x, vector_x.ravel()]))
    system += sum_outer_products(weights * jacobians[1], jnp.vstack([rows_y, vector_y.ravel()]))
    return weights, system


def _build_brightness_system(
    means: Float[Array, "3 rows columns"],
    mean_error: Field,
    weights: Float[Array, "1 cells"],
    jacobians: tuple[Rows, Rows],
) -> Float[Array, "8 9"]:
    """Returns the normal equations of the cells' mean brightness, less a quadratic tone curve.

    They carry most of the information in a blurred scene, and none under a moving shadow.
    """
    gradient_x, gradient_y, intensity = means.reshape(3, 1, -1)
    intensity = (intensity - intensity.mean()) / jnp.sqrt(intensity.var() + 1e-12)
    tone_terms = jnp.vstack([jnp.ones_like(intensity), intensity, intensity**2])
    rows = jnp.vstack([gradient_x * jacobians[0] + gradient_y * jacobians[1], -mean_error.ravel()])
    augmented = jnp.vstack([tone_terms, rows])

    def fit_tone_curve(robust_weights: Array, _: None) -> tuple[Array, Array]:
        system = sum_outer_products(robust_weights * tone_terms, augmented)
        normal = system[:, :3] + 1e-3 * np.eye(3, dtype=np.float32)
        coefficients = solve_positive_definite(normal, system[:, 3:])
        residuals = rows - sum_outer_products(coefficients.T, tone_terms.T)
        squared_errors = residuals[8:] ** 2
        # For normal errors, the variance is 3.56 times the geometric mean of their squares.
        log_mean = (weights * jnp.log(squared_errors + 1e-10)).sum() / (weights.sum() + 1e-6)
        variance = 3.56 * jnp.exp(log_mean)
        motion_system = sum_outer_products(robust_weights * residuals[:8], residuals) / variance
        return weights / (1 + squared_errors / (6 * variance)) ** 2, motion_system

    return lax.scan(fit_tone_curve, weights, length=_TONE_CURVE_ITERATIONS)[1][-1]
