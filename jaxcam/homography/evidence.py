"""Measures how well the overlap of two images supports a homography.

Every measure is taken over the overlap alone, and blank cells count neither for nor against.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import project_points, solve_positive_definite
from jaxcam.homography.cells import CellStatistics
from jaxcam.homography.consensus import blur_fields
from jaxcam.homography.fitting import MODEL_SIGMA, FitStep, build_jacobians, sum_outer_products
from jaxcam.homography.information import Information
from jaxcam.homography.phase_correlation import Peaks
from jaxcam.homography.pyramid import CellGrid, Field

Score = Float[Array, "*batch"]

# Noise of any strength gives a cell an information of about 2 a square pixel, and by chance more.
_NOISE_INFORMATION = 4.0
# The ratio of a cell's variance to the noise's at which it counts as half textured.
_TEXTURE_RATIO = 10.0
# Noise-free images have almost no misfit, which is no evidence that they determine the matrix.
_MIN_MISFIT = -1.0
# The mean displacement, in multiples of the tolerance, at which `motion` is one half.
_MOTION_TOLERANCES = 4.0


class Evidence(NamedTuple):
    """Logarithms of lengths and heights, and log odds of fractions and correlations."""

    standard_error: Score
    """Of a mapped point in the overlap, in units of the tolerated error."""
    misfit: Score
    """The inliers' chi-square, which parallax and lens distortion raise."""
    inlier_fraction: Score
    """Of the cells that were tracked well."""
    secondary_ratio: Score
    """The second plane's size, relative to the selected one's."""
    inlier_correlation: Score
    scene_correlation: Score
    """Of the whole overlap: the better of its textured cells' and of its cells' mean intensities'.

    Noise lowers the first, and a change of lighting the second.
    """
    contradiction: Score
    """The fraction of the overlap that has texture above the noise, and does not match."""
    aligned_peak: Score
    repeated_peak: Score
    displaced_peak: Score
    motion: Score
    """From 0 near the identity, where a shared caption or border would match, to 1."""


class Support(NamedTuple):
    """What tracking and the consensus found in each cell."""

    reliability: Field
    chi_square: Field
    inlier_weights: Field
    secondary_weights: Field


def measure_evidence(
    grid: CellGrid,
    statistics: CellStatistics,
    support: Support,
    fit: FitStep,
    peaks: Peaks,
    total_matrix: Array,
    tolerance_uv: float,
) -> Evidence:
    """`statistics` are the reference's, on the level of `grid`.

    `total_matrix` maps the reference to the second image before any warp, in `uv`.
    """
    correlation, in_bounds = fit.comparison.correlation, fit.comparison.in_bounds
    reliability, chi_square, inliers, secondary_inliers = support
    variance = statistics.covariances[-1]
    variances = jnp.maximum(jnp.stack([variance, fit.comparison.variance]), 1e-9)
    means = statistics.means[2:] + jnp.stack([0 * fit.mean_error, fit.mean_error])

    residuals = jnp.log(variances * jnp.clip(1 - correlation, 1e-3, 1)[None])
    noise = jnp.exp(_compute_mean(residuals, fit.weights))
    flattest = 1 / (_compute_mean(1 / (variances + 1e-6), in_bounds) + 1e-9)
    overlap_density, match_density = blur_fields(
        jnp.stack([in_bounds, in_bounds * correlation]), 0.7
    )
    mismatch = jnp.clip(1 - match_density / (overlap_density + 1e-6), 0, 1) ** 2
    textured_correlation = _compute_mean(
        correlation, in_bounds * _detect_texture(variances, flattest)
    )
    inlier_fraction = _compute_mean(inliers, reliability**3)
    secondary_fraction = _compute_mean(secondary_inliers * (1 - inliers), reliability**3)
    offsets = jnp.stack(project_points(total_matrix, *grid.centre_uv)) - grid.centre_uv
    distance = _compute_mean(abs(offsets).clip(max=1).max(axis=0), in_bounds)
    return Evidence(
        standard_error=_compute_log(_compute_standard_error(grid, fit) / tolerance_uv, 0.03),
        misfit=_compute_log(
            _compute_mean(jnp.log1p(chi_square.clip(0)), inliers * reliability), 0.01
        ).clip(_MIN_MISFIT),
        inlier_fraction=_compute_log_odds(inlier_fraction, 0.02),
        secondary_ratio=_compute_log(secondary_fraction / (inlier_fraction + 1e-3), 0.05),
        inlier_correlation=_compute_log_odds(
            _compute_mean(correlation, in_bounds * inliers), 0.005
        ),
        scene_correlation=jnp.maximum(
            _compute_log_odds(textured_correlation, 0.02),
            _compute_log_odds(_correlate_means(means, in_bounds), 0.005),
        ),
        contradiction=_compute_log(
            _compute_mean(mismatch * _detect_texture(variances, noise), in_bounds), 0.01
        ),
        aligned_peak=_compute_log(peaks.aligned, 1),
        repeated_peak=_compute_log(peaks.repeated, 1),
        displaced_peak=_compute_log(peaks.displaced, 1),
        motion=1 - 1 / (1 + (distance / (_MOTION_TOLERANCES * tolerance_uv)) ** 4),
    )


