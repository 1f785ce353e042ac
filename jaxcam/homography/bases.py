"""The eight orthogonal flow bases whose weighted sum approximates a homography.

A weight is the peak displacement of its basis, in pixels.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import build_pixels_from_uv, compose_homographies, fit_homography
from jaxcam.homography.config import ShapeHW
from jaxcam.ops.grids import FeatureMap

_FIT_GRID_HW = 24, 32


def evaluate_bases(
    xy: Float[np.ndarray, "*points 2"], shape_hw: ShapeHW
) -> Float[np.ndarray, "*points 2 8"]:
    """Returns the bases of an image of `shape_hw` at the points `xy`."""
    monomials = _build_monomial_fields(*np.moveaxis(xy, -1, 0) / max(shape_hw))
    return (monomials @ _compute_orthogonalization(shape_hw)).astype(np.float32)


def compute_flow(
    weights: Float[Array, "n 8"], shape_hw: ShapeHW, stride: int = 1, *, align_corners: bool = False
) -> FeatureMap:
    """Returns the flow at every `stride`th pixel, in units of `stride` pixels.

    With `align_corners`, as many samples are spaced evenly from the first pixel to the last.
    """
    last_offset = 1 if align_corners else stride
    y, x = (
        np.linspace(0, (side - last_offset) / max(shape_hw), side // stride, dtype=np.float32)
        for side in shape_hw
    )
    y, x = y[None, :, None], x[None, None]
    orthogonalization = (_compute_orthogonalization(shape_hw).T / stride).astype(np.float32)
    # The coefficients of `_build_monomial_fields`, which spare a dense table of the bases.
    c = jnp.unstack(jnp.matmul(weights, orthogonalization, precision="highest").T[..., None, None])
    perspective = c[6] * x + c[7] * y
    flow_x = (c[0] + perspective) * x + (c[1] * y + c[2])
    flow_y = (c[4] + perspective) * y + (c[3] * x + c[5])
    return jnp.stack([flow_x, flow_y], axis=-1)


def fit_matrices(weights: Float[Array, "n 8"], shape_hw: ShapeHW) -> Float[Array, "n 3 3"]:
    """Returns the least-squares homography of each flow, in pixels."""
    y, x = map(np.linspace, (0, 0), np.subtract(shape_hw, 1), _FIT_GRID_HW)
    xy = np.dstack(np.meshgrid(x, y)).reshape(-1, 2)
    pixels_from_uv = build_pixels_from_uv(*shape_hw)
    radius = float(pixels_from_uv[0, 0])
    uv = ((xy - pixels_from_uv[:2, 2]) / radius).astype(np.float32)

    def fit_matrix(weights: Array) -> Array:
        flow_uv = jnp.matmul(evaluate_bases(xy, shape_hw) / radius, weights, precision="highest")
        matrix = fit_homography(uv, uv + flow_uv)
        return compose_homographies(pixels_from_uv, matrix, np.linalg.inv(pixels_from_uv))

    return jax.vmap(fit_matrix)(weights)


def _build_monomial_fields(x: np.ndarray, y: np.ndarray) -> Float[np.ndarray, "*points 2 8"]:
    one, zero = np.ones_like(x), np.zeros_like(x)
    x_terms = x, y, one, zero, zero, zero, x * x, x * y
    y_terms = zero, zero, zero, x, y, one, x * y, y * y
    return np.stack(x_terms + y_terms, axis=-1).reshape(*x.shape, 2, 8)


@cache
def _compute_orthogonalization(shape_hw: ShapeHW) -> Float[np.ndarray, "8 8"]:
    """Maps weights to monomial coefficients. The signs are those of the authors' QR."""
    y, x = np.indices(shape_hw) / max(shape_hw)
    fields = _build_monomial_fields(x, y).reshape(-1, 8)
    transform = -np.linalg.inv(np.linalg.cholesky(fields.T @ fields).T)
    return transform / abs(fields @ transform).max(axis=0)
