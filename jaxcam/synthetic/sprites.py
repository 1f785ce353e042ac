"""Layers that translate, rotate and deform over one another, rendered on the device."""

from collections.abc import Sequence
from copy import copy

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Key

from jaxcam.ops.taps import sum_terms
from jaxcam.ops.textures import sample_mirrored_texture

Points = Sequence[Float[Array, "t h w"]]
"""x and y. They are separate arrays, because XLA vectorizes a stacked pair badly on a CPU."""

_CUTOUT_COUNT = 4
_MIN_MOTION_PX, _MAX_MOTION_FRACTION = 1.5, 0.22
_WAVE_COUNT = 5
_POOL_SIZE = 512
# A layer draws its geometry, then its coverage unless it is the background, then its tint.
_GEOMETRY_DRAWS, _COVERAGE_DRAWS, _TINT_DRAWS = 14 + 6 * _WAVE_COUNT, 4 + 6 * _WAVE_COUNT, 3


class RandomSampler:
    """Scalar draws from one pool per `key`, because hundreds of PRNG calls compile slowly."""

    def __init__(self, key: Key[Array, ""]) -> None:
        self._uniforms = jax.random.uniform(key, (_POOL_SIZE,), minval=1e-4, maxval=1 - 1e-4)
        self._normals = jax.scipy.special.ndtri(self._uniforms)
        self._draw_count = 0

    def sample_uniform(self, low: float = 0, high: float = 1) -> Array:
        return low + (high - low) * self._read_draws(self._uniforms, 1)[0]

    def sample_log_uniform(self, low: float, high: float) -> Array:
        return low * (high / low) ** self.sample_uniform()

    def sample_normal(self) -> Array:
        return self._read_draws(self._normals, 1)[0]

    def sample_vector(self) -> Float[Array, "2"]:
        """Returns a normally distributed 2D vector with an RMS length of 1."""
        return self._read_draws(self._normals, 2) / 2**0.5

    def sample_colour(self, low: float, high: float) -> Float[Array, "1 1 1 3"]:
        return low + (high - low) * self._read_draws(self._uniforms, 3)[None, None, None]

    def slice_draws(self, offset: Array, count: int) -> "RandomSampler":
        """Returns a sampler of `count` draws that starts `offset` ahead. This one is unchanged."""
        sampler = copy(self)
        sampler._uniforms, sampler._normals = (
            lax.dynamic_slice_in_dim(pool, self._draw_count + offset, count)
            for pool in (self._uniforms, self._normals)
        )
        sampler._draw_count = 0
        return sampler

    def skip_draws(self, count: int) -> None:
        self._draw_count += count

    def _read_draws(self, pool: Array, count: int) -> Array:
        self._draw_count += count
        # Unlike indexing, this raises an error past the end of the pool.
        return lax.slice_in_dim(pool, self._draw_count - count, self._draw_count)


def render_layered_frames(
    sampler: RandomSampler, textures: Float[Array, "k side side 3"], times: Float[Array, "t"]
) -> tuple[Float[Array, "t side side 3"], Float[Array, "side side 2"]]:
    """Renders a background and four cut-outs, which use `textures` in turn.

    Returns the frames at `times`, and the motion from time 0 to 1 of the last frame's pixels.
    """
    side, times = textures.shape[1], times[:, None, None]
    motion_px = sampler.sample_log_uniform(_MIN_MOTION_PX, _MAX_MOTION_FRACTION * side)
    is_panning = sampler.sample_uniform() < 0.7
    pan_xy = sampler.sample_vector() * motion_px / 2 * is_panning

    def blend_layer(buffers: tuple[Array, Points], index: Array) -> tuple[tuple, None]:
        (frames, motion_xy), is_cutout = buffers, index > 0
        offset = index * (_GEOMETRY_DRAWS + _TINT_DRAWS) + is_cutout * (index - 1) * _COVERAGE_DRAWS
        geometry_sampler = sampler.slice_draws(offset, _GEOMETRY_DRAWS)
        offset += _GEOMETRY_DRAWS
        coverage_sampler = sampler.slice_draws(offset, _COVERAGE_DRAWS)
        tint_sampler = sampler.slice_draws(offset + is_cutout * _COVERAGE_DRAWS, _TINT_DRAWS)

        max_speed = motion_px * jnp.where(is_cutout, 1, 0.3 * is_panning)
        layer_xy, layer_motion_xy = _sample_motion(geometry_sampler, max_speed, pan_xy, side, times)
        texture_uv = _sample_texture_coordinates(geometry_sampler, layer_xy, side)
        coverage = lax.cond(
            is_cutout,
            lambda: _sample_coverage(coverage_sampler, layer_xy, side),
            lambda: jnp.ones_like(layer_xy[0]),
        )
        colours = sample_mirrored_texture(jnp.asarray(textures)[index % len(textures)], *texture_uv)
        frames += coverage[..., None] * (colours * tint_sampler.sample_colour(0.75, 1.2) - frames)
        motion_xy = [
            jnp.where(coverage[-1] > 0.5, front[-1], back)
            for front, back in zip(layer_motion_xy, motion_xy, strict=True)
        ]
        return (frames, motion_xy), None

    buffers = jnp.zeros((len(times), side, side, 3)), [jnp.zeros((side, side))] * 2
    (frames, motion_xy), _ = lax.scan(blend_layer, buffers, jnp.arange(1 + _CUTOUT_COUNT))
    sampler.skip_draws(
        (1 + _CUTOUT_COUNT) * (_GEOMETRY_DRAWS + _TINT_DRAWS) + _CUTOUT_COUNT * _COVERAGE_DRAWS
    )
    return frames, jnp.stack(motion_xy, axis=-1)