def _compute_standard_error(grid: CellGrid, fit: FitStep) -> Float[Array, ""]:
    """Returns the RMS uncertainty of a mapped point over the overlap, in `uv`."""
    signal = fit.comparison.information.reduce_eigenvalues(_NOISE_INFORMATION / grid.pixel_size**2)
    signal = signal.add_noise(MODEL_SIGMA * grid.pixel_size)
    information = Information(*(fit.weights * element for element in signal)).flatten_cells()
    jacobians = build_jacobians(grid)
    jacobian = jnp.hstack(jacobians)
    normal = sum_outer_products(jacobian, jnp.hstack(information.multiply_vector(*jacobians)))
    overlap = jnp.tile(fit.comparison.in_bounds.reshape(1, -1) + 1e-4, 2)
    moments = sum_outer_products(overlap * jacobian, jacobian) * (2 / overlap.sum())
    identity = np.eye(8, dtype=np.float32)
    ridge = 3e-7 * (normal * identity).sum() + 1
    solution = solve_positive_definite(normal + ridge * identity, moments)
    return jnp.sqrt(abs((solution * identity).sum()))


def _correlate_means(means: Float[Array, "2 rows columns"], in_bounds: Field) -> Float[Array, ""]:
    """Returns the mean local correlation of both images' high-pass filtered cell `means`."""
    blurred = blur_fields(jnp.concatenate([in_bounds[None], in_bounds[None] * means]), 2.0)
    detail = in_bounds[None] * (means - blurred[1:] / (blurred[:1] + 1e-6))
    a, b = detail / (jnp.sqrt(_compute_mean(detail**2, in_bounds) + 1e-12)[:, None, None])
    product, energy = blur_fields(jnp.stack([2 * a * b, a * a + b * b]), 1.0)
    return _compute_mean(product / (energy + 1e-6), in_bounds)


def _detect_texture(variances: Float[Array, "2 rows columns"], noise: Float[Array, "2"]) -> Field:
    """Returns nearly 1 where either image's variance is far above its `noise`, and else 0."""
    ratio = (variances / noise[:, None, None]).max(axis=0) / _TEXTURE_RATIO
    return 1 - 1 / (1 + ratio**2)


def _compute_mean(values: Float[Array, "*k rows columns"], weights: Field) -> Float[Array, "*k"]:
    weighted = values * jnp.broadcast_to(weights, values.shape)
    return weighted.sum(axis=(-2, -1)) / (weights.sum() + 1e-9)


def _compute_log(value: Array, offset: float) -> Array:
    return jnp.log(jnp.maximum(value, 0) + offset)


def _compute_log_odds(value: Array, offset: float) -> Array:
    return _compute_log(value, offset) - _compute_log(1 - value, offset)
