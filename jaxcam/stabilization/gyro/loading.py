"""Selects and reads a clip's gyro log, and the frame times that the camera logged with it."""

import logging
from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.gyro.log import GyroLog
from jaxcam.io.gyro.reading import find_gyro, read_gyro
from jaxcam.stabilization.options import StabilizationOptions
from jaxcam.stabilization.trajectory import is_uneven_interval

MAX_MISSING_FRAMES = 3
"""Logs often lack a clip's first and last frames, which needs no warning."""

_FLOW_REQUIREMENT = "the flow cannot be turned off"
_logger = logging.getLogger(__name__)


def load_gyro_log(
    options: StabilizationOptions, video_path: Path | None, frame_count: int, fps: float
) -> GyroLog | None:
    """Returns the log that `options` name, or else one in or beside `video_path`, or None.

    Its frame times are dropped unless they match the clip's `frame_count` and `fps`.
    """
    log = None
    requirement = options.camera_requirement or (None if options.flow else _FLOW_REQUIREMENT)
    if options.gyro is None and video_path:
        try:
            log = _find_usable_log(video_path)
        except JaxcamError as error:
            if requirement:
                raise JaxcamError(f"{error}, so {requirement}") from error
            _logger.warning("%s; using flow alone", error)
    elif options.gyro is not None and options.gyro is not False:
        log = read_gyro(options.gyro)
    if options.horizon_lock:
        _check_accelerometer(log)
    if log is None and requirement:
        raise JaxcamError(f"there is no gyro log, so {requirement}")
    if log is None and options.lens and not options.undistort:
        _logger.warning("the lens profile is not used, since there is no gyro log")
    if log is None or log.frame_times_s is None:
        return log
    is_complete = len(log.frame_times_s) >= max(frame_count - MAX_MISSING_FRAMES, 2)
    if is_complete and not is_uneven_interval(np.median(np.diff(log.frame_times_s)), 1 / fps):
        return log
    # The video has been transcoded, so these are no longer its frames.
    return log._replace(frame_times_s=None)


def get_frame_time(log: GyroLog | None, index: int, timestamp_s: float, fps: float) -> float:
    """Returns the logged time of frame `index`, or else `timestamp_s`, which may hide drops."""
    if log is None or log.frame_times_s is None:
        return timestamp_s
    unlogged_count = max(index + 1 - len(log.frame_times_s), 0)
    logged_s = log.frame_times_s[index - unlogged_count] - log.frame_times_s[0]
    return float(logged_s) + unlogged_count / fps


def _check_accelerometer(log: GyroLog | None) -> None:
    if log is None or log.accelerometer is None:
        cause = f"{log.name} has only gyro rates" if log else "there is no gyro log"
        raise JaxcamError(
            f"horizon lock needs an accelerometer, but {cause}; use a GoPro or CAMM track, or a "
            ".gcsv with ascale and the columns ax, ay and az"
        )


def _find_usable_log(video_path: Path) -> GyroLog | None:
    """Raises JaxcamError if the log is unreadable or does not describe the video's frames."""
    log = find_gyro(video_path)
    if log and log.stabilized_in_camera:
        raise JaxcamError(
            f"{video_path} was stabilized in the camera, and its gyro does not describe the frames"
        )
    return log
