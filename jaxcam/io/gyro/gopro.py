"""Builds a gyro log from a GoPro's GPMF track, or from a raw dump of that track."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.gyro import gpmf
from jaxcam.io.gyro.gpmf_dumps import time_payloads
from jaxcam.io.gyro.gpmf_timing import TimedPayload, compute_samples
from jaxcam.io.gyro.log import GyroLog, build_accelerometer_log, build_gyro_log
from jaxcam.io.gyro.readout import estimate_readout_xy_s
from jaxcam.io.inputs import check_file
from jaxcam.io.video.clip import DataPacket
from jaxcam.io.video.mp4_boxes import read_box

_DUMP_SUFFIXES = (".gpmf", ".raw")
_log = logging.getLogger(__name__)


def is_dump(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in _DUMP_SUFFIXES or gpmf.is_gpmf(file.read(8))


def read_dump(path: Path) -> GyroLog:
    check_file(path, limits.LOG)
    payloads = list(gpmf.parse_payloads(path.read_bytes()))
    if (device_id := _select_device(path, payloads)) is None:
        raise JaxcamError(f"{path} contains no GoPro gyro samples")
    payloads = [payload for payload in payloads if payload.device_id == device_id]
    return _build_log(path, time_payloads(path, payloads), settings={})


def read_track(path: Path, packets: Iterable[DataPacket]) -> GyroLog | None:
    """Returns None if no device in the track has a gyro."""
    parsed = [(p.start_s, p.duration_s, list(gpmf.parse_payloads(p.data))) for p in packets]
    device_id = _select_device(path, [payload for *_, payloads in parsed for payload in payloads])
    if device_id is None:
        return None
    timed_payloads = []
    for start_s, duration_s, payloads in parsed:
        selected = [payload for payload in payloads if payload.device_id == device_id]
        for index, payload in enumerate(selected):
            step_s = duration_s / len(selected)
            timed_payloads.append(TimedPayload(payload, start_s + index * step_s, step_s))
    settings = gpmf.parse_settings(read_box(path, b"moov", b"udta", b"GPMF"))
    return _build_log(path, timed_payloads, settings)


def _select_device(path: Path, payloads: Sequence[gpmf.Payload]) -> bytes | None:
    """Returns the lowest DVID with gyro samples: the camera is 1, and accessories are higher."""
    device_id = min((p.device_id for p in payloads if b"GYRO" in p.sensors), default=None)
    if damaged_count := sum(payload.has_damaged_gyro for payload in payloads):
        if device_id is None:
            raise JaxcamError(f"{path} has a damaged GYRO or SCAL record")
        _log.warning("%s: skipped %d payloads with a damaged GYRO or SCAL", path, damaged_count)
    return device_id


def _build_log(path: Path, payloads: Sequence[TimedPayload], settings: gpmf.Records) -> GyroLog:
    # SROT is a stream on the HERO7, and a header setting from the HERO8 on.
    readouts_ms = [gpmf.get_number(settings, b"SROT"), *(t.payload.readout_ms for t in payloads)]
    # SROT has no direction, which is known only if the camera was upright.
    is_upright = gpmf.get_text(settings, b"OREN") in (b"", b"U")
    # EISE is the user's setting. EISA is "N" if the video mode could not apply it.
    is_enabled = gpmf.get_text(settings, b"EISE") == b"Y"
    return build_gyro_log(str(path), *compute_samples(payloads, b"GYRO"))._replace(
        readout_xy_s=estimate_readout_xy_s(np.array(readouts_ms)) if is_upright else None,
        accelerometer=build_accelerometer_log(*compute_samples(payloads, b"ACCL")),
        stabilized_in_camera=is_enabled and gpmf.get_text(settings, b"EISA") != b"N",
    )
