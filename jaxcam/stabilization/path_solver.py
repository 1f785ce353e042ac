"""Smooths a path in time by banded least squares in float64, with or without linear constraints.

A path is given by its displacements between frames. With u the velocity after adding a
correction d, the solvers minimize the time integral of

    |d|^2 + velocity_s^2 |u|^2 + acceleration_s^4 |du/dt|^2

on the frames' real times, so the result does not depend on the frame rate. A sinusoid of
angular frequency w keeps 1 / (1 + (velocity_s w)^2 + (acceleration_s w)^4) of its amplitude.
"""

# Deferred, so that the import overlaps with compiling the device steps.
__lazy_modules__ = ["scipy.linalg"]

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import solveh_banded

_MAX_NEWTON_ITERATIONS = 200
_MAX_DUALITY_GAP = 1e-11
_ENVELOPE_RADIUS_S = 0.3


class TimeConstants(NamedTuple):
    velocity_s: float
    acceleration_s: float


def solve_correction(
    displacements: Float[np.ndarray, "frames-1 axes"],
    intervals_s: Float[np.ndarray, "frames-1"],
    constants: TimeConstants,
    *,
    stiffness: Float[np.ndarray, "frames"] | float = 1.0,
) -> Float[np.ndarray, "frames axes"]:
    """Returns the optimal correction. `stiffness` multiplies each frame's cost of |d|^2."""
    bands, target = _build_normal_equations(displacements, intervals_s, constants, stiffness)
    return solveh_banded(bands, target, lower=True)


def solve_constrained_correction(
    displacements: Float[np.ndarray, "frames-1 axes"],
    intervals_s: Float[np.ndarray, "frames-1"],
    constants: TimeConstants,
    constraints: Float[np.ndarray, "constraints axes"],
    bounds: Float[np.ndarray, "frames constraints"],
) -> Float[np.ndarray, "frames axes"]:
    """Returns the optimal correction d with `constraints @ d[k] <= bounds[k]`, for `bounds` > 0.

    This is a primal-dual interior-point method, started from d = 0. Every iterate is feasible, so
    no clamping is needed, which would make the velocity discontinuous.
    """
    bands, target = _build_normal_equations(displacements, intervals_s, constants, 1.0)
    frame_count, axis_count = target.shape
    # With a frame's axes adjacent, the constraints add blocks inside the same band.
    interleaved = np.zeros((2 * axis_count + 1, frame_count, axis_count))
    interleaved[::axis_count] = bands[:, :, None]
    products = [
        constraints[:, offset:] * constraints[:, : axis_count - offset]
        for offset in range(axis_count)
    ]

    correction, slack = np.zeros_like(target), bounds.copy()
    multipliers = (np.abs(target).mean() + 1e-6) * bounds.mean() / bounds
    residual = target - multipliers @ constraints
    for _ in range(_MAX_NEWTON_ITERATIONS):
        duality_gap = (multipliers * slack).mean()
        if duality_gap < _MAX_DUALITY_GAP and np.abs(residual).max() < 1e-7:
            break
        ratio, centring = multipliers / slack, 0.15 * duality_gap / slack - multipliers
        system = interleaved.copy()
        for offset, product in enumerate(products):
            system[offset, :, : axis_count - offset] += ratio @ product
        right_side = (residual - centring @ constraints).ravel()
        try:
            direction = solveh_banded(system.reshape(len(system), -1), right_side, lower=True)
        except np.linalg.LinAlgError:
            # The slacks have reached the resolution of float64.
            break
        direction = direction.reshape(frame_count, axis_count)
        slack_direction = -direction @ constraints.T
        multiplier_direction = centring - ratio * slack_direction
        decrease = max(
            (-slack_direction / slack).max(), (-multiplier_direction / multipliers).max()
        )
        step_size = 1 / max(1.0, decrease / 0.99)
        correction += step_size * direction
        slack += step_size * slack_direction
        multipliers += step_size * multiplier_direction
        residual *= 1 - step_size
    return correction


def fuse_with_differences(
    values: Float[np.ndarray, "count axes"],
    differences: Float[np.ndarray, "count-1 axes"],
    value_weights: Float[np.ndarray, "count"],
    difference_weights: Float[np.ndarray, "count-1"],
) -> Float[np.ndarray, "count axes"]:
    """Returns the sequence that fits both `values` and `differences`, in weighted least squares."""
    diagonal = value_weights + _sum_adjacent_intervals(difference_weights)
    bands = np.stack([diagonal, np.pad(-difference_weights, (0, 1))])
    target = value_weights[:, None] * values
    target += _apply_difference_transpose(difference_weights[:, None] * differences)
    return solveh_banded(bands[: len(values)], target, lower=True)


def compute_upper_envelope(values: np.ndarray, intervals_s: np.ndarray) -> np.ndarray:
    """Returns a smooth curve that is nowhere below `values`."""
    radius = int(np.ceil(_ENVELOPE_RADIUS_S / np.median(intervals_s)))
    peaks = sliding_window_view(np.pad(values, 2 * radius, "edge"), 2 * radius + 1).max(axis=1)
    kernel = np.hanning(2 * radius + 3)[1:-1]
    return np.convolve(peaks, kernel / kernel.sum(), "valid")


def _build_normal_equations(
    displacements: np.ndarray,
    intervals_s: np.ndarray,
    constants: TimeConstants,
    stiffness: np.ndarray | float,
) -> tuple[Float[np.ndarray, "3 frames"], Float[np.ndarray, "frames axes"]]:
    """Returns the lower bands of the objective's Hessian, and the right-hand side."""
    durations_s = _sum_adjacent_intervals(intervals_s) / 2
    rate = 1 / intervals_s
    velocity_weight = constants.velocity_s**2 * rate
    acceleration_weight = constants.acceleration_s**4 / durations_s[1:-1]
    # The coefficients of the second difference at each inner frame.
    before, after = rate[:-1], rate[1:]
    middle = -(before + after)

    bands = np.zeros((3, len(durations_s)))
    bands[0] = stiffness * durations_s + _sum_adjacent_intervals(velocity_weight)
    bands[0, :-2] += acceleration_weight * before**2
    bands[0, 1:-1] += acceleration_weight * middle**2
    bands[0, 2:] += acceleration_weight * after**2
    bands[1, :-1] = -velocity_weight
    bands[1, :-2] += acceleration_weight * before * middle
    bands[1, 1:-1] += acceleration_weight * middle * after
    bands[2, :-2] = acceleration_weight * before * after

    velocity_changes = np.diff(displacements * rate[:, None], axis=0)
    acceleration_term = _apply_difference_transpose(acceleration_weight[:, None] * velocity_changes)
    gradient = velocity_weight[:, None] * displacements + rate[:, None] * acceleration_term
    return bands, -_apply_difference_transpose(gradient)


def _sum_adjacent_intervals(per_interval: np.ndarray) -> np.ndarray:
    """Returns, for each frame, the sum over the intervals on both of its sides."""
    return np.convolve(per_interval, [1, 1]) if len(per_interval) else np.zeros(1)


def _apply_difference_transpose(values: np.ndarray) -> np.ndarray:
    return -np.diff(values, axis=0, prepend=0, append=0)
