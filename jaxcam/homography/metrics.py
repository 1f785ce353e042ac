"""Errors of an estimated homography, in pixels, and of its mask."""

import numpy as np
from jaxtyping import Float

from jaxcam.homography.config import ShapeHW
from jaxcam.homography.result import Matrix

Points = Float[np.ndarray, "n 2"]

_SCORED_POINT_COUNT = 6
_GRID_SIZE = 64


def compute_point_matching_error(
    b_from_a: Matrix, matches: Float[np.ndarray, "points 2 2"], shape_hw: ShapeHW
) -> float:
    """Returns CA-Unsupervised's error by HomoGAN's rule: the first six points, from a to b only.

    As in HomoGAN's scorer, each point moves by the flow of the pixel that contains it.
    """
    a_xy, b_xy = matches[:_SCORED_POINT_COUNT].swapaxes(0, 1)
    pixel_xy = np.floor(a_xy)
    flow_xy = _transform_points(b_from_a, pixel_xy) - pixel_xy
    return _compute_mean_distance(a_xy + flow_xy, b_xy, shape_hw)


def compute_transfer_error(
    b_from_a: Matrix, expected: Matrix, a_hw: ShapeHW, b_hw: ShapeHW
) -> float:
    """Returns the mean distance between both mappings, over the part of a that is visible in b.

    It is NaN if `expected` maps no part of a into b.
    """
    axes = (np.linspace(0, side - 1, _GRID_SIZE) for side in a_hw[::-1])
    a_xy = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    b_xy = _transform_points(expected, a_xy)
    is_visible = ((b_xy >= -0.5) & (b_xy <= np.subtract(b_hw[::-1], 0.5))).all(axis=1)
    if not is_visible.any():
        return np.nan
    actual_xy = _transform_points(b_from_a, a_xy[is_visible])
    return _compute_mean_distance(actual_xy, b_xy[is_visible], b_hw)


def compute_mask_iou(mask: Float[np.ndarray, "h w"], expected: Float[np.ndarray, "h w"]) -> float:
    """Returns the intersection over union of both masks, thresholded at 0.5."""
    mask, expected = mask > 0.5, expected > 0.5
    union = np.count_nonzero(mask | expected)
    return float(np.count_nonzero(mask & expected) / union) if union else 1.0


def _transform_points(matrix: Matrix, xy: Points) -> Points:
    with np.errstate(divide="ignore", invalid="ignore"):
        xyw = xy @ matrix[:, :2].T + matrix[:, 2]
        return xyw[:, :2] / xyw[:, 2:]


def _compute_mean_distance(actual: Points, expected: Points, shape_hw: ShapeHW) -> float:
    # Capped at the diagonal, because one degenerate matrix would make every mean infinite.
    return float(np.fmin(np.linalg.norm(actual - expected, axis=1), np.hypot(*shape_hw)).mean())
