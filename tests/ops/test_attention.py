"""Window attention and its gradients, against `jax.nn.dot_product_attention`."""

import jax
import numpy as np
import pytest

from jaxcam.ops.attention import attend_in_windows

pytestmark = pytest.mark.unoptimized

REGIONS = np.array([[0, 0, 0, 0], [0, 1, 0, 1], [0, 1, 2, 2]])


def attend_by_reference(query, key, value, bias, regions):
    mask = (regions[:, :, None] == regions[:, None])[:, None]
    return jax.vmap(
        lambda q, k, v: jax.nn.dot_product_attention(q, k, v, bias[None], mask, scale=1)
    )(query, key, value)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_output_and_gradients_match_reference(select_platform, platform):
    select_platform(platform)
    rng = np.random.default_rng(0)
    *heads, cotangent = rng.standard_normal((4, 2, 3, 4, 2, 5), np.float32)
    bias = rng.standard_normal((2, 4, 4), np.float32)

    def compute_output_and_gradients(attend, *inputs):
        output, pullback = jax.vjp(lambda *x: attend(*x, REGIONS), *inputs)
        return output, *pullback(cotangent)

    actual, expected = (
        jax.jit(compute_output_and_gradients, static_argnums=0)(attend, *heads, bias)
        for attend in (attend_in_windows, attend_by_reference)
    )
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5)
