"""The rolling shutter's readout time, as gyro logs and lens profiles state it."""

from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.tables.names import normalize_name

_MAX_READOUT_MS = 1000
_DIRECTIONS_XY = {
    **dict.fromkeys(("0", "toptobottom"), (0, 1)),
    **dict.fromkeys(("1", "180", "bottomtotop"), (0, -1)),
    **dict.fromkeys(("2", "270", "lefttoright"), (1, 0)),
    **dict.fromkeys(("3", "90", "righttoleft"), (-1, 0)),
}


def parse_readout_xy_s(
    path: Path, time_ms: float | None, direction: object
) -> tuple[float, float] | None:
    """Converts Gyroflow's frame_readout_time and frame_readout_direction.

    A `time_ms` of zero or None is unknown, and gives None. A negative one runs up or left.
    """
    if not time_ms:
        return None
    if not abs(time_ms) < _MAX_READOUT_MS:
        raise JaxcamError(f"{path}: frame_readout_time is {time_ms:g}; expected milliseconds")
    key = normalize_name(str(direction or 0).removesuffix(".0"))
    if key not in _DIRECTIONS_XY:
        raise JaxcamError(
            f"{path}: frame_readout_direction is {direction!r:.40}; expected 0 to 3, "
            "or a name such as TopToBottom"
        )
    x, y = (abs(sign) if time_ms < 0 else sign for sign in _DIRECTIONS_XY[key])
    return x * time_ms / 1000, y * time_ms / 1000


def estimate_readout_xy_s(times_ms: np.ndarray) -> tuple[float, float] | None:
    """Returns the median of a track's valid top-to-bottom readout times, or None without any."""
    times_ms = times_ms[(times_ms > 0) & (times_ms < _MAX_READOUT_MS)]
    return (0.0, float(np.median(times_ms)) / 1000) if len(times_ms) else None
