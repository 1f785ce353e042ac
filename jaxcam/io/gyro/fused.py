"""The gyro, frame and OIS logs of Deep Online Fused Video Stabilization (Shi et al., 2022)."""

from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.gyro.log import GyroLog, LensShifts, build_gyro_log
from jaxcam.io.gyro.sidecars import get_sidecar_index
from jaxcam.io.gyro.text import read_headerless_rows

# OIS shifts are in sensor pixels. The video covers this region of the sensor.
_SENSOR_SIZE_XY = 4032, 2272


def read_fused_logs(directory: Path) -> GyroLog:
    """Reads the gyro*.txt, frame*.txt and optional ois*.txt in `directory`."""
    sidecars = get_sidecar_index(directory)
    if not sidecars.has_fused_logs:
        raise JaxcamError(
            f"{directory} is a directory without both a gyro*.txt and a frame*.txt; "
            "give the path of the log file"
        )
    paths = sidecars.fused_logs
    gyro = _read_rows(paths["gyro"], (4, 5, 6), "microseconds, x, y, z, arrival time and frame")
    log = build_gyro_log(str(paths["gyro"][0]), gyro[:, 0], gyro[:, 1:4], unit_s=1e-6)
    frames = _read_rows(
        paths["frame"], (5, 6, 7), "time, exposure, focus, readout, OIS time, zoom and frame"
    )
    end_s, exposure_s, _, readout_s, ois_clock_s = frames[:, :5].T * 1e-9
    if (np.diff(end_s) <= 0).any():
        raise JaxcamError(f"{paths['frame'][0]}: its times are not strictly increasing")
    ois = None
    if paths["ois"]:
        shifts = _read_rows(paths["ois"], (3, 4), "frame, x, y and nanoseconds")
        times_s, first_indices = np.unique(shifts[:, -1] * 1e-9, return_index=True)
        # Each frame has a timestamp on both clocks, which gives their offset.
        times_s += np.interp(times_s, ois_clock_s, end_s - ois_clock_s)
        ois = LensShifts(times_s, shifts[first_indices, -3:-1] / _SENSOR_SIZE_XY)
    return log._replace(
        readout_xy_s=(0.0, float(np.median(readout_s))),
        # A frame's timestamp is the end of its top row's exposure.
        frame_times_s=end_s - exposure_s / 2 + readout_s / 2,
        ois=ois,
    )


def _read_rows(paths: list[Path], column_counts: tuple[int, ...], description: str) -> np.ndarray:
    path, *other_paths = paths
    if other_paths:
        raise JaxcamError(
            f"{path.parent} has both {path.name} and {other_paths[0].name}; "
            "put each clip in its own directory"
        )
    return read_headerless_rows(path, column_counts, description)
