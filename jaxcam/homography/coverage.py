"""Finds the area of the reference that all aligned images cover."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxcam.errors import JaxcamError
from jaxcam.homography.config import ShapeHW
from jaxcam.homography.result import Matrix

Footprint = tuple[Matrix, ShapeHW]
"""The matrix from the reference to an image, and that image's shape."""


class Rectangle(NamedTuple):
    """In the reference's pixels."""

    x: int
    y: int
    width: int
    height: int


def find_common_rectangle(
    footprints: Iterable[Footprint], reference_hw: ShapeHW, *, multiple: int = 1
) -> Rectangle:
    """Returns the largest axis-aligned rectangle within the reference and all `footprints`.

    The coordinates of its corners are multiples of `multiple`.
    """
    starts, stops = _compute_covered_spans(footprints, reference_hw)
    starts, stops = -(-starts // multiple) * multiple, stops // multiple * multiple
    best = Rectangle(0, 0, 0, 0)
    for top in range(0, reference_hw[0] - multiple + 1, multiple):
        # The common area is convex, so a rectangle fits if its first and last rows do.
        last_rows = np.arange(top + multiple - 1, reference_hw[0], multiple)
        lefts = np.maximum(starts[top], starts[last_rows])
        widths, heights = np.minimum(stops[top], stops[last_rows]) - lefts, last_rows + 1 - top
        index = np.argmax(widths * heights)
        if widths[index] * heights[index] > best.width * best.height:
            best = Rectangle(int(lefts[index]), top, int(widths[index]), int(heights[index]))
    if not best.width:
        raise JaxcamError("the aligned images have no common area; omit --crop")
    return best


def compute_coverage_mask(footprint: Footprint, window: Rectangle) -> Bool[np.ndarray, "h w"]:
    """Returns whether `footprint` covers each pixel of the reference's `window`."""
    x, y, width, height = window
    starts, stops = _compute_covered_spans([footprint], (y + height, x + width))[:, y:, None]
    columns = np.arange(x, x + width)
    return (columns >= starts) & (columns < stops)


def normalize_sign(matrix: Matrix) -> Matrix:
    """Returns the same mapping, with positive homogeneous weights in front of the horizon."""
    return matrix * np.sign(np.linalg.det(matrix))


def _compute_covered_spans(
    footprints: Iterable[Footprint], reference_hw: ShapeHW
) -> Int[np.ndarray, "2 rows"]:
    """Returns the start and the exclusive end of the columns that are covered in each row."""
    row_count, column_count = reference_hw
    y = np.arange(row_count)
    starts, stops = np.zeros(row_count), np.full(row_count, float(column_count))
    for matrix, (height, width) in footprints:
        u, v, w = normalize_sign(matrix)
        # Each edge of the image is a line in the reference, with a x + b y + c >= 0 inside it.
        for a, b, c in (u + w / 2, v + w / 2, (width - 0.5) * w - u, (height - 0.5) * w - v):
            if a > 0:
                starts = np.maximum(starts, np.ceil(-(b * y + c) / a))
            elif a < 0:
                stops = np.minimum(stops, np.floor(-(b * y + c) / a) + 1)
            else:
                stops = np.where(b * y + c >= 0, stops, 0)
    return np.clip([starts, stops], 0, column_count).astype(np.int64)
