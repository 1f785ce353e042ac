"""Estimates the direction of gravity from a calibrated gyro and its accelerometer.

The gyro rotates the accelerations into common axes. Their integral is then gravity times the time,
plus the camera's velocity, which is bounded. So gravity is the slope of a smoothing spline through
that integral, and a gyro bias shows as the spline's curvature.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import find_objects, gaussian_filter1d, label

from jaxcam.errors import JaxcamError
from jaxcam.geometry.rotations import Vectors, accumulate_rotations, rotate_vectors
from jaxcam.io.gyro.log import STANDARD_GRAVITY_M_S2, GyroLog
from jaxcam.stabilization.gyro.camera import Camera, RateIntegral, Times
from jaxcam.stabilization.path_solver import TimeConstants, solve_correction

_STEP_S, _STEPS_PER_KNOT, _MIN_RUN_STEPS = 0.02, 5, 25
# Samples before and after the clip improve the estimate at its ends.
_CONTEXT_S = 30.0
_TIME_CONSTANT_RANGE_S = (2.0, 30.0)
_ITERATIONS = 6
# The random walk of the orientation: in radians per root second, and per rad/s of rotation.
_ANGLE_NOISE, _RELATIVE_ANGLE_NOISE = 1e-3, 5e-3
_MIN_VELOCITY_M_S = 0.02
# Faster motion, such as that of footsteps, averages out of the spline.
_SWAY_SIGMA_KNOTS = 2
# The error of the bias that flow gives, in rad/s. Translation resembles pitch and yaw, not roll.
_BIAS_PRIOR_STD = np.array([0.01, 0.01, 0.003])
# Beyond this angle from the image's top, the log is taken to have the opposite sign convention.
_MAX_TILT_COSINE = np.cos(np.radians(135))


@dataclass(frozen=True, eq=False)
class Gravity:
    """The upward unit vector in the camera's axes, at the video times `times_s`."""

    camera: Camera
    times_s: Float[np.ndarray, "samples"]
    up: Float[np.ndarray, "samples 3"]

    def compute_up_vectors(self, times_s: Times) -> tuple[Vectors, Bool[np.ndarray, "*times"]]:
        """Returns the upward direction at `times_s`, and whether the log covers each time."""
        index = np.minimum(np.searchsorted(self.times_s, times_s), len(self.times_s) - 1)
        sample_s = self.times_s[index]
        rotation = self.camera.compute_rotation(sample_s, times_s)
        return rotate_vectors(self.up[index], -rotation), np.abs(sample_s - times_s) < 2 * _STEP_S


def estimate_gravity(
    camera: Camera, span_s: tuple[float, float], image_up_xy: Float[np.ndarray, "2"]
) -> Gravity:
    """Returns gravity during `span_s`. `image_up_xy` points to the top of the displayed frame.

    The accelerometer has the gyro's axes, and reads upward at rest. A mirrored video or a log of
    the opposite sign would turn the image upside down, so the sign follows `image_up_xy`.
    """
    log = camera.angles.log
    assert log.accelerometer is not None
    velocities = RateIntegral(GyroLog(log.name, *log.accelerometer))
    times_s = np.arange(span_s[0] - _CONTEXT_S, span_s[1] + _CONTEXT_S, _STEP_S)
    log_times_s = camera.to_log_time(times_s)
    increments = np.diff(velocities(log_times_s), axis=0) @ camera.axes.T
    is_valid = increments.any(axis=1)
    for integral in (velocities, camera.angles):
        is_valid &= integral.has_samples(log_times_s[:-1], log_times_s[1:])
    up = np.zeros_like(increments)
    # The orientation is lost in a gap, so each run of samples is fitted by itself.
    for (run,) in find_objects(label(is_valid)[0]):
        if run.stop - run.start >= _MIN_RUN_STEPS:
            up[run] = _fit_up_vectors(camera, times_s[run.start : run.stop + 1], increments[run])
    midpoints_s = times_s[:-1] + _STEP_S / 2
    is_kept = up.any(axis=1) & (np.abs(midpoints_s - midpoints_s.clip(*span_s)) < _STEP_S)
    if not is_kept.any():
        raise JaxcamError(f"{log.name} has no accelerometer samples during the clip")
    mean_xy = up[is_kept, :2].mean(axis=0)
    is_inverted = mean_xy @ image_up_xy < _MAX_TILT_COSINE * np.linalg.norm(mean_xy)
    return Gravity(camera, midpoints_s[is_kept], up[is_kept] * (-1 if is_inverted else 1))


