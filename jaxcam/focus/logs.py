"""Lens logs with a validated frame rate and unit."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcam.errors import JaxcamError
from jaxcam.focus.config import FPS, MAX_FPS, MIN_FPS
from jaxcam.io.inputs import wrap_read_errors
from jaxcam.io.lens_logs import read_lens_log

# No camera focuses nearer than about 2 cm, so larger positions are not dioptres.
_MAX_DIOPTRES = 50
# The smoother converges within this time, so longer gaps are shortened to it.
_MAX_GAP_S = 5
# Gaps become dropped frames, which take memory. No real log has more than this many.
_MAX_DROPPED_FRAMES_PER_ROW = 20
_DROPPED_FRAME_ALLOWANCE = 10_000


class Recording(NamedTuple):
    times_s: Float[np.ndarray, "rows"]
    positions: Float[np.ndarray, "rows"]
    fps: float
    steps_per_dioptre: float | None
    """None for a log in dioptres."""

    @property
    def unit(self) -> str:
        return "steps" if self.steps_per_dioptre else "dioptres"

    @property
    def frame_indices(self) -> Int[np.ndarray, "rows"]:
        """Each row's index at a constant `fps`, which counts dropped frames too."""
        increments = np.round(np.minimum(np.diff(self.times_s), _MAX_GAP_S) * self.fps)
        return np.concatenate([[0], np.maximum(increments, 1).cumsum()]).astype(int)

    @property
    def motor_step(self) -> float | None:
        """1 for a log of whole motor steps, and otherwise None."""
        is_integral = (self.positions[np.isfinite(self.positions)] % 1 == 0).all()
        return 1.0 if is_integral and self.steps_per_dioptre else None

    def expand_dropped_frames(self) -> Float[np.ndarray, "frames"]:
        """Returns the positions at a constant `fps`, with NaN for dropped frames."""
        indices = self.frame_indices
        positions = np.full(indices[-1] + 1, np.nan)
        positions[indices] = self.positions
        return positions

    def resample_to_ticks(self) -> Float[np.ndarray, "ticks"]:
        """Returns dioptres at 30 fps, by holding the last finite position."""
        is_finite = np.isfinite(self.positions)
        times_s = self.frame_indices[is_finite] / self.fps
        ticks_s = np.arange(times_s[0], times_s[-1] + 1e-6, 1 / FPS)
        indices = np.searchsorted(times_s, ticks_s + 1e-6) - 1
        return self.positions[is_finite][indices] / (self.steps_per_dioptre or 1)


def open_log(
    path: Path,
    *,
    column: str | None = None,
    fps: float | None = None,
    steps_per_dioptre: float | None = None,
) -> Recording:
    """Reads the log at `path`.

    Args:
        path: A log in any format that `read_lens_log` accepts.
        column: The name of the position column, if it is not a standard one.
        fps: Overrides the log's timestamps. Without either, the rate is 30.
        steps_per_dioptre: Required for a log in motor steps, and rejected for one in dioptres.
    """
    if steps_per_dioptre is not None and not 0 < steps_per_dioptre < np.inf:
        raise JaxcamError(f"--steps-per-dioptre must be positive, got {steps_per_dioptre}")
    positions, unit, times_s = read_lens_log(path, column=column, read_times=fps is None)
    if steps_per_dioptre is None and unit == "uncalibrated":
        raise JaxcamError(
            f"{path} marks its focus distances as UNCALIBRATED, so they are not dioptres; "
            "give their scale with --steps-per-dioptre"
        )
    largest = np.nanmax(np.abs(positions))
    if steps_per_dioptre is None and (unit == "steps" or (not unit and largest > _MAX_DIOPTRES)):
        raise JaxcamError(
            f"{path} is in motor steps (up to {largest:g}); set their scale with "
            "--steps-per-dioptre, such as 32 for a Raspberry Pi Camera Module 3"
        )
    if steps_per_dioptre is not None and unit == "dioptres":
        raise JaxcamError(f"{path} declares that it is in dioptres; omit --steps-per-dioptre")
    if times_s is not None and len(times_s) > 1:
        with wrap_read_errors(path):
            fps = _estimate_fps(times_s)
    fps = FPS if fps is None else fps
    if not MIN_FPS <= fps <= MAX_FPS:
        raise JaxcamError(f"{path}: fps must be from {MIN_FPS} to {MAX_FPS}, got {fps:g}")
    times_s = np.arange(len(positions)) / fps if times_s is None else times_s
    recording = Recording(times_s, positions, fps, steps_per_dioptre)
    _check_gaps(path, recording)
    return recording


def _check_gaps(path: Path, recording: Recording) -> None:
    row_count = len(recording.positions)
    dropped_count = recording.frame_indices[-1] + 1 - row_count
    if dropped_count > _DROPPED_FRAME_ALLOWANCE + _MAX_DROPPED_FRAMES_PER_ROW * row_count:
        raise JaxcamError(
            f"{path}: its times give {recording.fps:g} fps, but jump by up to "
            f"{np.diff(recording.times_s).max():g} s; correct them, or give --fps to ignore them"
        )


def _estimate_fps(times_s: np.ndarray) -> float:
    intervals_s = np.diff(times_s)
    median_s = np.quantile(intervals_s, 0.5, method="lower")
    # Averaging the intervals near the median cancels the rounding of timestamps to milliseconds.
    return float(f"{1 / intervals_s[abs(intervals_s / median_s - 1) < 0.4].mean():.3g}")
