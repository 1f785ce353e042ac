"""The sensor stage, on scenes that are rendered from a known log."""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest

import jaxcam
from jaxcam.geometry import fields
from jaxcam.geometry.lenses import Lens
from jaxcam.io.gyro.log import GyroLog, LensShifts
from jaxcam.io.video.clip import FULL_PLANE
from jaxcam.runtime.executor import get_executor
from jaxcam.stabilization.analysis import MotionAnalyzer
from jaxcam.stabilization.grid import CellGrid
from jaxcam.stabilization.gyro.calibration import calibrate_camera
from jaxcam.stabilization.gyro.camera import Camera, RateIntegral
from jaxcam.stabilization.gyro.segments import FlowSegment
from jaxcam.stabilization.gyro.virtual_camera import compute_vibration_shift, solve_rotation_field
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.metrics import measure_motion
from jaxcam.stabilization.smoothing import SmoothingPolicy
from jaxcam.synthetic.gyro_scene import GyroScene
from jaxcam.synthetic.sines import SineMixture
from tests.media import make_video, probe_media

LOG_TIMES_S = np.arange(-1, 3.5, 0.0025)
RATES = SineMixture.sample_random([0], np.full(3, 0.015), (1.5, 10.0)).compute_derivative()(
    LOG_TIMES_S
)
TIMES_S = np.arange(66) / 30
GRID = CellGrid.from_display_size((320, 180))
SCENE = GyroScene(LOG_TIMES_S, RATES, 0, 320, 180, Lens((1.3, 1.3)), readout_s=0.024)
OFFSET_S = 1234.5678
GYRO = np.column_stack([LOG_TIMES_S + OFFSET_S, RATES[:, [1, 2, 0]] * [1, -1, -1]])


def render_with_background_channel(scene):
    """The fourth channel is warped but not analyzed. It shows the scene without the subject."""
    frames = replace(scene, subject_fraction=2 / 3).render(TIMES_S)
    return np.concatenate([frames, scene.render(TIMES_S)[..., 1:2]], axis=-1)


def measure_jitter(frames):
    return measure_motion(list(frames[..., -1].copy()), 30).jitter


def parse_logged_value(caplog, name):
    return float(re.search(rf"{name} ([-+\d.]+)", caplog.text)[1])


@pytest.fixture(scope="module")
def scene_frames():
    return SCENE.render(TIMES_S)


@pytest.fixture(scope="module")
def flow_only(scene_frames):
    return jaxcam.stabilize(scene_frames, crop=0.8)


@pytest.fixture(scope="module")
def flow_only_jitter(flow_only):
    return measure_jitter(flow_only)


@pytest.fixture(autouse=True)
def enable_info_logs(caplog):
    caplog.set_level(logging.INFO, "jaxcam")


@pytest.mark.parametrize(
    "lens", [SCENE.lens, Lens.from_straightness(0.75, 0.1)], ids=["pinhole", "fisheye"]
)
def test_background_behind_large_subject_is_stabilized(lens, caplog):
    frames = render_with_background_channel(replace(SCENE, lens=lens))
    assert measure_jitter(jaxcam.stabilize(frames, gyro=GYRO, crop=0.8)) < 0.06 * measure_jitter(
        frames
    )
    assert parse_logged_value(caplog, "offset") == pytest.approx(OFFSET_S, abs=5e-4)
    assert parse_logged_value(caplog, "readout") == pytest.approx(24, abs=1)
    assert parse_logged_value(caplog, "focal length") == pytest.approx(
        lens.focal_xy[0] * 183.6, rel=0.03
    )
    assert "axes -z +x -y in rad/s" in caplog.text


def test_calibration_recovers_horizontal_readout_bias_and_degrees(caplog):
    gyro = np.column_stack([LOG_TIMES_S + 1.7e9, np.degrees(RATES + np.array([0, 0, 0.02]))])
    portrait = replace(SCENE, width=180, height=320).render(TIMES_S)
    jaxcam.stabilize(np.rot90(portrait, axes=(1, 2)), gyro=gyro)
    assert parse_logged_value(caplog, "offset") == pytest.approx(1.7e9, abs=5e-4)
    assert parse_logged_value(caplog, "readout") == pytest.approx(24, abs=1)
    assert re.search("axes \\+y -x \\+z in deg/s.*sideways", caplog.text)
    assert parse_logged_value(caplog, r"bias \S+ \S+") == pytest.approx(0.02, abs=0.004)


