import jax
import numpy as np
import pytest
from scipy.signal import correlate

from jaxcam.ops.residual_convs import apply_residual_convs

pytestmark = pytest.mark.unoptimized

RNG = np.random.default_rng(0)
LAYERS = [
    (RNG.normal(0, 0.2, (3, 3, 2, 2)).astype(np.float32), RNG.normal(size=2).astype(np.float32))
    for _ in range(2)
]


def compute_reference(images, layers):
    def apply_layers(x):
        for kernel, bias in layers:
            padded = np.pad(x, [(1, 1), (1, 1), (0, 0)])
            outputs = [correlate(padded, weights, "valid") for weights in np.moveaxis(kernel, 3, 0)]
            x = x + np.tanh(np.concatenate(outputs, axis=-1) + bias)
        return x

    return np.stack([apply_layers(image) for image in np.float64(images)])


@pytest.mark.parametrize(("platform", "height"), [("cpu", 1), ("cpu", 8), ("cpu", 7), ("cuda", 7)])
def test_residual_convs_match_scipy(select_platform, platform, height):
    select_platform(platform)
    x = RNG.normal(size=(2, height, 5, 2)).astype(np.float32)
    actual = jax.jit(lambda x: apply_residual_convs(jax.numpy.tanh, x, LAYERS))(x)
    np.testing.assert_allclose(actual, compute_reference(x, LAYERS), atol=2e-5)


def test_residual_convs_jvp_matches_finite_differences():
    primals = RNG.normal(size=(1, 6, 5, 2)).astype(np.float32), LAYERS
    tangents = jax.tree.map(lambda x: RNG.normal(size=x.shape).astype(np.float32), primals)
    function = jax.tree_util.Partial(apply_residual_convs, jax.numpy.tanh)
    actual = jax.jit(lambda: jax.jvp(function, primals, tangents)[1])()
    before, after = (
        compute_reference(*jax.tree.map(lambda x, t, s=s: x + s * np.float64(t), primals, tangents))
        for s in (-1e-6, 1e-6)
    )
    np.testing.assert_allclose(actual, (after - before) / 2e-6, atol=1e-4)
