import jax
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from jaxcam.ops.textures import mirror_coordinates, pack_rgba, sample_rgba_texture

pytestmark = pytest.mark.unoptimized


def test_packed_rgba_lookup_matches_scipy():
    rng = np.random.default_rng(0)
    textures = rng.integers(0, 256, (3, 5, 7, 4), np.uint8)
    u, v = rng.uniform(-2, 9, (2, 100)).astype(np.float32)
    channels = jax.jit(sample_rgba_texture)(pack_rgba(textures), 1, u, v)
    for actual, plane in zip(channels, np.moveaxis(textures[1], -1, 0), strict=True):
        expected = map_coordinates(plane, [v, u], float, order=1, mode="nearest")
        np.testing.assert_allclose(actual, expected, atol=0.501)


def test_mirrored_coordinates_match_reflect_padding():
    mirrored = jax.jit(mirror_coordinates, static_argnums=1)(np.arange(-9.0, 14), 5)
    np.testing.assert_array_equal(mirrored, np.pad(np.arange(5), 9, "reflect"))
