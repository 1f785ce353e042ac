import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.ndimage import map_coordinates

from jaxcam.ops import deform_conv, deformable
from tests.gradients import assert_gradients_match

pytestmark = pytest.mark.unoptimized


def create_example(height, width, channels, groups, window=(3, 3), out=5):
    rng = np.random.default_rng(height)
    per_tap = height, width, groups, window[0] * window[1]
    shapes = (height, width, channels), (*per_tap, 2), per_tap, (*window, channels, out)
    x, offsets, gates, kernel = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return x, 2 * offsets, gates, kernel


def compute_reference(x, offsets, gates, kernel):
    rows, columns = np.indices(x.shape[:2])
    result = 0
    for tap, (i, j) in enumerate(np.ndindex(kernel.shape[:2])):
        for channel in range(x.shape[-1]):
            group = channel * gates.shape[2] // x.shape[-1]
            position_y = rows + i - kernel.shape[0] // 2 + offsets[:, :, group, tap, 1]
            position_x = columns + j - kernel.shape[1] // 2 + offsets[:, :, group, tap, 0]
            values = map_coordinates(
                x[..., channel], [position_y, position_x], order=1, mode="grid-constant"
            )
            result += np.multiply.outer(values * gates[:, :, group, tap], kernel[i, j, channel])
    return result


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def all_platforms(request, select_platform, monkeypatch):
    # Small enough that these examples need several bands, and the last is incomplete.
    monkeypatch.setattr(deformable, "_BAND_VALUES", 1500)
    select_platform(request.param)


@pytest.mark.usefixtures("all_platforms")
@pytest.mark.parametrize(
    "sizes", [(11, 7, 6, 2), (1, 1, 2, 1), (2, 9, 3, 3, (1, 5)), (7, 5, 4, 1, (5, 3))]
)
def test_deform_conv_matches_reference(sizes):
    arguments = create_example(*sizes)
    np.testing.assert_allclose(deform_conv(*arguments), compute_reference(*arguments), atol=1e-4)


@pytest.mark.usefixtures("all_platforms")
def test_gradients_match_finite_differences_at_fractional_and_zero_offsets():
    x, offsets, gates, kernel = create_example(11, 6, 4, 2)
    assert_gradients_match(deform_conv, (x, np.floor(offsets) + np.float32(0.4), gates, kernel))
    assert_gradients_match(deform_conv, (x, 0 * offsets, gates, kernel), step=2e-3, one_sided=True)


def test_zero_offsets_match_standard_convolution():
    x, offsets, gates, kernel = create_example(8, 9, 4, 2)
    batch = np.stack([x, -2 * x[::-1]])
    expected = lax.conv_general_dilated(
        batch, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    result = deform_conv(batch, 0 * offsets, np.ones_like(gates), kernel)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_non_finite_and_huge_offsets_sample_zeros():
    x, offsets, gates, kernel = create_example(5, 6, 4, 2)
    extreme_offsets = np.random.default_rng(0).choice(
        np.float32([np.nan, np.inf, -1e30, 3e9]), offsets.shape
    )
    assert not deform_conv(x, extreme_offsets, gates, kernel).any()


def test_bfloat16_features_keep_float32_positions():
    x, offsets, gates, kernel = create_example(2, 700, 4, 2)
    result = deform_conv(x.astype(jnp.bfloat16), offsets, gates, kernel)
    expected = compute_reference(x, offsets, gates, kernel)
    assert result.dtype == jnp.bfloat16
    assert np.linalg.norm(np.float32(result) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.usefixtures("all_platforms")
def test_vjp_residuals_exclude_the_samples():
    arguments = create_example(12, 10, 64, 1)
    residuals = jax.eval_shape(lambda *x: jax.tree.leaves(jax.vjp(deform_conv, *x)[1]), *arguments)
    residual_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in residuals)
    assert (
        residual_bytes
        < 2.1 * sum(argument.nbytes for argument in arguments)
        < 9 * arguments[0].nbytes
    )


def test_groups_must_divide_the_channels():
    with pytest.raises(ValueError, match="multiple of G"):
        deform_conv(*create_example(4, 4, 5, 2))
