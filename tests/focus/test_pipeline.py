from concurrent.futures import ThreadPoolExecutor
from threading import Event

import jax
import numpy as np
import pytest

from jaxcam import smooth_lens
from jaxcam.focus.logs import Recording
from jaxcam.focus.pipeline import smooth_recording
from jaxcam.runtime import batch_queue
from jaxcam.runtime.executor import Executor, use_executor

pytestmark = pytest.mark.unoptimized

TIMEOUT_S = 60


def generate_recording(frame_count, fps=60, steps_per_dioptre=None):
    positions = np.random.default_rng(frame_count).normal(3, 0.3, frame_count)
    return Recording(np.arange(frame_count) / fps, positions, fps, steps_per_dioptre)


def test_64_frames_take_one_dispatch_and_one_host_read():
    with use_executor(Executor(jax.devices()[:1])) as executor:
        smooth_recording(generate_recording(64))
    assert executor.counts == {"dispatches": 1, "host_reads": 1}


def test_dropped_frames_repeat_previous_position():
    times_s, positions, fps, _ = generate_recording(64)
    is_logged = np.arange(64) % 7 != 3
    lens = smooth_recording(Recording(times_s[is_logged], positions[is_logged], fps, None))
    expected = np.asarray(smooth_lens(np.where(is_logged, positions, np.nan), fps))
    np.testing.assert_allclose(lens, expected[is_logged], atol=1e-6)


@pytest.mark.parametrize("device_count", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_logs_with_different_options_share_a_batch_while_device_is_busy(monkeypatch, device_count):
    monkeypatch.setattr(batch_queue, "_MAX_DELAY_S", TIMEOUT_S)
    executor = Executor(jax.devices()[:device_count], pixel_budget=2**25)
    is_reading, may_finish_read = Event(), Event()
    jobs = [
        (generate_recording(50 + 100 * index, 24 + 12 * index, 1 + index), index / 4)
        for index in range(5)
    ]

    def read_with_first_call_blocked(arrays):
        if not is_reading.is_set():
            is_reading.set()
            assert may_finish_read.wait(TIMEOUT_S)
        return jax.device_get(arrays)

    def run_job(job):
        with use_executor(executor):
            return smooth_recording(job[0], strength=job[1], max_concurrent_logs=4)

    monkeypatch.setattr(executor, "read_arrays", read_with_first_call_blocked)
    with ThreadPoolExecutor(len(jobs)) as pool:
        first_result = pool.submit(run_job, jobs[0])
        assert is_reading.wait(TIMEOUT_S)
        other_results = list(pool.map(run_job, jobs[1:]))
        may_finish_read.set()
    assert executor.counts["dispatches"] == 2
    for (recording, strength), lens in zip(
        jobs, [first_result.result(), *other_results], strict=True
    ):
        np.testing.assert_allclose(lens, smooth_recording(recording, strength=strength), atol=1e-4)
