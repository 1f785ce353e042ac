"""Finds the homography that explains the largest area of tracked cells."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import build_dlt_equations, solve_positive_definite
from jaxcam.homography.cells import Vectors
from jaxcam.homography.information import Information
from jaxcam.homography.pyramid import CellGrid, Field

_SEED_SPACING_UV = 0.3
# In each iteration, a hypothesis fits a wider radius around its seed, with a tighter tolerance.
_RADII_UV = 0.15, 0.15, 0.2, 0.3, 0.5, 1, 9, 9
_CHI_SQUARE_TOLERANCES = 1e4, 100, 20, 10, 10, 10, 6, 6
_DENSITY_SIGMA_CELLS = 2.0
# Of the eight terms of a hypothesis, which a few cells do not determine.
_PRIOR_PRECISION = np.array([1, 1, 0.01, 1, 1, 0.01, 4, 4], np.float32) / 0.02**2


def find_dominant_plane(
    grid: CellGrid, offsets: Vectors, information: Information, area: Field, prior_mask: Field
) -> tuple[Float[Array, "8"], Vectors, Field]:
    """Grows hypotheses from a lattice of seeds and from `prior_mask`, and selects one by `area`.

    Returns it as the argument of `add_identity`, the residual of each cell's offset, and the inlier
    weights of the hypothesis that explains the most of the remaining area.
    """
    centres, offsets = grid.centre_uv.reshape(2, -1).T, offsets.reshape(2, -1)
    information = information.flatten_cells()
    equations = build_dlt_equations(centres, centres + offsets.T)
    equations_x, equations_y = equations[:, 0].T, equations[:, 1].T
    weighted_x, weighted_y = information.multiply_vector(
        jnp.vstack([equations_x, offsets[0]]), jnp.vstack([equations_y, offsets[1]])
    )
    cell_systems = equations_x[:, None] * weighted_x[None] + equations_y[:, None] * weighted_y[None]
    cell_systems = cell_systems.reshape(8 * 9, -1).T

    def compute_residuals(deltas: Float[Array, "k 8"]) -> tuple[Array, Array]:
        x = offsets[:1] - jnp.matmul(deltas, equations_x, precision="highest")
        return x, offsets[1:] - jnp.matmul(deltas, equations_y, precision="highest")

    seed_counts = np.ceil(np.ptp(centres, axis=0) / _SEED_SPACING_UV).astype(int) + 1
    axes = map(np.linspace, 0.9 * centres.min(axis=0), 0.9 * centres.max(axis=0), seed_counts)
    seeds = np.dstack(np.meshgrid(*axes)).reshape(-1, 1, 2)
    seed_distances = ((seeds - centres[None]) ** 2).sum(axis=-1).astype(np.float32)
    squared_distances = jnp.vstack([seed_distances, (1 - prior_mask.ravel()) ** 2])

    def refit_hypotheses(deltas: Array, schedule: Float[Array, "2"]) -> tuple[Array, None]:
        radius, tolerance = schedule
        chi_square = information.compute_chi_square(*compute_residuals(deltas))
        weights = ((1 + squared_distances / radius**2) * (1 + chi_square / tolerance)) ** -2
        weights *= squared_distances < (3 * radius) ** 2
        systems = jnp.matmul(weights, cell_systems, precision="highest").reshape(-1, 8, 9)
        normal = systems[..., :8] + np.diag(_PRIOR_PRECISION)[None]
        return solve_positive_definite(normal, systems[..., 8:])[..., 0], None

    schedule = jnp.asarray(np.array([_RADII_UV, _CHI_SQUARE_TOLERANCES], np.float32).T)
    deltas = jnp.broadcast_to(0 * offsets[0, 0], (len(squared_distances), 8))
    deltas, _ = lax.scan(refit_hypotheses, deltas, schedule)
    residuals = compute_residuals(deltas)
    inlier_weights = compute_inlier_weights(information.compute_chi_square(*residuals))
    best = (inlier_weights * area.reshape(1, -1)).sum(axis=1).argmax()
    remaining_area = (1 - inlier_weights[best]) * area.ravel()
    secondary = (inlier_weights * remaining_area[None]).sum(axis=1).argmax()
    best_residuals = jnp.stack(residuals, axis=1)[best].reshape(2, *area.shape)
    return deltas[best], best_residuals, inlier_weights[secondary].reshape(area.shape)


def compute_inlier_weights(chi_square: Array) -> Array:
    """Returns a soft inlier indicator, from 1 for a perfect fit down to 0."""
    return 1 / (1 + (chi_square / _CHI_SQUARE_TOLERANCES[-1]) ** 2)


def compute_cell_areas(reliability: Field) -> Field:
    """Returns the area that each cell represents, so that sparse texture counts like dense."""
    density = blur_fields(reliability, _DENSITY_SIGMA_CELLS)
    return reliability * blur_fields(1 / (density + 1e-2), _DENSITY_SIGMA_CELLS)


def blur_fields(
    fields: Float[Array, "*k rows columns"], sigma_cells: float, *, normalize: bool = False
) -> Array:
    """Applies a Gaussian blur with zero padding. `normalize` compensates for that at the edges."""
    distances = (np.subtract(*np.indices((size, size))) / sigma_cells for size in fields.shape[-2:])
    kernel_y, kernel_x = (
        (np.exp(-0.5 * distance**2) / (np.sqrt(2 * np.pi) * sigma_cells)).astype(np.float32)
        for distance in distances
    )
    if normalize:
        kernel_y, kernel_x = (
            kernel_y / kernel_y.sum(axis=1)[:, None],
            kernel_x / kernel_x.sum(axis=0),
        )
    return jnp.einsum("ij,...jk,kl->...il", kernel_y, fields, kernel_x, precision="highest")