@pytest.mark.slow
def test_drift_is_recovered_over_one_hour():
    log_times_s, drift = np.arange(-1, 3610, 0.01), 4e-4
    shake = SineMixture.sample_random([1], np.full(3, 0.015), (1.0, 6.0)).compute_derivative()
    rates, segments = np.zeros((len(log_times_s), 3)), []
    layout = FrameLayout(320, 180, (FULL_PLANE,), np.dtype(np.uint8), 255)
    analyzer = MotionAnalyzer(get_executor(), layout, GRID)
    for start_s in (0, 1800, 3600):
        near = np.abs(log_times_s - start_s - 1) < 4
        rates[near] = shake(log_times_s[near])
        times_s = start_s + TIMES_S[:49]
        frames = replace(SCENE, times_s=log_times_s[near], rates=rates[near]).render(times_s)
        lumas = [layout.pad_planes([frame[..., 1]])[0] for frame in frames]
        segments.append(
            FlowSegment.from_motion(*analyzer.read_motion(zip(times_s, lumas, strict=True)), GRID)
        )
    log = GyroLog("log", 1.7e9 + (1 + drift) * log_times_s, rates)
    camera = calibrate_camera(log, segments, GRID, None, None).camera
    ends_s = np.array([0, 3600])
    np.testing.assert_allclose(camera.to_log_time(ends_s) - 1.7e9, (1 + drift) * ends_s, atol=5e-4)


def test_unrelated_log_is_ignored(scene_frames, flow_only, caplog):
    other = np.column_stack(
        [
            LOG_TIMES_S,
            SineMixture.sample_random([7], np.full(3, 0.015), (1.5, 10.0)).compute_derivative()(
                LOG_TIMES_S
            ),
        ]
    )
    np.testing.assert_array_equal(jaxcam.stabilize(scene_frames, gyro=other, crop=0.8), flow_only)
    assert "does not match the video" in caplog.text


@pytest.mark.parametrize("defect", ["gap", "corrupt"])
def test_invalid_log_interval_falls_back_to_flow(scene_frames, flow_only_jitter, caplog, defect):
    gyro, interval = GYRO.copy(), (LOG_TIMES_S > 1.5) & (LOG_TIMES_S < 2.1)
    gyro[interval, 1:] = np.nan if defect == "gap" else -0.7 * gyro[interval, 1:]
    fused = jaxcam.stabilize(scene_frames, gyro=gyro, crop=0.8)
    assert measure_jitter(fused) < (1 if defect == "gap" else 1.3) * flow_only_jitter
    assert "using flow there" in caplog.text


def test_gyro_stabilizes_black_frames(scene_frames):
    """Only the fourth channel keeps the scene."""
    frames = np.concatenate([scene_frames, scene_frames[..., 1:2]], axis=-1)
    frames[40:58, ..., :3] = 0
    assert measure_jitter(
        jaxcam.stabilize(frames, gyro=GYRO, crop=0.8)[40:58]
    ) < 0.06 * measure_jitter(frames)


@pytest.mark.parametrize("kept", [LOG_TIMES_S < 0, LOG_TIMES_S < 1.4], ids=["short", "early"])
def test_explicit_log_must_cover_the_clip(scene_frames, kept):
    with pytest.raises(jaxcam.JaxcamError, match="does not cover the clip"):
        jaxcam.stabilize(scene_frames, gyro=GYRO[kept])


def test_warp_samples_only_inside_the_source_with_small_margin(scene_frames):
    marker = np.full((*scene_frames.shape[:3], 1), 255, np.uint8)
    marker[:, 2:-2, 2:-2] = 128
    warped = jaxcam.stabilize(np.concatenate([scene_frames, marker], -1), gyro=GYRO, crop=0.985)[
        ..., 3
    ]
    assert (warped[:, 5:-5, 5:-5] == 128).all()
    assert warped.max() > 200


