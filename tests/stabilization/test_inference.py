"""`jaxcam.stabilize`, evaluated by tracking its output."""

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcam
from jaxcam.runtime.executor import Executor, use_executor
from jaxcam.stabilization.metrics import measure_framing, measure_motion
from jaxcam.synthetic.handheld import HandheldScene
from jaxcam.synthetic.textures import generate_fractal_noise
from tests.media import to_grey

TIMES_S = np.arange(90) / 30


def create_scene(**overrides):
    return HandheldScene(**{"seed": 1, "width": 320, "height": 180} | overrides)


def measure_clip(frames):
    return measure_motion(to_grey(frames), 30)


@pytest.fixture(scope="module")
def stabilized(shaky):
    return jaxcam.stabilize(shaky, crop=0.85)


@pytest.fixture(scope="module")
def shaky_metrics(shaky):
    return measure_clip(shaky)


def test_shake_is_removed_and_pan_is_preserved(shaky_metrics, stabilized):
    before, after = shaky_metrics, measure_clip(stabilized)
    assert after.jitter < 0.08 * before.jitter
    assert after.wobble < 0.1 * before.wobble
    assert after.sway < 0.15 * before.sway
    expected_pan = measure_clip(create_scene(shake_rad=0).render(TIMES_S)).path[-1, 0]
    assert after.path[-1, 0] * 0.85 == pytest.approx(expected_pan, rel=0.2)


def test_output_has_requested_crop_without_distortion_or_blur(shaky, stabilized):
    crop, distortion, sharpness = measure_framing(to_grey(shaky[::9]), to_grey(stabilized[::9]))
    assert crop == pytest.approx(0.85, abs=0.005)
    assert distortion > 0.97
    assert sharpness > 0.95


def test_rolling_shutter_wobble_is_removed():
    frames = create_scene(readout_s=0.033, shake_rad=0.02).render(TIMES_S)
    assert measure_clip(jaxcam.stabilize(frames)).wobble < 0.06 * measure_clip(frames).wobble


@pytest.mark.parametrize("crop", [None, 0.98])
def test_warp_samples_only_inside_the_source(crop):
    frames = create_scene(shake_rad=0.04).render(TIMES_S)
    marker = np.full((*frames.shape[:3], 1), 255, np.uint8)
    marker[:, 2:-2, 2:-2] = 128
    warped = jaxcam.stabilize(np.concatenate([frames, marker], axis=-1), crop=crop)[..., 3]
    assert np.abs(warped[:, 5:-5, 5:-5].astype(int) - 128).max() == 0
    # Cubic ringing undershoots 128, but stays far above black.
    assert warped.min() > 90
    assert warped.max() > 200


def test_static_shot_with_large_moving_subject_is_unchanged():
    frames = create_scene(shake_rad=0, pan_rad_s=0, subject_radius=0.4).render(TIMES_S[:45])
    np.testing.assert_array_equal(jaxcam.stabilize(frames), frames)


def create_texture(seed, contrast=40):
    noise = generate_fractal_noise(np.random.default_rng(seed), 240, 400)
    return np.float32(128 + contrast * noise / noise.std())


def render_views(texture, path_xy, noise_std=0):
    """Returns [t, 180, 320, 3] views of `texture`, displaced by `path_xy` from its centre."""
    views = np.stack(
        [cv2.getRectSubPix(texture, (320, 180), (200 + x, 120 + y)) for x, y in path_xy]
    )
    views += noise_std * np.random.default_rng(0).standard_normal(views.shape, np.float32)
    return views.round().clip(0, 255).astype(np.uint8)[..., None].repeat(3, axis=-1)


def stabilize_path(frames, path_xy, **options):
    """Returns the scene position at the output's centre, for `frames` seen from `path_xy`.

    Only green is analyzed, so red and blue can record which source pixels the output shows.
    """
    frames[..., 0] = np.linspace(0, 255, 320).round()
    frames[..., 2] = np.linspace(0, 255, 180).round()[:, None]
    result = jaxcam.stabilize(frames, **options)
    return path_xy + result[..., ::2].mean(axis=(1, 2)) * [319, 179] / 255


def compute_jitter(path_xy):
    return np.sqrt((np.diff(path_xy, 2, axis=0) ** 2).sum(axis=1).mean())


SHAKE_XY = np.random.default_rng(0).normal(0, 1.2, (48, 2))


def insert_swaying_subject(frames, left, top, width, path_xy):
    sway_x = 10 * np.sin(np.arange(len(frames)) / 4)
    subject = render_views(create_texture(2), path_xy - sway_x[:, None] * [1, 0])
    for frame, view, shift in zip(frames, subject, sway_x - path_xy[:, 0], strict=True):
        region = np.s_[top:, max(round(left + shift), 0) : round(left + width + shift)]
        frame[region] = view[region]


