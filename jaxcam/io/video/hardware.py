"""Selects the device that decodes video."""

from functools import cache

import av
from av.codec.hwaccel import HWDevice, hwdevices_available

from jaxcam.errors import JaxcamError


@cache
def check_decoding_device(device_type: str) -> None:
    """Raises JaxcamError unless a device of FFmpeg's `device_type`, such as "cuda", opens."""
    if device_type not in (available := hwdevices_available()):
        raise JaxcamError(
            f"hwaccel must be a device type that PyAV was built with "
            f"({', '.join(available) or 'none'}), got {device_type!r}"
        )
    try:
        HWDevice(device_type)
    except av.FFmpegError as error:
        # FFmpeg reports a missing driver as EPERM, so its message would mislead.
        raise JaxcamError(
            f"cannot decode with {device_type}: no device with a driver was found; "
            "omit --hwaccel (hwaccel=None) to decode in software"
        ) from error
