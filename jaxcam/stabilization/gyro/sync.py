"""Decides whether a clip's gyro log is usable, and logs its calibration."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.gyro.log import GyroLog
from jaxcam.io.gyro.profiles import LensProfile
from jaxcam.stabilization.grid import CellGrid
from jaxcam.stabilization.gyro.calibration import (
    MIN_EXPLAINED_FRACTION,
    Calibration,
    calibrate_camera,
)
from jaxcam.stabilization.gyro.camera import Camera
from jaxcam.stabilization.gyro.segments import MIN_CLIP_FRAMES, FlowSegment

# Loggers do not start and stop exactly with the video.
_MAX_MISSING_S, _MAX_MISSING_FRACTION_RANGE = 0.5, (0.05, 0.25)
_logger = logging.getLogger(__name__)


def synchronize_log(
    log: GyroLog,
    segments: Sequence[FlowSegment],
    grid: CellGrid,
    size: tuple[float, float],
    span_s: tuple[float, float],
    profile: LensProfile | None,
    *,
    required: bool,
    requirement: str | None = None,
) -> Camera | None:
    """Returns the calibrated camera, or None with a warning if `log` does not match `segments`.

    `size` is the frame's (width, height). A `required` log must cover the clip's `span_s`.
    With a `requirement`, which says what needs the camera, a mismatch raises JaxcamError instead.
    """

    def report_mismatch(cause: str, advice: str = "") -> None:
        if requirement:
            raise JaxcamError(f"{cause}, so {requirement}{advice}")
        _logger.warning("%s; using flow alone%s", cause, advice)

    duration_s = span_s[1] - span_s[0]
    tolerance_s = np.clip(_MAX_MISSING_S, *np.multiply(_MAX_MISSING_FRACTION_RANGE, duration_s))
    length_s = log.times_s[-1] - log.times_s[0]
    if required and length_s < duration_s - tolerance_s:
        raise JaxcamError(
            f"{log.name} does not cover the clip: it lasts {length_s:.1f} s of {duration_s:.1f}"
        )
    if not segments:
        report_mismatch(f"syncing {log.name} needs at least {MIN_CLIP_FRAMES} frames")
        return None
    # A log from a stabilized video can match only another camera's frames, with another readout.
    readout_xy_s = None if log.stabilized_in_camera else log.readout_xy_s
    readout_xy_s = readout_xy_s or (profile.get_readout_xy_s(*size) if profile else None)
    lens = profile.lens(*size) if profile else None
    calibration = calibrate_camera(log, segments, grid, lens, readout_xy_s)
    if calibration.explained_fraction < MIN_EXPLAINED_FRACTION:
        report_mismatch(
            f"{log.name}: the gyro does not match the video",
            ". The clip may be stabilized already, have too little motion, or be a different "
            "recording",
        )
        return None
    start_s, end_s = calibration.camera.to_log_time(np.array(span_s))
    missing_s = max(log.times_s[0] - start_s, 0) + max(end_s - log.times_s[-1], 0)
    if required and missing_s > tolerance_s:
        raise JaxcamError(
            f"{log.name} does not cover the clip: it runs from {log.times_s[0]:.2f} to "
            f"{log.times_s[-1]:.2f} s, and the clip from {start_s:.2f} to {end_s:.2f}"
        )
    _logger.info("gyro synced from %s: %s", log.name, _format_calibration(calibration, size))
    return calibration.camera


def _format_calibration(calibration: Calibration, size: tuple[float, float]) -> str:
    camera, lens = calibration.camera, calibration.camera.lens
    log_axes = np.abs(camera.axes).argmax(axis=1)
    axes = " ".join("-+"[int(camera.axes[i, j] > 0)] + "xyz"[j] for i, j in enumerate(log_axes))
    unit = "rad/s" if np.abs(camera.axes).max() > 0.5 else "deg/s"
    readout_x_s, readout_y_s = camera.readout_xy_s
    # Relative to a pinhole, at the frame's corner.
    corner = lens.unproject_points(camera.half_size)
    distortion = 1 - corner[2] / (lens.focal_xy[0] * math.hypot(*corner[:2]))
    return (
        f"offset {camera.offset_s:+.4f} s, drift {1e6 * camera.drift:+.0f} ppm, "
        f"axes {axes} in {unit}, "
        f"bias {' '.join(f'{value:+.3f}' for value in camera.bias)} rad/s, "
        f"focal length {lens.focal_xy[0] * math.hypot(*size) / 2:.0f} px, "
        f"distortion {distortion:.0%}, "
        f"readout {1e3 * (readout_x_s + readout_y_s):.1f} ms"
        f"{' sideways' if abs(readout_x_s) > abs(readout_y_s) else ''}; "
        f"it explains {calibration.explained_fraction:.0%} of the background's shake"
    )
