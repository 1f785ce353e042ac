import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jaxcam.ops import lstm
from tests.gradients import assert_gradients_match

pytestmark = pytest.mark.unoptimized


def create_arguments(batch, steps, features, directions, units):
    rng = np.random.default_rng(steps)
    shapes = (
        (*batch, steps, features),
        (directions, features, 4 * units),
        (directions, units, 4 * units),
        (directions, 4 * units),
    )
    return [rng.normal(0, 0.6, shape).astype(np.float32) for shape in shapes]


def run_reference_lstm(x, input_kernel, hidden_kernel, bias):
    hidden = cell = np.zeros((*x.shape[:-2], len(hidden_kernel)))
    outputs = []
    for inputs in np.moveaxis(x, -2, 0):
        i, f, g, o = np.split(inputs @ input_kernel + hidden @ hidden_kernel + bias, 4, axis=-1)
        cell = expit(f) * cell + expit(i) * np.tanh(g)
        hidden = expit(o) * np.tanh(cell)
        outputs.append(hidden)
    return np.stack(outputs, axis=-2)


@pytest.mark.parametrize(
    "sizes", [((), 20, 1, 2, 32), ((3, 2), 7, 9, 2, 5), ((5,), 1, 3, 1, 4), ((1301,), 4, 2, 2, 32)]
)
def test_lstm_matches_reference(sizes):
    x, *weights = create_arguments(*sizes)
    outputs_by_direction = [
        run_reference_lstm(x[..., :: 1 - 2 * direction, :], *layer)
        for direction, layer in enumerate(zip(*weights, strict=True))
    ]
    aligned_outputs = [
        outputs[..., :: 1 - 2 * direction, :]
        for direction, outputs in enumerate(outputs_by_direction)
    ]
    np.testing.assert_allclose(lstm(x, *weights), np.concatenate(aligned_outputs, -1), atol=2e-5)
    final = np.concatenate(outputs_by_direction, -1)[..., -1, :]
    np.testing.assert_allclose(lstm(x, *weights, final_only=True), final, atol=2e-5)


@pytest.mark.parametrize(("features", "final_only"), [(1, True), (6, False)])
def test_gradients_match_finite_differences(features, final_only):
    arguments = create_arguments((3,), 6, features, 2, 4)
    assert_gradients_match(lambda *arrays: lstm(*arrays, final_only=final_only), arguments)


def test_bfloat16_matches_float32():
    x, *weights = create_arguments((8,), 20, 6, 2, 8)
    result = lstm(x.astype(jnp.bfloat16), *weights)
    assert result.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(result), lstm(x, *weights), atol=0.03)


def test_mismatched_weight_shapes_raise():
    x, *weights = create_arguments((), 5, 3, 2, 4)
    with pytest.raises(ValueError, match=r"got \(5, 2\), \(2, 3, 16\)"):
        lstm(x[:, :2], *weights)
