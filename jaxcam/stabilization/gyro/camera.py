"""Predicts image motion from a gyro. Lengths are in half-diagonals from the frame's centre.

A frame's time is when its centre was read out. Every other point is read out earlier or later,
through a lens whose centre the optical stabilizer has shifted by that time.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jaxcam.geometry import fields
from jaxcam.geometry.lenses import Lens, Points, Rays
from jaxcam.geometry.rotations import Vectors, integrate_rotation, rotate_vectors
from jaxcam.io.gyro.log import GyroLog

Times = Float[np.ndarray, "*times"]

# An interval that exceeds both of these is a gap in the log.
_MIN_GAP_SAMPLES, _MIN_GAP_S = 4.5, 0.025
_EXTRAPOLATION_S = 0.02
_READOUT_ITERATIONS = 2
NODES, COEFFICIENTS_FROM_NODES = fields.build_quadrature(10)


class RateIntegral:
    """The integral of a log's rates, which are interpolated linearly and are zero in gaps."""

    def __init__(self, log: GyroLog) -> None:
        # A log that starts at the first frame's time lacks that frame's upper half.
        start_s, end_s = log.times_s[0] - _EXTRAPOLATION_S, log.times_s[-1] + _EXTRAPOLATION_S
        self.log, self._times_s = log, np.r_[start_s, log.times_s, end_s]
        rates = np.pad(log.rates, [(1, 1), (0, 0)], "edge")
        intervals_s = np.diff(self._times_s)[:, None]
        is_gap = intervals_s > max(_MIN_GAP_SAMPLES * np.median(intervals_s), _MIN_GAP_S)
        self._rates = rates[:-1] * ~is_gap
        self._half_slopes = np.diff(rates, axis=0) / (2 * intervals_s) * ~is_gap
        increments = (self._rates + self._half_slopes * intervals_s) * intervals_s
        self._angles = np.pad(increments.cumsum(axis=0), [(1, 0), (0, 0)])
        self._cumulative_gaps_s = np.pad(np.cumsum(intervals_s * is_gap), (1, 0))

    def __call__(self, times_s: Times) -> Float[np.ndarray, "*times 3"]:
        times_s = np.clip(times_s, self._times_s[0], self._times_s[-1])
        index = np.searchsorted(self._times_s[1:], times_s)
        elapsed_s = (times_s - self._times_s[index])[..., None]
        angle, rate, half_slope = (
            table.take(index, axis=0) for table in (self._angles, self._rates, self._half_slopes)
        )
        return angle + (rate + half_slope * elapsed_s) * elapsed_s

    def has_samples(self, start_s: Times, end_s: Times) -> Bool[np.ndarray, "*times"]:
        """Whether the log covers `start_s` to `end_s` without a gap."""
        start_gaps_s, end_gaps_s = (
            np.interp(time_s, self._times_s, self._cumulative_gaps_s) for time_s in (start_s, end_s)
        )
        is_inside = (start_s >= self._times_s[0]) & (end_s <= self._times_s[-1])
        return is_inside & (start_gaps_s == end_gaps_s)


@dataclass(frozen=True, eq=False)
class Camera:
    """A log, calibrated for one clip. Its clock reads `offset_s + (1 + drift) * video time`."""

    angles: RateIntegral
    half_size: Float[np.ndarray, "2"]
    lens: Lens
    offset_s: float
    axes: Float[np.ndarray, "3 3"]
    """Maps the log's axes and units to the camera's axes and radians."""
    drift: float = 0.0
    bias: tuple[float, ...] = (0.0, 0.0, 0.0)
    """In rad/s about the camera's axes."""
    readout_xy_s: tuple[float, float] = (0.0, 0.0)
    """From the left edge to the right, and from the top to the bottom."""
    ois_gain: float = 1.0

    def to_log_time(self, times_s: Times) -> Times:
        return self.offset_s + (1 + self.drift) * times_s

    def has_samples(self, start_s: Times, end_s: Times) -> Bool[np.ndarray, "*times"]:
        """Whether the log covers every row of two frames, and the time between them."""
        margin_s = sum(map(abs, self.readout_xy_s)) / 2
        return self.angles.has_samples(
            self.to_log_time(start_s - margin_s), self.to_log_time(end_s + margin_s)
        )

    def compute_rotation(self, start_s: Times, end_s: Times) -> Vectors:
        """Returns the camera's rotation vector, about its own axes."""
        start, middle, end = (
            self.angles(self.to_log_time(time_s))
            for time_s in (start_s, (start_s + end_s) / 2, end_s)
        )
        bias_angle = np.multiply.outer((end_s - start_s) / 2, self.bias)
        return integrate_rotation(
            *(half @ self.axes.T - bias_angle for half in (middle - start, end - middle))
        )

    def compute_readout_times(self, xy: Points, frame_times_s: Times) -> Times:
        return frame_times_s + xy @ (self.readout_xy_s / (2 * self.half_size))

    def unproject_points(self, xy: Points, times_s: Times) -> Rays:
        return self.lens.unproject_points(xy - self._get_lens_shift(times_s))

    def project_rays(self, rays: Rays, from_s: Times, to_s: Times) -> Points:
        """Projects `rays` of the time `from_s` with the camera's pose at `to_s`."""
        rotated = rotate_vectors(rays, -self.compute_rotation(from_s, to_s))
        return self.lens.project_rays(rotated) + self._get_lens_shift(to_s)

    def project_into_frame(self, rays: Rays, from_s: Times, frame_times_s: Times) -> Points:
        """Like `project_rays`, at the readout time of the row that each ray hits."""
        xy = self.project_rays(rays, from_s, frame_times_s)
        for _ in range(_READOUT_ITERATIONS):
            xy = self.project_rays(rays, from_s, self.compute_readout_times(xy, frame_times_s))
        return xy

    def predict_flow(
        self, xy: Float[np.ndarray, "points 2"], from_s: Times, to_s: Times
    ) -> Float[np.ndarray, "frames points 2"]:
        """Returns the displacement of `xy` from each frame at `from_s` to the frame at `to_s`."""
        times_s = self.compute_readout_times(xy, from_s[:, None])
        rays = self.unproject_points(xy, times_s)
        return self.project_into_frame(rays, times_s, to_s[:, None]) - xy

    def predict_field(self, from_s: Times, to_s: Times) -> Float[np.ndarray, "frames terms 2"]:
        """Returns the least-squares polynomial field for `predict_flow`."""
        return COEFFICIENTS_FROM_NODES @ self.predict_flow(NODES * self.half_size, from_s, to_s)

    def _get_lens_shift(self, times_s: Times) -> Points | float:
        if (ois := self.angles.log.ois) is None:
            return 0.0
        log_times_s = self.to_log_time(times_s)
        fractions = [np.interp(log_times_s, ois.times_s, axis) for axis in ois.shift_xy.T]
        return np.stack(fractions, axis=-1) * (2 * self.ois_gain * self.half_size)
