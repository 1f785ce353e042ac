"""Smooth vector fields over a frame, as coefficients of two-dimensional Legendre polynomials.

Positions are `uv`, from -1 to 1 between the frame's outer edges. The basis is orthonormal over
the frame, so a coefficient is the RMS displacement that its term causes. Terms are ordered by
total degree: the first three make an affine motion, the first six a homography to first order.
"""

import numpy as np
from jaxtyping import Float
from numpy.polynomial import legendre

AXIS_DEGREE = 5
DEGREES_UV = np.array(
    sorted(np.ndindex(AXIS_DEGREE + 1, AXIS_DEGREE + 1), key=lambda pair: (sum(pair), pair[1]))
)
DEGREES = DEGREES_UV.sum(axis=1)
TERM_COUNT = len(DEGREES)
AFFINE_TERM_COUNT = 3

_NORMS = np.sqrt(2 * np.arange(AXIS_DEGREE + 1) + 1)
_DERIVATIVE = legendre.legder(np.diag(_NORMS))

POLYNOMIALS_FROM_POWERS = np.stack(
    [np.pad(legendre.leg2poly(row), (0, AXIS_DEGREE - i)) for i, row in enumerate(np.diag(_NORMS))],
    axis=1,
)
"""A position's powers from 0 to `AXIS_DEGREE`, times this, equal `evaluate_polynomials`."""


def evaluate_polynomials(
    positions: Float[np.ndarray, "*points"],
) -> Float[np.ndarray, "*points degrees"]:
    """Returns the 1D basis at `positions`. A 2D term is the product of those in `DEGREES_UV`."""
    return legendre.legvander(positions, AXIS_DEGREE) * _NORMS


def evaluate_basis(uv: Float[np.ndarray, "*points 2"]) -> Float[np.ndarray, "*points terms"]:
    """Returns each term's value at `uv`. Times [terms, 2] coefficients, that is the field."""
    values = evaluate_polynomials(uv)
    return _multiply_factors(values[..., 0, :], values[..., 1, :])


def evaluate_basis_gradients(
    uv: Float[np.ndarray, "*points 2"],
) -> Float[np.ndarray, "2 *points terms"]:
    """Returns each term's derivatives along u and along v, at `uv`."""
    values = evaluate_polynomials(uv)
    derivatives = legendre.legvander(uv, AXIS_DEGREE - 1) @ _DERIVATIVE
    along_u = _multiply_factors(derivatives[..., 0, :], values[..., 1, :])
    return np.stack([along_u, _multiply_factors(values[..., 0, :], derivatives[..., 1, :])])


def build_quadrature(
    side: int = AXIS_DEGREE + 1,
) -> tuple[Float[np.ndarray, "nodes 2"], Float[np.ndarray, "terms nodes"]]:
    """Returns `side` x `side` Gauss-Legendre nodes, and the matrix from values to coefficients.

    With a larger `side`, the matrix gives the least-squares fit to motion of a higher degree.
    """
    positions, weights = legendre.leggauss(side)
    uv = build_grid(positions, positions).reshape(-1, 2)
    return uv, evaluate_basis(uv).T * np.outer(weights, weights).ravel() / 4


def build_grid(
    u: Float[np.ndarray, "columns"], v: Float[np.ndarray, "rows"]
) -> Float[np.ndarray, "rows columns 2"]:
    """Returns the Cartesian product of `u` and `v`, as (u, v) points."""
    return np.stack(np.meshgrid(u, v), axis=-1)


def compute_cell_centres(rows: int, columns: int) -> Float[np.ndarray, "rows columns 2"]:
    """Returns the `uv` centres of `rows` x `columns` equal cells that tile the frame."""
    return build_grid(*((2 * np.arange(count) + 1) / count - 1 for count in (columns, rows)))


def _multiply_factors(along_u: np.ndarray, along_v: np.ndarray) -> np.ndarray:
    return along_u[..., DEGREES_UV[:, 0]] * along_v[..., DEGREES_UV[:, 1]]
