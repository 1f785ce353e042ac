"""`horizon_lock`, `undistort` and `size`, on scenes whose true horizon is known."""

import json
import logging
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import jaxcam
from jaxcam.geometry.lenses import Lens
from jaxcam.io.gyro.log import AccelerometerLog, GyroLog
from jaxcam.stabilization.gyro.camera import Camera, RateIntegral
from jaxcam.stabilization.gyro.gravity import estimate_gravity
from jaxcam.stabilization.views import View, ViewGeometry
from jaxcam.synthetic.gyro_scene import GyroScene
from jaxcam.synthetic.sines import SineMixture
from tests.commands import run_main
from tests.media import make_video, probe_media

LOG_TIMES_S = np.arange(-0.5, 3, 0.0025)
TIMES_S = np.arange(66) / 30
SHAKE = SineMixture.sample_random([0], np.full(3, 0.015), (1.5, 10.0)).compute_derivative()
FISHEYE = Lens((0.8, 0.8), distortion=(0.03, 0.01, 0.0, 0.0), fisheye=True)
# The camera also rolls by 9 degrees during the clip.
SCENE = GyroScene(LOG_TIMES_S, SHAKE(LOG_TIMES_S) + np.array([0, 0, 0.07]), 0, 320, 180, FISHEYE)
HALF_SIZE = np.array([16, 9]) / np.hypot(16, 9)


def create_up(roll_deg, pitch_deg=0.0):
    return Rotation.from_euler("xz", [pitch_deg, roll_deg], degrees=True).apply([0, -1, 0])


def create_log(up):
    """Returns rows on another clock, about other axes and with a bias."""
    columns = SCENE.rates + 0.01, SCENE.simulate_accelerometer(up)
    return np.column_stack([LOG_TIMES_S + 50, *(x[:, [1, 2, 0]] * [1, -1, -1] for x in columns)])


def draw_markers(frames, up):
    """Green keeps the scene. Red is 128 on the horizon, and blue is 255 in the outer 2 pixels."""
    marked = frames.copy()
    marked[..., 0] = np.clip(128.5 + 2000 * SCENE.compute_elevations(TIMES_S, up), 0, 255)
    marked[..., 2] = 255
    marked[:, 2:-2, 2:-2, 2] = 0
    return marked


def fit_horizons(frames):
    """Returns each frame's tilt in degrees, and the horizon's largest distance from a line."""
    rows = frames[..., 0].sum(axis=1) / 255
    columns = np.arange(rows.shape[1])
    assert rows.min() > 8 and rows.max() < frames.shape[1] - 8
    slopes, offsets = np.polyfit(columns, rows.T, 1)
    errors = rows - np.outer(slopes, columns) - offsets[:, None]
    return np.degrees(np.arctan(slopes)), np.abs(errors).max()


def write_gcsv(path, log):
    header = f"GYROFLOW IMU LOG\ntscale,1\ngscale,1\nascale,{1 / 9.81}\nt,gx,gy,gz,ax,ay,az"
    np.savetxt(path, log, "%.5f", ",", header=header, comments="")


@pytest.fixture(scope="module")
def scene_frames():
    return SCENE.render(TIMES_S)


@pytest.fixture
def lens_profile(tmp_path):
    focal = FISHEYE.focal_xy[0] * np.hypot(160, 90)
    parameters = {
        "camera_matrix": [[focal, 0, 159.5], [0, focal, 89.5], [0, 0, 1]],
        "distortion_coeffs": FISHEYE.distortion,
    }
    profile = {"calib_dimension": {"w": 320, "h": 180}, "fisheye_params": parameters}
    (tmp_path / "lens.json").write_text(json.dumps(profile))
    return tmp_path / "lens.json"


def test_horizon_is_level_and_straight_with_estimated_lens(scene_frames):
    up = create_up(-12, 12)
    frames = draw_markers(scene_frames, up)
    result = jaxcam.stabilize(frames, gyro=create_log(up), horizon_lock=True, undistort=True)
    source_tilts, source_bend_px = fit_horizons(frames[:, :, 40:-40])
    tilts, bend_px = fit_horizons(result)
    assert np.abs(source_tilts).max() > 15 and source_bend_px > 3
    assert np.abs(tilts).max() < 0.5 and bend_px < 0.5
    assert not result[:, 6:-6, 6:-6, 2].any()


