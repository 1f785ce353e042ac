"""The network's modules and losses, against the paper's parameter counts and NumPy."""

import cv2
import jax
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.homography import losses
from jaxcam.homography.attention import SwinBlock
from jaxcam.homography.bases import compute_flow, evaluate_bases, fit_matrices
from jaxcam.homography.model import ModelConfig, build_model

pytestmark = pytest.mark.unoptimized

SHAPE_HW = 48, 64
PIXELS = np.indices(SHAPE_HW)[::-1].reshape(2, -1).T.astype(float)


def test_parameter_counts_match_the_paper():
    params = jax.eval_shape(build_model(ModelConfig()).init_variables, jax.random.key(0))["params"]
    counts = {
        name: sum(x.size for x in jax.tree.leaves(subtree)) for name, subtree in params.items()
    }
    assert (counts.pop("masker"), counts.pop("critic")) == (20_352, 1_569_792)
    assert sum(counts.values()) == 2_111_853


def test_bases_match_qr_factorization():
    x, y = PIXELS.T
    one, zero = np.ones_like(x), np.zeros_like(x)
    fields = [(x, zero), (y, zero), (one, zero), (zero, x), (zero, y), (zero, one)]
    fields += [(x * x, x * y), (x * y, y * y)]
    q, r = np.linalg.qr(np.transpose(fields, (2, 1, 0)).reshape(-1, 8))
    expected = -q * np.sign(np.diag(r)) / abs(q).max(axis=0)
    jitted_flow = jax.jit(compute_flow, static_argnums=(1, 2))
    flows = np.asarray(jitted_flow(np.eye(8, dtype=np.float32), SHAPE_HW, 1))
    np.testing.assert_allclose(flows.reshape(8, -1).T, expected, atol=1e-4)
    coarse = np.asarray(jitted_flow(np.eye(8, dtype=np.float32), SHAPE_HW, 4))
    np.testing.assert_allclose(4 * coarse, flows[:, ::4, ::4], atol=1e-4)


def test_least_squares_basis_weights_recover_the_homography():
    matrix = np.array([[1.02, 0.03, -1.5], [-0.02, 0.99, 2], [2e-4, -3e-4, 1]])
    mapped = cv2.perspectiveTransform(PIXELS[None], matrix)[0]
    weights = np.linalg.lstsq(
        evaluate_bases(PIXELS, SHAPE_HW).reshape(-1, 8), (mapped - PIXELS).ravel()
    )[0]
    actual = np.float64(
        jax.jit(fit_matrices, static_argnums=1)(np.float32(weights[None]), SHAPE_HW)
    )[0]
    assert abs(cv2.perspectiveTransform(PIXELS[None], actual)[0] - mapped).max() < 0.01


@pytest.mark.parametrize(
    ("is_shifted", "cell", "receptive_field"),
    [(False, 1, slice(0, 4)), (True, 3, slice(2, 6)), (True, 0, slice(0, 2))],
)
def test_window_attention_does_not_wrap_around(is_shifted, cell, receptive_field):
    block, x = SwinBlock(2, 4, is_shifted), np.random.default_rng(0).normal(size=(1, 8, 8, 4))
    params = jax.jit(block.init)(jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda x: block.apply(params, x)[0, cell, cell].sum()))(x)
    expected = np.zeros((8, 8), bool)
    expected[receptive_field, receptive_field] = True
    np.testing.assert_array_equal(np.abs(gradient)[0].sum(-1) > 1e-20, expected)


def test_triplet_loss_matches_worked_example():
    features, other, warped, weight = np.float32([[0, 0, 0], [3, 1, 0], [1, 0.5, 2], [1, 3, 0]])
    maps = (x.reshape(1, 1, 3, 1) for x in (features, other, warped, weight))
    assert losses.compute_alignment_loss(*maps) == pytest.approx(2 * (0 + 3 * 0.5) / 4)


def test_gradient_reversal_keeps_the_value_and_negates_the_gradient():
    value, gradient = jax.value_and_grad(lambda x: losses.reverse_gradient(x, 0.5) ** 2)(3.0)
    assert (value, gradient) == (9, -3)


def test_gradient_penalty_of_a_linear_critic():
    def score_pairs(x):
        return 1.5 * x.sum(axis=(1, 2, 3))

    fake, reals = np.zeros((3, 2, 1, 2), np.float32), [np.ones((3, 2, 1, 2), np.float32)] * 2
    assert losses.compute_gradient_penalty(
        score_pairs, fake, reals, np.full((2, 3), 0.3)
    ) == pytest.approx(4)
    assert losses.compute_wasserstein_loss(score_pairs, fake, reals) == pytest.approx(-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"width": 500}, "multiples"), ({"heads": (5, 3, 3)}, "divide"), ({"depths": ()}, "lists")],
)
def test_invalid_config_raises(overrides, message):
    with pytest.raises(JaxcamError, match=message):
        ModelConfig(**overrides)


def test_displacement_loss_labels_exactly_the_displaced_pixels():
    keys = jax.random.split(jax.random.key(0), 64)
    sample = jax.jit(jax.vmap(lambda key: losses.sample_displacement(key, SHAPE_HW)))
    lengths = np.linalg.norm(displacement := np.asarray(sample(keys)), axis=-1, keepdims=True)
    assert 0.15 < (lengths > 0).mean() < 0.35
    assert 0.25 < lengths[lengths > 0].min() < lengths.max() < 2.6
    compute_loss, weights = jax.jit(losses.compute_displacement_loss), np.ones_like(lengths)
    assert compute_loss(np.where(lengths > 0, -10.0, 10.0), displacement, weights) < 1e-4
    # A mask of all ones is wrong by its logit on every displaced pixel.
    all_ones_loss = compute_loss(10 * weights, displacement, weights)
    assert all_ones_loss == pytest.approx(10 * (lengths > 0).mean(), abs=1e-3)
