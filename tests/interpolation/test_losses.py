import itertools
from functools import partial

import jax
import numpy as np
import pytest

from jaxcam.interpolation.losses import texture_consistency_loss

pytestmark = pytest.mark.unoptimized


def compute_reference_loss(prediction, inputs, matching, patch, radius):
    """Returns the loss for alpha=1 and its gradient, by exhaustive search."""
    height, width, _ = prediction.shape
    patch_offsets, displacements = np.arange(patch) - patch // 2, range(-radius, radius + 1)

    def get_patch_indices(y, x):
        return np.ix_(
            np.clip(y + patch_offsets, 0, height - 1), np.clip(x + patch_offsets, 0, width - 1)
        )

    def compute_cost(a, b):
        if matching == "rgb":
            return ((a - b) ** 2).sum()
        return ((a >= a[patch // 2, patch // 2]) != (b >= b[patch // 2, patch // 2])).sum()

    value, gradient = 0.0, np.zeros(prediction.shape)
    for y, x in np.ndindex(height, width):
        query = prediction[get_patch_indices(y, x)]
        *_, n, dy, dx = min(
            (
                compute_cost(query, inputs[n][get_patch_indices(y + dy, x + dx)]),
                dy**2 + dx**2,
                n,
                dy,
                dx,
            )
            for n, dy, dx in itertools.product(range(len(inputs)), displacements, displacements)
            if 0 <= y + dy < height and 0 <= x + dx < width
        )
        error = query - inputs[n][get_patch_indices(y + dy, x + dx)]
        value += np.abs(error).sum()
        np.add.at(gradient, get_patch_indices(y, x), np.sign(error))
    return value / (prediction.size * patch**2), gradient / (prediction.size * patch**2)


def generate_quantized_array(seed, *shape):
    """Uses three levels, so that ties are common and sums of squares are exact."""
    return np.random.default_rng(seed).integers(0, 3, shape).astype(np.float32) / 4


@pytest.mark.parametrize("matching", ["census", "rgb"])
@pytest.mark.parametrize(("patch", "radius", "channels"), [(3, 3, 3), (5, 1, 1)])
def test_value_and_gradient_match_brute_force(matching, patch, radius, channels):
    prediction, inputs = (
        generate_quantized_array(0, 7, 9, channels),
        generate_quantized_array(1, 2, 7, 9, channels),
    )
    loss = partial(texture_consistency_loss, matching=matching, patch=patch, radius=radius)
    value, (gradient, input_gradient) = jax.jit(jax.value_and_grad(loss, (0, 1)))(
        prediction, inputs
    )
    expected, expected_gradient = compute_reference_loss(
        prediction, inputs, matching, patch, radius
    )
    np.testing.assert_allclose(value, 0.1 * expected, rtol=1e-5)
    np.testing.assert_allclose(gradient, 0.1 * expected_gradient, atol=1e-8)
    assert not input_gradient.any()


@pytest.mark.parametrize("matching", ["census", "rgb"])
def test_integer_batch_loss_is_the_mean_of_its_examples(matching):
    frames = np.random.default_rng(0).integers(0, 256, (3, 2, 6, 8, 3), np.uint8)
    options = {"matching": matching, "radius": 1, "alpha": 1.0}
    example_losses = jax.vmap(lambda p, i: texture_consistency_loss(p, i, **options), (0, 1))(
        frames[0] / 255, frames[1:] / 255
    )
    batch_loss = texture_consistency_loss(
        frames[0], [frames[1], frames[2] * np.uint16(257)], **options
    )
    np.testing.assert_allclose(batch_loss, example_losses.mean(), rtol=1e-5)


def test_stacked_inputs_match_the_list_along_the_given_axis():
    prediction, *inputs = np.random.default_rng(0).random((3, 2, 6, 8, 3), np.float32)
    loss = partial(texture_consistency_loss, radius=1)
    expected = loss(prediction, inputs)
    for axis in (0, -4):
        assert loss(prediction, np.stack(inputs, axis), axis=axis) == pytest.approx(expected)
    # With one frame for each of two examples, only the default layout fits.
    assert loss(prediction, inputs[0][:, None]) == pytest.approx(loss(prediction, inputs[:1]))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (np.zeros((2, 4, 4, 3)), {}, "N, H, W, C"),
        ([], {}, "one shape"),
        (np.zeros((2, 2, 4, 4, 3)), {}, "ambiguous"),
        (np.zeros((3, 2, 4, 4, 3)), {}, "axis=0"),
        (np.zeros((2, 2, 4, 4, 3)), {"axis": 2}, "axis=2 must precede"),
        (np.zeros((2, 1, 4, 4, 3)), {"matching": "sift"}, "sift"),
        (np.zeros((2, 1, 4, 4, 3)), {"matching": "rgb", "patch": 2}, "odd patch"),
    ],
)
def test_invalid_arguments_raise(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        texture_consistency_loss(np.zeros((2, 4, 4, 3)), inputs, **options)
