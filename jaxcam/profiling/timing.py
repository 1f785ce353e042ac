"""Steady-state timing."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np

_MIN_ROUNDS = 5
_TIME_SLICE_S = 0.02
# OpenMP's workers spin for a while after a call, on cores that the next function needs.
_COOLDOWN_S = 0.01


@dataclass(frozen=True)
class Timing:
    """Seconds for one call, from dispatch until its result is ready."""

    median_s: float
    low_s: float
    high_s: float
    """With `low_s`, the 10th and 90th percentiles."""
    calls: int


def time_call(call: Callable[[], object], seconds: float) -> Timing:
    """Times `call` for about `seconds`, after one warm-up call."""
    return time_interleaved({"": call}, seconds)[""]


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float
) -> dict[str, Timing]:
    """Times each of `calls` for about `seconds`, in round-robin so that all see the same load."""
    for call in calls.values():
        _time_once(call)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    round_count, deadline = 0, time.perf_counter() + seconds * len(calls)
    while round_count < _MIN_ROUNDS or time.perf_counter() < deadline:
        for name, call in calls.items():
            if len(calls) > 1:
                time.sleep(_COOLDOWN_S)
            durations = [_time_once(call)]
            end = time.perf_counter() + _TIME_SLICE_S - durations[0] / 5
            while time.perf_counter() < end:
                durations.append(_time_once(call))
            # The first of several calls refills the caches.
            samples[name] += durations[1:] or durations
        round_count += 1
    return {name: _summarize_times(times) for name, times in samples.items()}


def _time_once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _summarize_times(times: list[float]) -> Timing:
    median, low, high = np.percentile(times, [50, 10, 90]).tolist()
    return Timing(median, low, high, len(times))
