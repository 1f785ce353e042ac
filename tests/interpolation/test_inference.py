"""The array functions with the shipped weights."""

import cv2
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.runtime.executor import Executor, use_executor
from tests.interpolation.scenes import compute_gain_db, render_pan, render_scene

pytestmark = pytest.mark.unoptimized

A, B = render_scene(0), render_scene(1)


@pytest.mark.parametrize("t", [0.25, 0.5, 5 / 6])
def test_interpolate_outperforms_linear_blend(t):
    output, target = jaxcam.interpolate(A, B, t), render_scene(t)
    assert (type(output), output.dtype, output.flags.writeable) == (np.ndarray, np.uint8, True)
    assert compute_gain_db(output, target, cv2.addWeighted(A, 1 - t, B, t, 0)) > 6
    assert abs(output.mean() - target.mean()) < 0.5


def test_extrapolate_outperforms_frame_repetition():
    middle = render_scene(0.5)
    assert compute_gain_db(jaxcam.extrapolate(A, middle), B, middle) > 4


def render_cubic_pan(t):
    return render_pan(2 * t + 2 * t * (t - 1), t * (t - 1) * (t + 1))


@pytest.mark.parametrize(("t", "before_t", "after_t"), [(0.5, -1, 2), (0.25, -0.5, 1.5)])
def test_neighbours_recover_a_cubic_path(t, before_t, after_t):
    before, a, b, after, target = map(render_cubic_pan, (before_t, 0, 1, after_t, t))
    neighbours = {"before": before, "after": after, "before_t": before_t, "after_t": after_t}
    output = jaxcam.interpolate(a, b, t, **neighbours)
    assert compute_gain_db(output, target, jaxcam.interpolate(a, b, t)) > 4
    np.testing.assert_array_equal(jaxcam.interpolate(a, b, 1, **neighbours), b)


def test_neighbours_from_another_shot_are_ignored():
    a, b = map(render_cubic_pan, (0, 1))
    output = jaxcam.interpolate(a, b, before=A[::-1, ::-1], after=B[::-1])
    assert cv2.PSNR(output, jaxcam.interpolate(a, b)) > 50


@pytest.mark.slow
def test_third_frame_improves_extrapolation():
    before, a, b, target = (render_pan(t * t) for t in (-1, 0, 1, 2))
    output = jaxcam.extrapolate(a, b, before=before)
    assert compute_gain_db(output, target, jaxcam.extrapolate(a, b)) > 1


def test_endpoints_and_identical_frames_are_returned_exactly():
    np.testing.assert_array_equal(jaxcam.interpolate(A, B, 0), A)
    np.testing.assert_array_equal(jaxcam.interpolate(A, B, 1), B)
    np.testing.assert_array_equal(jaxcam.interpolate(A, A), A)
    np.testing.assert_array_equal(jaxcam.extrapolate(A, A), A)


def test_static_caption_is_preserved():
    a, target, b = (render_scene(t, caption=True) for t in (0, 0.5, 1))
    caption_mask = (target != render_scene(0.5)).any(axis=-1)
    assert np.abs(jaxcam.interpolate(a, b).astype(int) - target)[caption_mask].mean() < 12


@pytest.mark.parametrize("velocity_xy", [(6, 0), (0, 6)])
def test_thin_overlay_on_a_pan_is_intact_and_leaves_no_copy(velocity_xy):
    mask = np.zeros((*A.shape[:2], 1), np.uint8)
    cv2.drawMarker(mask, (30, 22), 1, cv2.MARKER_CROSS, 18)
    before, a, target, b, after = (
        np.where(mask, np.uint8(255), render_pan(*np.multiply(t, velocity_xy)) // 2)
        for t in (-1, 0, 0.5, 1, 2)
    )
    for output in (jaxcam.interpolate(a, b), jaxcam.interpolate(a, b, before=before, after=after)):
        assert output[mask[..., 0] == 1].min() > 250
        assert (output.astype(int) - target).max() < 60


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 200])
def test_sprite_moves_with_its_alpha_and_keeps_its_colour(level):
    def render_sprite(x):
        frame = np.zeros((*A.shape[:2], 4), np.uint8)
        return cv2.circle(frame, (x, 22), 11, (level, level, level, 255), -1)

    output = jaxcam.interpolate(render_sprite(26), render_sprite(32), 5 / 12)
    expected_alpha = (render_sprite(28)[..., 3] / 2) + (render_sprite(29)[..., 3] / 2)
    assert (abs(output[..., 3] - expected_alpha) > 64).sum() < 10
    np.testing.assert_allclose(output[output[..., 3] > 32][:, :3], level, atol=12)


def test_jitted_uint16_batch_matches_single_uint8_pairs():
    a, b = (257 * np.stack([frame, frame]).astype(np.uint16) for frame in (A, B))
    output = np.asarray(jax.jit(jaxcam.interpolate)(a, b, np.array([0.5, 0.25])))
    assert output.dtype == np.uint16
    for frame, t in zip(output, (0.5, 0.25), strict=True):
        assert np.abs(frame / 257 - jaxcam.interpolate(A, B, t)).max() < 0.6


def test_device_arrays_are_chunked_without_host_reads():
    times = np.array([[0.25, 0.5, 0.75]])
    a, b = (jax.device_put(np.broadcast_to(frame, (1, 3, *frame.shape))) for frame in (A, B))
    with use_executor(Executor(jax.devices()[:1], pixel_budget=1)) as executor:
        output = jaxcam.interpolate(a, b, times)
    assert isinstance(output, jax.Array)
    assert executor.counts == {"dispatches": 3}
    np.testing.assert_array_equal(output, [[jaxcam.interpolate(A, B, t) for t in times[0]]])


@pytest.mark.slow
def test_bfloat16_network_approximates_float32():
    a, b = A / 255, B / 255
    output = jaxcam.interpolate(a, b, dtype="bfloat16")
    assert output.dtype == np.float64
    error = np.abs(np.rint(255 * output) - jaxcam.interpolate(A, B))
    assert 0.001 < error.mean() < 0.1


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, B[1:], {}, "one shape"),
        (A[..., 0], B[..., 0], {}, r"H, W, C"),
        (A, B / 255, {}, "uint8 and .* float64"),
        (A * 1.0, B * 1.0, {}, r"\[0, 1\]"),
        (A * np.nan, B / 255, {}, "NaN"),
        (jax.device_put(A * 1.0), jax.device_put(B * 1.0), {}, r"\[0, 1\]"),
        (A, B, {"t": 1.5}, "from 0 to 1"),
        (A, B, {"t": np.ones(2)}, "one t"),
        (A, B, {"before": A[1:]}, "a and before of one shape"),
        (A, B, {"before": A, "before_t": 0}, "before_t must be below 0"),
        (A, B, {"after": B, "after_t": np.inf}, "after_t must be above 1"),
        (A, B, {"quality": "good"}, "quality"),
        (A, B, {"dtype": "float16"}, "dtype .* got 'float16'"),
        (A, B, {"weights": "focus"}, "weights for focus"),
    ],
)
def test_invalid_arguments_raise(a, b, options, message):
    with pytest.raises(jaxcam.JaxcamError, match=message):
        jaxcam.interpolate(a, b, **options)


def test_constant_frames_are_staged_under_jit():
    traced = jax.jit(lambda: jaxcam.interpolate(A, B, quality="fast")).trace()
    assert traced.out_info.shape == A.shape
