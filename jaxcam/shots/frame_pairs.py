"""Measures how two thumbnails differ, and how much of the difference motion explains."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from jaxcam.shots.thumbnails import Thumbnail

NOISE_LEVELS = 1.0
"""Differences up to this many 8-bit levels are quantization noise."""

# A smaller change of the mean is more likely to come from motion than from exposure.
_MIN_EXPOSURE_STEP_LEVELS = 3
# A pixel is unmatched if its residual exceeds this fraction of its contrast, plus noise.
_UNMATCHED_CONTRAST_FRACTION, _UNMATCHED_LEVELS = 0.4, 3
_MIN_OVERLAP = 0.6
# DIS needs room for a pyramid of 8-pixel patches.
_MIN_FLOW_SIDE = 32

Shift = tuple[int, int]
"""(x, y) in thumbnail pixels, from the first frame to the second."""


class Match(NamedTuple):
    """What optical flow finds between two thumbnails, after exposure is equalized."""

    mismatch: float
    """The fraction of detail that the flow does not explain: about 0.6 for unrelated frames."""
    residual: float
    """The mean unexplained detail above noise, in 8-bit levels."""
    unmatched_area: float
    """The fraction of pixels that the flow does not explain."""
    distance: float
    """The flow's mean length in thumbnail pixels, weighted by contrast."""
    shift_xy: Shift
    """The flow's mean."""


class FramePair:
    """Two thumbnails that are `interval` apart. Each measure is computed on first use."""

    def __init__(self, first: Thumbnail, second: Thumbnail, interval: float) -> None:
        self.first, self.second, self.interval = first, second, interval

    @cached_property
    def difference_map(self) -> Thumbnail:
        return cv2.absdiff(self.first, self.second)

    @cached_property
    def difference(self) -> float:
        """The mean absolute difference, in 8-bit levels."""
        return cv2.mean(self.difference_map)[0]

    @cached_property
    def peak_difference(self) -> float:
        """The largest mean difference in any 2x2 region, in 8-bit levels."""
        return float(cv2.boxFilter(self.difference_map, cv2.CV_32F, (2, 2)).max())

    @cached_property
    def match(self) -> Match:
        return _match_frames(*_equalize_exposure(self.first, self.second), (0, 0))

    def search_match(self, shifts_xy: Iterable[Shift]) -> Match:
        """Also starts the flow from each of `shifts_xy` and from the phase correlation's peak.

        Flow alone misses large displacements, and locks onto the wrong period of a fence.
        """
        first, second = _equalize_exposure(self.first, self.second)
        window = cv2.createHanningWindow(first.shape[::-1], cv2.CV_32F)
        (x, y), _ = cv2.phaseCorrelate(_apply_high_pass(first), _apply_high_pass(second), window)
        matches = [self.match]
        for shift_xy in {(round(x), round(y)), *shifts_xy} - {(0, 0)}:
            overlap = np.subtract(first.shape[::-1], np.abs(shift_xy))
            if overlap.min() >= _MIN_FLOW_SIDE and overlap.prod() >= _MIN_OVERLAP * first.size:
                matches.append(_match_frames(first, second, shift_xy))
        return min(matches)


def _equalize_exposure(first: Thumbnail, second: Thumbnail) -> tuple[Thumbnail, Thumbnail]:
    """Gives the frame of higher contrast the other's histogram, which also reproduces clipping."""
    (first_mean, first_std), (second_mean, second_std) = map(cv2.meanStdDev, (first, second))
    if abs(first_mean - second_mean).item() < _MIN_EXPOSURE_STEP_LEVELS:
        return first, second
    if first_std.item() > second_std.item():
        return _match_histogram(first, second), second
    return first, _match_histogram(second, first)


def _match_histogram(image: Thumbnail, reference: Thumbnail) -> Thumbnail:
    counts, reference_counts = (np.bincount(x.ravel(), minlength=256) for x in (image, reference))
    levels = np.searchsorted(reference_counts.cumsum(), counts.cumsum() - counts / 2)
    return cv2.LUT(image, levels.astype(np.uint8))


def _match_frames(first: Thumbnail, second: Thumbnail, shift_xy: Shift) -> Match:
    """Compares the parts of the frames that overlap under `shift_xy`."""
    (height, width), (x, y) = first.shape, shift_xy
    first = first[max(-y, 0) : height - max(y, 0), max(-x, 0) : width - max(x, 0)].copy()
    second = second[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)].copy()
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(1)
    estimator.setPatchStride(3)
    flow_xy = estimator.calc(first, second, None)  # pyrefly: ignore
    detail, second_detail = _apply_high_pass(first), _apply_high_pass(second)
    interpolation = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    warped = cv2.remap(second_detail, flow_xy, None, interpolation, None, cv2.BORDER_REPLICATE)  # pyrefly: ignore
    # Flow bleeds from a moving subject into a static background, which matches without it.
    residual = np.minimum(
        *(cv2.blur(cv2.absdiff(detail, other), (5, 5)) for other in (warped, second_detail))
    )
    contrast = cv2.blur(abs(detail) + abs(warped), (5, 5))
    is_unmatched = residual > _UNMATCHED_CONTRAST_FRACTION * contrast + _UNMATCHED_LEVELS
    flow_x, flow_y = flow_xy[..., 0] + x, flow_xy[..., 1] + y
    mean_contrast = contrast.mean() + NOISE_LEVELS
    return Match(
        mismatch=float(residual.mean() / mean_contrast),
        residual=float(np.maximum(residual - 2 * NOISE_LEVELS, 0).mean()),
        unmatched_area=float(np.count_nonzero(is_unmatched) / first.size),
        distance=float((cv2.magnitude(flow_x, flow_y) * contrast).mean() / mean_contrast),
        shift_xy=(round(flow_x.mean()), round(flow_y.mean())),
    )


def _apply_high_pass(image: Thumbnail) -> Float[np.ndarray, "h w"]:
    """Removes the local mean, so that a change of illumination causes little mismatch."""
    levels = image.astype(np.float32)
    return levels - cv2.blur(levels, (15, 15))
