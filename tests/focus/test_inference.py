import jax
import numpy as np
import pytest

from jaxcam import JaxcamError, LensStream, load, smooth_lens
from jaxcam.focus.metrics import compute_travel
from jaxcam.runtime.executor import Executor, use_executor
from tests.gradients import assert_gradients_match

pytestmark = pytest.mark.unoptimized

MODEL_NAMES = ["focus", "focus_blstm20_ma", "focus_ulstm20_sg"]
RANDOM_WALKS = np.random.default_rng(0).normal(0, 0.15, (8, 300)).cumsum(axis=1).astype(np.float32)


def compute_subject_position(times_s):
    return np.where(times_s < 4, 2.0, 4.5)


def generate_hunting_path(fps=30, duration_s=10):
    times_s = np.arange(int(duration_s * fps)) / fps
    hunting = 0.3 * np.sin(2 * np.pi * 2.3 * times_s)
    return (compute_subject_position(times_s) + hunting).astype(np.float32)


def test_removes_hunting_and_follows_subject_change():
    requests = generate_hunting_path()
    lens = np.asarray(smooth_lens(requests))
    assert compute_travel(lens) < 0.2 * compute_travel(requests)
    errors = np.abs(lens - compute_subject_position(np.arange(300) / 30))
    assert errors[np.r_[30:120, 150:300]].max() < 0.15


@pytest.mark.parametrize("size", [0.3, -1, 3, -9])
def test_step_response_settles_within_one_second(size):
    lens = np.asarray(smooth_lens(np.where(np.arange(300) < 200, 9.5, 9.5 + size)))
    assert np.abs(lens[230:] - 9.5 - size).max() < 0.1


@pytest.mark.parametrize("weights", MODEL_NAMES)
def test_output_is_causal_bounded_and_exact_for_constant_input(weights):
    requests, modified = generate_hunting_path(), generate_hunting_path()
    modified[100:] = 7
    batch = np.stack([requests, modified, np.full_like(requests, 3.3)])
    lens, modified_lens, constant_lens = np.asarray(smooth_lens(batch, weights=weights))
    np.testing.assert_array_equal(lens[:100], modified_lens[:100])
    assert requests.min() <= lens.min() <= lens.max() <= requests.max()
    np.testing.assert_array_equal(constant_lens, np.float32(3.3))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fps": 7.5, "strength": 0.1},
        {"fps": 59.94, "steps_per_dioptre": 2.0, "step": 0.25},
        {"fps": 240, "weights": "focus_blstm20_ma"},
    ],
)
def test_stream_matches_batch_with_missing_positions(options):
    requests = generate_hunting_path(options.get("fps", 30), 6)
    requests[[0, 1, 2, 20, 21]], requests[30] = np.nan, np.inf
    stream = LensStream(**options)
    stream(9.0)
    stream.reset()
    expected = np.asarray(smooth_lens(requests, **options))
    assert np.isnan(expected).tolist() == [True] * 3 + [False] * (len(requests) - 3)
    np.testing.assert_allclose(list(map(stream, requests)), expected, atol=1e-4)


def test_bfloat16_is_close_to_float32_in_batch_and_stream():
    requests = generate_hunting_path()
    expected = np.asarray(smooth_lens(requests))
    streamed = list(map(LensStream(dtype="bfloat16"), requests))
    for lens in (smooth_lens(requests, dtype="bfloat16"), streamed):
        assert 1e-4 < np.abs(np.asarray(lens) - expected).max() < 0.05


@pytest.mark.parametrize("fps", [24, 60, 240])
def test_path_is_independent_of_frame_rate(fps):
    expected, lens = (np.asarray(smooth_lens(generate_hunting_path(f), f)) for f in (30, fps))
    resampled = np.interp(np.arange(300) / 30, np.arange(len(lens)) / fps, lens)
    assert np.abs(resampled - expected).mean() < 0.04


def test_motor_steps_match_scaled_dioptres():
    requests = generate_hunting_path()
    lens_steps = np.asarray(smooth_lens(445 + 32 * requests, steps_per_dioptre=32))
    np.testing.assert_allclose((lens_steps - 445) / 32, smooth_lens(requests), atol=1e-3)


def test_travel_decreases_with_strength():
    paths = (np.asarray(smooth_lens(RANDOM_WALKS, strength=value)) for value in (0, 0.5, 1))
    low, medium, high = (compute_travel(path).sum() for path in paths)
    assert low > medium > high


@pytest.mark.parametrize("device_count", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_result_is_independent_of_batch_size_and_device_count(device_count):
    expected = smooth_lens(RANDOM_WALKS)
    with use_executor(Executor(jax.devices()[:device_count], pixel_budget=1)) as executor:
        np.testing.assert_allclose(smooth_lens(RANDOM_WALKS), expected, atol=1e-4)
    assert executor.counts["dispatches"] == len(RANDOM_WALKS) // device_count


def test_device_arrays_are_not_read_by_the_host():
    with use_executor(Executor(jax.devices()[:1])) as executor:
        lens = smooth_lens(jax.device_put(RANDOM_WALKS))
    assert executor.counts == {"dispatches": 1}
    np.testing.assert_array_equal(lens, smooth_lens(RANDOM_WALKS))


def test_supports_jit_vmap_and_grad():
    requests = generate_hunting_path(duration_s=1) * np.float32([[1], [-1]])
    mapped = jax.jit(jax.vmap(smooth_lens))(requests)
    np.testing.assert_allclose(mapped, smooth_lens(requests), atol=1e-5)
    assert_gradients_match(smooth_lens, (requests,), step=1e-3, rtol=0.05)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 5), (1,)])
def test_empty_and_single_frame_clips_keep_shape(shape):
    assert smooth_lens(np.ones(shape, int)).shape == shape


def test_blstm_parameter_count():
    assert sum(leaf.size for leaf in jax.tree.leaves(load("focus_blstm20_ma").params)) == 8769


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 0}, "fps must be"),
        ({"strength": 2}, "from 0 to 1"),
        ({"step": 0}, "positive"),
        ({"dtype": "float16"}, "dtype must be"),
        ({"weights": "focus_blstm20_ma", "strength": 0.2}, "no strength"),
        ({"weights": "fokus"}, "did you mean focus"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(JaxcamError, match=message):
        smooth_lens([1.0, 2.0], **options)
