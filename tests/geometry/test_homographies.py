import cv2
import numpy as np
import pytest

from jaxcam.geometry.homographies import (
    build_resize_matrix,
    fit_homography,
    project_points,
    solve_positive_definite,
)

pytestmark = pytest.mark.unoptimized

MATRIX = np.array([[1.1, 0.2, -0.1], [-0.05, 0.9, 0.3], [0.1, -0.2, 1]])
POINTS = np.random.default_rng(0).uniform(-1, 1, (30, 2))


def test_projection_matches_opencv_and_fit_recovers_the_matrix():
    mapped = cv2.perspectiveTransform(POINTS[None], MATRIX)[0]
    np.testing.assert_allclose(np.transpose(project_points(MATRIX, *POINTS.T)), mapped, atol=1e-6)
    np.testing.assert_allclose(fit_homography(POINTS, mapped), MATRIX, atol=1e-5)


def test_resize_matrix_matches_opencv():
    columns = np.indices((10, 20), np.float32)[1]
    source_x = cv2.resize(columns, (50, 10))[0, 5:45]
    np.testing.assert_allclose(
        build_resize_matrix((10, 20), (10, 50))[0] @ [source_x[0], 0, 1], 5, atol=1e-5
    )


def test_solve_positive_definite_matches_numpy():
    factors, right_hand_sides = np.split(
        np.random.default_rng(0).normal(size=(3, 8, 22)), [20], axis=-1
    )
    matrices = factors @ factors.mT
    np.testing.assert_allclose(
        solve_positive_definite(matrices, right_hand_sides),
        np.linalg.solve(matrices, right_hand_sides),
        atol=1e-5,
    )
