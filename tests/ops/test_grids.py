import cv2
import jax
import numpy as np
import pytest

from jaxcam.ops import grids

pytestmark = pytest.mark.unoptimized

RNG = np.random.default_rng(0)
X = RNG.random((1, 6, 8, 3), np.float32)


def test_resizing_matches_opencv():
    np.testing.assert_allclose(
        grids.upsample_bilinear(X, 3)[0], cv2.resize(X[0], (24, 18)), atol=1e-5
    )
    expected = cv2.resize(X[0], (4, 3), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(grids.average_pool(X, 2)[0], expected, atol=1e-6)


def test_space_to_depth_uses_pixel_shuffle_order():
    np.testing.assert_array_equal(
        grids.space_to_depth(X)[..., 4 * 1 + 2 * 1 + 0], X[:, 1::2, ::2, 1]
    )
    np.testing.assert_array_equal(grids.depth_to_space(grids.space_to_depth(X)), X)


def test_splat_is_the_transpose_of_warp():
    other = np.pad(RNG.random((1, 4, 6, 3), np.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    offsets = RNG.normal(0, 2, (1, 6, 8, 2)).astype(np.float32)
    splatted = np.asarray(jax.jit(grids.splat_by_flow)(X, offsets))
    warped = np.asarray(jax.jit(grids.sample_at_offsets)(other, offsets))
    np.testing.assert_allclose((splatted * other).sum(), (X * warped).sum(), rtol=1e-5)
