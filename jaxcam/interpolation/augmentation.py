"""Augments training examples, and renders the synthetic ones, on the device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxcam.interpolation.datasets import Examples
from jaxcam.synthetic.sprites import RandomSampler, render_caption, render_layered_frames

_CAPTION_PROBABILITY = 0.08
_MAX_NOISE = 2 / 255


def augment_example(
    example: Examples, key: Key[Array, ""]
) -> tuple[Float[Array, "3 side side 3"], Float[Array, "side side 2"]]:
    """Returns one example's frames, and its true motion if it is synthetic."""
    sampler, frames = RandomSampler(key), jnp.asarray(example.frames) / 255
    side = frames.shape[1]
    # Flips along y, x and the channels, then a transposition.
    for axis in (1, 2, 3):
        frames = jnp.where(sampler.sample_uniform() < 0.5, jnp.flip(frames, axis), frames)
    frames = jnp.where(sampler.sample_uniform() < 0.5, frames.swapaxes(1, 2), frames)
    if example.synthetic is None:
        return frames, jnp.zeros((side, side, 2))

    rendered, motion_xy = render_scene(sampler, key, frames, jnp.asarray(example.t))
    frames = add_caption(sampler, jnp.where(example.synthetic, rendered, frames))
    return jnp.round(255 * jnp.clip(frames, 0, 1)) / 255, motion_xy


def render_scene(
    sampler: RandomSampler,
    key: Key[Array, ""],
    textures: Float[Array, "3 side side 3"],
    t: Float[Array, ""],
) -> tuple[Float[Array, "3 side side 3"], Float[Array, "side side 2"]]:
    """Returns noisy frames at times 0 and 1, a clean one at `t`, and the motion on its grid."""
    times = jnp.array([0, 1, t])
    rendered, motion_xy = render_layered_frames(sampler, textures, times)
    fade_rate = 0.03 * sampler.sample_normal() * (sampler.sample_uniform() < 0.3)
    noise_scales = _MAX_NOISE * sampler.sample_uniform() ** 2 * jnp.array([1, 1, 0])
    noise = jax.random.normal(jax.random.fold_in(key, 1), rendered.shape)
    gains = 1 + fade_rate * times
    rendered = rendered * gains[:, None, None, None] + noise_scales[:, None, None, None] * noise
    return rendered, motion_xy


def add_caption(
    sampler: RandomSampler, frames: Float[Array, "k side side 3"]
) -> Float[Array, "k side side 3"]:
    """Draws one static caption on all frames, with probability `_CAPTION_PROBABILITY`."""
    alpha = render_caption(sampler, frames.shape[1])
    alpha *= sampler.sample_uniform() < _CAPTION_PROBABILITY
    return frames + alpha[..., None] * (jnp.clip(sampler.sample_colour(-0.5, 2.5), 0, 1) - frames)
