"""The stabilizer on the executor: results are independent of batching, and transfers are few."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.runtime.executor import Executor, use_executor
from jaxcam.runtime.prefetch import bind_context

CROP = 0.85


def assert_frames_close(actual, expected):
    difference = np.abs(actual.astype(int) - expected)
    assert difference.mean() < 0.02
    assert difference.max() <= 2


def test_dispatch_and_host_read_counts_for_64_frames(shaky):
    with use_executor(Executor(jax.devices()[:1])) as executor:
        jaxcam.stabilize(shaky[:64], crop=CROP)
    # On a CPU, a batch has four thumbnails of 320x180 frames, or one item of any other step.
    thumbnails, flows, fits, refinements, renders = 16, 63, 4, 4, 64
    assert executor.counts["dispatches"] == thumbnails + flows + fits + refinements + renders
    assert executor.counts["host_reads"] == fits + 64


@pytest.mark.slow
@pytest.mark.parametrize(("device_count", "pixel_budget"), [(1, 2**21), (4, 1)])
def test_interleaved_clips_match_sequential_results(shaky, device_count, pixel_budget):
    clips = [shaky[:37], shaky[40:60, ::-1], shaky[60:, :, ::-1]]

    def stabilize_clip(frames):
        return jaxcam.stabilize(frames, crop=CROP)

    expected = [stabilize_clip(clip) for clip in clips]
    executor = Executor(jax.devices()[:device_count], pixel_budget)
    with use_executor(executor), ThreadPoolExecutor(len(clips)) as pool:
        results = list(pool.map(bind_context(stabilize_clip), clips))
    for actual, expected_frames in zip(results, expected, strict=True):
        assert_frames_close(actual, expected_frames)
    # Unbatched, every frame would take three dispatches.
    assert 0 < executor.counts["dispatches"] < 2 * sum(map(len, clips))


@pytest.mark.slow
def test_bfloat16_network_is_close_to_float32(shaky):
    actual, expected = (
        jaxcam.stabilize(shaky[:16], crop=CROP, dtype=dtype) for dtype in ("bfloat16", "float32")
    )
    assert (actual != expected).any()
    assert_frames_close(actual, expected)


def test_float_jax_array_keeps_its_device_and_matches_numpy(shaky):
    frames = shaky[:3] / np.float32(200)
    result = jaxcam.stabilize(jax.device_put(frames, jax.devices()[0]), crop=CROP)
    assert result.committed
    np.testing.assert_allclose(result, jaxcam.stabilize(frames, crop=CROP), atol=1e-6)
