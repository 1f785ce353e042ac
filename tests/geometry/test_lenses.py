import cv2
import numpy as np
import pytest

from jaxcam.geometry.lenses import Lens

FOCAL, CENTRE, ZERO = (0.9, 0.92), (0.01, -0.02), np.zeros(3)
MATRIX = np.array([[FOCAL[0], 0, CENTRE[0]], [0, FOCAL[1], CENTRE[1]], [0, 0, 1]])
STANDARD = [
    (),
    (0.1, -0.05, 0.002, -0.001, 0.01),
    (-0.28, 0.09, 0.001, 0.002, -0.01),
    (0.4, 0.2, 0.0, 0.0),
    (0.3, 0.02, 0.001, 0.002, 0.001, 0.6, 0.05, 0.002, 0.003, -0.001, 0.002, 0.001),
]
FISHEYE = [(0.0, 0.0, 0.0, 0.0), (0.05, 0.005, 0.02, -0.018), (0.24, 0.7, -1.1, 0.76)]


def create_frame_points():
    """Returns a grid that includes the corners and the centre of a 16:9 frame."""
    return np.stack(np.meshgrid(np.linspace(-0.87, 0.87, 9), np.linspace(-0.49, 0.49, 7)), -1)


def create_rays():
    return np.insert(create_frame_points().reshape(-1, 2), 2, 1, axis=1) * 3


@pytest.mark.parametrize("distortion", STANDARD)
def test_standard_model_matches_opencv(distortion):
    expected, _ = cv2.projectPoints(create_rays(), ZERO, ZERO, MATRIX, np.array(distortion))
    points = Lens(FOCAL, CENTRE, distortion).project_rays(create_rays())
    np.testing.assert_allclose(points, expected[:, 0], atol=1e-6)


@pytest.mark.parametrize("distortion", FISHEYE)
def test_fisheye_projection_and_unprojection_match_opencv(distortion):
    lens, coefficients = Lens(FOCAL, CENTRE, distortion, fisheye=True), np.array(distortion)
    expected, _ = cv2.fisheye.projectPoints(create_rays()[None], ZERO, ZERO, MATRIX, coefficients)
    np.testing.assert_allclose(lens.project_rays(create_rays()), expected[0], atol=1e-6)
    rays = lens.unproject_points(create_frame_points().reshape(1, -1, 2))
    normalized = cv2.fisheye.undistortPoints(
        create_frame_points().reshape(1, -1, 2), MATRIX, coefficients
    )
    np.testing.assert_allclose(rays[..., :2] / rays[..., 2:], normalized, atol=1e-6)


@pytest.mark.parametrize(
    "lens",
    [Lens(FOCAL, CENTRE, distortion) for distortion in STANDARD]
    + [Lens(FOCAL, CENTRE, distortion, fisheye=True) for distortion in FISHEYE]
    + [Lens((0.5, 0.5), distortion=(0.4, 0.2)), Lens.from_straightness(0.5, 0.5)],
)
def test_unprojection_returns_unit_rays_and_round_trips(lens):
    rays = lens.unproject_points(create_frame_points())
    np.testing.assert_allclose(np.linalg.norm(rays, axis=-1), 1)
    np.testing.assert_allclose(lens.project_rays(rays), create_frame_points(), atol=1e-6)


def test_straightness_interpolates_from_equidistant_to_pinhole():
    ray = np.array([np.sin(0.5), 0, np.cos(0.5)])
    np.testing.assert_allclose(Lens.from_straightness(2, 0).project_rays(ray), [1, 0], atol=1e-6)
    np.testing.assert_allclose(
        Lens.from_straightness(2, 1).project_rays(ray), [2 * np.tan(0.5), 0], atol=1e-4
    )


@pytest.mark.parametrize(
    "lens",
    [
        Lens(FOCAL),
        Lens(FOCAL, distortion=STANDARD[2]),
        Lens(FOCAL, distortion=(-0.3,)),
        Lens(FOCAL, distortion=(0, 0, 0, 0, 0, -0.3)),
        Lens(FOCAL, distortion=FISHEYE[1], fisheye=True),
    ],
)
def test_projection_is_monotonic_outside_the_frame(lens):
    angles = np.linspace(0, 1.5, 200)
    points = lens.project_rays(np.stack([np.sin(angles), 0 * angles, np.cos(angles)], axis=-1))
    assert (np.diff(points[:, 0]) > 0).all()


def test_ray_behind_the_camera_projects_outside_the_frame():
    assert Lens(FOCAL).project_rays(np.array([0.5, 0, -0.8]))[0] > 1
