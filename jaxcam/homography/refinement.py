"""Refines a homography to a fraction of a pixel, on the plane that covers the largest area.

Cells are tracked independently, the dominant plane among them is selected, and its homography is
fitted to the pixels.
"""

import math
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import (
    add_identity,
    build_pixels_from_uv,
    build_resize_matrix,
    compose_homographies,
)
from jaxcam.homography.cells import Template
from jaxcam.homography.confidence import compute_confidence, get_tolerance_px
from jaxcam.homography.config import ShapeHW
from jaxcam.homography.consensus import (
    blur_fields,
    compute_cell_areas,
    compute_inlier_weights,
    find_dominant_plane,
)
from jaxcam.homography.evidence import Evidence, Support, measure_evidence
from jaxcam.homography.fitting import fit_to_pixels
from jaxcam.homography.information import Information
from jaxcam.homography.phase_correlation import find_peaks
from jaxcam.homography.pyramid import CellGrid, Levels, build_cell_grids, resize_field
from jaxcam.homography.tracking import track_cells

# Model error, in the level's pixels. With a larger one, a blend of two planes would be selected.
_SELECTION_SIGMA = 0.03
# The selected plane's inliers allow more, because no real scene is flat.
_INLIER_SIGMA = 0.08
_CHI_SQUARE_TOLERANCE = 12.0
_PRIOR_MASK_WEIGHT = 0.05
_MASK_SIGMA_CELLS = 0.7
# Noise reaches about 4.5 standard deviations, and `Evidence` has the logarithm of 1 + that.
_MIN_SECONDARY_PEAK = math.log(1 + 5)
_MIN_REPETITIVE_PEAK = math.log(1 + 11)


class Initialization(NamedTuple):
    matrix: Float[Array | np.ndarray, "*batch 3 3"]
    """In the pixels of `mask`, which spans the image at any resolution."""
    mask: Float[Array | np.ndarray, "*batch h w"]
    """Seeds one hypothesis, and fills the result where no cell is tracked.

    It does not weight the selection: a network that followed the foreground masks out the plane.
    """
    source_from_pixels: Float[Array | np.ndarray, "*batch 3 3"]
    """If the second image was warped from another, maps its pixels to that source.

    The source spans -1 to 1 on both axes, and cells that map outside it are ignored. Without a
    warp, every pixel maps to 0.
    """


class Refinement(NamedTuple):
    matrix: Float[Array, "*batch 3 3"]
    mask: Float[Array, "*batch rows columns"]
    confidence: Float[Array, "*batch"]
    evidence: Evidence
    plane_area: Float[Array, "*batch"]
    """The inliers' fraction of the trackable area."""
    secondary_shift: Float[Array, "*batch 2"]
    """The translation, in the reference's pixels, that best matches what `matrix` does not."""

    def has_secondary_motion(self) -> bool:
        """Returns whether `secondary_shift` is more than noise, for one pair on the host."""
        return bool(self.evidence.displaced_peak > _MIN_SECONDARY_PEAK)

    def is_repetitive(self) -> bool:
        return bool(self.evidence.repeated_peak > _MIN_REPETITIVE_PEAK)

    def build_secondary_translation(self) -> np.ndarray:
        x, y = self.secondary_shift
        return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def refine_homography(
    templates: Levels[Template], pyramid: Levels[Array], initial: Initialization, shape_hw: ShapeHW
) -> Refinement:
    """Aligns the second image's `pyramid` to the reference's `templates`, both of `shape_hw`."""
    grids, pixels_from_uv = build_cell_grids(shape_hw), build_pixels_from_uv(*shape_hw)
    mask_from_uv = build_resize_matrix(shape_hw, initial.mask.shape) @ pixels_from_uv
    matrix = compose_homographies(np.linalg.inv(mask_from_uv), initial.matrix, mask_from_uv)
    source_from_uv = compose_homographies(initial.source_from_pixels, pixels_from_uv)
    tracking_levels = templates.tracking, grids.tracking, pyramid.tracking
    offsets, tracked = track_cells(*tracking_levels, matrix, source_from_uv)
    template, grid, plane = last_level = jax.tree.map(itemgetter(-1), tracking_levels)

    reliability = tracked.in_bounds * jnp.clip(tracked.correlation, 0, 1) ** 2
    area = compute_cell_areas(reliability)
    prior_mask = resize_field(initial.mask, area.shape)
    information = tracked.information.add_noise(_SELECTION_SIGMA * grid.pixel_size)
    information = Information(*(reliability * element for element in information))
    delta, residuals, secondary_weights = find_dominant_plane(
        grid, offsets, information, area, prior_mask
    )
    information = tracked.information.add_noise(_INLIER_SIGMA * grid.pixel_size)
    chi_square = information.compute_chi_square(*residuals)

    levels = [last_level]
    if pyramid.fine is not None:
        levels.append((templates.fine, grids.fine, pyramid.fine))
    matrix = compose_homographies(matrix, add_identity(delta))
    cell_weights = 1 / (1 + chi_square / _CHI_SQUARE_TOLERANCE) ** 2
    matrix, fit = fit_to_pixels(levels, matrix, cell_weights, source_from_uv)

    inlier_weights = compute_inlier_weights(chi_square)
    support = Support(reliability, chi_square, inlier_weights, secondary_weights)
    peaks = find_peaks(template, grid, plane, matrix, fit.comparison.in_bounds)
    uv_px = float(pixels_from_uv[0, 0])
    tolerance_uv = get_tolerance_px(shape_hw) / uv_px
    total_matrix = compose_homographies(_build_prior_warp(grid, source_from_uv), matrix)
    evidence = measure_evidence(
        grid, template.statistics, support, fit, peaks, total_matrix, tolerance_uv
    )
    fields = jnp.stack([reliability, reliability * inlier_weights])
    density, inlier_density = blur_fields(fields, _MASK_SIGMA_CELLS)
    mask = (inlier_density + _PRIOR_MASK_WEIGHT * prior_mask) / (density + _PRIOR_MASK_WEIGHT)
    matrix = compose_homographies(pixels_from_uv, matrix, np.linalg.inv(pixels_from_uv))
    mask *= tracked.in_bounds
    confidence = compute_confidence(evidence)
    plane_area = (inlier_weights * area).sum() / (area.sum() + 1e-9)
    return Refinement(matrix, mask, confidence, evidence, plane_area, uv_px * peaks.shift_uv)


def _build_prior_warp(grid: CellGrid, source_from_uv: Array) -> Array:
    """Returns the mapping from the second image to the one that it was warped from, in `uv`."""
    extent = np.append(grid.extent_uv, np.float32(1))[:, None]
    is_warped = abs(source_from_uv[:2]).sum() > 0
    return jnp.where(is_warped, extent * source_from_uv, np.eye(3, dtype=np.float32))