def _fit_up_vectors(
    camera: Camera, times_s: Float[np.ndarray, "steps+1"], increments: Float[np.ndarray, "steps 3"]
) -> Float[np.ndarray, "steps 3"]:
    """`increments` are the accelerometer's integrals between `times_s`, in any unit."""
    magnitude = np.median(np.linalg.norm(increments, axis=1))
    increments = increments * (STANDARD_GRAVITY_M_S2 * _STEP_S / magnitude)
    bias_error, time_constant_s = np.zeros(3), _TIME_CONSTANT_RANGE_S[0]

    def integrate_gyro() -> tuple[Vectors, np.ndarray, Vectors]:
        """Returns each step's rotation, middle orientation, and increment in the initial axes."""
        corrected = replace(camera, bias=tuple(camera.bias + bias_error))
        rotations = corrected.compute_rotation(times_s[:-1], times_s[1:])
        orientations = accumulate_rotations(np.repeat(rotations / 2, 2, axis=0))[1::2]
        return rotations, orientations, np.einsum("nij,nj->ni", orientations, increments)

    rotations, world_from_camera, world_increments = integrate_gyro()
    for _ in range(_ITERATIONS):
        gravity, residuals, variance = _fit_spline(world_increments, time_constant_s)
        # The velocity is correlated over about half of the time constant.
        density = max(variance, _MIN_VELOCITY_M_S**2) * time_constant_s / 2
        drifts = np.cross(gravity[:, None], world_from_camera.mT).cumsum(axis=0) * _STEP_S**2
        jacobian = np.stack([_fit_spline(x, time_constant_s)[1] for x in drifts.swapaxes(0, 1)])
        hessian = jacobian @ jacobian.T / density + np.diag(_BIAS_PRIOR_STD**-2)
        gradient = jacobian @ residuals / density + bias_error / _BIAS_PRIOR_STD**2
        bias_error = bias_error - np.linalg.solve(hessian, gradient)
        # The Wiener filter's time constant: long in a vehicle, and short under fast rotation.
        mean_squared_rate = (rotations**2).sum(axis=1).mean() / _STEP_S**2
        angle_density = _ANGLE_NOISE**2 + _RELATIVE_ANGLE_NOISE**2 * mean_squared_rate
        ratio = density / (STANDARD_GRAVITY_M_S2**2 * angle_density)
        time_constant_s = float(np.clip(ratio**0.25, *_TIME_CONSTANT_RANGE_S))
        rotations, world_from_camera, world_increments = integrate_gyro()
    gravity = _fit_spline(world_increments, time_constant_s)[0]
    up = np.einsum("nji,nj->ni", world_from_camera, gravity)
    return up / np.linalg.norm(up, axis=1, keepdims=True)


def _fit_spline(
    increments: Float[np.ndarray, "steps 3"], time_constant_s: float
) -> tuple[Float[np.ndarray, "steps 3"], Float[np.ndarray, "terms"], float]:
    """Fits a smoothing spline to the cumulative sum of `increments`.

    Returns its slope at each step, the terms whose squares sum to its objective, and the variance
    of the sum's slow motion about it.
    """
    starts = np.arange(0, len(increments), _STEPS_PER_KNOT)
    step_counts = np.diff(starts, append=len(increments))
    displacements, intervals_s = np.add.reduceat(increments, starts), step_counts * _STEP_S
    errors = solve_correction(displacements, intervals_s, TimeConstants(0, time_constant_s))
    slopes = (displacements + np.diff(errors, axis=0)) / intervals_s[:, None]
    weights = np.sqrt(np.convolve(intervals_s, [0.5, 0.5]))[:, None]
    curvatures = time_constant_s**2 * np.diff(slopes, axis=0) / weights[1:-1]
    steps, centres = np.arange(len(increments)) + 0.5, starts + step_counts / 2
    return (
        np.stack([np.interp(steps, centres, axis) for axis in slopes.T], axis=1),
        np.concatenate([weights * errors, curvatures], axis=None),
        float((gaussian_filter1d(errors, _SWAY_SIGMA_KNOTS, axis=0) ** 2).mean()),
    )
