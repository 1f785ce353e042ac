"""Size buckets, so that frames of many sizes share a few compiled programs."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Shaped

# Common video sizes are buckets. Larger frames come in few sizes, and would be costly to pad.
_BUCKET_SIDES = 32, 64, 128, 256, 360, 480, 576, 640, 720, 960, 1080, 1280, 1440, 1920


def get_bucket_shape(height: int, width: int) -> tuple[int, int]:
    """Returns the (height, width) of the smallest bucket that holds the frame."""
    if max(height, width) > _BUCKET_SIDES[-1]:
        return height, width
    return (
        next(side for side in _BUCKET_SIDES if side >= height),
        next(side for side in _BUCKET_SIDES if side >= width),
    )


def pad_to_shape(image: Shaped[np.ndarray, "h w *c"], height: int, width: int) -> np.ndarray:
    """Pads `image` at the bottom and the right by repeating its edge."""
    padding = [(0, height - image.shape[0]), (0, width - image.shape[1])]
    if padding == [(0, 0)] * 2:
        return image
    return np.pad(image, padding + [(0, 0)] * (image.ndim - 2), "edge")


def apply_in_bucket(function: Callable[..., np.ndarray], *images: np.ndarray) -> np.ndarray:
    """Pads `images`, which have one size, to their bucket, and crops the result of `function`."""
    height, width = images[0].shape[:2]
    bucket_shape = get_bucket_shape(height, width)
    return function(*(pad_to_shape(image, *bucket_shape) for image in images))[:height, :width]


def get_plane_shapes(
    height: int, width: int, subsamplings_xy: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    return [(-(-height // step_y), -(-width // step_x)) for step_x, step_y in subsamplings_xy]
