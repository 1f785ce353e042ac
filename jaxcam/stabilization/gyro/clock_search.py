"""Locates a clip in a log, before the axes, the units or the lens are known.

At the correct offset, some linear combination of image regions follows each gyro axis. Canonical
correlation finds that combination, which cancels a moving subject. A very large subject is the
dominant motion, so the outliers from that motion are correlated as well.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float
from scipy.fft import irfft, next_fast_len, rfft
from scipy.ndimage import gaussian_filter1d

from jaxcam.stabilization.gyro.camera import RateIntegral
from jaxcam.stabilization.gyro.segments import FlowSegment

_TILES, _OUTLIER_TILES = (10, 6), (2, 2)
_MAX_COMPONENTS = 8
_FRAMES_PER_COMPONENT = 8
# Slower motion often matches by chance, and includes the camera's translation.
_HIGH_PASS_SIGMA_S = 0.2
_MIN_TICK_S = 0.005
_AXIS_REGULARIZATION = 0.01
_MIN_PEAK_DISTANCE_S = 0.1
# Video at 29.97 fps that is tagged as 30 drifts by 1e-3. A sensor's nominal rate can be much less
# accurate, so larger drifts are searched as long as they accumulate to a few seconds.
_MAX_DRIFT_RANGE, _MAX_ACCUMULATED_DRIFT_S = (1.2e-3, 0.02), 3.0


class ClockMapping(NamedTuple):
    offset_s: float
    drift: float


def search_clock_mappings(
    angles: RateIntegral, segments: Sequence[FlowSegment], count: int
) -> list[ClockMapping]:
    """Returns the `count` best matches, to about half a frame. Periodic motion has several."""
    interval_s = float(np.median(np.diff(segments[0].times_s)))
    tick_s, log_times_s = max(interval_s / 2, _MIN_TICK_S), angles.log.times_s
    end_s = segments[-1].times_s[-1, -1]
    # The clip may begin before the log does, and end after it.
    grid_s = np.arange(log_times_s[0] - end_s, log_times_s[-1] + 2.1 * end_s, tick_s)
    rotations = angles(grid_s + interval_s / 2) - angles(grid_s - interval_s / 2)
    rates = _apply_high_pass(rotations, tick_s)
    scores = [_score_segment(segment, rates, tick_s) for segment in segments]

    starts_s = np.array([segment.times_s[0, 1:].mean() for segment in segments])
    centres_s = np.array([segment.times_s[:, 1].mean() for segment in segments])
    max_drift = np.clip(_MAX_ACCUMULATED_DRIFT_S / end_s, *_MAX_DRIFT_RANGE)
    drift_ticks = np.arange(int(max_drift * np.ptp(centres_s) / tick_s) + 1)
    drifts = np.unique([-drift_ticks, drift_ticks]) * tick_s / max(np.ptp(centres_s), tick_s)
    length = int((log_times_s[-1] - grid_s[0]) / tick_s)
    best_scores, best_drifts = np.zeros(length), np.zeros(length)
    for drift in drifts:
        starts = np.maximum(np.round((starts_s + drift * centres_s) / tick_s), 0).astype(int)
        aligned = [score[start:][:length] for score, start in zip(scores, starts, strict=True)]
        total = np.sum(aligned, axis=0) * (1 - abs(drift))
        best_drifts[total > best_scores] = drift
        best_scores = np.maximum(best_scores, total)

    mappings = []
    for _ in range(count):
        peak = best_scores.argmax()
        mappings.append(ClockMapping(float(grid_s[peak]), float(best_drifts[peak])))
        best_scores[np.abs(grid_s[:length] - grid_s[peak]) < _MIN_PEAK_DISTANCE_S] = -1
    return mappings


def _score_segment(segment: FlowSegment, rates: np.ndarray, tick_s: float) -> np.ndarray:
    outlier_weight_xy = segment.weight_xy * segment.outlier_score
    dominant, outliers = (
        _compute_correlations(_compute_components(segment, weight_xy, tiles, tick_s), rates)
        for weight_xy, tiles in ((segment.weight_xy, _TILES), (outlier_weight_xy, _OUTLIER_TILES))
    )
    return dominant + outliers


def _compute_components(
    segment: FlowSegment, weight_xy: np.ndarray, tiles: tuple[int, int], tick_s: float
) -> Float[np.ndarray, "ticks components"]:
    """Returns the orthonormal principal components of the tiles' velocities."""
    sums, weights = (
        np.stack([cv2.resize(x, tiles, interpolation=cv2.INTER_AREA).ravel() for x in grids])
        for grids in (weight_xy * segment.forward_xy, weight_xy)
    )
    velocities = sums / (weights + 1e-9) / np.diff(segment.times_s[:, 1:])
    times_s = segment.times_s[:, 1:].mean(axis=1)
    ticks_s = np.arange(times_s[0], times_s[-1] + tick_s / 2, tick_s)
    resampled = np.stack([np.interp(ticks_s, times_s, tile) for tile in velocities.T], axis=1)
    # A tile that is textureless in any frame has arbitrary values there.
    signals = _apply_high_pass(resampled, tick_s) * np.sqrt(np.percentile(weights, 10, axis=0))
    component_count = np.clip(len(velocities) // _FRAMES_PER_COMPONENT, 2, _MAX_COMPONENTS)
    return np.linalg.svd(signals, full_matrices=False)[0][:, :component_count]


def _compute_correlations(
    components: np.ndarray, rates: Float[np.ndarray, "ticks 3"]
) -> np.ndarray:
    """Returns the sum of the squared canonical correlations, for each start tick in the log."""
    length, size = len(components), next_fast_len(len(rates) + len(components))
    spectra = rfft(components.T, size).conj()[None] * rfft(rates.T, size)[:, None]
    cross = np.moveaxis(irfft(spectra, size)[..., : len(rates)], -1, 0)
    cumulative = np.pad(rates[:, :, None] * rates[:, None], [(1, length), (0, 0), (0, 0)]).cumsum(0)
    gram = (cumulative[length:] - cumulative[:-length])[: len(rates)]
    ridge = _AXIS_REGULARIZATION * np.trace(gram, axis1=1, axis2=2)
    ridge += 1e-9 * np.trace(cumulative[-1]) + 1e-30
    whitened = np.linalg.solve(gram + ridge[:, None, None] * np.eye(3), cross)
    return (cross * whitened).sum(axis=(1, 2))


def _apply_high_pass(signals: np.ndarray, tick_s: float) -> np.ndarray:
    return signals - gaussian_filter1d(signals, _HIGH_PASS_SIGMA_S / tick_s, axis=0)
