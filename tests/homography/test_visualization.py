import numpy as np
import pytest

from jaxcam.homography.visualization import draw_attention, draw_mask, draw_overlay
from tests.homography.fakes import PERSPECTIVE, render_scene


def measure_saturation(drawing):
    return np.ptp(drawing[8:-8, 8:-8], axis=-1).mean()


@pytest.mark.parametrize("max_side", [60, 1280])
def test_overlay_is_grey_only_when_aligned_at_any_exposure(max_side):
    matrix = np.diag([2, 2, 1]) @ PERSPECTIVE
    a, b = render_scene(), render_scene(matrix, (128, 192), dtype=np.uint16) // 3
    assert measure_saturation(draw_overlay(a, b, matrix, max_side=max_side)) < 1.5
    assert measure_saturation(draw_overlay(a, b, np.diag([2, 2, 1]), max_side=max_side)) > 10


def test_mask_tints_only_outliers_red():
    a, mask = render_scene(channels=1), np.ones((64, 96), np.float32)
    mask[:, :30] = 0
    drawing = draw_mask(a, mask).astype(int)
    assert (drawing[:, 30:] == a[:, 30:]).all()
    assert (drawing[:, :30, 0] > drawing[:, :30, 1] + 100).all()


def test_attention_has_one_tile_per_token():
    attention = np.eye(8, dtype=np.float32).reshape(8, 2, 4) / 100
    drawing = draw_attention(np.zeros((20, 40, 1), np.uint8), attention)
    cells = drawing.reshape(2, 2, 10, 4, 4, 10, 3).mean(axis=(2, 5, 6))
    assert cells.transpose(0, 2, 1, 3).reshape(8, 8).argmax(axis=1).tolist() == list(range(8))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("shape", [(50, 200), (1, 300)])
def test_drawings_of_blank_images_are_rgb_within_max_side(shape, dtype, channels):
    a = np.zeros((*shape, channels), dtype)
    for drawing in (
        draw_overlay(a, a, PERSPECTIVE, max_side=100),
        draw_mask(a, np.zeros(shape, np.float32), max_side=100),
        draw_attention(a, np.zeros((8, 3, 4), np.float32), max_side=100),
    ):
        assert (drawing.dtype, drawing.shape[1:]) == (np.uint8, (100, 3))
