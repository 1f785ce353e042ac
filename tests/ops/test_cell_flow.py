from functools import partial

import cv2
import jax
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from jaxcam.ops.flow import cells
from jaxcam.synthetic.textures import generate_fractal_noise

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_patches_match_scipy_in_and_out_of_bounds(dtype):
    rng = np.random.default_rng(2)
    plane = rng.random((11, 14), np.float32)
    left, top = rng.uniform(-8, 18, (2, 200)).astype(dtype)
    y, x = np.mgrid[:4, :4][..., None]
    expected = map_coordinates(plane, [top + y, left + x], order=1, mode="nearest")
    actual = jax.jit(cells._sample_patches, static_argnums=3)(
        np.pad(plane, 4, "edge"), left, top, 4
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_cell_flow_recovers_a_shift_and_flags_textureless_cells():
    noise = generate_fractal_noise(np.random.default_rng(0), 45, 70)
    a = np.clip(0.5 + 0.12 * noise, 0, 1).astype(np.float32)
    a[14:26, 30:42] = 0.5
    shift = np.float32([[1, 0, 5.3], [0, 1, -2.6]])
    b = cv2.warpAffine(a, shift, (70, 45), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT) + 0.1
    flow = jax.device_get(jax.jit(partial(cells.estimate_cell_flow, cell_size=4))(a, b))
    assert flow.flow_xy.shape == (2, 12, 18)
    assert np.abs(flow.flow_xy[:, 2:-2, 2:-3] - shift[:, 2:, None]).mean() < 0.1
    assert flow.contrast[4, 8] < 1e-6
    assert flow.variance_xy[:, 4, 8].min() > 100 * np.median(flow.variance_xy)
