"""Random scenes for autofocus: a background and three subjects that move in depth and laterally."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxcam.focus.config import FPS
from jaxcam.focus.sampler import ArraySampler
from jaxcam.focus.sharpness import WHOLE_FRAME

# The lens positions of Abuolaim et al.'s focal stacks.
DIOPTRES = 0.2 * np.arange(1, 51, dtype=np.float32)
LAYER_COUNT = 4
_FRAMES_PER_EVENT = 128
_LOW_LIGHT_PROBABILITY = 0.2
# The dioptre ranges of the first three layers, as fractions of the scene's nearest position.
_DIOPTRE_FRACTIONS = (0.03, 0.45), (0.1, 0.8), (0.15, 1.0)


class Scene(NamedTuple):
    """Layers are back to front: the background, a second subject, the face, a passer-by."""

    dioptres: Float[Array, "t layers"]
    boxes: Float[Array, "t layers 4"]
    contrast: Float[Array, "layers"]
    brightness: Float[Array, "t"]
    face_box: Float[Array, "t 4"]
    """The whole frame while the detector finds no face."""
    blur_px_per_dioptre: Float[Array, ""]
    """The circle of confusion's diameter per dioptre of defocus."""
    noise_std: Float[Array, ""]
    """The sensor's noise, as a fraction of the white level."""


def sample_scene(key: Key[Array, ""], frame_count: int) -> Scene:
    sampler, times = ArraySampler(key), np.arange(frame_count, dtype=np.float32)[:, None]
    uniform, event_count = sampler.sample_uniform, -(-frame_count // _FRAMES_PER_EVENT)
    keyframe_count = event_count + 1

    def sample_ramps(
        keyframes: Array, min_frames: float, max_frames: float, probability: float
    ) -> Array:
        """Holds each of `keyframes`, and with `probability` ramps linearly to the next."""
        starts = _FRAMES_PER_EVENT * (np.arange(event_count) + uniform(0, 1, event_count))
        durations = sampler.sample_log_uniform(min_frames, max_frames, 1, event_count)
        progress = jnp.clip((times - starts[None]) / durations, 0, 1)
        # A skipped ramp leaves the value unchanged, and overlapping ramps blend.
        progress *= sampler.sample_bernoulli(probability, 1, event_count)
        values = jnp.broadcast_to(keyframes[0], (frame_count, *keyframes.shape[1:]))
        for event in range(event_count):
            weights = progress[:, event].reshape(-1, *[1] * (keyframes.ndim - 1))
            values += weights * (keyframes[event + 1][None] - values)
        return values

    def sample_intervals(min_frames: float, max_frames: float, probability: float) -> Array:
        """Returns a phase that rises from 0 to 1 within random intervals, and is 0 elsewhere."""
        starts = _FRAMES_PER_EVENT * (np.arange(event_count) + uniform(0, 0.8, event_count))
        phase = (times - starts[None]) / uniform(min_frames, max_frames, 1, event_count)
        is_active = (
            (phase > 0) & (phase < 1) & sampler.sample_bernoulli(probability, 1, event_count)
        )
        return jnp.where(is_active, phase, 0).max(axis=1)

    nearest, layer_dioptres = uniform(1.5, 9.5), []
    for layer, fractions in enumerate(_DIOPTRE_FRACTIONS):
        distances_m = 1 / jnp.maximum(nearest * uniform(*fractions, keyframe_count), 0.2)
        layer_dioptres.append(1 / sample_ramps(distances_m, 1, 120, 0.4 + 0.15 * layer))
    layer_dioptres.append(jnp.full(frame_count, nearest * uniform(0.7, 1.05)))
    # The cumulative maximum preserves the layers' depth order.
    dioptres = jax.lax.cummax(jnp.stack(layer_dioptres, axis=1), axis=1)

    shake_hz, shake_phases = uniform(0.5, 5, 1, 2), uniform(0, 7, 1, 2)
    shake_xy = uniform(0, 0.012) * jnp.sin(2 * np.pi / FPS * shake_hz * times + shake_phases)
    pan_xy = sample_ramps(uniform(-0.22, 0.22, keyframe_count, 2), 10, 60, 0.35)
    camera_xy = (pan_xy + shake_xy)[:, None]
    subjects_xy = sample_ramps(uniform(0.25, 0.75, keyframe_count, 2, 2), 15, 120, 0.4)
    passer_by_x = 2 * sample_intervals(8, 45, 0.2) - 0.5
    passer_by_xy = jnp.stack([passer_by_x, jnp.full(frame_count, 0.5)], axis=-1)[:, None]
    centres = jnp.concatenate([0.5 + camera_xy, subjects_xy + camera_xy, passer_by_xy], axis=1)
    half_sizes = jnp.vstack([jnp.ones((1, 2)), uniform(0.1, 0.3, 2, 2), np.array([[0.2, 0.6]])])

    face_box = _build_boxes(centres[:, 2], 0.6 * half_sizes[None, 2])
    face_box = jnp.clip(face_box, np.array([[0, 0, 0.1, 0.1]]), np.array([[0.9, 0.9, 1, 1]]))
    contrast_scales = np.array([0.75, 1, 1, 1], np.float32)
    return Scene(
        dioptres=dioptres,
        boxes=_build_boxes(centres, half_sizes[None]),
        contrast=sampler.sample_log_uniform(0.1, 0.2, LAYER_COUNT) * contrast_scales,
        brightness=sample_ramps(uniform(0.6, 1, keyframe_count), 3, 60, 0.2),
        face_box=jnp.where(sample_intervals(3, 25, 0.3)[:, None] > 0, WHOLE_FRAME[None], face_box),
        blur_px_per_dioptre=sampler.sample_log_uniform(2, 10),
        noise_std=jnp.where(
            sampler.sample_bernoulli(_LOW_LIGHT_PROBABILITY),
            uniform(0.02, 0.05),
            uniform(0.002, 0.008),
        ),
    )


def add_refocuses(key: Key[Array, ""], scene: Scene, max_count: int) -> Scene:
    """Adds up to `max_count` step changes to the dioptres of all layers."""
    sampler, frame_count = ArraySampler(key), len(scene.brightness)
    jitter = sampler.sample_uniform(0.1, 0.9, max_count)
    start_frames = frame_count * (np.arange(max_count) + jitter) / max_count
    is_enabled = sampler.sample_bernoulli(sampler.sample_uniform(0.2, 1.2), 1, max_count)
    has_started = (np.arange(frame_count)[:, None] > start_frames[None]) & is_enabled
    shift_indices = (has_started * np.arange(1, max_count + 1)[None]).max(axis=1)
    shifts = sampler.sample_log_uniform(0.5, 9) * sampler.sample_uniform(0, 1, max_count + 1)
    # The scale keeps every layer within the lens's range.
    scale = 1 - shifts.max() / DIOPTRES[-1]
    dioptres = scale * scene.dioptres + shifts[shift_indices, None]
    return scene._replace(dioptres=jnp.maximum(dioptres, DIOPTRES[0]))


def _build_boxes(centres: Array, half_sizes: Array) -> Array:
    return jnp.concatenate([centres - half_sizes, centres + half_sizes], axis=-1)
