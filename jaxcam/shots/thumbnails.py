"""Reduces a frame to the luma thumbnail on which cuts and repeats are detected."""

import math

import cv2
import numpy as np
from jaxtyping import Shaped, UInt8

Thumbnail = UInt8[np.ndarray, "h w"]

_THUMBNAIL_PIXELS = 128 * 72
_MIN_SIDE, _MAX_SIDE = 32, 512


def create_thumbnail(luma: Shaped[np.ndarray, "h w"], white_level: float) -> Thumbnail:
    """Averages `luma` down to about 128x72 pixels, and scales `white_level` to 255."""
    scale = math.sqrt(_THUMBNAIL_PIXELS / luma.size)
    height, width = (min(max(round(scale * side), _MIN_SIDE), _MAX_SIDE) for side in luma.shape)
    # OpenCV vectorizes area averaging only for a factor of exactly 2.
    while luma.shape[0] >= 2 * height and luma.shape[1] >= 2 * width:
        rows, columns = (side // 2 for side in luma.shape)
        even = luma[: 2 * rows, : 2 * columns]
        luma = cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA)
    resized = cv2.resize(luma, (width, height), interpolation=cv2.INTER_AREA)
    return cv2.convertScaleAbs(resized, alpha=255 / white_level)