def test_gcsv_sidecar_is_detected(scene_frames, tmp_path, caplog):
    make_video(tmp_path / "clip.mp4", scene_frames, options={"crf": "12", "preset": "ultrafast"})
    rows = "\n".join(f"{1e3 * t:.1f},{x:.5f},{y:.5f},{z:.5f}" for t, x, y, z in GYRO)
    (tmp_path / "clip.gcsv").write_text(f"GYROFLOW IMU LOG\ntscale,0.001\nt,gx,gy,gz\n{rows}\n")
    options = {"crop": 0.8, "flow": False, "crf": 12, "preset": "ultrafast"}
    jaxcam.stabilize_video(tmp_path / "clip.mp4", tmp_path / "out.mp4", **options)
    assert parse_logged_value(caplog, "offset") == pytest.approx(OFFSET_S, abs=5e-4)
    assert measure_jitter(probe_media(tmp_path / "out.mp4").rgb) < 0.06 * measure_jitter(
        scene_frames
    )


def create_camera(times_s, rates, ois=None):
    angles = RateIntegral(GyroLog("log", times_s, rates, ois=ois))
    return Camera(angles, GRID.half_size, SCENE.lens, 0.0, np.eye(3), readout_xy_s=(0, 0.024))


def test_rotation_path_is_independent_of_frame_rate_and_drops():
    log_times_s = np.arange(-1, 9, 0.0025)
    sway = SineMixture.sample_random([2], np.full(3, 0.03), (0.2, 4.0)).compute_derivative()(
        log_times_s
    )
    camera, all_s = create_camera(log_times_s, sway), np.arange(961) / 120
    is_kept = np.random.default_rng(0).random(241) > 0.1
    is_kept[::30] = True

    def solve_at_whole_seconds(times_s):
        intervals_s, confidence = np.diff(times_s), np.ones(len(times_s))
        field = solve_rotation_field(
            camera,
            times_s,
            intervals_s,
            confidence,
            0.7,
            SmoothingPolicy().get_camera_constants(intervals_s),
        )
        return field[times_s % 1 == 0, 0] / SCENE.lens.focal_xy[0]

    expected = solve_at_whole_seconds(all_s)
    assert np.abs(expected).max() > 0.02
    for times_s in (all_s[::5], all_s[::4], all_s[::2], all_s[::4][is_kept]):
        np.testing.assert_allclose(solve_at_whole_seconds(times_s), expected, atol=1e-3)


def test_ois_shift_is_predicted_as_flow():
    ois = LensShifts(LOG_TIMES_S, np.outer(LOG_TIMES_S, [0.03, 0]))
    flow = create_camera(LOG_TIMES_S, 0 * RATES, ois).predict_flow(
        np.zeros((1, 2)), np.zeros(1), np.ones(1)
    )
    np.testing.assert_allclose(flow[0, 0], [0.03 * 2 * GRID.half_size[0], 0], atol=1e-9)


def test_high_frequency_vibration_is_corrected_per_row():
    log_times_s = np.arange(-0.1, 0.2, 1e-4)
    camera = create_camera(
        log_times_s, np.outer(2 * np.cos(2 * np.pi * 140 * log_times_s), [0, 1, 0])
    )
    times_s, confidence = np.arange(3) / 30, np.ones(3)
    uv = fields.build_grid(np.zeros(1), np.linspace(-0.85, 0.85, 60))[:, 0]
    xy = np.broadcast_to(uv * camera.half_size, (3, 60, 2))
    field = solve_rotation_field(
        camera,
        times_s,
        np.diff(times_s),
        confidence,
        0.999,
        SmoothingPolicy(0).get_camera_constants(times_s),
    )
    expected = (
        -1.3
        * 2
        * np.sin(280 * np.pi * camera.compute_readout_times(xy, times_s[:, None]))
        / (280 * np.pi)
    )
    smooth = (fields.evaluate_basis(uv) @ field)[..., 0]
    total = smooth + compute_vibration_shift(camera, xy, times_s, confidence)[..., 0]
    assert (total - expected).std(axis=1).max() < 0.1 * (smooth - expected).std(axis=1).min()
