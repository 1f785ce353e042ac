import cv2
import numpy as np
import pytest

from jaxcam.stabilization.metrics import measure_framing, measure_motion
from tests.media import to_grey


def test_jitter_of_one_pixel_oscillation(shaky):
    image = to_grey(shaky[:1])[0]
    frames = [np.ascontiguousarray(image[:, i % 2 : 300 + i % 2]) for i in range(12)]
    assert measure_motion(frames, 30).jitter == pytest.approx(2000 / np.hypot(300, 180), rel=0.02)


def test_uniform_pan_has_linear_path_and_no_sway(shaky):
    image = to_grey(shaky[:1])[0]
    metrics = measure_motion([np.ascontiguousarray(image[:, i : 240 + i]) for i in range(40)], 30)
    np.testing.assert_allclose(np.diff(metrics.path[1:, 0]), -1000 / 300, atol=0.05)
    assert metrics.jitter < 0.05
    assert metrics.sway < 0.05


def test_framing_of_known_stretch_and_blur(shaky):
    source = to_grey(shaky[:1])[0]
    matrix = np.array([[0.9, 0, 15], [0, 0.8, 18]])
    result = cv2.warpAffine(
        source, matrix, (320, 180), None, cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
    )
    np.testing.assert_allclose(
        measure_framing([source], [result]), [0.72**0.5, 8 / 9, 1], atol=0.015
    )
    assert measure_framing([source], [cv2.GaussianBlur(result, (0, 0), 1)]).sharpness < 0.7


def test_acceleration_of_oscillation_and_untracked_count(shaky):
    image = to_grey(shaky[:1])[0]
    frames = [np.ascontiguousarray(image[:, i % 2 : 300 + i % 2]) for i in range(8)]
    metrics = measure_motion(iter(frames + [np.zeros_like(frames[0])] * 3), 25)
    unit_px = np.hypot(300, 180) / 1000
    assert metrics.acceleration * unit_px == pytest.approx(2 * 25**2, rel=0.02)
    assert metrics.residual * unit_px < 0.05
    assert metrics.untracked_count == 3


def test_residual_of_independently_moving_strip():
    texture = cv2.GaussianBlur(np.random.default_rng(0).uniform(0, 255, (360, 640)), (0, 0), 2)
    frames = [texture.astype(np.uint8) for _ in range(4)]
    for index, frame in enumerate(frames):
        frame[135:225] = np.roll(frame[135:225], 2 * index, axis=1)
    # A quarter of the points are two pixels from the homography.
    assert measure_motion(frames, 30).residual * np.hypot(640, 360) / 1000 == pytest.approx(
        1, rel=0.2
    )


def test_framing_of_result_with_different_aspect_ratio(shaky):
    source = to_grey(shaky[:1])[0]
    assert measure_framing([source], [source[:, 40:280]]).crop == pytest.approx(0.75**0.5, abs=0.01)
