"""Scores a video from its pixels, by sparse tracking that is independent of the stabilizer's flow.

Frames are grey uint8. Lengths are in thousandths of the frame's diagonal.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from scipy.ndimage import gaussian_filter1d

from jaxcam.errors import JaxcamError

GreyImage = UInt8[np.ndarray, "h w"]

_MIN_POINTS = 12
_MAX_ROUND_TRIP_ERROR_PX = 0.5
_SWAY_SIGMA_S = 0.5
_UNTRACKED_ROW = np.full(10, np.nan)


class MotionMetrics(NamedTuple):
    jitter: float
    """The tracked points' velocity change between frames: each frame's median, averaged."""
    wobble: float
    """The same at the 80th percentile, which shows local distortion and parallax."""
    sway: float
    """The path's RMS distance from its Gaussian average with a sigma of half a second."""
    path: Float[np.ndarray, "frames 3"]
    """The accumulated x, y and roll, with roll as the RMS displacement that it causes."""
    acceleration: float
    """The RMS over all tracked points, per second squared."""
    residual: float
    """The tracked points' RMS distance from a robustly fitted homography."""
    centre_velocity: Float[np.ndarray, "frames 3"]
    """That homography's x, y and roll (in radians) at the centre, per second; NaN if untracked."""
    untracked_count: int
    """Frames with too few tracked points, not counting the first and the last."""


class FramingMetrics(NamedTuple):
    crop: float
    """The mean linear fraction of the source's view that is kept."""
    distortion: float
    """The worst frame's ratio of smallest to largest stretch; 1 is no distortion."""
    sharpness: float
    """High-frequency content, relative to the source aligned by Lanczos resampling."""


class MotionTracker:
    """Tracks corners from each frame to both of its neighbours, and stores ten values a frame."""

    def __init__(self) -> None:
        self._frames: deque[GreyImage] = deque(maxlen=3)
        self._rows: list[np.ndarray] = []

    def add_frame(self, frame: GreyImage) -> None:
        self._frames.append(frame)
        is_full = len(self._frames) == 3
        self._rows.append(_measure_frame(*self._frames) if is_full else _UNTRACKED_ROW)

    def compute_metrics(self, fps: float) -> MotionMetrics:
        """Raises JaxcamError unless three consecutive frames have enough texture to track."""
        rows = np.reshape(self._rows, (-1, len(_UNTRACKED_ROW)))
        is_tracked = np.isfinite(rows[:, 0])
        if not is_tracked.any():
            raise JaxcamError("no three consecutive frames have enough texture to track")
        unit_px = math.hypot(*self._frames[0].shape) / 1000
        scale = [1 / unit_px, 1 / unit_px, 1]
        errors, similarity_motion, centre_motion = np.split(rows, [4, 7], axis=1)
        median, percentile, acceleration_squared, residual_squared = errors[is_tracked].mean(axis=0)

        path = np.nancumsum(similarity_motion * scale, axis=0) * [1, 1, 1000 / math.sqrt(12)]
        # With odd reflection, a uniform pan equals its average up to both ends.
        radius = math.ceil(4 * _SWAY_SIGMA_S * fps)
        padded = np.pad(path[1:], [(radius, radius), (0, 0)], "reflect", reflect_type="odd")
        average = gaussian_filter1d(padded, _SWAY_SIGMA_S * fps, axis=0)[radius:-radius]
        return MotionMetrics(
            jitter=median / unit_px,
            wobble=percentile / unit_px,
            sway=math.sqrt(((path[1:] - average) ** 2).sum(axis=1).mean()),
            path=path,
            acceleration=math.sqrt(acceleration_squared) * fps**2 / unit_px,
            residual=math.sqrt(residual_squared) / unit_px,
            centre_velocity=centre_motion * scale * fps,
            untracked_count=int((~is_tracked[2:]).sum()),
        )


def measure_motion(frames: Iterable[GreyImage], fps: float) -> MotionMetrics:
    """Runs a `MotionTracker` over `frames`, whose rate is `fps`."""
    tracker = MotionTracker()
    for frame in frames:
        tracker.add_frame(frame)
    return tracker.compute_metrics(fps)


