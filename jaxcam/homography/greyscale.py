"""Greyscale conversion on the host, for feature matching and visualizations."""

import cv2
import numpy as np
from jaxtyping import Float

from jaxcam.homography.config import ShapeHW

Grey = Float[np.ndarray, "h w"]


def convert_to_grey(image: np.ndarray, scale: float = 1) -> Grey:
    """Returns the luma of `image` in [0, 1], resized by `scale`. Alpha is ignored.

    `image` is [H, W, C]: uint8, uint16, or float in [0, 1].
    """
    white = np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1
    if image.dtype.kind != "u":
        image = image.astype(np.float32, copy=False)
    # Resizing first avoids a float copy of the whole image.
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    values = resize_image(image, (height, width)).reshape(height, width, -1).astype(np.float32)
    luma = values[..., 0] if image.shape[2] < 3 else cv2.cvtColor(values, cv2.COLOR_RGB2GRAY)
    return luma / np.float32(white)


def resize_image(image: np.ndarray, shape_hw: ShapeHW) -> np.ndarray:
    """Downsamples by area, and upsamples bilinearly."""
    if image.shape[:2] == shape_hw:
        return image
    method = cv2.INTER_AREA if shape_hw[1] < image.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(np.asarray(image), shape_hw[::-1], interpolation=method)
