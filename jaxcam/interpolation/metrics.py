"""Image quality metrics for 8-bit RGB, as RIFE's benchmark scripts define them."""

import math

import cv2
import numpy as np
from jaxtyping import UInt8

RgbImage = UInt8[np.ndarray, "h w 3"]

MAX_PSNR = 100.0
_WINDOW_SIZE, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def compute_psnr(image: RgbImage, target: RgbImage) -> float:
    """Returns dB over all RGB values, capped so that an exact frame keeps a mean finite."""
    error = np.square((image.astype(np.float64) - target) / 255).mean()
    return min(-10 * math.log10(error), MAX_PSNR) if error else MAX_PSNR


def compute_absolute_error(image: RgbImage, target: RgbImage) -> float:
    """Returns the mean in 8-bit levels, which RIFE reports as Middlebury's "IE"."""
    return float(np.abs(image.astype(np.int16) - target).mean())


def compute_ssim(image: RgbImage, target: RgbImage) -> float:
    """Uses an 11x11x11 Gaussian window over rows, columns and channels, with edge padding.

    Colour differences count as structure, so the value is higher than scikit-image's SSIM.
    """
    a, b = image / 255, target / 255
    mean_a, mean_b = _compute_local_mean(a), _compute_local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = (
        _compute_local_mean(a * b) - product,
        _compute_local_mean(a**2 + b**2) - squares,
    )
    similarity = (2 * product + _C1) * (2 * covariance + _C2) / (squares + _C1) / (variances + _C2)
    return float(similarity.mean())


def _compute_local_mean(volume: np.ndarray) -> np.ndarray:
    def blur_array(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        return cv2.GaussianBlur(array, size, _SIGMA, borderType=cv2.BORDER_REPLICATE)

    # Along three channels, the window reduces to a 3x3 matrix.
    return cv2.transform(
        blur_array(volume, (_WINDOW_SIZE, _WINDOW_SIZE)), blur_array(np.eye(3), (1, _WINDOW_SIZE))
    )
