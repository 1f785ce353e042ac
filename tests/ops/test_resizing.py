import cv2
import jax
import numpy as np
import pytest

from jaxcam.ops.resizing import build_axis_filter, convert_to_luma, resize_plane, smooth_planes

pytestmark = pytest.mark.unoptimized

PLANE = np.random.default_rng(0).random((23, 31), np.float32)


@pytest.mark.parametrize(
    ("shape_hw", "method"),
    [
        ((9, 13), cv2.INTER_AREA),
        ((2, 2), cv2.INTER_AREA),
        ((23, 40), cv2.INTER_LANCZOS4),
        ((50, 31), cv2.INTER_LANCZOS4),
    ],
)
def test_resize_of_a_padded_plane_matches_opencv(shape_hw, method):
    padded = np.pad(PLANE, [(0, 3), (0, 0)], constant_values=9)
    filters = map(build_axis_filter, PLANE.shape, shape_hw, padded.shape)
    expected = cv2.resize(PLANE, shape_hw[::-1], interpolation=method)
    np.testing.assert_allclose(jax.jit(resize_plane)(padded, *filters), expected, atol=1e-4)


def test_smoothing_matches_opencv():
    expected = cv2.GaussianBlur(PLANE, (3, 3), 0, borderType=cv2.BORDER_REPLICATE)
    np.testing.assert_allclose(jax.jit(smooth_planes)(PLANE), expected, atol=1e-6)


def test_luma_matches_opencv():
    image = np.random.default_rng(0).integers(2**16, size=(5, 7, 4), dtype=np.uint16)
    expected = cv2.cvtColor(np.float32(image / 65535), cv2.COLOR_RGBA2GRAY)
    np.testing.assert_allclose(jax.jit(convert_to_luma)(image), expected, atol=1e-6)