@pytest.mark.parametrize("box", [(40, 30, 240), (55, 0, 210), (-15, 0, 210)])
def test_fixed_camera_behind_subject_over_half_the_frame_is_unchanged(box):
    frames = render_views(create_texture(1), 0 * SHAKE_XY, 1)
    left, top, width = box
    insert_swaying_subject(frames, left, top, width, 0 * SHAKE_XY)
    np.testing.assert_array_equal(jaxcam.stabilize(frames), frames)


def test_shaking_camera_follows_the_layer_that_surrounds_the_subject():
    frames = render_views(create_texture(1), SHAKE_XY)
    insert_swaying_subject(frames, 60, 45, 200, SHAKE_XY)
    # Following the subject would give 7.
    assert stabilize_path(frames, SHAKE_XY, crop=0.9).std(axis=0).max() < 0.7


def test_shake_is_removed_in_fog(caplog):
    frames = render_views(create_texture(1, contrast=2.5), SHAKE_XY, 1.5)
    view_xy = stabilize_path(frames, SHAKE_XY, crop=0.9)
    assert compute_jitter(view_xy) < 0.15 * compute_jitter(SHAKE_XY)
    assert not caplog.records


def test_noise_without_detail_is_unchanged_and_reported(caplog):
    frames = render_views(create_texture(1, contrast=0), SHAKE_XY, 1.5)
    np.testing.assert_array_equal(jaxcam.stabilize(frames), frames)
    assert "47 of 48 frames have too little detail" in caplog.text


def test_caption_with_most_of_the_contrast_does_not_steer_the_path():
    frames = render_views(create_texture(1, contrast=6), SHAKE_XY, 1)
    for frame in frames:
        for y in (150, 172):
            cv2.putText(frame, "A long burned-in caption line", (12, y), 0, 0.65, (255,) * 3, 2)
    view_xy = stabilize_path(frames, SHAKE_XY, crop=0.9)
    assert compute_jitter(view_xy) < 0.1 * compute_jitter(SHAKE_XY)


def test_onset_of_motion_blur_does_not_restart_the_path():
    path_xy = SHAKE_XY + np.clip(np.arange(48) - 24, -10, 10)[:, None] * [3, 0]
    frames = render_views(create_texture(1), path_xy)
    for frame in frames[18:28]:
        frame[:] = cv2.filter2D(frame, -1, np.eye(13) / 13)
    view_xy = stabilize_path(frames, path_xy, crop=0.8)
    assert np.abs(np.diff(view_xy, 2, axis=0)).max() < np.abs(np.diff(path_xy, 2, axis=0)).max() / 3


def test_tripod_returns_to_its_view_after_a_blackout(caplog):
    path_xy = SHAKE_XY + (np.arange(48) > 22)[:, None] * [8, -4]
    frames = render_views(create_texture(1), path_xy, 1)
    frames[20:25] = 10
    view_xy = stabilize_path(frames, path_xy, crop=0.85, tripod=True)
    assert np.ptp(view_xy[[0, 19, 26, 47]], axis=0).max() < 0.3
    assert not caplog.records


def test_fast_uniform_pan_is_barely_cropped():
    frames = create_scene(shake_rad=0, pan_rad_s=0.3).render(TIMES_S[:45] - 0.75)
    assert measure_framing(to_grey(frames[::9]), to_grey(jaxcam.stabilize(frames)[::9])).crop > 0.99


def test_shots_are_stabilized_independently(shaky):
    other = create_scene(seed=2, shake_rad=0.004).render(TIMES_S[:40])[:, ::-1]
    joined = jaxcam.stabilize(np.concatenate([shaky[:40], other]))
    np.testing.assert_array_equal(joined[:40], jaxcam.stabilize(shaky[:40]))
    separate = jaxcam.stabilize(other)
    assert np.abs(joined[40:].astype(int) - separate).mean() < 1


def insert_darkness(frames):
    frames[35:55] = np.random.default_rng(0).integers(0, 14, frames[35:55].shape)


def insert_blank_sky(frames):
    frames[35:55] = np.linspace(170, 200, 180)[:, None, None]


def insert_flash(frames):
    frames[44] = 255


def insert_passing_hand(frames):
    skin = 90 + 25 * cv2.GaussianBlur(
        generate_fractal_noise(np.random.default_rng(0), 180, 1200), (0, 0), 2
    )
    for index in range(33, 57):
        tip = 25 * (index - 32)
        cover = np.interp(tip - np.arange(320), [0, 20, 280, 300], [0, 1, 1, 0])[None, :, None]
        frames[index] = (1 - cover) * frames[index] + cover * skin[:, 800 - tip : 1120 - tip, None]


