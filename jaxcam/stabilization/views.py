"""The output's view of a stabilized frame: its aspect ratio, its projection and its roll.

The view is composed with the frame's warp, so the source is still resampled once. It lies inside
the stabilized frame, which lies inside the source. Lengths are in half-diagonals of the source.
"""

__lazy_modules__ = ["scipy.optimize"]

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq

from jaxcam.geometry import fields
from jaxcam.geometry.lenses import Lens, Points
from jaxcam.stabilization.border import FULL_EXTENT, ViewExtent

_SIDE = np.linspace(-1, 1, 33)
_BORDER_UV = np.concatenate(
    [
        fields.build_grid(*axes).reshape(-1, 2)
        for axes in ((_SIDE, _SIDE[::32]), (_SIDE[::32], _SIDE))
    ]
)
# The half-diagonal of an undistorted view on the plane z = 1. A lens may see over 180 degrees.
_MAX_SCALE = math.tan(math.radians(65))
# In uv. The network's residual vanishes only at the stabilized frame's own edges.
_EXTENT_PADDING = 0.02


class View(NamedTuple):
    crop: float
    """The largest view of the output's shape that fits into this fraction of the source."""
    roll_rad: float = 0.0
    """The rotation of that view in the stabilized frame, from x towards y."""


class ViewGeometry:
    """Maps an output into frames of `half_size`, of which it may use `extent`.

    `output_size` is the output's (width, height) in square pixels. `lens` is removed, if given.
    """

    def __init__(
        self,
        half_size: Float[np.ndarray, "2"],
        output_size: tuple[float, float],
        lens: Lens | None = None,
        extent: ViewExtent = FULL_EXTENT,
    ) -> None:
        self._half_size, self._lens, self._extent = half_size, lens, extent
        self._output_half_size = np.array(output_size) / math.hypot(*output_size)
        self._fit_scale = lru_cache(maxsize=4)(self._solve_scale)

    def map_points(self, output_uv: Points, view: View, frame_crop: float) -> Points:
        """Returns the uv of `output_uv` in a stabilized frame whose crop is `frame_crop`."""
        scale = self._fit_scale(view.crop, 0.0)
        return self._project_points(output_uv, scale, view.roll_rad) / frame_crop

    def compute_max_crop(self, frame_crop: float, roll_rad: float) -> float:
        """Returns the largest `View.crop` at which a rolled view fits a frame of `frame_crop`."""
        return self._compute_crop(self._fit_scale(frame_crop, roll_rad), 0.0)

    def compute_frame_crop(self, view: View) -> float:
        """Returns the smallest crop of a stabilized frame that contains `view`."""
        return self._compute_crop(self._fit_scale(view.crop, 0.0), view.roll_rad)

    def compute_extent(self, frame_crops: Iterable[float], rolls_rad: np.ndarray) -> ViewExtent:
        """Returns the extent of the largest views that fit each crop at each roll."""
        borders_uv = [
            self._project_points(_BORDER_UV, self._fit_scale(crop, roll), roll) / crop
            for crop in frame_crops
            for roll in rolls_rad.tolist()
        ]
        u, v = np.minimum(np.abs(borders_uv).max(axis=(0, 1)) + _EXTENT_PADDING, 1).tolist()
        return u, v

    def _project_points(self, output_uv: Points, scale: float, roll_rad: float) -> Points:
        """Returns uv in a frame of crop 1, for a view whose half-diagonal is `scale`."""
        cosine, sine = math.cos(roll_rad), math.sin(roll_rad)
        matrix = scale * self._output_half_size[:, None] * [[cosine, sine], [-sine, cosine]]
        xy = output_uv @ matrix
        if self._lens:
            xy = self._lens.project_rays(np.concatenate([xy, np.ones_like(xy[..., :1])], axis=-1))
        return xy / self._half_size

    def _compute_crop(self, scale: float, roll_rad: float) -> float:
        return float(np.abs(self._project_points(_BORDER_UV, scale, roll_rad) / self._extent).max())

    def _solve_scale(self, crop: float, roll_rad: float) -> float:
        def compute_excess(scale: float) -> float:
            return self._compute_crop(scale, roll_rad) - crop

        if compute_excess(_MAX_SCALE) <= 0:
            return _MAX_SCALE
        return brentq(compute_excess, 0, _MAX_SCALE, xtol=1e-7)  # pyrefly: ignore
