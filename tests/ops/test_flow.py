import cv2
import jax
import numpy as np
import pytest

from jaxcam.ops import optical_flow
from jaxcam.synthetic.layers import render_flow_pair
from jaxcam.synthetic.textures import generate_fractal_noise

pytestmark = pytest.mark.unoptimized

HEIGHT, WIDTH = 101, 150
INTERIOR = np.s_[16:-16, 16:-16]


def generate_texture(seed):
    noise = generate_fractal_noise(np.random.default_rng(seed), HEIGHT, WIDTH)
    return np.clip(0.5 + 0.12 * noise, 0, 1).astype(np.float32)


def warp_affine(image, matrix):
    return cv2.warpAffine(image, matrix, (WIDTH, HEIGHT), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)


def compute_true_flow(matrix):
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    return np.stack([x, y, np.ones_like(x)], axis=-1) @ (matrix - np.eye(2, 3)).T


def compute_endpoint_error(flow, true_flow):
    return np.linalg.norm(np.asarray(flow) - true_flow, axis=-1)


@pytest.mark.parametrize(
    "matrix",
    [
        np.array([[1, 0, 0.3], [0, 1, -0.6]]),
        np.array([[1, 0, -13.5], [0, 1, 8.25]]),
        cv2.getRotationMatrix2D((75, 50), 3, 1.03),
    ],
)
@pytest.mark.parametrize("brightness_offset", [0, 0.1])
def test_affine_flow_is_recovered_despite_brightness_offset(matrix, brightness_offset):
    a = generate_texture(0)
    flow = optical_flow(
        a[..., None], warp_affine(a, matrix)[..., None] + np.float32(brightness_offset)
    )
    assert compute_endpoint_error(flow, compute_true_flow(matrix))[INTERIOR].mean() < 0.15


def test_foreground_and_background_flows_are_separated():
    a, b, patch = (
        generate_texture(0),
        np.roll(generate_texture(0), -2, axis=1),
        generate_texture(1)[:40, :48],
    )
    a[30:70, 50:98], b[33:73, 55:103] = patch, patch
    flow = np.asarray(optical_flow(a[..., None], b[..., None]))
    assert compute_endpoint_error(flow[38:62, 58:90], [5, 3]).mean() < 0.2
    assert compute_endpoint_error(flow[10:90, 10:38], [-2, 0]).mean() < 0.2


def test_batched_uint8_matches_unbatched_float():
    a = (255 * np.stack([generate_texture(2), generate_texture(3)])[..., None]).astype(np.uint8)
    b = np.roll(a, 3, axis=2)
    unbatched = [
        optical_flow(x / np.float32(255), y / np.float32(255)) for x, y in zip(a, b, strict=True)
    ]
    assert compute_endpoint_error(optical_flow(a, b), np.stack(unbatched)).mean() < 1e-3


@pytest.mark.parametrize("size", [(1, 1), (7, 60)])
def test_constant_images_have_zero_flow(size):
    blank = np.full((*size, 3), 77, np.uint8)
    np.testing.assert_allclose(optical_flow(blank, blank), np.zeros((*size, 2)), atol=1e-4)


@pytest.mark.parametrize("max_motion_px", [3, 12])
def test_endpoint_error_is_below_opencv_dis(max_motion_px):
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    total_error = dis_total_error = 0
    for seed in range(6):
        a, b, true_flow = render_flow_pair(seed, HEIGHT, WIDTH, max_motion_px=max_motion_px)
        a, b = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (a, b))
        flow = optical_flow(*(image[..., None] / np.float32(255) for image in (a, b)))
        total_error += compute_endpoint_error(flow, true_flow).mean()
        dis_total_error += compute_endpoint_error(dis.calc(a, b, None), true_flow).mean()
    assert total_error < dis_total_error


@pytest.mark.parametrize(("cell", "limit_px"), [(2, 0.05), (8, 0.2), (64, 0.2)])
def test_translation_is_recovered_at_each_cell_size(cell, limit_px):
    matrix, a = np.array([[1, 0, 4.3], [0, 1, -2.6]]), generate_texture(0)
    flow = optical_flow(a[..., None], warp_affine(a, matrix)[..., None], cell=cell)
    assert compute_endpoint_error(flow, compute_true_flow(matrix))[INTERIOR].mean() < limit_px


def test_image_gradient_predicts_the_flow_of_a_shift():
    a = cv2.GaussianBlur(generate_texture(0), (0, 0), 1.5)[:40, :48, None]
    a, b = a[:, 1:], 0.7 * a[:, 1:] + 0.3 * a[:, :-1]
    shift_direction = np.roll(a, 1, axis=1) - a
    gradient = jax.jit(jax.grad(lambda a, b: optical_flow(a, b)[8:-8, 8:-8, 0].mean(), 1))(a, b)
    assert np.vdot(gradient, shift_direction) == pytest.approx(1, abs=0.3)


def test_cuda_implementation_matches_cpu(select_platform):
    a = generate_texture(0)[:7, :60, None]
    b = np.roll(a, 2, axis=1)
    expected = optical_flow(a, b)
    select_platform("cuda")
    assert compute_endpoint_error(expected, [2, 0])[:, 8:-8].mean() < 0.2
    assert compute_endpoint_error(optical_flow(a, b), expected).max() < 1e-2


def test_different_shapes_raise_value_error():
    with pytest.raises(ValueError, match="one shape"):
        optical_flow(np.zeros((4, 4, 1)), np.zeros((4, 5, 1)))
