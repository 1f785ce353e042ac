"""The constraint that the visible part of a stabilized frame stays inside the source.

Margins and shifts are fractions of the frame's half size. Each side is constrained at both ends.
"""

import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields

ViewExtent = tuple[float, float]
"""The largest |u| and |v| of a stabilized frame that the output shows."""
FULL_EXTENT: ViewExtent = 1.0, 1.0

_SIDE_POSITIONS = np.linspace(-1, 1, 41)
_SIDES = [(axis, sign) for axis in (0, 1) for sign in (-1, 1)]
# A crop of 1 disables the correction, so shake along a side with room to spare must cost a little.
_MIN_MARGIN_PER_SHIFT = 0.1

Field = Float[np.ndarray, "frames terms 2"]


class Border:
    """The sides of the rectangle `extent` of a frame of `half_size`."""

    def __init__(self, half_size: Float[np.ndarray, "2"], extent: ViewExtent) -> None:
        self._half_size, self._side_extents = half_size, np.repeat(extent, 2)
        self._bases = [
            fields.evaluate_basis(np.insert(_SIDE_POSITIONS[:, None], axis, sign, axis=1) * extent)
            for axis, sign in _SIDES
        ]

    def get_margins(self, crop: float) -> Float[np.ndarray, "8"]:
        """Returns how far both ends of each side may move outward at `crop`."""
        return np.repeat(1 - crop * self._side_extents, 2)

    def compute_used_margins(self, field: Field) -> Float[np.ndarray, "frames 8"]:
        """Returns a linear upper bound on each side's outward shift, at both ends of the side."""
        shifts = self._compute_outward_shifts(field)
        ends = shifts[..., [0, -1]]
        chord = ends @ np.stack([1 - _SIDE_POSITIONS, 1 + _SIDE_POSITIONS]) / 2
        return (ends + (shifts - chord).max(axis=-1, keepdims=True)).reshape(len(field), -1)

    def compute_required_margins(self, field: Field) -> Float[np.ndarray, "frames"]:
        """Returns `1 - crop` for the largest crop at which `field` satisfies the constraint."""
        shifts = self._compute_outward_shifts(field).max(axis=2)
        margins = 1 - (1 - shifts) / self._side_extents
        return np.maximum(margins, _MIN_MARGIN_PER_SHIFT * shifts).max(axis=1)

    def _compute_outward_shifts(self, field: Field) -> Float[np.ndarray, "frames 4 points"]:
        return np.stack(
            [
                sign * field[..., axis] @ basis.T / self._half_size[axis]
                for (axis, sign), basis in zip(_SIDES, self._bases, strict=True)
            ],
            axis=1,
        )