@pytest.mark.parametrize(
    "corrupt", [insert_darkness, insert_blank_sky, insert_flash, insert_passing_hand]
)
def test_tracking_loss_causes_no_acceleration_spike(shaky, shaky_metrics, corrupt):
    frames = shaky.copy()
    corrupt(frames)
    result = jaxcam.stabilize(frames, crop=0.85)
    max_acceleration = np.abs(np.diff(shaky_metrics.path[1:], 2, axis=0)).max()
    for visible in (result[:33], result[57:]):
        assert (
            np.abs(np.diff(measure_clip(visible).path[1:], 2, axis=0)).max()
            < 0.06 * max_acceleration
        )


def test_static_logo_on_black_does_not_become_the_background(shaky):
    frames = shaky.copy()
    frames[:20] = 0
    for frame in frames:
        cv2.putText(frame, "LOGO", (230, 24), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 2)
    assert (
        measure_clip(jaxcam.stabilize(frames)[30:]).jitter < 0.1 * measure_clip(frames[30:]).jitter
    )


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("float16", 1), ("float64", 1)])
def test_frame_dtypes_give_equal_results(shaky, stabilized, dtype, white):
    result = jaxcam.stabilize((shaky * (white / 255)).astype(dtype), crop=0.85)
    assert result.dtype == dtype
    assert result.min() >= 0
    assert result.max() <= white
    assert np.abs(result.astype(float) * (255 / white) - stabilized).mean() < 0.4


def test_batched_jax_array_stays_on_the_device(shaky):
    clips = shaky[:24].reshape(2, 12, 180, 320, 3)
    with use_executor(Executor(jax.devices()[:1])) as executor:
        result = jaxcam.stabilize(jnp.asarray(clips))
    assert isinstance(result, jax.Array)
    # Only each clip's one chunk of field coefficients is read.
    assert executor.counts["host_reads"] == 2
    np.testing.assert_array_equal(result[1], jaxcam.stabilize(clips[1]))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_clips_of_one_to_three_frames(shaky, count):
    np.testing.assert_array_equal(jaxcam.stabilize(shaky[:count], crop=1), shaky[:count])
    result = jaxcam.stabilize(shaky[:count], crop=0.9)
    assert measure_framing(to_grey(shaky[:count]), to_grey(result)).crop == pytest.approx(
        0.9, abs=0.01
    )


# The first shares the 16:9 analysis grid with the other tests. The second has the narrowest grid.
@pytest.mark.parametrize("size", [(1, 2), pytest.param((401, 1), marks=pytest.mark.unoptimized)])
def test_one_pixel_wide_frames(size):
    frames = np.full((4, *size, 1), 93, np.uint8)
    np.testing.assert_array_equal(jaxcam.stabilize(frames, crop=0.9), frames)


def test_clip_length_causes_no_compilation(shaky, stabilized, caplog):
    with jax.log_compiles():
        jaxcam.stabilize(shaky[:37], fps=24)
        assert not caplog.records
        jax.jit(lambda x: x)(0)
        assert caplog.records


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (np.zeros((4, 8, 8), np.uint8), {}, r"\[T, H, W, C\]"),
        (np.zeros((4, 3, 8, 8), np.uint8), {}, "1 to 4 channels"),
        (np.zeros((0, 8, 8, 3), np.uint8), {}, r"\(0, 8, 8, 3\)"),
        (np.zeros((4, 8, 8, 3), np.int64), {}, "int64"),
        (np.full((4, 8, 8, 3), np.nan), {}, "NaN"),
        (np.zeros((4, 8, 8, 3)), {"crop": 90}, "got 90"),
        (np.zeros((4, 8, 8, 3)), {"fps": 0}, "fps"),
        (np.zeros((4, 8, 8, 3)), {"gyro": "log.gcsv"}, "log.gcsv"),
        (np.zeros((4, 8, 8, 3)), {"strength": float("nan")}, "strength"),
        (np.zeros((4, 8, 8, 3)), {"dtype": "int8"}, "dtype.*int8"),
        (np.zeros((4, 8, 8, 3)), {"flow": False}, "no gyro"),
        (np.zeros((4, 8, 8, 3)), {"weights": "focus"}, "weights for focus"),
    ],
)
def test_invalid_arguments_raise_jaxcam_error(frames, options, message):
    with pytest.raises(jaxcam.JaxcamError, match=message):
        jaxcam.stabilize(frames, **options)


def test_traced_frames_are_rejected():
    with pytest.raises(jaxcam.JaxcamError, match="cannot be traced"):
        jax.eval_shape(jaxcam.stabilize, np.zeros((4, 8, 8, 3), np.uint8))