def measure_framing(sources: Iterable[GreyImage], results: Iterable[GreyImage]) -> FramingMetrics:
    """Compares each of `results` with its frame of `sources`, skipping those that do not match."""
    rows = []
    for source, result in zip(sources, results, strict=True):
        source_from_result = _match_homography(result, source)
        if source_from_result is None:
            continue
        size = result.shape[::-1]
        lattice = np.stack(np.meshgrid(*(np.linspace(0, n - 1, 9) for n in size)), axis=-1)
        lattice = lattice.reshape(-1, 1, 2)
        mapped = cv2.perspectiveTransform(lattice, source_from_result)
        result_xy, source_xy = (points[:, 0] - points.mean(axis=0) for points in (lattice, mapped))
        largest, smallest = np.linalg.svdvals(np.linalg.lstsq(result_xy, source_xy)[0])
        flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
        reference = cv2.warpPerspective(
            source, source_from_result, size, None, flags, cv2.BORDER_REFLECT
        )
        area = largest * smallest * (result.size / source.size)
        sharpness = _measure_sharpness(result) / _measure_sharpness(reference)
        rows.append((math.sqrt(area), smallest / largest, sharpness))
    if not rows:
        raise JaxcamError("no result frame could be matched to its source")
    crops, distortions, sharpnesses = np.transpose(rows)
    return FramingMetrics(np.minimum(crops, 1).mean(), distortions.min(), sharpnesses.mean())


def _measure_frame(previous: GreyImage, frame: GreyImage, following: GreyImage) -> np.ndarray:
    """Returns four track errors, then the motion to `following` by similarity and homography."""
    height, width = frame.shape
    corners = cv2.goodFeaturesToTrack(frame, 400, 0.005, max(height, width) / 45)
    if corners is None:
        return _UNTRACKED_ROW
    tracks = np.stack([_track_points(frame, other, corners) for other in (previous, following)])
    is_valid = np.isfinite(tracks).all(axis=0)
    if is_valid.sum() < _MIN_POINTS:
        return _UNTRACKED_ROW
    backward, forward = tracks[:, is_valid]
    points = _to_complex(corners)[is_valid] - complex(width - 1, height - 1) / 2
    start, end = (np.column_stack([z.real, z.imag]) for z in (points, points + forward))
    similarity, _ = cv2.estimateAffinePartial2D(start, end, method=cv2.LMEDS)
    homography, _ = cv2.findHomography(start, end, cv2.LMEDS)
    if similarity is None:
        similarity = np.eye(2, 3)
    if homography is None:
        homography = np.vstack([similarity, [0, 0, 1]])
    residuals = cv2.perspectiveTransform(start[None], homography)[0] - end
    accelerations = np.abs(backward + forward)
    mean_squares = (accelerations**2).mean(), (residuals**2).sum(axis=1).mean()
    motions = map(_get_rigid_motion, (similarity, homography))
    return np.hstack([np.percentile(accelerations, [50, 80]), mean_squares, *motions])


def _get_rigid_motion(matrix: np.ndarray) -> tuple[float, float, float]:
    """Returns the translation and roll at the origin."""
    (xx, xy, x), (yx, yy, y) = matrix[:2]
    return x, y, math.atan2(yx - xy, xx + yy)


def _track_points(start: GreyImage, end: GreyImage, points: np.ndarray) -> np.ndarray:
    """Returns complex displacements, or NaN where the forward-backward check fails."""
    forward, has_forward, _ = cv2.calcOpticalFlowPyrLK(
        start, end, points, points.copy(), maxLevel=4
    )
    backward, has_backward, _ = cv2.calcOpticalFlowPyrLK(
        end, start, forward, forward.copy(), maxLevel=4
    )
    is_consistent = np.abs(_to_complex(backward - points)) < _MAX_ROUND_TRIP_ERROR_PX
    is_valid = np.logical_and(has_forward, has_backward)[:, 0] & is_consistent
    return np.where(is_valid, _to_complex(forward - points), np.nan)


def _to_complex(points: np.ndarray) -> np.ndarray:
    return points.reshape(-1, 2) @ [1, 1j]


def _match_homography(start: GreyImage, end: GreyImage) -> np.ndarray | None:
    detector = cv2.SIFT.create(1500)
    (start_keypoints, start_descriptors), (end_keypoints, end_descriptors) = (
        detector.detectAndCompute(image, None) for image in (start, end)
    )
    if min(len(start_keypoints), len(end_keypoints)) < 2 * _MIN_POINTS:
        return None
    matches = cv2.BFMatcher(crossCheck=True).match(start_descriptors, end_descriptors)
    if len(matches) < 2 * _MIN_POINTS:
        return None
    start_xy = np.array([start_keypoints[match.queryIdx].pt for match in matches])
    end_xy = np.array([end_keypoints[match.trainIdx].pt for match in matches])
    matrix, inliers = cv2.findHomography(start_xy, end_xy, cv2.USAC_MAGSAC, 4.0)
    return matrix if matrix is not None and inliers.sum() >= 2 * _MIN_POINTS else None


def _measure_sharpness(image: GreyImage) -> float:
    return float(np.abs(cv2.Laplacian(image, cv2.CV_32F)).mean())
