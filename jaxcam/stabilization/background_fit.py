"""Fits a smooth field to the majority of a frame's cells, by iteratively reweighted least squares.

A field's terms are products of a polynomial in u and one in v, so every sum over cells is computed
one axis at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxcam.geometry import fields
from jaxcam.ops.platforms import repeat_step
from jaxcam.ops.taps import sum_terms

_AFFINE_ITERATIONS = 4
_FULL_ITERATIONS = 2
_MIN_RESIDUAL_SCALE_PX = 0.03
_OUTLIER_THRESHOLD = 2.0
# The prior's standard deviation for a term of each total degree.
_PRIOR_STD_PX = np.array([100.0, 0.5, 0.1, 0.04, 0.025, 0.015, 0.01, 0.007, 0.005, 0.004, 0.003])
_CELL_NOISE_PX = 0.08
_PRIOR_PRECISIONS = ((_CELL_NOISE_PX / _PRIOR_STD_PX) ** 2).astype(np.float32)
_DEGREE_SUMS = np.indices([fields.AXIS_DEGREE + 1] * 2).sum(axis=0)


class BackgroundFit(NamedTuple):
    coefficients: Float[Array, "terms 2"]
    membership: Float[Array, "rows columns"]
    """From 1 for a cell that follows the field to 0 for an outlier."""
    residual_xy: Float[Array, "2 rows columns"]


def select_dominant_layer(
    vectors_xy: Float[Array, "2 rows columns"],
    weight_xy: Float[Array, "2 rows columns"],
    membership: Float[Array, "rows columns"],
) -> Float[Array, "rows columns"]:
    """Returns the membership in an affine fit. A flexible field would also fit a moving subject.

    `vectors_xy` is in pixels, and `weight_xy` is each component's weight before reweighting.
    """
    uv = fields.compute_cell_centres(*vectors_xy.shape[1:])

    def run_iteration(membership: Array) -> Array:
        residual_xy = _fit_affine(vectors_xy, weight_xy * membership[None], uv)
        return _compute_membership(residual_xy, weight_xy)

    return repeat_step(run_iteration, membership, _AFFINE_ITERATIONS)


def fit_background_field(
    vectors_xy: Float[Array, "2 rows columns"],
    weight_xy: Float[Array, "2 rows columns"],
    membership: Float[Array, "rows columns"],
) -> BackgroundFit:
    """Fits the full field, starting from the affine layer that is nearest to `membership`."""
    uv = fields.compute_cell_centres(*vectors_xy.shape[1:])

    def run_iteration(fit: BackgroundFit) -> BackgroundFit:
        solution, residual_xy = _fit_polynomial(vectors_xy, weight_xy * fit.membership[None], uv)
        return BackgroundFit(solution, _compute_membership(residual_xy, weight_xy), residual_xy)

    zeros = jnp.zeros((2, *_DEGREE_SUMS.shape), jnp.float32)
    start = BackgroundFit(
        zeros, select_dominant_layer(vectors_xy, weight_xy, membership), vectors_xy
    )
    fit = repeat_step(run_iteration, start, _FULL_ITERATIONS)
    return fit._replace(coefficients=fit.coefficients[:, *fields.DEGREES_UV.T].T)


def compute_squared_length(
    vectors_xy: Float[Array, "*pairs 2 rows columns"],
    weight_xy: Float[Array, "*pairs 2 rows columns"],
) -> Float[Array, "*pairs rows columns"]:
    """Returns the squared length, in which a component counts by its share of `weight_xy`."""
    weighted, weight = (
        sum_terms(jnp.unstack(x, axis=-3)) for x in (weight_xy * vectors_xy**2, weight_xy)
    )
    return 2 * weighted / (weight + 1e-9)


def _fit_affine(vectors_xy: Array, weight_xy: Array, uv: np.ndarray) -> Array:
    """Returns the residual. Cramer's rule takes one kernel, and a library solver four."""
    basis = fields.evaluate_basis(uv)[..., : fields.AFFINE_TERM_COUNT].astype(np.float32)
    sums = _sum_moments("kxrc,rcab->kxab", vectors_xy, weight_xy, _compute_outer_products(basis))
    prior = np.diag(_PRIOR_PRECISIONS[fields.DEGREES[: fields.AFFINE_TERM_COUNT]])
    rows, moments = jnp.unstack(sums[0] + prior[None], axis=1), sums[1, :, :, 0]
    adjugate = [jnp.cross(rows[(i + 1) % 3], rows[(i + 2) % 3]) for i in range(3)]
    determinant = sum_terms(jnp.unstack(rows[0] * adjugate[0], axis=1))
    solution = sum_terms([column * moments[:, i, None] for i, column in enumerate(adjugate)])
    solution = (solution / determinant[:, None])[:, None, None]
    return vectors_xy - sum_terms([solution[..., i] * basis[None, ..., i] for i in range(3)])


def _fit_polynomial(vectors_xy: Array, weight_xy: Array, uv: np.ndarray) -> tuple[Array, Array]:
    """Returns coefficients, indexed by [component, degree in u, degree in v], and the residual."""
    basis_u, basis_v = (
        fields.evaluate_polynomials(positions).astype(np.float32)
        for positions in (uv[0, :, 0], uv[:, 0, 1])
    )
    products = map(_compute_outer_products, (basis_u, basis_v))
    sums = _sum_moments("kxrc,cab,rde->kxadbe", vectors_xy, weight_xy, *products)
    gram, moments = sums.reshape(2, 2, fields.TERM_COUNT, fields.TERM_COUNT)
    prior = np.diag(_PRIOR_PRECISIONS[_DEGREE_SUMS.ravel()])
    solution = _solve_positive_definite(gram + prior[None], moments[..., 0])
    solution = solution.reshape(2, *_DEGREE_SUMS.shape)
    fitted_xy = jnp.einsum("xad,ca,rd->xrc", solution, basis_u, basis_v, precision="highest")
    return solution, vectors_xy - fitted_xy


def _sum_moments(
    subscripts: str, vectors_xy: Array, weight_xy: Array, *products: np.ndarray
) -> Array:
    """Sums both sides of the normal equations at once.

    Index 0 of the result is the Gram matrix. The first term is the constant 1, so the right-hand
    side is the first column at index 1.
    """
    weighted = jnp.stack([weight_xy, weight_xy * vectors_xy])
    return jnp.einsum(subscripts, weighted, *products, precision="highest")


def _compute_outer_products(basis: np.ndarray) -> np.ndarray:
    return basis[..., :, None] * basis[..., None, :]


@jax.vmap
def _solve_positive_definite(matrix: Array, vector: Array) -> Array:
    return cho_solve((jnp.linalg.cholesky(matrix, symmetrize_input=False), True), vector)


def _compute_membership(residual_xy: Array, weight_xy: Array) -> Float[Array, "rows columns"]:
    """Returns Geman-McClure weights, at a scale that is estimated from the residuals."""
    weight = weight_xy[0] + weight_xy[1] + 1e-9
    squared = compute_squared_length(residual_xy, weight_xy)
    # A geometric mean is about as robust as a median, and needs no sort.
    scale = jnp.exp((weight * jnp.log(squared + _MIN_RESIDUAL_SCALE_PX**2)).sum() / weight.sum())
    return 1 / (1 + squared / (_OUTLIER_THRESHOLD**2 * scale)) ** 2
