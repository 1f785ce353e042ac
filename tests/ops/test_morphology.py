import cv2
import jax
import numpy as np
import pytest

from jaxcam.ops.morphology import apply_closing

pytestmark = pytest.mark.unoptimized


def test_closing_matches_opencv():
    mask = np.random.default_rng(0).random((12, 15), np.float32)
    border = {"borderType": cv2.BORDER_CONSTANT, "borderValue": 0}
    expected = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8), **border)
    actual = jax.jit(apply_closing, static_argnums=1)(mask[None, ..., None], 5)
    np.testing.assert_array_equal(actual[0, ..., 0], expected)
