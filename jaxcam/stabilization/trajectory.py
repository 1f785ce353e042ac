"""Builds a shot's trajectory from its pairs, repairing bad timestamps and tracking losses."""

# Deferred, so that the import overlaps with compiling the device steps.
__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.ndimage import binary_dilation, find_objects, gaussian_filter1d, label

from jaxcam.stabilization.analysis import KeyframeMatch, PairMotion
from jaxcam.stabilization.path_solver import fuse_with_differences

# Between these values of support, the confidence in a fit rises from 0 to 1.
_SUPPORT_RANGE = (0.001, 0.004)
_MIN_INTERVAL_S = 1e-3
_EXTRAPOLATION_S = 0.3
# The weight of zero velocity, which dominates far from any measurement.
_ZERO_VELOCITY_WEIGHT = 1e-3
_INTERVAL_TOLERANCE = 0.1
# Timestamps are overridden only if equal intervals reduce the roughness to this fraction.
_MAX_ROUGHNESS_RATIO = 0.5
# Between these ratios of acceleration energy with and without the gyro, its confidence falls to 0.
_GYRO_ERROR_RANGE = (1.2, 2.5)
_GYRO_ERROR_SIGMA_S = 0.3
_ACCELERATION_NOISE = 2e-4


@dataclass(frozen=True)
class Trajectory:
    """The motion of consecutive frames of one shot, with an entry for each frame but the last."""

    half_size: Float[np.ndarray, "2"]
    intervals_s: Float[np.ndarray, "frames-1"]
    velocity: Float[np.ndarray, "frames-1 terms 2"]
    acceleration: Float[np.ndarray, "frames-1 terms 2"]
    support: Float[np.ndarray, "frames-1"]
    keyframe_matches: Sequence[KeyframeMatch | None]


def build_trajectory(pairs: Sequence[PairMotion], half_size: np.ndarray) -> Trajectory:
    """Adds the gyro's motion to that of `pairs`, and interpolates where their support is low."""
    intervals_s, velocity, acceleration, velocity_support, acceleration_support = (
        np.array(column, np.float64) for column in zip(*(pair[:5] for pair in pairs), strict=True)
    )
    gyro_velocity, gyro_acceleration = _get_gyro_motion(pairs)
    # Nearly equal timestamps are muxing artefacts, and would make the system ill-conditioned.
    intervals_s = np.maximum(intervals_s, max(np.median(intervals_s) / 4, _MIN_INTERVAL_S))
    confidence = _compute_confidence(velocity_support)
    intervals_s = _repair_intervals(intervals_s, velocity + gyro_velocity)
    rates = velocity.reshape(len(intervals_s), -1) / intervals_s[:, None]
    smooth_rates = fuse_with_differences(
        rates * (confidence / (confidence + _ZERO_VELOCITY_WEIGHT))[:, None],
        np.zeros_like(rates[1:]),
        (confidence + _ZERO_VELOCITY_WEIGHT) * intervals_s,
        _EXTRAPOLATION_S**2 / intervals_s[1:],
    )
    smooth_velocity = (smooth_rates * intervals_s[:, None]).reshape(velocity.shape)
    velocity = _blend_fields(smooth_velocity, velocity, confidence)

    both_sides_confidence = np.minimum(confidence, np.pad(confidence[:-1], (1, 0)))
    acceleration = _blend_fields(
        np.diff(velocity, axis=0, prepend=velocity[:1]),
        acceleration,
        np.minimum(both_sides_confidence, _compute_confidence(acceleration_support)),
    )
    return Trajectory(
        half_size,
        intervals_s,
        velocity + gyro_velocity,
        acceleration + gyro_acceleration,
        velocity_support,
        [pair.keyframe_match for pair in pairs],
    )


def compute_gyro_confidence(pairs: Sequence[PairMotion]) -> Float[np.ndarray, "frames"]:
    """Returns 1, falling to 0 where the log has a gap or adds more shake than it explains."""
    residual = np.array([pair.acceleration for pair in pairs])
    weight = _compute_confidence(np.array([pair.acceleration_support for pair in pairs]))
    interval_s = max(np.median([pair.interval_s for pair in pairs]), _MIN_INTERVAL_S)
    with_gyro, without_gyro = (
        gaussian_filter1d(weight * (motion**2).sum(axis=(1, 2)), _GYRO_ERROR_SIGMA_S / interval_s)
        + _ACCELERATION_NOISE**2
        for motion in (residual, residual + _get_gyro_motion(pairs)[1])
    )
    has_gyro = [pair.gyro_fields is not None for pair in pairs]
    confidence = np.interp(with_gyro / without_gyro, _GYRO_ERROR_RANGE, (1, 0)) * has_gyro
    confidence = np.pad(confidence, 1, "edge")
    return np.minimum(confidence[1:], confidence[:-1])


def is_unmeasured(pair: PairMotion) -> bool:
    """Returns whether the motion of `pair` is mostly interpolated from that of other pairs."""
    return pair.gyro_fields is None and pair.velocity_support < sum(_SUPPORT_RANGE) / 2


def is_uneven_interval(interval_s: np.ndarray | float, nominal_s: np.ndarray | float) -> np.ndarray:
    return np.abs(interval_s - nominal_s) > _INTERVAL_TOLERANCE * nominal_s


def _get_gyro_motion(pairs: Sequence[PairMotion]) -> tuple[np.ndarray, np.ndarray]:
    """Returns velocity and acceleration. Next to a gap, the latter has only one side's term."""
    zeros = np.zeros((2, *pairs[0].velocity.shape))
    forward, backward = np.stack(
        [zeros if pair.gyro_fields is None else pair.gyro_fields for pair in pairs], axis=1
    )
    return forward, forward + np.pad(backward[:-1], [(1, 0), (0, 0), (0, 0)])


def _repair_intervals(intervals_s: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Equalizes uneven intervals that the motion contradicts, which editors and muxers cause."""
    nominal_s, repaired_s = np.median(intervals_s), intervals_s.copy()
    is_uneven = binary_dilation(is_uneven_interval(intervals_s, nominal_s))
    for (run,) in find_objects(label(is_uneven)[0]):
        original_roughness, even_roughness = (
            (np.diff(displacements[run] / candidate_s, axis=0) ** 2).sum()
            for candidate_s in (intervals_s[run, None, None], nominal_s)
        )
        if even_roughness < _MAX_ROUGHNESS_RATIO * original_roughness:
            repaired_s[run] = nominal_s
    return repaired_s


def _compute_confidence(support: np.ndarray) -> np.ndarray:
    return np.interp(support, _SUPPORT_RANGE, (0, 1))


def _blend_fields(fallback: np.ndarray, measured: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    return fallback + confidence[:, None, None] * (measured - fallback)
