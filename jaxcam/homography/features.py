"""Initial homographies for distant views, from SIFT matches on the host."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from threading import RLock
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from jaxcam.geometry.homographies import build_pixels_from_uv, build_resize_matrix
from jaxcam.homography.greyscale import Grey
from jaxcam.homography.result import Matrix

Correspondences = Float[np.ndarray, "2 n 2"]
"""Points in the first image, and their matches in the second."""

_MAX_FEATURE_COUNT = 4000
_MAX_DISTANCE_RATIO = 0.8
_INLIER_THRESHOLD_PX = 1.5
_MIN_INLIER_COUNT = 6
# With this many inliers the views are not steep, and tilted copies would find the same plane.
_CONCLUSIVE_INLIER_COUNT = 100
_TILT_SCALE = 0.5
_TILT_ANGLES_DEG = 0, 90, 45, 135
_MATCH_CHUNK_ROWS = 256
_MAX_BLUR_SIGMA_PX = 8


class Features(NamedTuple):
    xy: Float[np.ndarray, "n 2"]
    descriptors: Float[np.ndarray, "n 128"]


class _Match(NamedTuple):
    matrix: Matrix
    inlier_count: int
    outliers: Correspondences


class FeatureCache:
    """The features of one image, computed on first use. Threads may share it."""

    def __init__(self, load_image: Callable[[], Grey]) -> None:
        self._load_image = load_image
        self._features: dict[float | None, Features] = {}
        self._lock = RLock()

    @cached_property
    def image(self) -> Grey:
        return self._load_image()

    def get_features(self, tilt_angle_deg: float | None = None) -> Features:
        """With an angle, they are detected in a copy that is compressed in that direction."""
        with self._lock:
            if tilt_angle_deg not in self._features:
                self._features[tilt_angle_deg] = (
                    _detect_features(self.image)
                    if tilt_angle_deg is None
                    else _detect_tilted_features(self.image, tilt_angle_deg)
                )
            return self._features[tilt_angle_deg]


def match_images(a: Grey, b: Grey) -> Matrix | None:
    """Returns the homography from `a` to `b` by SIFT and MAGSAC, or None if too few agree."""
    match = _match_features(_detect_features(a), _detect_features(b))
    return match.matrix if match else None


def generate_candidates(a: FeatureCache, b: FeatureCache) -> Iterator[Matrix]:
    """Yields the result of `match_images`, the next largest plane, then those of tilted copies.

    The largest plane can be a caption or a foreground. Tilting either image is from ASIFT.
    """
    # `a` is often shared with another thread, which may compute its features in the meantime.
    features_b, features_a = b.get_features(), a.get_features()
    if match := _match_features(features_a, features_b):
        yield match.matrix
        if second := _fit_plane(match.outliers):
            yield second.matrix
        if match.inlier_count >= _CONCLUSIVE_INLIER_COUNT:
            return
    if min(len(features_a.xy), len(features_b.xy)) < _MIN_INLIER_COUNT:
        return
    for angle in _TILT_ANGLES_DEG:
        if match := _match_features(a.get_features(angle), features_b):
            yield match.matrix
        if match := _match_features(features_a, b.get_features(angle)):
            yield match.matrix


def warp_to_reference(image: Grey, image_from_reference: Matrix, shape_hw: tuple[int, ...]) -> Grey:
    """Resamples `image` on a reference grid of `shape_hw`, with antialiasing where it shrinks."""
    height, width = shape_hw
    centre_weight = image_from_reference[2] @ [width / 2, height / 2, 1]
    area_ratio = abs(np.linalg.det(image_from_reference) / centre_weight**3)
    if area_ratio > 1:
        sigma = min(0.5 * math.sqrt(area_ratio - 1), _MAX_BLUR_SIGMA_PX) + 1e-3
        image = cv2.GaussianBlur(image, (0, 0), sigma)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(
        image, image_from_reference, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )


def build_square_from_pixels(shape_hw: tuple[int, ...]) -> Matrix:
    """Returns the mapping under which an image of `shape_hw` spans -1 to 1 on both axes."""
    return np.linalg.inv(build_pixels_from_uv(2, 2)) @ build_resize_matrix(shape_hw, (2, 2))


def _detect_features(image: Grey, mask: np.ndarray | None = None) -> Features:
    normalized = cv2.normalize(image, np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    sift = cv2.SIFT.create(_MAX_FEATURE_COUNT, contrastThreshold=0.01, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(normalized, mask)
    xy = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
    return Features(xy, descriptors)


def _detect_tilted_features(image: Grey, angle_deg: float) -> Features:
    """Returns the tilted copy's features, at their positions in `image`."""
    linear = np.diag([_TILT_SCALE, 1]) @ cv2.getRotationMatrix2D((0, 0), angle_deg, 1)[:, :2]
    corners = (np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * image.shape[::-1]) @ linear.T
    affine = np.column_stack([linear, -corners.min(axis=0)])
    size_wh = np.ceil(np.ptp(corners, axis=0)).astype(int).tolist()
    blurred = cv2.GaussianBlur(image, (0, 0), 0.8)
    tilted = cv2.warpAffine(blurred, affine, size_wh, borderMode=cv2.BORDER_REPLICATE)
    mask = cv2.warpAffine(np.ones_like(image, np.uint8), affine, size_wh)
    xy, descriptors = _detect_features(tilted, mask)
    return Features((xy - affine[:, 2]) @ np.linalg.inv(linear).T, descriptors)


def _match_features(a: Features, b: Features) -> _Match | None:
    if min(len(a.xy), len(b.xy)) < _MIN_INLIER_COUNT:
        return None
    # Many points that share one neighbour would be fitted by a degenerate, edge-on plane.
    a_index_by_b_index = {
        b_index: a_index for a_index, b_index in _find_neighbours(a.descriptors, b.descriptors)
    }
    a_indices, b_indices = list(a_index_by_b_index.values()), list(a_index_by_b_index)
    return _fit_plane(np.stack([a.xy[a_indices], b.xy[b_indices]]))


def _fit_plane(points: Correspondences) -> _Match | None:
    if points.shape[1] < _MIN_INLIER_COUNT:
        return None
    matrix, inliers = cv2.findHomography(
        points[0], points[1], cv2.USAC_MAGSAC, _INLIER_THRESHOLD_PX
    )
    if matrix is None or inliers.sum() < _MIN_INLIER_COUNT:
        return None
    return _Match(matrix, int(inliers.sum()), points[:, inliers[:, 0] == 0])


def _find_neighbours(queries: np.ndarray, table: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the indices of each query and its nearest neighbour, if they pass Lowe's ratio test.

    A matmul is five times as fast as `cv2.BFMatcher`, and exact for SIFT's integer descriptors.
    """
    table_norms, scaled_table = (table**2).sum(axis=1), -2 * table.T
    for start in range(0, len(queries), _MATCH_CHUNK_ROWS):
        chunk = queries[start : start + _MATCH_CHUNK_ROWS]
        distances, rows = chunk @ scaled_table + table_norms, np.arange(len(chunk))
        nearest, chunk_norms = distances.argmin(axis=1), (chunk**2).sum(axis=1)
        nearest_distances = distances[rows, nearest] + chunk_norms
        distances[rows, nearest] = np.inf
        passes = nearest_distances < _MAX_DISTANCE_RATIO**2 * (distances.min(axis=1) + chunk_norms)
        yield from zip((start + rows[passes]).tolist(), nearest[passes].tolist(), strict=True)