@pytest.mark.slow
def test_undistort_by_profile_needs_no_gyro(scene_frames, lens_profile, caplog):
    frames = draw_markers(scene_frames, create_up(4, 12))
    result = jaxcam.stabilize(frames, lens=lens_profile, undistort=True, crop=0.9)
    assert fit_horizons(result)[1] < 0.2 * fit_horizons(frames)[1]
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("rotation", [90, -90])
def test_size_and_horizon_follow_the_display_rotation(scene_frames, tmp_path, rotation):
    up = create_up(10)
    stored = np.rot90(draw_markers(scene_frames, up), -rotation // 90, axes=(1, 2))
    source = make_video(
        tmp_path / "a.mov", stored, codec="png", pix_fmt="rgb24", rotation=[rotation]
    )
    write_gcsv(tmp_path / "a.gcsv", create_log(up))
    options = {"horizon_lock": True, "size": (100, 180), "crop": 0.7, "codec": "png"}
    (shot,) = jaxcam.stabilize_video(source, tmp_path / "b.mov", **options)
    result = probe_media(tmp_path / "b.mov")
    displayed = np.rot90(result.rgb, result.first.rotation // 90, axes=(1, 2))
    assert displayed.shape[1:3] == (180, 100) and shot.crop == pytest.approx(0.7)
    assert np.abs(fit_horizons(displayed)[0]).max() < 0.5
    assert displayed[:, 0, :, 0].min() > 200


@pytest.mark.slow
def test_gyro_stays_in_step_in_a_range_too_short_to_sync(scene_frames, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jaxcam")
    up = create_up(8)
    source = make_video(
        tmp_path / "a.mov", draw_markers(scene_frames, up), codec="png", pix_fmt="rgb24"
    )
    write_gcsv(tmp_path / "a.gcsv", create_log(up))
    options = {"horizon_lock": True, "start": 1.5, "end": 2.0, "codec": "png"}
    jaxcam.stabilize_video(source, tmp_path / "b.mov", **options)
    assert float(re.findall(r"offset (\S+)", caplog.text)[0]) == pytest.approx(50, abs=1e-3)
    tilts, _ = fit_horizons(probe_media(tmp_path / "b.mov").rgb)
    assert len(tilts) == 15 and np.abs(tilts).max() < 0.5


@pytest.mark.slow
def test_vertical_view_uses_the_sides_as_margin(scene_frames):
    shifts = np.rint(14 * np.sin(np.arange(66) * 0.5)).astype(int)
    frames = np.stack([np.roll(scene_frames[0], shift, axis=1) for shift in shifts])
    warps = jaxcam.estimate_warps(frames, crop=0.98, size=(100, 180))
    residual = warps.source_xy[:, 20, 12, 0] - shifts
    assert np.diff(residual).std() < 0.05 * np.diff(shifts).std()


@pytest.mark.slow
def test_smaller_size_averages_like_area_resizing(scene_frames):
    frames = np.random.default_rng(0).integers(0, 256, scene_frames[:2].shape, np.uint8)
    result = jaxcam.stabilize(frames, crop=1, size=(80, 45))
    expected = cv2.resize(frames[1], (80, 45), interpolation=cv2.INTER_AREA)
    assert np.abs(result[1].astype(int) - expected).max() <= 1


@pytest.mark.parametrize("lens", [None, FISHEYE, Lens.from_straightness(0.25, 0)])
@pytest.mark.parametrize("size", [(16, 9), (9, 16), (3, 1)])
def test_rolled_view_stays_inside_the_stabilized_frame(lens, size):
    geometry = ViewGeometry(HALF_SIZE, size, lens)
    uv = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2), axis=-1)
    for roll_rad in (0, 0.2, -1.3, 3):
        view = View(geometry.compute_max_crop(0.9, roll_rad), roll_rad)
        extent = np.abs(geometry.map_points(uv, view, 0.9)).max()
        # The widest lens reaches the limit of the field of view first.
        assert (0.3 if lens and lens is not FISHEYE else 0.999) < extent < 1.001


def measure_gravity_error_deg(*, bias=0.0, mirror=1, gap_s=(0, 0)):
    log_times_s, times_s, up = np.arange(-1, 11, 0.005), np.arange(300) / 30, create_up(20, 10)
    swing = SineMixture.sample_random([1], np.full(3, 0.3), (0.2, 2.0)).compute_derivative()
    scene = replace(SCENE, times_s=log_times_s, rates=swing(log_times_s), sway_m=0.03)
    is_kept = (log_times_s <= gap_s[0]) | (log_times_s >= gap_s[1])
    accelerometer = AccelerometerLog(log_times_s, scene.simulate_accelerometer(up))
    log = GyroLog(
        "log", log_times_s[is_kept], scene.rates[is_kept] + bias, accelerometer=accelerometer
    )
    # A mirror reverses x in a vector, and y and z in a rotation.
    camera = Camera(RateIntegral(log), HALF_SIZE, FISHEYE, 0.0, np.diag([1.0, mirror, mirror]))
    gravity = estimate_gravity(camera, (0, 10), np.array([0, -1]))
    estimate, is_covered = gravity.compute_up_vectors(times_s)
    increments = Rotation.from_rotvec((scene.rates[201:] + scene.rates[200:-1]) * 0.0025)
    expected = [up]
    for matrix in increments.as_matrix():
        expected.append(matrix.T @ expected[-1])
    expected = np.stack(
        [np.interp(times_s, log_times_s[200:], x) for x in np.transpose(expected)], 1
    )
    sines = np.linalg.norm(estimate - expected * [mirror, 1, 1], axis=1)
    assert is_covered.sum() == pytest.approx(300 - 30 * np.ptp(gap_s), abs=3)
    return np.degrees(sines[is_covered].max())


@pytest.mark.parametrize(
    "defect", [{}, {"bias": 0.01}, {"mirror": -1}, {"gap_s": (5, 5.5)}], ids=str
)
def test_gravity_is_found_in_a_swinging_and_swaying_camera(defect):
    assert measure_gravity_error_deg(**defect) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon_lock": True}, "needs an accelerometer, but there is no gyro log"),
        ({"horizon_lock": True, "gyro": create_log(create_up(0))[:, :4]}, "has only gyro rates"),
        ({"horizon_lock": True, "gyro": create_log(create_up(0))}, "24 frames, so the horizon"),
        ({"undistort": True}, "needs a lens profile"),
        ({"size": (320, 0)}, "size must be"),
        ({"size": (320.5, 180)}, "size must be"),
    ],
)
def test_unusable_options_name_the_cause(scene_frames, options, message):
    with pytest.raises(jaxcam.JaxcamError, match=message):
        jaxcam.stabilize(scene_frames[:3], **options)


def test_command_without_accelerometer_prints_one_line(scene_frames, tmp_path):
    source = make_video(tmp_path / "a.mp4", scene_frames[:3])
    result = run_main("stabilize", source, "-o", tmp_path / "b.mp4", "--horizon-lock")
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "accelerometer" in result.stderr and list(tmp_path.iterdir()) == [source]
