"""Reads a gyro log in any format, and finds the one that belongs to a video."""

import logging
import os
from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.gyro.embedded import read_embedded
from jaxcam.io.gyro.fused import read_fused_logs
from jaxcam.io.gyro.gopro import is_dump, read_dump
from jaxcam.io.gyro.log import GyroLog, build_accelerometer_log, build_gyro_log
from jaxcam.io.gyro.sidecars import get_sidecar_index, is_fused_log
from jaxcam.io.gyro.text import read_text_log
from jaxcam.io.inputs import check_file, wrap_read_errors
from jaxcam.io.video.clip import VIDEO_SUFFIXES
from jaxcam.io.video.mp4_boxes import is_mp4

_ARRAY_NAME = "the gyro array"
_log = logging.getLogger(__name__)


def read_gyro(source: str | os.PathLike | np.ndarray) -> GyroLog:
    """Reads gyro samples, sorted by time and without duplicates.

    Args:
        source: The path of a log, a directory of Deep Online Fused logs, or a video with a gyro
            track; or an `[N, 4]` array of seconds and rates about x, y and z, or an `[N, 7]` one
            with accelerations along the same axes too.

    Raises:
        JaxcamError: If `source` is unreadable, ambiguous or has no gyro samples.
    """
    if not isinstance(source, str | os.PathLike):
        with wrap_read_errors(_ARRAY_NAME):
            return _convert_array(np.asarray(source))
    path = Path(source)
    with wrap_read_errors(path):
        if path.is_dir():
            return read_fused_logs(path)
        check_file(path)
        if is_dump(path):
            return read_dump(path)
        if is_video(path):
            if log := read_embedded(path):
                return log
            raise JaxcamError(f"{path} has no GoPro or CAMM gyro track")
        if is_fused_log(path, "gyro") and get_sidecar_index(path.parent).has_fused_logs:
            return read_fused_logs(path.parent)
        return read_text_log(path)


def is_video(path: Path) -> bool:
    """Returns whether `read_gyro` looks for a track in `path`, which then has no size limit."""
    return path.suffix.lower() in VIDEO_SUFFIXES or (path.is_file() and is_mp4(path))


def find_gyro(video: Path) -> GyroLog | None:
    """Returns the gyro log of `video`, or None if it has none.

    The sources, in order, are a .gcsv with the same stem, the video's own track, and Deep Online
    Fused logs in its directory.
    """
    directory = video.parent
    sidecars = get_sidecar_index(directory)
    if gcsv := sidecars.find_gcsv(video):
        with wrap_read_errors(gcsv):
            return read_text_log(gcsv)
    with wrap_read_errors(video):
        if log := read_embedded(video):
            return log
        if sidecars.has_fused_logs:
            if sidecars.is_only_video(video):
                return read_fused_logs(directory)
            _log.warning("The gyro log in %s is not used: it may be another video's", directory)
    return None


def _convert_array(values: np.ndarray) -> GyroLog:
    if values.ndim != 2 or values.shape[1] not in (4, 7) or values.dtype.kind not in "iuf":
        raise JaxcamError(
            "expected gyro samples as numbers of shape [N, 4] (seconds, x, y, z), "
            "or [N, 7] with accelerations, "
            f"got {values.dtype} of shape {list(values.shape)}"
        )
    values = values.astype(np.float64)
    log = build_gyro_log(_ARRAY_NAME, values[:, 0], values[:, 1:4])
    if values.shape[1] == 4:
        return log
    return log._replace(accelerometer=build_accelerometer_log(values[:, 0], values[:, 4:]))
