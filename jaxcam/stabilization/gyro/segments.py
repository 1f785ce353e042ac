"""The few seconds of a clip's flow against which a gyro log is calibrated."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxcam.stabilization.analysis import PairMotion
from jaxcam.stabilization.grid import CellGrid

MIN_CLIP_FRAMES = 24
MIN_SEGMENT_PAIRS = 9

_SEGMENT_S = 3.0
_SEGMENT_FRAMES_RANGE = (48, 240)
_MAX_SEGMENTS = 4
_OUTLIER_RANGE_PX = 0.5, 2.0


class FlowSegment(NamedTuple):
    """Consecutive frames, without the first and the last. Lengths are in half-diagonals."""

    times_s: Float[np.ndarray, "frames 3"]
    """The times of the previous frame, the frame itself and the next frame."""
    forward_xy: Float[np.ndarray, "frames rows columns 2"]
    backward_xy: Float[np.ndarray, "frames rows columns 2"]
    weight_xy: Float[np.ndarray, "frames rows columns 2"]
    outlier_score: Float[np.ndarray, "frames rows columns 1"]
    """From 0 for a cell that follows the frame's dominant motion to 1 for one that does not."""

    @classmethod
    def from_motion(cls, pairs: Sequence[PairMotion], cells: np.ndarray, grid: CellGrid) -> Self:
        """Takes the results of `MotionAnalyzer.read_motion` on `grid`."""
        times_s = [*(pair.time_s for pair in pairs), pairs[-1].time_s + pairs[-1].interval_s]
        forward, residual, weight = np.split(cells[1:], 3, axis=-1)
        fitted_acceleration = grid.evaluate_field(
            np.stack([pair.acceleration for pair in pairs[1:]])
        )
        fitted_velocity = grid.evaluate_field(np.stack([pair.velocity for pair in pairs[1:]]))
        residuals = np.concatenate([residual, forward - fitted_velocity], axis=-1)
        return cls(
            np.column_stack([times_s[:-2], times_s[1:-1], times_s[2:]]),
            forward * grid.pixel_size_xy,
            (residual + fitted_acceleration - forward) * grid.pixel_size_xy,
            weight,
            np.interp(np.linalg.norm(residuals, axis=-1, keepdims=True), _OUTLIER_RANGE_PX, (0, 1)),
        )


def select_segments(frame_count: int, fps: float) -> list[range]:
    """Returns frame ranges: all of a short clip, or spread over a long one to show clock drift."""
    if frame_count < MIN_CLIP_FRAMES:
        return []
    length = round(np.clip(_SEGMENT_S * fps, *_SEGMENT_FRAMES_RANGE))
    segment_count = int(np.clip(round(frame_count / length), 1, _MAX_SEGMENTS))
    if segment_count < _MAX_SEGMENTS or frame_count < segment_count * length:
        length = frame_count // segment_count
    centres = (np.arange(segment_count) + 0.5) * frame_count / segment_count
    return [range(start, start + length) for start in (centres - length / 2).astype(int)]
