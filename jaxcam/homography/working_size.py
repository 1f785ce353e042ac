"""Chooses the size at which a pair is aligned, so that images of many sizes share few programs.

An image is padded to a bucket for the upload, and the device resizes its content to the working
size. Padding alone would add an edge that does not move, whereas resizing only changes the matrix.
"""

import math

import jax
import numpy as np

from jaxcam.homography.config import ShapeHW
from jaxcam.homography.pyramid import MIN_IMAGE_SIDE
from jaxcam.homography.steps import Resize
from jaxcam.ops.resizing import build_axis_filter
from jaxcam.runtime.buckets import get_bucket_shape, pad_to_shape

Image = np.ndarray | jax.Array
"""[H, W, C]: uint8, uint16, or float in [0, 1]."""

_MAX_WORKING_PIXELS = 1_800_000
# The sides of a larger image are padded to a multiple of this, as those of 1080p and 4K are.
_LARGE_SIDE_MULTIPLE = 120


def get_pool_factor(shape_hw: tuple[int, ...]) -> int:
    """Returns the integer factor by which a large image is downsampled."""
    factor = math.ceil(math.sqrt(math.prod(shape_hw) / _MAX_WORKING_PIXELS))
    return min(factor, min(shape_hw) // MIN_IMAGE_SIDE)


def get_working_shape(reference_hw: tuple[int, ...]) -> ShapeHW:
    return get_bucket_shape(*(round(side / get_pool_factor(reference_hw)) for side in reference_hw))


def get_padded_shape(shape_hw: tuple[int, ...]) -> ShapeHW:
    """Returns the shape that a host image has on the device."""
    if math.prod(shape_hw) <= _MAX_WORKING_PIXELS:
        return get_bucket_shape(*shape_hw)
    height, width = (side + -side % _LARGE_SIDE_MULTIPLE for side in shape_hw)
    return height, width


def build_conversion_item(image: Image, working_hw: ShapeHW) -> tuple[Image, Resize]:
    """Returns the arguments with which `convert_frames` resizes `image` to `working_hw`."""
    shape_hw = image.shape[:2]
    # Padding a device array would compile for its exact shape, just as the conversion then does.
    if isinstance(image, np.ndarray):
        image = pad_to_shape(image, *get_padded_shape(shape_hw))
    factor = get_pool_factor(shape_hw)
    filter_y, filter_x = (
        build_axis_filter(side / factor, working_side, -(-padded_side // factor))
        for side, working_side, padded_side in zip(shape_hw, working_hw, image.shape, strict=False)
    )
    return jax.tree.map(lambda array: array[None], (image, Resize(filter_y, filter_x, factor)))
