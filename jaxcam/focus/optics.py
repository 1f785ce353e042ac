"""A scene's sharpness at each lens position: from rendered focal stacks, or in closed form."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Key

from jaxcam.focus.sampler import ArraySampler
from jaxcam.focus.scenes import DIOPTRES, LAYER_COUNT, Scene
from jaxcam.focus.sharpness import FIXED_BOXES, compute_overlap, measure_sharpness, select_region

_HEIGHT, _WIDTH = 72, 96
_GAMMA = 2.2
_LENS_BLUR_PX = 0.5
# The blur diameters that are precomputed. Others are interpolated between two of them.
_DIAMETERS_PX = np.concatenate([np.arange(0, 6, 0.5), np.geomspace(6, 48, 10)]).astype(np.float32)
# The closed form's constants, fitted to rendered stacks: the blur diameter that halves sharpness,
# and the sharpness per unit variance of texture and of noise.
_HALF_SHARPNESS_PX, _TEXTURE_ENERGY, _NOISE_ENERGY = 2.0, 14.0, 24.0


def estimate_sharpness_curves(
    key: Key[Array, ""], scene: Scene, objective: Int[Array, ""]
) -> Float[Array, "t k"]:
    """Returns the selected region's sharpness in closed form, which ignores the layers' edges."""
    frame_count = len(scene.brightness)
    fixed_boxes = jnp.broadcast_to(FIXED_BOXES, (frame_count, *FIXED_BOXES.shape))
    regions = jnp.concatenate([fixed_boxes, scene.face_box[:, None]], axis=1)
    layer_energies, visibility = [], 1.0
    for layer in reversed(range(LAYER_COUNT)):
        box = scene.boxes[:, layer, None]
        overlap_x, overlap_y = (
            compute_overlap(regions[..., i], regions[..., i + 2], box[..., i], box[..., i + 2])
            for i in (0, 1)
        )
        layer_energies.insert(0, visibility * overlap_x * overlap_y * scene.contrast[layer] ** 2)
        visibility *= 1 - overlap_x * overlap_y
    energies = jnp.stack(layer_energies, axis=-1)
    energies = energies[
        np.arange(frame_count), select_region(key, energies.max(axis=-1), objective)
    ]
    blur_px = scene.blur_px_per_dioptre * (scene.dioptres[..., None] - DIOPTRES[None, None])
    detail = (energies[..., None] / (1 + (blur_px / _HALF_SHARPNESS_PX) ** 2)).sum(axis=1)
    noise_floor = _NOISE_ENERGY * scene.noise_std**2
    return _TEXTURE_ENERGY * scene.brightness[:, None] ** 2 * detail + noise_floor


def render_sharpness_curves(key: Key[Array, ""], scene: Scene) -> Float[Array, "t regions k"]:
    """Renders each frame's focal stack, and returns its sharpness in every region."""
    sampler, slice_count = ArraySampler(key), len(DIOPTRES)
    blurred_layers = _render_blurred_layers(sampler, scene)
    # A random crop of one noise field is far cheaper than new noise for each frame.
    noise_field = sampler.sample_normal(2 * slice_count, 2 * _HEIGHT, _WIDTH)

    def measure_frame(frame: tuple[Array, ...]) -> Array:
        dioptres, boxes, brightness, face_box, crop_fractions = frame
        start_indices = (crop_fractions * np.array([slice_count, _HEIGHT, 0])).astype(int)
        noise = lax.dynamic_slice(noise_field, start_indices, (slice_count, _HEIGHT, _WIDTH))
        linear = _render_stack(blurred_layers, dioptres, boxes, scene.blur_px_per_dioptre)
        luma = brightness * jnp.maximum(linear, 0) ** (1 / _GAMMA) + scene.noise_std * noise
        return measure_sharpness(jnp.round(255 * jnp.clip(luma, 0, 1)) / 255, face_box)

    crop_fractions = sampler.sample_uniform(0, 1, len(scene.brightness), 3)
    frames = scene.dioptres, scene.boxes, scene.brightness, scene.face_box, crop_fractions
    return lax.map(measure_frame, frames)


def _render_stack(
    blurred_layers: Array, dioptres: Array, boxes: Array, blur_px_per_dioptre: Array
) -> Float[Array, "k h w"]:
    """Composites the layers in linear light, each blurred according to its defocus."""
    stack, levels = jnp.zeros((len(DIOPTRES), _HEIGHT, _WIDTH)), np.arange(len(_DIAMETERS_PX))
    for layer in range(LAYER_COUNT):
        centre = (boxes[layer, :2] + boxes[layer, 2:]) / 2
        left, top = jnp.round((1.5 - centre) * np.array([_WIDTH, _HEIGHT])).astype(int)
        crop_shape = 2, len(levels), _HEIGHT, _WIDTH
        crop = lax.dynamic_slice(
            blurred_layers[layer], (0, 0, top, left), crop_shape, allow_negative_indices=False
        )
        diameters_px = blur_px_per_dioptre * abs(DIOPTRES - dioptres[layer])
        slice_levels = jnp.interp(diameters_px, _DIAMETERS_PX, levels)
        weights = jnp.maximum(1 - abs(slice_levels[:, None] - levels[None]), 0)
        colour, alpha = (
            jnp.einsum("kd,dhw->khw", weights, plane, precision="highest") for plane in crop
        )
        stack = colour + (1 - alpha) * stack
    return stack


def _render_blurred_layers(
    sampler: ArraySampler, scene: Scene
) -> Float[Array, "layers 2 diameters 3*h 3*w"]:
    """Returns premultiplied colour and alpha, with a margin so that a layer can leave the frame."""
    shape = 3 * _HEIGHT, 3 * _WIDTH
    frequency = jnp.hypot(jnp.fft.fftfreq(shape[0])[:, None], jnp.fft.rfftfreq(shape[1])[None])
    # Amplitude falls as 1 / frequency, as in photographs.
    spectrum = jnp.fft.rfft2(sampler.sample_normal(LAYER_COUNT, *shape)) / (frequency[None] + 0.03)
    texture = jnp.fft.irfft2(spectrum)
    texture *= scene.contrast[:, None, None] / texture.std(axis=(1, 2), keepdims=True)
    linear = jnp.clip(sampler.sample_uniform(0.4, 0.6, LAYER_COUNT, 1, 1) + texture, 0, 1) ** _GAMMA

    y, x = jnp.indices(shape, jnp.float32)
    y, x = (y - shape[0] // 2)[None], (x - shape[1] // 2)[None]
    half_sizes = (scene.boxes[0, :, 2:] - scene.boxes[0, :, :2])[..., None, None] / 2
    alpha = (abs(x) < half_sizes[:, 0] * _WIDTH) & (abs(y) < half_sizes[:, 1] * _HEIGHT)
    alpha = alpha.at[0].set(True).astype(jnp.float32)

    kernels = jnp.clip(_DIAMETERS_PX[:, None, None] / 2 + 0.75 - jnp.hypot(x, y), 0, 1)
    kernels /= kernels.sum(axis=(1, 2), keepdims=True)
    response = jnp.fft.rfft2(jnp.fft.ifftshift(kernels, (1, 2)))
    response *= jnp.exp(-2 * (np.pi * _LENS_BLUR_PX * frequency[None]) ** 2)
    layer_spectra = jnp.fft.rfft2(jnp.stack([linear * alpha, alpha], axis=1))
    return jnp.fft.irfft2(layer_spectra[:, :, None] * response[None, None])
