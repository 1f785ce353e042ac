"""Stability, distortion and cropping as SensorFlow (WACV 2025) defines them; higher is better.

They are for comparison with its tables. Other papers use the same names for other formulas.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from jaxcam.stabilization.metrics import GreyImage

_SIZE = 640, 480
_MAX_POINTS = 5000
_LOW_FREQUENCY_BINS = 15
_MIN_DISTORTION = 0.3
# Smaller values, in pixels, radians or fractions of the frame, are the fit's rounding error.
_EPSILON = 1e-6


class ViewScores(NamedTuple):
    """The scores are NaN if every frame is dropped."""

    distortion: float
    cropping: float
    dropped_count: int
    """Frames that are unmatched, zoomed out, or have a distortion of at most 0.3."""


class StabilityTracker:
    """Tracks the global motion from each frame to the next."""

    def __init__(self) -> None:
        self._previous: GreyImage | None = None
        self._motions: list[tuple[float, float, float]] = []

    def add_frame(self, frame: GreyImage) -> None:
        frame = cv2.resize(frame, _SIZE)
        if self._previous is not None:
            matrix = _track_homography(self._previous, frame)
            (xx, xy, x), (_, _, y), _ = np.eye(3) if matrix is None else matrix
            self._motions.append((x, y, math.atan2(xy, xx)))
        self._previous = frame

    def compute_stability(self) -> float:
        """Returns the mean over x, y and roll, or NaN if any of them is always zero."""
        signals = np.reshape(self._motions, (-1, 3)).T
        return float(np.mean([compute_low_frequency_fraction(signal) for signal in signals]))


def compute_low_frequency_fraction(signal: Float[np.ndarray, " samples"]) -> float:
    """Returns the fraction of the one-sided power spectrum in its first 15 bins, including DC."""
    if len(signal) < 2:
        return math.nan
    power = np.abs(np.fft.rfft(signal, norm="forward")[: len(signal) // 2]) ** 2
    total = power.sum()
    return power[:_LOW_FREQUENCY_BINS].sum() / total if total > _EPSILON**2 else math.nan


def score_view(sources: Iterable[GreyImage], results: Iterable[GreyImage]) -> ViewScores:
    """Returns the worst distortion and the mean cropping, over the frames that are not dropped."""
    rows, dropped_count = [], 0
    for source, result in zip(sources, results, strict=True):
        matrix = _match_homography(cv2.resize(source, _SIZE), cv2.resize(result, _SIZE))
        linear = np.zeros((2, 2)) if matrix is None else matrix[:2, :2]
        (largest, smallest), zoom = np.linalg.svdvals(linear), math.hypot(*linear[0])
        # With the original's strict inequality, rounding decides for an unchanged frame.
        if smallest > _MIN_DISTORTION * largest and zoom > 1 - _EPSILON:
            rows.append((smallest / largest, min(1 / zoom, 1)))
        else:
            dropped_count += 1
    distortions, crops = np.transpose(rows or [(math.nan, math.nan)])
    return ViewScores(distortions.min(), crops.mean(), dropped_count)


def _track_homography(start: GreyImage, end: GreyImage) -> np.ndarray | None:
    corners = cv2.goodFeaturesToTrack(start, _MAX_POINTS, 0.3, 7, blockSize=17)
    if corners is None:
        return None
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        start, end, corners, corners.copy(), winSize=(15, 15), maxLevel=4, criteria=criteria
    )
    is_valid = status.ravel() == 1
    return _fit_homography(corners[is_valid], tracked[is_valid], threshold_px=1)


def _match_homography(start: GreyImage, end: GreyImage) -> np.ndarray | None:
    detector = cv2.ORB.create(_MAX_POINTS)
    (start_keypoints, start_descriptors), (end_keypoints, end_descriptors) = (
        detector.detectAndCompute(image, None) for image in (start, end)
    )
    if not start_keypoints or not end_keypoints:
        return None
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    matches = matcher.match(start_descriptors, end_descriptors)
    best = sorted(matches, key=lambda match: match.distance)[: int(0.9 * len(matches))]
    start_xy = np.array([start_keypoints[match.queryIdx].pt for match in best])
    end_xy = np.array([end_keypoints[match.trainIdx].pt for match in best])
    return _fit_homography(start_xy, end_xy, threshold_px=3)


def _fit_homography(start: np.ndarray, end: np.ndarray, threshold_px: float) -> np.ndarray | None:
    return cv2.findHomography(start, end, cv2.RANSAC, threshold_px)[0] if len(start) >= 4 else None
