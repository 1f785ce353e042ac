import cv2
import jax
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from jaxcam.ops import mesh_nodes, warp_by_flow, warp_by_homography, warp_by_mesh
from tests.gradients import assert_gradients_match

pytestmark = pytest.mark.unoptimized

IMAGE = cv2.GaussianBlur(np.random.default_rng(1).random((37, 50, 3), np.float32), (0, 0), 1.5)
HOMOGRAPHY = np.float32([[0.9, 0.05, 2.3], [-0.04, 0.92, 3.1], [1e-3, -2e-3, 1]])


def sample_with_scipy(image, x, y):
    planes = np.moveaxis(image, -1, 0)
    return np.dstack([map_coordinates(plane, [y, x], order=1, mode="nearest") for plane in planes])


def test_warp_by_flow_matches_scipy():
    flows = np.random.default_rng(0).normal(0, 4, (2, 37, 50, 2)).astype(np.float32)
    y, x = np.mgrid[:37, :50]
    for warped, flow in zip(warp_by_flow(IMAGE, flows), flows, strict=True):
        np.testing.assert_allclose(
            warped, sample_with_scipy(IMAGE, x + flow[..., 0], y + flow[..., 1]), atol=1e-5
        )


@pytest.mark.parametrize("method", ["bilinear", "cubic"])
@pytest.mark.parametrize("border", ["edge", "zero", "reflect"])
def test_zero_flow_is_the_identity(method, border):
    image = np.random.default_rng(0).integers(0, 2**16, (9, 11, 3), np.uint16)
    warped = warp_by_flow(image, np.zeros((9, 11, 2)), method=method, border=border)
    np.testing.assert_array_equal(warped, image)


@pytest.mark.parametrize("scale", [1, -3, 1e-20, 1e20])
def test_homography_matches_opencv_at_any_matrix_scale(scale):
    expected = cv2.warpPerspective(IMAGE, HOMOGRAPHY, (61, 29), borderMode=cv2.BORDER_REPLICATE)
    result = warp_by_homography(IMAGE, scale * HOMOGRAPHY, shape=(29, 61))
    np.testing.assert_allclose(result, expected, atol=2e-3)


def test_homography_error_is_below_a_hundredth_of_a_pixel_at_4k():
    y, x = np.mgrid[:2160, :3840].astype(np.float32)
    matrix = np.array([[1.02, 0.03, -40], [-0.02, 0.99, 25], [4e-6, -7e-6, 1]])
    actual = np.asarray(warp_by_homography(np.dstack([x, y]), matrix))[200:-200:50, 200:-200:50]
    pixels = np.dstack([x, y])[200:-200:50, 200:-200:50].astype(float)
    np.testing.assert_allclose(
        actual, cv2.perspectiveTransform(pixels, np.linalg.inv(matrix)), atol=0.01
    )


def test_horizon_in_frame_gives_finite_values_and_gradients():
    matrix = np.float32([[1, 0, 0], [0, 1, 0], [1 / 16, 0, 1]])
    value, gradient = jax.jit(jax.value_and_grad(lambda m: warp_by_homography(IMAGE, m).sum()))(
        matrix
    )
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("step", [1, 7, 64])
def test_mesh_is_bilinear_between_nodes(step):
    nodes = step * np.dstack(np.mgrid[: mesh_nodes(37, step), : mesh_nodes(50, step)][::-1])
    mesh = (nodes + np.random.default_rng(0).normal(0, 2, nodes.shape)).astype(np.float32)
    y, x = np.mgrid[:37, :50] / step
    expected = sample_with_scipy(IMAGE, *np.moveaxis(sample_with_scipy(mesh, x, y), -1, 0))
    np.testing.assert_allclose(warp_by_mesh(IMAGE, mesh, step=step), expected, atol=1e-5)


def test_gradients_match_finite_differences():
    nodes = 16 * np.dstack(np.mgrid[:4, :5][::-1]).astype(np.float32)
    parameter_scale = np.float32([[0.02, 0.02, 1], [0.02, 0.02, 1], [4e-4, 4e-4, 0.02]])
    for warp, motion in [
        (lambda image, flow: warp_by_flow(image, flow, method="cubic"), np.zeros((37, 50, 2), "f")),
        (lambda image, mesh: warp_by_mesh(image, mesh, step=16, method="cubic"), nodes),
        (
            lambda image, m: warp_by_homography(image, m * parameter_scale, method="cubic"),
            HOMOGRAPHY / parameter_scale,
        ),
    ]:
        assert_gradients_match(warp, (IMAGE[..., :1], motion))


def test_wrong_motion_shape_raises_value_error():
    with pytest.raises(ValueError, match=r"flow that ends in \(37, 50, 2\)"):
        warp_by_flow(IMAGE, np.zeros((2, 37, 50)))
    with pytest.raises(ValueError, match=r"mesh that ends in \(6, 8, 2\)"):
        warp_by_mesh(IMAGE, np.zeros((5, 7, 2)), step=8)
    with pytest.raises(ValueError, match=r"matrix that ends in \(3, 3\)"):
        warp_by_homography(IMAGE, np.eye(2, 3))
