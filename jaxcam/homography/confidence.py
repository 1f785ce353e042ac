"""Converts evidence into the probability that a homography is accurate.

An accurate matrix meets four conditions, each of which has a logistic model. Their product is the
confidence, so that no amount of evidence for one condition makes up for another.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxcam.homography.config import ShapeHW
from jaxcam.homography.evidence import Evidence, Score
from jaxcam.homography.metrics import compute_transfer_error
from jaxcam.homography.pyramid import build_cell_grids

Coefficients = dict[str, dict[str, float]]
"""For each condition, a "bias" and the weights of some fields of `Evidence`."""

# Printed by `python -m benchmarks.alignment_confidence fit`.
COEFFICIENTS: Coefficients = {
    "dominant": {"bias": -0.86, "inlier_correlation": 1.2, "secondary_ratio": -2.39},
    "precise": {"bias": -1.56, "inlier_fraction": 1.13, "misfit": -7.19, "standard_error": -1.63},
    "related": {
        "bias": -2.76,
        "contradiction": -1.34,
        "inlier_correlation": 2.35,
        "scene_correlation": 2.8,
    },
    "unique": {
        "aligned_peak": 2.94,
        "bias": 12.39,
        "displaced_peak": -2.06,
        "repeated_peak": -6.41,
    },
}

# Unrelated images match well only through a shared caption or border, which does not move. This
# prior is not fitted: the fit takes every pair to be static, which is the conservative case.
_MOTION_LOG_ODDS = 2.5
# A standard error of twice the tolerance halves the confidence, however well the images match. The
# fit cannot learn this for noise-free images, of which it has none.
_MAX_STANDARD_ERROR, _STANDARD_ERROR_SLOPE = math.log(2), 4.0

_TOLERANCE_PX = 1.5
# The tolerance grows with an image's tracking stride, from this stride on.
_TOLERANCE_STRIDE = 2


def compute_confidence(evidence: Evidence, coefficients: Coefficients = COEFFICIENTS) -> Score:
    """Returns the probability that the mean error over the overlap is within `get_tolerance_px`."""
    terms = {"bias": 1, **evidence._asdict()}
    logits = {
        condition: sum(weight * terms[name] for name, weight in weights.items())
        for condition, weights in coefficients.items()
    }
    logits["related"] += _MOTION_LOG_ODDS * evidence.motion
    logits["determined"] = _STANDARD_ERROR_SLOPE * (_MAX_STANDARD_ERROR - evidence.standard_error)
    return jax.nn.sigmoid(jnp.stack(list(logits.values()))).prod(axis=0)


def get_tolerance_px(shape_hw: ShapeHW) -> float:
    """Returns the largest mean error of an accurate matrix between images of `shape_hw`."""
    stride = float(build_cell_grids(shape_hw).tracking.pixel_size[-1]) * max(shape_hw) / 2
    return _TOLERANCE_PX * max(stride / _TOLERANCE_STRIDE, 1)


def compute_unrefined_confidence(
    matrix: np.ndarray, refined_matrix: np.ndarray, refined_confidence: float, shape_hw: ShapeHW
) -> float:
    """Scores `matrix` by its distance from `refined_matrix`, which is taken as the truth."""
    error = compute_transfer_error(matrix, refined_matrix, shape_hw, shape_hw)
    return refined_confidence / (1 + (error / get_tolerance_px(shape_hw)) ** 8)
