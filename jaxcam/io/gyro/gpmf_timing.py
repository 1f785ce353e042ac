"""Computes the time of each GPMF sample. The format times only the first sample of a payload."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcam.io.gyro.gpmf import Payload

PerPayload = Float[np.ndarray, "payloads"]

# Samples are flushed into packets up to two frames early or late.
_MAX_FLUSH_JITTER_S = 0.15
_MAX_TIMESTAMP_JITTER_S = 0.02
_MAX_CLOCK_RATE_ERROR = 0.01


class TimedPayload(NamedTuple):
    payload: Payload
    start_s: float
    duration_s: float


class CameraClock(NamedTuple):
    sensor_s: PerPayload
    """At the first sample of the sensor."""
    payload_s: PerPayload
    """At the start of the payload, which is the same for all sensors."""
    is_exact: bool
    """True for STMP; TICK includes the latency of delivery."""


def read_camera_clock(payloads: Sequence[Payload], key: bytes) -> CameraClock | None:
    """Returns STMP, or else TICK, if every block of sensor `key` has it."""
    timestamps_s = np.array([payload.sensors[key].timestamp_s for payload in payloads])
    if np.isfinite(timestamps_s).all():
        frames_s = np.array([payload.frame_timestamp_s for payload in payloads])
        earliest_s = [np.nanmin([b.timestamp_s for b in p.sensors.values()]) for p in payloads]
        return CameraClock(timestamps_s, np.where(np.isnan(frames_s), earliest_s, frames_s), True)
    ticks_s = np.array([payload.sensors[key].tick_s for payload in payloads])
    if np.isfinite(ticks_s).all():
        earliest_s = [np.nanmin([b.tick_s for b in p.sensors.values()]) for p in payloads]
        return CameraClock(ticks_s, np.array(earliest_s), False)
    return None


def count_lost_samples(payloads: Sequence[Payload], key: bytes) -> Float[np.ndarray, "payloads-1"]:
    """Returns how far TSMP advances beyond the samples delivered: zero where it is absent."""
    blocks = [payload.sensors[key] for payload in payloads]
    delivered_counts = np.cumsum([len(block.values) for block in blocks])
    excess = np.pad(np.array([block.total_count for block in blocks]) - delivered_counts, 1, "edge")
    # A loss is a lasting step, which a median of three keeps. It removes a damaged TSMP.
    return np.nan_to_num(np.diff(np.median([excess[:-2], excess[1:-1], excess[2:]], axis=0)))


def compute_samples(
    timed_payloads: Sequence[TimedPayload], key: bytes
) -> tuple[Float[np.ndarray, "samples"], Float[np.ndarray, "samples 3"]]:
    """Returns the times and values of sensor `key`, on the clock of `start_s`.

    Payloads are grouped into runs with no lost samples. Within a run, times are interpolated
    between STMP values, or else lie on a least-squares line, which removes the flush jitter. The
    end of a payload is not used: the last one is often shorter than its packet's duration. A
    sample that would overlap the next run has the time NaN.
    """
    timed_payloads = [timed for timed in timed_payloads if key in timed.payload.sensors]
    if not timed_payloads:
        return np.empty(0), np.empty((0, 3))
    payloads = [timed.payload for timed in timed_payloads]
    blocks = [payload.sensors[key] for payload in payloads]
    counts = np.array([len(block.values) for block in blocks])
    starts_s, durations_s = np.array([(t.start_s, t.duration_s) for t in timed_payloads]).T
    anchors_s, is_exact = _compute_anchors(starts_s, read_camera_clock(payloads, key))
    anchors_s = anchors_s - [block.delay_s for block in blocks]

    spans_s = np.diff(anchors_s)
    lost_counts = count_lost_samples(payloads, key)
    is_adjacent = np.abs(np.diff(starts_s) - durations_s[:-1]) < _MAX_FLUSH_JITTER_S
    periods_s = (spans_s / counts[:-1])[is_adjacent] if is_adjacent.any() else durations_s / counts
    # Lost samples only lengthen a period, so the lower median is the safer one.
    period_s = float(np.quantile(periods_s, 0.5, method="lower"))
    tolerance_s = _MAX_TIMESTAMP_JITTER_S if is_exact else _MAX_FLUSH_JITTER_S
    ends_run = np.abs(spans_s - counts[:-1] * period_s) > tolerance_s
    ends_run |= lost_counts * period_s > _MAX_TIMESTAMP_JITTER_S

    if is_exact:
        periods_s = np.append(np.where(ends_run, period_s, spans_s / counts[:-1]), period_s)
    else:
        anchors_s, period_s = _fit_runs(anchors_s, counts, ends_run, period_s)
        periods_s = np.full(len(counts), period_s)
    indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    times_s = np.repeat(anchors_s, counts) + indices * np.repeat(periods_s, counts)
    times_s[times_s >= np.repeat(np.append(anchors_s[1:], np.inf), counts)] = np.nan
    return times_s, np.concatenate([block.values for block in blocks])


def _compute_anchors(starts_s: PerPayload, clock: CameraClock | None) -> tuple[PerPayload, bool]:
    """Returns the time of the first sample of each payload, and whether it is free of jitter."""
    if clock is None:
        return starts_s, False
    errors_s = np.diff(clock.payload_s - starts_s)
    if len(errors_s):
        # In a time-lapse or a retimed clip, the camera's clock is not the video's.
        max_drift_s = _MAX_CLOCK_RATE_ERROR * np.median(np.diff(starts_s))
        if abs(np.median(errors_s)) > max_drift_s + _MAX_FLUSH_JITTER_S / len(errors_s):
            return starts_s, False
    # The camera's clock jumps where recordings were joined, so it is aligned again there.
    is_aligned = np.insert(np.abs(errors_s) > _MAX_FLUSH_JITTER_S, 0, True)
    offsets_s = (starts_s - clock.payload_s)[is_aligned][is_aligned.cumsum() - 1]
    return clock.sensor_s + offsets_s, clock.is_exact


def _fit_runs(
    anchors_s: PerPayload,
    counts: np.ndarray,
    ends_run: Bool[np.ndarray, "payloads-1"],
    default_period_s: float,
) -> tuple[PerPayload, float]:
    """Fits one sample period, and an offset per run. Returns the fitted anchors and the period."""
    run_indices = np.insert(ends_run.cumsum(), 0, 0)

    def subtract_run_mean(values: np.ndarray) -> np.ndarray:
        return values - (np.bincount(run_indices, values) / np.bincount(run_indices))[run_indices]

    indices, times_s = subtract_run_mean(counts.cumsum() - counts), subtract_run_mean(anchors_s)
    period_s = indices @ times_s / (indices @ indices) if indices.any() else default_period_s
    return anchors_s - times_s + period_s * indices, float(period_s)
