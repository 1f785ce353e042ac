"""Lens models, which map rays to image points. Camera axes are x right, y down, z forward."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from numpy.polynomial.polynomial import polyval

Points = Float[np.ndarray, "*points 2"]
Rays = Float[np.ndarray, "*points 3"]

_ANGLES = np.linspace(0, np.pi, 8192)
_TANGENTS = np.tan(_ANGLES[: len(_ANGLES) // 2])
# A calibration's polynomial may decrease beyond the frame's corners. This keeps it monotonic.
_MIN_SLOPE = 0.2
_MIN_DEPTH = 0.05
# Far outside any frame, the non-radial terms would dominate.
_MAX_TANGENT = 3
_INVERSE_ITERATIONS = 10
_TANGENT_SERIES = np.array([1 / 3, 2 / 15, 17 / 315, 62 / 2835])


@dataclass(frozen=True)
class Lens:
    """Lengths are in half-diagonals of the frame, from its centre.

    `distortion` is in the order of OpenCV's fisheye model (k1 to k4) or of its standard one (k1,
    k2, p1, p2, k3 to k6, s1 to s4). The standard model without distortion is a pinhole.
    """

    focal_xy: tuple[float, float]
    centre_xy: tuple[float, float] = (0.0, 0.0)
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    @classmethod
    def from_straightness(cls, focal: float, straightness: float) -> "Lens":
        """Interpolates from an equidistant fisheye at `straightness` 0 to a pinhole at 1."""
        series = _TANGENT_SERIES * straightness ** np.arange(1, 5)
        return cls((focal, focal), distortion=tuple(series), fisheye=True)

    def project_rays(self, rays: Rays) -> Points:
        """Returns the image points of `rays`, which may have any length."""
        xy, z = rays[..., :2], rays[..., 2:]
        if self.fisheye:
            radius = _compute_radius(xy)
            normalized = xy / radius * np.interp(np.arctan2(radius, z), _ANGLES, self._radii)
        else:
            normalized = xy / np.maximum(z, _MIN_DEPTH)
            if self.distortion:
                normalized = _remap_radius(
                    normalized, _TANGENTS, self._radii
                ) + self._compute_decentring(normalized)
        return normalized * self.focal_xy + self.centre_xy

    def unproject_points(self, points: Points) -> Rays:
        """Returns the unit rays that project to `points`."""
        normalized = (points - self.centre_xy) / self.focal_xy
        if self.fisheye:
            radius = _compute_radius(normalized)
            angle = np.interp(radius, self._radii, _ANGLES)
            return np.concatenate([normalized / radius * np.sin(angle), np.cos(angle)], axis=-1)
        undistorted, shift = normalized, 0.0
        # Iterate only on the non-radial terms: iteration diverges on strong radial distortion.
        for _ in range(_INVERSE_ITERATIONS if self.distortion else 0):
            undistorted = _remap_radius(normalized - shift, self._radii, _TANGENTS)
            shift = self._compute_decentring(undistorted)
        rays = np.insert(undistorted, 2, 1, axis=-1)
        return rays / np.linalg.norm(rays, axis=-1, keepdims=True)

    @cached_property
    def _radii(self) -> Float[np.ndarray, "angles"]:
        """The distorted radius at each of `_ANGLES` for a fisheye, or else of `_TANGENTS`."""
        if self.fisheye:
            radii = _ANGLES * polyval(_ANGLES**2, (1, *self.distortion))
        else:
            k1, k2, _, _, k3, k4, k5, k6 = self._standard_coefficients[:8]
            r2 = _TANGENTS**2
            radii = _TANGENTS * polyval(r2, (1, k1, k2, k3)) / polyval(r2, (1, k4, k5, k6))
        return np.pad(np.maximum(np.diff(radii), _MIN_SLOPE * _ANGLES[1]).cumsum(), (1, 0))

    @property
    def _standard_coefficients(self) -> tuple[float, ...]:
        return (*self.distortion, *[0.0] * 12)[:12]

    def _compute_decentring(self, undistorted: Points) -> Points:
        _, _, p1, p2, _, _, _, _, s1, s2, s3, s4 = self._standard_coefficients
        x, y = np.split(np.clip(undistorted, -_MAX_TANGENT, _MAX_TANGENT), 2, axis=-1)
        r2 = x * x + y * y
        shift_x = 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + r2 * (s1 + s2 * r2)
        shift_y = 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + r2 * (s3 + s4 * r2)
        return np.concatenate([shift_x, shift_y], axis=-1)


def _compute_radius(xy: Points) -> Float[np.ndarray, "*points 1"]:
    """The result is never exactly zero, so it can be a divisor."""
    return np.hypot(xy[..., :1], xy[..., 1:]) + 1e-30


def _remap_radius(xy: Points, from_radii: np.ndarray, to_radii: np.ndarray) -> Points:
    radius = _compute_radius(xy)
    return xy / radius * np.interp(radius, from_radii, to_radii)
