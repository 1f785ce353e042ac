"""Reconstructs the payload times of a raw GPMF dump, which lacks the MP4 packet times."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcam.io.gyro.gpmf import Payload
from jaxcam.io.gyro.gpmf_timing import TimedPayload, count_lost_samples, read_camera_clock

_DEFAULT_DURATION_S = 1.001
_DURATION_RANGE_S = 0.1, 10
# SHUT is sampled at one of these rates, whatever the length of a payload.
_FRAME_RATES_HZ = np.outer([1, 2, 4, 8], [24000 / 1001, 25, 30000 / 1001]).ravel()
# GPSU has a jitter of about 50 ms, so fewer payloads give an error of over 1%.
_MIN_GPS_PAYLOADS = 6
_log = logging.getLogger(__name__)


def time_payloads(path: Path, payloads: Sequence[Payload]) -> list[TimedPayload]:
    """Times the payloads that have gyro samples, from zero, by the best evidence in the dump."""
    ordinals = [index for index, payload in enumerate(payloads) if b"GYRO" in payload.sensors]
    payloads = [payloads[index] for index in ordinals]
    clock = read_camera_clock(payloads, b"GYRO")
    if clock and len(payloads) > 1:
        duration_s = float(np.quantile(np.diff(clock.payload_s), 0.5, method="lower"))
        if _is_plausible_duration(duration_s):
            starts_s = clock.payload_s - clock.payload_s[0]
            return [TimedPayload(*p, duration_s) for p in zip(payloads, starts_s, strict=True)]

    # TSMP reveals payloads that are missing from the dump.
    median_count = np.median([len(payload.sensors[b"GYRO"].values) for payload in payloads])
    steps = 1 + np.round(count_lost_samples(payloads, b"GYRO") / median_count)
    indices = np.insert(np.maximum(np.diff(ordinals), steps).cumsum(), 0, 0)
    duration_s = _estimate_duration_from_frames(payloads)
    duration_s = duration_s or _estimate_duration_from_gps(payloads, indices)
    if duration_s is None:
        duration_s = _DEFAULT_DURATION_S
        _log.warning(
            "%s has no usable STMP, TICK, SHUT or GPSU timing; assuming %g s per payload. "
            "Read the original video for exact times",
            *(path, duration_s),
        )
    elif len(payloads) == 1:
        _log.warning("%s has one payload, so its sample rate is accurate to only about 3%%", path)
    return [TimedPayload(*p, duration_s) for p in zip(payloads, indices * duration_s, strict=True)]


def _estimate_duration_from_frames(payloads: Sequence[Payload]) -> float | None:
    """Divides the frames per payload by the nearest frame rate, as payloads last about 1 s."""
    # The first and the last payload can be short.
    counts = [payload.frame_count for payload in payloads[1:-1] or payloads[:1]]
    frame_count = np.round(np.median(counts))
    duration_s = frame_count / _FRAME_RATES_HZ[np.abs(_FRAME_RATES_HZ - frame_count).argmin()]
    return float(duration_s) if _is_plausible_duration(duration_s) else None


def _estimate_duration_from_gps(payloads: Sequence[Payload], indices: np.ndarray) -> float | None:
    times_s = np.array([payload.gps_time_s for payload in payloads])
    has_fix = np.isfinite(times_s)
    if has_fix.sum() < _MIN_GPS_PAYLOADS:
        return None
    # The median of long baselines averages the jitter out and ignores a wrong GPSU.
    times_s, indices, lag = times_s[has_fix], indices[has_fix], has_fix.sum() // 2
    duration_s = np.median((times_s[lag:] - times_s[:-lag]) / (indices[lag:] - indices[:-lag]))
    return float(duration_s) if _is_plausible_duration(duration_s) else None


def _is_plausible_duration(duration_s: float) -> bool:
    return _DURATION_RANGE_S[0] <= duration_s <= _DURATION_RANGE_S[1]
