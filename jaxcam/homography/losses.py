"""HomoGAN's unsupervised losses, and a self-supervised loss for its masks.

A batch holds each pair in both directions: first every a to b, then every b to a.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Key

from jaxcam.homography.config import ShapeHW
from jaxcam.layers import concatenate_channels
from jaxcam.ops.grids import FeatureMap
from jaxcam.ops.morphology import apply_closing

Critic = Callable[[FeatureMap], Float[Array, "n"]]

_CLOSING_WINDOW_SIZE = 5
# Interpolated noise on this grid exceeds the threshold in about a quarter of the image.
_REGION_GRID_HW, _REGION_THRESHOLD = (4, 5), 0.6
_DISPLACEMENT_WIDTH_FRACTIONS = 0.004, 0.04


def swap_directions(x: Array) -> Array:
    """Returns, for each image of the batch, the entry of the other image of its pair."""
    return jnp.roll(x, len(x) // 2, axis=0)


def compute_alignment_loss(
    features: FeatureMap, other: FeatureMap, warped_other: FeatureMap, weights: FeatureMap
) -> Array:
    """Returns the triplet loss, summed over both directions.

    `features` should be closer to `warped_other` than to `other`, by a margin of 1.
    """
    triplet = jax.nn.relu(1 + abs(features - warped_other) - abs(features - other))
    return 2 * compute_weighted_means(triplet, weights).mean()


def compute_weighted_means(x: FeatureMap, weights: FeatureMap) -> Float[Array, "n"]:
    return (x * weights).sum(axis=(1, 2, 3)) / (weights.sum(axis=(1, 2, 3)) + 1e-6)


def intersect_masks(masks: FeatureMap, warped_other: FeatureMap) -> FeatureMap:
    """Multiplies each mask by the other image's warped mask, after a closing of both."""
    own, other = (apply_closing(mask, _CLOSING_WINDOW_SIZE) for mask in (masks, warped_other))
    return own * other


def reverse_gradient(x: Array, factor: float | Array) -> Array:
    """Returns `x`, with its gradient multiplied by `-factor`."""
    return lax.stop_gradient(x) - factor * (x - lax.stop_gradient(x))


def build_critic_inputs(
    features: FeatureMap, warped_features: FeatureMap, masks: FeatureMap
) -> tuple[FeatureMap, list[FeatureMap]]:
    """Returns the fake pairs and two batches of real pairs.

    A fake pair is two masked images. A real pair is an image and its own warp, which are coplanar.
    """
    fake = concatenate_channels(*jnp.split(masks * features, 2))
    return fake, jnp.split(concatenate_channels(features, warped_features), 2)


def compute_wasserstein_loss(critic: Critic, fake: FeatureMap, reals: list[FeatureMap]) -> Array:
    """Returns the critic's loss. The generator receives its reversed gradient."""
    return critic(fake).mean() - jax.vmap(critic)(jnp.stack(reals)).mean()


def compute_gradient_penalty(
    critic: Critic, fake: FeatureMap, reals: list[FeatureMap], fake_fractions: Float[Array, "2 n"]
) -> Array:
    """Returns WGAN-GP's penalty, at the blends of `fake` and each of `reals`."""

    def compute_penalties(real: FeatureMap, fractions: Array) -> Array:
        blend = lax.stop_gradient(real + fractions[:, None, None, None] * (fake - real))
        gradient = jax.grad(lambda x: critic(x).sum())(blend)
        return (jnp.sqrt((gradient**2).sum(axis=(1, 2, 3)) + 1e-12) - 1) ** 2

    return jax.vmap(compute_penalties)(jnp.stack(reals), fake_fractions).mean()


def sample_displacement(key: Key[Array, ""], shape_hw: ShapeHW) -> Float[Array, "h w 2"]:
    """Returns a flow that is one random vector inside random regions, and zero elsewhere."""
    region_key, angle_key, length_key = jax.random.split(key, 3)
    field = jax.image.resize(jax.random.normal(region_key, _REGION_GRID_HW), shape_hw, "cubic")
    angle = jax.random.uniform(angle_key, maxval=2 * np.pi)
    low, high = np.log(_DISPLACEMENT_WIDTH_FRACTIONS).tolist()
    length = shape_hw[1] * jnp.exp(jax.random.uniform(length_key, minval=low, maxval=high))
    vector = length * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
    return (field > _REGION_THRESHOLD)[..., None] * vector[None, None]


def compute_displacement_loss(
    logits: FeatureMap, displacement: FeatureMap, weights: FeatureMap
) -> Array:
    """Returns the cross-entropy of mask `logits` for a warp that had `displacement` added.

    A displaced pixel is known to be off the plane, and most others are on it. The paper's losses
    have no such negative examples, and are minimized by a mask of all ones.
    """
    labels = (displacement == 0).all(axis=-1, keepdims=True).astype(logits.dtype)
    return compute_weighted_means(
        optax.sigmoid_binary_cross_entropy(logits, labels), weights
    ).mean()
