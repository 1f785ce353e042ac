import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from jaxcam.ops import conv3d, convolution
from tests.gradients import assert_gradients_match

pytestmark = pytest.mark.unoptimized


def compute_reference(x, kernel, strides, dilation, padding):
    extent = (np.array(kernel.shape[:3]) - 1) * dilation + 1
    if padding == "SAME":
        sizes = np.array(x.shape[1:4])
        total_padding = np.maximum((-(-sizes // strides) - 1) * strides + extent - sizes, 0)
        padding = np.stack([total_padding // 2, total_padding - total_padding // 2], axis=1)
    padded = x if isinstance(padding, str) else np.pad(x, [(0, 0), *padding, (0, 0)])
    windows = sliding_window_view(padded.astype(float), tuple(extent), (1, 2, 3))
    output_slices, kernel_slices = (
        [slice(None, None, step) for step in steps] for steps in (strides, dilation)
    )
    return np.einsum(
        "bthwcijk,ijkco->bthwo",
        windows[:, *output_slices, :, *kernel_slices],
        kernel,
        optimize=True,
    )


def create_example(seed):
    """Returns random shapes and options. Even seeds select Winograd's method."""
    rng = np.random.default_rng(seed)
    taps, strides, dilation = rng.integers(1, 4, (3, 3)).tolist()
    channels, out = rng.integers(1, 6, 2)
    if seed % 2 == 0:
        taps[0], strides[0], channels, out = 3, 1, channels + 31, out + 31
    sizes = (np.array(taps) - 1) * dilation + rng.integers(1, (10, 40, 6))
    explicit = tuple(map(tuple, rng.integers(0, 4, (3, 2)).tolist()))
    x = rng.standard_normal((rng.integers(1, 4), *sizes, channels), np.float32)
    kernel = rng.standard_normal((*taps, channels, out), np.float32)
    padding = ["SAME", "VALID", explicit][seed % 3]
    return x, kernel, {"strides": tuple(strides), "dilation": tuple(dilation), "padding": padding}


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(convolution, "_BAND_VALUES", 4000)


def assert_matches_reference(seed):
    x, kernel, options = create_example(seed)
    expected = compute_reference(x, kernel, **options)
    np.testing.assert_allclose(conv3d(x, kernel, **options), expected, atol=2e-5 * expected.std())


@pytest.mark.parametrize("seed", range(24))
def test_conv3d_matches_reference(seed):
    assert_matches_reference(seed)


def test_conv3d_cuda_matches_reference(select_platform):
    select_platform("cuda")
    for seed in range(3):
        assert_matches_reference(seed)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_gradients_match_finite_differences(seed):
    x, kernel, options = create_example(seed)
    assert_gradients_match(
        lambda *arguments: conv3d(*arguments, **options), (x, kernel), step=1, rtol=1e-4
    )


def test_defaults_preserve_shape_and_dtype_without_batch_axis():
    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal((5, 6, 7, 32)), rng.standard_normal((3, 3, 3, 32, 32))
    result = conv3d(jnp.asarray(x, jnp.bfloat16), kernel)
    expected = compute_reference(x[None], kernel, (1, 1, 1), (1, 1, 1), "SAME")[0]
    assert result.dtype == jnp.bfloat16
    assert np.linalg.norm(np.float32(result) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": 0}, "strides must be"),
        ({"dilation": (1, 2)}, "dilation must be"),
        ({"padding": ((1, 1),)}, "three pairs"),
        ({"padding": "VALID"}, "kernel spans"),
    ],
)
def test_invalid_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        conv3d(np.zeros((1, 2, 4, 4, 1)), np.zeros((3, 3, 3, 1, 1)), **options)
