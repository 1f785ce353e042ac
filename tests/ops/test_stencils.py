import cv2
import jax
import numpy as np
import pytest

from jaxcam.ops.stencils import blur_binomial, upsample_planes

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize("factor", [1, 2, 8])
def test_upsampling_matches_opencv(factor):
    planes = np.random.default_rng(0).random((2, 5, 7), np.float32)
    shape = 5 * factor - factor // 2, 7 * factor
    expected = [cv2.resize(plane, None, None, factor, factor)[: shape[0]] for plane in planes]
    result = jax.jit(upsample_planes, static_argnums=(1, 2))(planes, factor, shape)
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("stride", [1, 2])
def test_blur_matches_opencv(stride):
    image, taps = np.random.default_rng(0).random((9, 12), np.float32), np.float32([1, 3, 3, 1]) / 8
    expected = cv2.sepFilter2D(image, -1, taps, taps, None, (1, 1), 0, cv2.BORDER_REPLICATE)
    np.testing.assert_allclose(
        blur_binomial(image, stride=stride), expected[::stride, ::stride], atol=1e-6
    )
