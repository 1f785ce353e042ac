"""Plans each frame's warp from a stream of pair motions, with a few seconds of lookahead.

Each shot is solved in overlapping windows: half a fade of frames that are already emitted, one
fade from the previous solution to this one, and one fade from this solution to the next. The
border constraint is linear in the crop and the field, so a blend of two solutions satisfies it.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields
from jaxcam.stabilization.analysis import PairMotion
from jaxcam.stabilization.border import FULL_EXTENT, Border, Field, ViewExtent
from jaxcam.stabilization.correction import (
    compute_required_margins,
    compute_view_range,
    solve_warp_field,
)
from jaxcam.stabilization.gyro.camera import Camera
from jaxcam.stabilization.gyro.virtual_camera import solve_rotation_field
from jaxcam.stabilization.path_solver import compute_upper_envelope
from jaxcam.stabilization.shot_boundaries import CONTEXT_PAIRS, mark_cuts
from jaxcam.stabilization.smoothing import SmoothingPolicy
from jaxcam.stabilization.trajectory import Trajectory, build_trajectory, compute_gyro_confidence

_MAX_MARGIN = 0.2
_MIN_MARGIN = 1e-3
# The margin covers this percentile of a window's shake. Larger shake is only attenuated.
_SHAKE_PERCENTILE = 95
_MARGIN_HEADROOM = 1.25
# Hysteresis: an oscillating zoom is more visible than a slightly wrong margin.
_MARGIN_RATIO_RANGE = (0.5, 1.3)
_MAX_ZOOM_IN_PER_FADE = 0.05
_MAX_ZOOM_OUT_PER_FADE = 0.01
# In half-diagonals: about 2 pixels at 1080p.
_MAX_TRIPOD_RANGE = 0.002

_logger = logging.getLogger(__name__)


class Warp(NamedTuple):
    """One frame's backward map, as `correction` defines it, but with the field in units of uv."""

    crop: float
    field_uv: Float[np.ndarray, "terms 2"]
    shot: int
    gyro_confidence: float = 0.0


@dataclass(frozen=True)
class Planner:
    """If `crop` is None, it adapts to the shake of each shot."""

    half_size: Float[np.ndarray, "2"]
    fps: float
    crop: float | None
    policy: SmoothingPolicy = SmoothingPolicy()  # noqa: RUF009
    camera: Camera | None = None
    view_extent: ViewExtent = FULL_EXTENT

    @property
    def lookahead_frames(self) -> int:
        """The most pairs that are read after a frame before its warp is yielded."""
        return 2 * self.policy.get_fade_frames(self.fps) + CONTEXT_PAIRS

    def plan_warps(self, pairs: Iterable[PairMotion]) -> Iterator[Warp]:
        """Yields one warp for every frame, which is one more than there are `pairs`."""
        marked_pairs, is_finished = mark_cuts(pairs), False

        def read_shot() -> Iterator[PairMotion]:
            nonlocal is_finished
            for pair in marked_pairs:
                if pair is None:
                    return
                yield pair
            is_finished = True

        for shot in count():
            for crop, field, gyro_confidence in self._plan_shot(read_shot()):
                yield Warp(crop, field / self.half_size, shot, gyro_confidence)
            if is_finished:
                return

    def _plan_shot(self, pairs: Iterator[PairMotion]) -> Iterator[tuple[float, np.ndarray, float]]:
        fade_frames = self.policy.get_fade_frames(self.fps)
        window = list(islice(pairs, 2 * fade_frames))
        if not window:
            yield self.crop or 1.0, np.zeros((fields.TERM_COUNT, 2)), 0.0
            return
        emitted_count, previous_crop, previous_field = 0, None, np.empty(0)
        while True:
            crop, field, confidence = self._solve_window(window, previous_crop)
            field, confidence = field[emitted_count:], confidence[emitted_count:].tolist()
            crops = np.full(len(field), crop)
            if previous_crop is not None:
                weights = _compute_fade_out(fade_frames)
                crops[:fade_frames] += weights * (previous_crop - crop)
                field[:fade_frames] += weights[:, None, None] * (
                    previous_field - field[:fade_frames]
                )
            if len(window) - emitted_count < 2 * fade_frames:
                yield from zip(crops.tolist(), field, confidence, strict=True)
                return
            for warp in zip(crops[:fade_frames].tolist(), field, confidence, strict=False):
                yield warp
                # Reading one pair for each warp keeps the stages on both sides busy.
                window.extend(islice(pairs, 1))
            previous_crop, previous_field = crop, field[fade_frames : 2 * fade_frames]
            del window[: emitted_count + fade_frames - fade_frames // 2]
            emitted_count = fade_frames // 2

    def _solve_window(
        self, window: list[PairMotion], previous_crop: float | None
    ) -> tuple[float, Field, np.ndarray]:
        trajectory = build_trajectory(window, self.half_size)
        intervals_s, border = trajectory.intervals_s, Border(self.half_size, self.view_extent)
        crop = self.crop or _choose_crop(trajectory, self.policy, border, previous_crop)
        confidence, gyro_field = np.zeros(len(window) + 1), None
        if self.camera:
            # The flow's non-rigid correction can replace the gyro's only gradually.
            confidence = 1 - compute_upper_envelope(
                1 - compute_gyro_confidence(window), intervals_s
            )
            times_s = np.cumsum([window[0].time_s, *(pair.interval_s for pair in window)])
            constants = self.policy.get_camera_constants(intervals_s)
            gyro_field = solve_rotation_field(
                self.camera, times_s, intervals_s, confidence, crop, constants, self.view_extent
            )
        field = solve_warp_field(trajectory, crop, self.policy, border, gyro_field)
        if self.policy.tripod:
            _report_tripod_motion(window, compute_view_range(trajectory, field, crop), crop)
        return crop, field, confidence


def _report_tripod_motion(window: list[PairMotion], view_range: float, crop: float) -> None:
    if view_range > _MAX_TRIPOD_RANGE:
        _logger.warning(
            "tripod: the margin of crop %.2f runs out between %.1f and %.1f s, so the view moves "
            "by %.1f%% of the diagonal; a lower crop leaves more margin",
            *(crop, window[0].time_s, window[-1].time_s + window[-1].interval_s),
            50 * view_range / crop,
        )


def _choose_crop(
    trajectory: Trajectory, policy: SmoothingPolicy, border: Border, previous_crop: float | None
) -> float:
    percentile = 100 if policy.tripod else _SHAKE_PERCENTILE
    margins = compute_required_margins(trajectory, policy, border)
    required = _MARGIN_HEADROOM * float(np.percentile(margins, percentile))
    required = 0.0 if required < _MIN_MARGIN else min(required, _MAX_MARGIN)
    if previous_crop is None:
        return 1 - required
    margin, (min_ratio, max_ratio) = 1 - previous_crop, _MARGIN_RATIO_RANGE
    if min_ratio * margin <= required <= max_ratio * margin:
        return previous_crop
    return 1 - min(max(required, margin - _MAX_ZOOM_OUT_PER_FADE), margin + _MAX_ZOOM_IN_PER_FADE)


def _compute_fade_out(frame_count: int) -> np.ndarray:
    """Returns weights from 1 to 0, with zero first and second derivatives at both ends."""
    t = np.linspace(1, 0, frame_count)
    return t**3 * (10 - 15 * t + 6 * t**2)