def render_caption(sampler: RandomSampler, side: int) -> Float[Array, "1 side side"]:
    """Returns the coverage of thin strokes in a random box, which resemble a line of text."""
    x, y = pixels_xy = _build_pixel_grid(side)
    in_box = abs(x / side - sampler.sample_uniform()) < sampler.sample_uniform(0.1, 0.5)
    in_box &= abs(y / side - sampler.sample_uniform()) < sampler.sample_uniform(0.02, 0.1)
    noise = _sample_wave_noise(sampler, pixels_xy, sampler.sample_log_uniform(1.5, 5))
    return in_box * jnp.clip(2 - 4 * abs(noise), 0, 1)


def _sample_motion(
    sampler: RandomSampler, max_speed: Array, pan_xy: Array, side: int, times: Array
) -> tuple[Points, Points]:
    """Returns each pixel's coordinates in a moving layer, and its motion from time 0 to 1."""
    speed = max_speed * sampler.sample_uniform()
    velocity = pan_xy + speed * sampler.sample_vector()
    curvature = 0.05 * _compute_norm(velocity) * sampler.sample_vector()
    curvature *= sampler.sample_uniform() < 0.5
    centre = side / 2 + sampler.sample_vector() * side / 3
    x, y = rigid_xy = [
        pixels - centre[axis] - times * (velocity[axis] + curvature[axis] * (times - 1))
        for axis, pixels in enumerate(_build_pixel_grid(side))
    ]
    # The affine deformation and the ripple are each smaller than the translation.
    x_slopes, y_slopes = sampler.sample_vector(), sampler.sample_vector()
    amplitude = speed + _compute_norm(pan_xy) / 3
    layer_xy, motion_xy = [], []
    for axis in (0, 1):
        affine = (x_slopes[axis] * x + y_slopes[axis] * y) / side
        ripple = _sample_wave_noise(sampler, rigid_xy, side / 6)
        deformation = amplitude * (affine / 2 + ripple / 16)
        layer_xy.append(rigid_xy[axis] - times * deformation)
        motion_xy.append(velocity[axis] + deformation)
    return layer_xy, motion_xy


def _sample_texture_coordinates(sampler: RandomSampler, layer_xy: Points, side: int) -> Points:
    """Applies a random zoom and rotation about the texture's centre."""
    zoom, angle = sampler.sample_log_uniform(0.7, 1.7), sampler.sample_uniform(0, 2 * jnp.pi)
    (x, y), cosine, sine = layer_xy, zoom * jnp.cos(angle), zoom * jnp.sin(angle)
    return cosine * x - sine * y + side / 2, sine * x + cosine * y + side / 2


def _sample_coverage(sampler: RandomSampler, layer_xy: Points, side: int) -> Array:
    """Returns the alpha of a blob of random size and edge softness. One in four has holes."""
    radius = side * sampler.sample_log_uniform(0.03, 0.45)
    hole_spacing = sampler.sample_log_uniform(4, 20)
    outline = radius * (1 + 0.3 * _sample_wave_noise(sampler, layer_xy, radius / 1.5))
    inset_px = outline - _compute_norm(layer_xy)
    strand_px = hole_spacing * (0.45 - abs(_sample_wave_noise(sampler, layer_xy, hole_spacing)))
    has_holes = sampler.sample_uniform() < 0.25
    inset_px = jnp.where(has_holes, jnp.minimum(inset_px, strand_px), inset_px)
    return jnp.clip(0.5 + inset_px / sampler.sample_log_uniform(1, 5), 0, 1)


def _sample_wave_noise(sampler: RandomSampler, points_xy: Points, scale: Array | float) -> Array:
    """Returns smooth noise with a variance of about 1 and a correlation length of `scale`."""
    x, y = (coordinate * (1 / (2 * jnp.pi * scale)) for coordinate in points_xy)

    def sample_wave() -> Array:
        """Piecewise parabolic, because a sine takes many times as long on a CPU."""
        frequency_x, frequency_y = sampler.sample_normal(), sampler.sample_normal()
        cycles = frequency_x * x + frequency_y * y + sampler.sample_uniform()
        phase = cycles - jnp.floor(cycles) - 0.5
        return 16 * phase * (0.5 - abs(phase))

    return sum_terms([sample_wave() for _ in range(_WAVE_COUNT)]) * (2 / _WAVE_COUNT) ** 0.5


def _build_pixel_grid(side: int) -> Points:
    return [lax.broadcasted_iota(jnp.float32, (1, side, side), axis) for axis in (2, 1)]


def _compute_norm(vector_xy: Points | Array) -> Array:
    return jnp.sqrt(vector_xy[0] ** 2 + vector_xy[1] ** 2)
