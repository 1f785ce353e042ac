"""The format-independent gyro log, and the validation of its samples."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io.tables.times import SI_UNITS_S

_MIN_SAMPLE_COUNT = 8
_MIN_SAMPLE_RATE_HZ = 15
# Exactly one SI unit gives 20 Hz to 20 kHz. The margin allows for a nominal 20 Hz that runs slow.
_MIN_INFERRED_RATE_HZ = 19.5
# Loggers write a few samples out of order. A larger backward step is a clock reset.
_MAX_BACKWARD_STEP_S = 0.25
_MAX_BATCH_DURATION_S = 0.25
# Above any gyro's range, in radians or in degrees per second.
MAX_RATE = 1e5
STANDARD_GRAVITY_M_S2 = 9.80665


class LensShifts(NamedTuple):
    """The shifts of an optical stabilizer, as fractions of the frame's width and height."""

    times_s: Float[np.ndarray, "samples"]
    shift_xy: Float[np.ndarray, "samples 2"]


class AccelerometerLog(NamedTuple):
    """Accelerometer samples, on the gyro's clock and along the sensor's axes."""

    times_s: Float[np.ndarray, "samples"]
    accelerations_m_s2: Float[np.ndarray, "samples 3"]
    """Including gravity."""


class GyroLog(NamedTuple):
    """Gyro samples on the log's own clock. Float64 resolves even Unix times to a microsecond."""

    name: str
    """Identifies the source in messages."""
    times_s: Float[np.ndarray, "samples"]
    """Strictly increasing."""
    rates: Float[np.ndarray, "samples 3"]
    """About the sensor's axes, in rad/s or deg/s. Calibration against the video finds the unit."""
    readout_xy_s: tuple[float, float] | None = None
    """The rolling shutter's readout time from left to right, and from top to bottom."""
    frame_times_s: Float[np.ndarray, "frames"] | None = None
    """The mid-exposure time of each frame's centre."""
    ois: LensShifts | None = None
    accelerometer: AccelerometerLog | None = None
    stabilized_in_camera: bool = False
    """Whether the camera stabilized its video, so that `rates` do not describe those frames."""


def build_accelerometer_log(times_s: np.ndarray, values: np.ndarray) -> AccelerometerLog | None:
    """Sorts the finite samples, keeping the first of each time. Returns None if there are none."""
    indices = np.flatnonzero(np.isfinite(times_s) & np.isfinite(values).all(axis=1))
    times_s, first_indices = np.unique(times_s[indices], return_index=True)
    return AccelerometerLog(times_s, values[indices[first_indices]]) if len(times_s) else None


def build_gyro_log(
    name: str, times: np.ndarray, rates: np.ndarray, unit_s: float | None = 1
) -> GyroLog:
    """Drops incomplete and duplicate samples, sorts the rest, and spreads batches over time.

    Args:
        name: Identifies the source in messages.
        times: The timestamp of each sample, `[N]`. A batch of samples can share one.
        rates: The angular rates, `[N, 3]`.
        unit_s: The unit of `times`, or None to infer it from the sample interval.
    """
    is_complete = np.isfinite(times) & np.isfinite(rates).all(axis=1)
    # A copy of a long log takes gigabytes.
    if not is_complete.all():
        times, rates = times[is_complete], rates[is_complete]
    if len(times) < _MIN_SAMPLE_COUNT:
        raise JaxcamError(
            f"{name} has {len(times)} complete gyro samples; the minimum is {_MIN_SAMPLE_COUNT}"
        )
    if (peak_rate := max(rates.max(), -rates.min())) > MAX_RATE:
        raise JaxcamError(f"{name} has a rate of {peak_rate:g}; the maximum is {MAX_RATE:g}")
    increase_count, decrease_count = (np.diff(times) > 0).sum(), (np.diff(times) < 0).sum()
    if min(increase_count, decrease_count) > max(increase_count, decrease_count) / 2:
        raise JaxcamError(f"{name}: its times are not monotonic; was it sorted by another column?")
    if decrease_count > increase_count:
        times, rates = times[::-1], rates[::-1]

    order = _sort_unique_samples(times, rates)
    batch_times, batch_sizes = np.unique(times[order], return_counts=True)
    rounding_hint = "a spreadsheet may have rounded its times"
    if len(batch_times) < _MIN_SAMPLE_COUNT:
        raise JaxcamError(f"{name} has only {len(batch_times)} distinct times; {rounding_hint}")
    intervals = np.diff(batch_times) / batch_sizes[:-1]
    median_interval = float(np.median(intervals))
    unit_s = unit_s or _infer_time_unit_s(name, median_interval)
    if np.diff(times).min() * unit_s < -_MAX_BACKWARD_STEP_S:
        last_s = times[np.diff(times).argmin()] * unit_s
        raise JaxcamError(f"{name}: its clock resets after {last_s:.3f} s")
    if (
        median_interval * unit_s > 1 / _MIN_SAMPLE_RATE_HZ
        or np.median(np.diff(batch_times)) * unit_s > _MAX_BATCH_DURATION_S
    ):
        raise JaxcamError(
            f"{name} has fewer than {_MIN_SAMPLE_RATE_HZ} samples per second, or {rounding_hint}"
        )

    # A batch spans the time until the next one, unless a gap follows it.
    intervals[intervals > 2 * median_interval] = median_interval
    intervals = np.append(intervals, median_interval)
    offsets = np.arange(len(order), dtype=float)
    offsets -= np.repeat(batch_sizes.cumsum() - batch_sizes, batch_sizes)
    offsets *= np.repeat(intervals, batch_sizes)
    times_s = (times[order] + offsets) * unit_s
    del batch_times, batch_sizes, intervals, offsets
    # Far from zero, close times can round to the same float.
    is_distinct = np.diff(times_s, prepend=-np.inf) > 0
    return GyroLog(name, times_s[is_distinct], rates[order[is_distinct]])


def _sort_unique_samples(times: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Returns the indices in time order, omitting each sample that equals its predecessor."""
    order = np.argsort(times, kind="stable")
    ties = np.flatnonzero(np.diff(times[order]) == 0)
    is_duplicate = (rates[order[ties]] == rates[order[ties + 1]]).all(axis=1)
    return np.delete(order, ties[is_duplicate] + 1)


def _infer_time_unit_s(name: str, interval: float) -> float:
    for unit_s in SI_UNITS_S:
        if _MIN_INFERRED_RATE_HZ <= 1 / (interval * unit_s) < 1000 * _MIN_INFERRED_RATE_HZ:
            return unit_s
    raise JaxcamError(
        f"{name}: cannot infer the unit of times that are {interval:g} apart; "
        "add it to the column name, as in time_ms"
    )
