"""Draws an alignment as uint8 RGB images of limited size, in the reference's coordinates.

Inputs are [H, W, C] with 1 to 4 channels: uint8, uint16, or float in [0, 1].
"""

from itertools import batched

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from jaxcam.geometry.homographies import build_resize_matrix
from jaxcam.homography.greyscale import Grey, convert_to_grey, resize_image
from jaxcam.homography.result import Matrix

RGBImage = UInt8[np.ndarray, "height width 3"]

_MAX_SIDE = 1280
_OUTLIER_COLOUR = np.array([1.0, 0.15, 0.1], np.float32)
_TILES_PER_ROW = 4


def draw_overlay(
    a: np.ndarray, b: np.ndarray, b_from_a: Matrix, *, max_side: int = _MAX_SIDE
) -> RGBImage:
    """Draws `a` in magenta and the aligned `b` in green, so that aligned content is grey."""
    grey_a, grey_b = _create_thumbnail(a, max_side), _create_thumbnail(b, max_side)
    matrix = (
        build_resize_matrix(b.shape, grey_b.shape)
        @ b_from_a
        @ build_resize_matrix(grey_a.shape, a.shape)
    )
    size_wh, flags = grey_a.shape[::-1], cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    aligned = cv2.warpPerspective(
        grey_b, matrix, size_wh, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    coverage = cv2.warpPerspective(np.ones_like(grey_b), matrix, size_wh, flags=flags)
    aligned *= coverage
    # A difference in exposure would tint everything, and hide the fringes of misalignment.
    gain = (grey_a * coverage).sum() / max(aligned.sum(), 1e-6)
    return _to_uint8(np.stack([grey_a, aligned * gain, grey_a], axis=-1))


def draw_mask(
    a: np.ndarray, mask: Float[np.ndarray, "h w"], *, max_side: int = _MAX_SIDE
) -> RGBImage:
    """Draws `a` in grey, tinted red where `mask` excludes it from the dominant plane."""
    background = _create_thumbnail(a, max_side)
    opacity = 0.6 * (1 - resize_image(mask, background.shape))[..., None]
    return _to_uint8((1 - opacity) * background[..., None] + opacity * _OUTLIER_COLOUR)


def draw_attention(
    a: np.ndarray, attention: Float[np.ndarray, "8 rows columns"], *, max_side: int = _MAX_SIDE
) -> RGBImage:
    """Draws each weight token's `attention` as a heat map over `a`, in row-major tiles."""
    background = _create_thumbnail(a, max_side // _TILES_PER_ROW)
    tiles = []
    for weights in attention:
        heat = _to_uint8(resize_image(weights / max(weights.max(), 1e-12), background.shape))
        colours = cv2.applyColorMap(heat, cv2.COLORMAP_INFERNO)[..., ::-1] / 255
        tiles.append(0.4 * background[..., None] + 0.6 * colours)
    return _to_uint8(np.vstack([np.hstack(row) for row in batched(tiles, _TILES_PER_ROW)]))


def _create_thumbnail(image: np.ndarray, max_side: int) -> Grey:
    return convert_to_grey(image, min(max_side / max(image.shape[:2]), 1))


def _to_uint8(values: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
