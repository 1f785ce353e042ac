import json

import cv2
import numpy as np
import pytest

from jaxcam.errors import JaxcamError
from jaxcam.io.gyro.profiles import read_lens_profile

MATRIX = [[1800.0, 0.0, 1930.0], [0.0, 1810.0, 1070.0], [0.0, 0.0, 1.0]]
COEFFICIENTS = [0.05, 0.01, 0.002, -0.001]


@pytest.fixture
def profile(tmp_path):
    def create_profile(matrix=MATRIX, coefficients=COEFFICIENTS, encoding="utf-8", **fields):
        content = {
            "calibrated_by": "Zoë",
            "calib_dimension": {"w": 3840, "h": 2160},
            "fisheye_params": {"camera_matrix": matrix, "distortion_coeffs": coefficients},
            "distortion_model": None,
            "digital_lens": None,
            "input_horizontal_stretch": 1.0,
            "input_vertical_stretch": 0.0,
        }
        path = tmp_path / "lens.json"
        path.write_text(json.dumps(content | fields, ensure_ascii=False), encoding=encoding)
        return read_lens_profile(path)

    return create_profile


@pytest.mark.parametrize("size", [(3840, 2160), (640, 360)])
@pytest.mark.parametrize(
    ("model", "coefficients", "oracle"),
    [
        (None, COEFFICIENTS, cv2.fisheye.projectPoints),
        ("opencv_standard", [*COEFFICIENTS, 0.003], cv2.projectPoints),
        ("pinhole", [0.0] * 4, cv2.projectPoints),
        ("opencv_fisheye", [0.0] * 4, cv2.projectPoints),
    ],
)
def test_projection_matches_opencv(profile, model, coefficients, oracle, size):
    ray, zero = np.array([[[0.6, -0.3, 1.0]]]), np.zeros(3)
    expected, _ = oracle(ray, zero, zero, np.array(MATRIX), np.array(coefficients))
    lens = profile(coefficients=coefficients, distortion_model=model, asymmetrical=True).lens(*size)
    pixel = lens.project_rays(ray) * np.hypot(3840, 2160) / 2 + [1919.5, 1079.5]
    np.testing.assert_allclose(pixel, expected, atol=1e-3)


@pytest.mark.parametrize("fields", [{}, {"asymmetrical": False}, {"asymmetrical": None}])
def test_principal_point_is_frame_centre_unless_asymmetrical(profile, fields):
    assert profile(**fields).lens(1920, 1080).centre_xy == (0, 0)


@pytest.mark.parametrize("size", [(2160, 3840), (360, 640)])
def test_portrait_frames_transpose_a_landscape_profile(profile, size):
    ray, zero = np.array([[[0.3, -0.6, 1.0]]]), np.zeros(3)
    transposed_matrix = np.array([[1810.0, 0, 1070], [0, 1800, 1930], [0, 0, 1]])
    expected, _ = cv2.fisheye.projectPoints(
        ray, zero, zero, transposed_matrix, np.array(COEFFICIENTS)
    )
    lens = profile(asymmetrical=True).lens(*size)
    pixel = lens.project_rays(ray) * np.hypot(3840, 2160) / 2 + [1079.5, 1919.5]
    np.testing.assert_allclose(pixel, expected, atol=1e-3)


def test_landscape_frames_transpose_a_portrait_profile(profile):
    matrix = [[1810, 0, 1070], [0, 1800, 1930], [0, 0, 1]]
    portrait = profile(matrix, calib_dimension={"w": 2160, "h": 3840}, asymmetrical=True)
    assert portrait.lens(1920, 1080) == profile(asymmetrical=True).lens(1920, 1080)


def test_square_profile_is_not_transposed(profile):
    lens = profile(calib_dimension={"w": 2000, "h": 2000}).lens(500, 500)
    assert lens.focal_xy == pytest.approx(np.array([1800, 1810]) / np.hypot(1000, 1000))


def test_transposed_frames_have_unknown_rolling_readout(profile):
    assert profile(frame_readout_time=8).get_readout_xy_s(1920, 1080) == (0, 0.008)
    assert profile(frame_readout_time=8).get_readout_xy_s(1080, 1920) is None
    assert profile(global_shutter=True).get_readout_xy_s(1080, 1920) == (0, 0)


def test_crop_divides_focal_length(profile):
    assert profile(crop=0.5).focal_xy == (3600, 3620)


def test_padding_rows_do_not_stretch_the_lens(profile):
    padded = profile(calib_dimension={"w": 3840, "h": 2176}).lens(1920, 1080)
    assert padded.focal_xy == profile().lens(1920, 1080).focal_xy
    portrait = profile(calib_dimension={"w": 3840, "h": 2176}).lens(1080, 1920)
    assert portrait.focal_xy == padded.focal_xy[::-1]


@pytest.mark.parametrize(("width", "height"), [(1440, 1080), (1080, 1440), (1920, 1110)])
def test_different_aspect_ratio_is_rejected(profile, width, height):
    with pytest.raises(JaxcamError, match=f"3840x2160.*{width}x{height}"):
        profile().lens(width, height)


@pytest.mark.parametrize(
    ("time_ms", "fields", "expected"),
    [
        (None, {}, None),
        (0.0, {}, None),
        (8, {}, (0, 0.008)),
        (-8, {}, (0, -0.008)),
        (8, {"frame_readout_direction": "BottomToTop"}, (0, -0.008)),
        (-8, {"frame_readout_direction": "BottomToTop"}, (0, -0.008)),
        (8, {"frame_readout_direction": "LeftToRight"}, (0.008, 0)),
        (8, {"frame_readout_direction": 3}, (-0.008, 0)),
        (8, {"global_shutter": True}, (0, 0)),
    ],
)
def test_readout_time_and_direction_are_parsed(profile, time_ms, fields, expected):
    assert profile(frame_readout_time=time_ms, **fields).readout_xy_s == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_profile_is_read_in_other_encodings(profile, encoding):
    assert profile(encoding=encoding) == profile()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"distortion_model": "poly5"}, "poly5.*opencv_fisheye"),
        ({"digital_lens": "gopro_superview"}, "digital_lens 'gopro_superview'"),
        ({"input_horizontal_stretch": 1.33}, "input_horizontal_stretch is 1.33"),
        ({"matrix": []}, "no fisheye_params.camera_matrix"),
        ({"calib_dimension": {"w": 0, "h": 1}}, "calib_dimension.w is 0"),
        ({"coefficients": [0.1] * 5}, "5 distortion_coeffs"),
        ({"coefficients": [0.1, "x"]}, "'x', not a number"),
        ({"coefficients": None}, "not a list"),
        ({"global_shutter": "false"}, "not true or false"),
        ({"frame_readout_time": 8, "frame_readout_direction": "up"}, "direction is 'up'"),
        ({"asymmetrical": "yes"}, "asymmetrical is 'yes'"),
        ({"frame_readout_time": 15980}, "expected milliseconds"),
    ],
)
def test_invalid_input_error_names_cause(profile, fields, message):
    with pytest.raises(JaxcamError, match=message):
        profile(**fields)


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(JaxcamError, match="does not exist"):
        read_lens_profile(tmp_path / "none.json")
