"""The grid of cells on which motion is analyzed. Lengths are in half-diagonals of the frame."""

import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields
from jaxcam.stabilization.config import CELL_SIZE, DEFAULT_CELL_COUNT

_SIDE_RANGE = (4, 128)
# Its powers approximate the common aspect ratios: 1:1, 4:3, 16:9 and 21:9.
_ASPECT_STEP = 4 / 3


class CellGrid(NamedTuple):
    shape: tuple[int, int]
    """(rows, columns)."""
    half_size: Float[np.ndarray, "2"]
    """Half of the frame's width and height."""

    @classmethod
    def from_display_size(
        cls, size: tuple[float, float], cell_count: int = DEFAULT_CELL_COUNT
    ) -> Self:
        """Returns about `cell_count` cells for a frame of `size`, (width, height)."""
        # Cells are only approximately square, so that all sizes share a few compiled programs.
        aspect = _ASPECT_STEP ** round(math.log(size[0] / size[1], _ASPECT_STEP))
        sides = np.sqrt(DEFAULT_CELL_COUNT * np.array([1 / aspect, aspect])).clip(*_SIDE_RANGE)
        scale = math.sqrt(cell_count / DEFAULT_CELL_COUNT)
        rows, columns = (round(round(side) * scale) for side in sides)
        return cls((rows, columns), np.array(size) / math.hypot(*size))

    @property
    def thumbnail_shape(self) -> tuple[int, int]:
        return CELL_SIZE * self.shape[0], CELL_SIZE * self.shape[1]

    @property
    def centres_xy(self) -> Float[np.ndarray, "rows columns 2"]:
        return fields.compute_cell_centres(*self.shape) * self.half_size

    @property
    def pixel_size_xy(self) -> Float[np.ndarray, "2"]:
        """The size of a thumbnail pixel."""
        return 2 * self.half_size / self.thumbnail_shape[::-1]

    def evaluate_field(
        self, field: Float[np.ndarray, "*frames terms 2"]
    ) -> Float[np.ndarray, "*frames rows columns 2"]:
        """Returns `field` at the cell centres, in thumbnail pixels."""
        basis = fields.evaluate_basis(fields.compute_cell_centres(*self.shape))
        return basis @ field[..., None, :, :] / self.pixel_size_xy
